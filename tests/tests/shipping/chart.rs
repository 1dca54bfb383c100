//! What the chart's values do to its objects.

use anyhow::Result;
use serde_json::json;

use crate::helm::{Rendering, items};

#[test]
fn with_no_cluster_it_renders_nothing_that_removes_or_needs_an_operator() -> Result<()> {
    let installing = [
        "ClusterRole",
        "ClusterRoleBinding",
        "DaemonSet",
        "Service",
        "ServiceAccount",
    ];
    assert_eq!(Rendering::of("")?.kinds(), installing);
    let asked = Rendering::of("uninstall: {enabled: true}")?;
    let hook = &asked.first("Job")?["metadata"]["annotations"]["helm.sh/hook"];
    assert_eq!(hook, "pre-delete");
    Ok(())
}

#[test]
fn the_name_and_the_common_labels_reach_every_object_and_pod() -> Result<()> {
    let rendering = Rendering::of(
        "nameOverride: edge
commonLabels: {team: 7, app.kubernetes.io/name: other}
uninstall: {enabled: true}
admissionPolicy: {enabled: true}
podMonitor: {enabled: true}
prometheusRule: {enabled: true}
dashboard: {enabled: true}",
    )?;
    for object in &rendering.0 {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        assert!(name.starts_with("edge"), "{object}");
        let pod = object.pointer("/spec/template");
        for labelled in pod.into_iter().chain([object]) {
            let labels = &labelled["metadata"]["labels"];
            assert_eq!(labels["team"], "7", "{object}");
            assert_ne!(labels["app.kubernetes.io/name"], "other", "{object}");
        }
    }
    let binding = &rendering.first("ValidatingAdmissionPolicyBinding")?["spec"];
    assert_eq!(binding["policyName"], "edge");
    Ok(())
}

#[test]
fn the_usual_values_reach_the_pod() -> Result<()> {
    let digest = format!("sha256:{}", "ab".repeat(32));
    let rendering = Rendering::of(&format!(
        "image: {{repository: r, tag: 2, digest: '{digest}', pullSecrets: [{{name: a}}]}}
imagePullSecrets: [{{name: b}}]
podAnnotations: {{port: 10286, ratio: 0.5, scrape: true, many: 1000000}}
extraEnv: [{{name: WORKERS, value: 2}}]
serviceAccount: {{create: false, name: given}}
raiseMemlock: false
minReadySeconds: 20"
    ))?;
    let (set, agent) = (&rendering.first("DaemonSet")?["spec"], rendering.agent()?);
    let pod = &set["template"];
    assert_eq!(set["minReadySeconds"], 20);
    assert_eq!(agent["image"], format!("r:2@{digest}"));
    assert_eq!(
        pod["spec"]["imagePullSecrets"],
        json!([{"name": "a"}, {"name": "b"}])
    );
    let annotations =
        ["port", "ratio", "scrape", "many"].map(|name| &pod["metadata"]["annotations"][name]);
    assert_eq!(annotations, ["10286", "0.5", "true", "1000000"]);
    assert!(
        items(&agent["env"]).any(|variable| *variable == json!({"name": "WORKERS", "value": "2"}))
    );
    assert_eq!(
        agent["securityContext"]["capabilities"]["add"],
        json!(["BPF", "NET_ADMIN", "PERFMON"])
    );
    assert_eq!(pod["spec"]["serviceAccountName"], "given");
    let binding = rendering.first("ClusterRoleBinding")?;
    assert_eq!(binding["subjects"][0]["name"], "given");
    assert!(!rendering.kinds().contains(&"ServiceAccount"));
    Ok(())
}

/// On the host's network the scheduler would take a surge pod's port for a clash.
#[test]
fn the_pod_declares_its_port_unless_it_surges() -> Result<()> {
    let rolling = |surge, unavailable| {
        let limits = json!({"maxSurge": surge, "maxUnavailable": unavailable});
        json!({"type": "RollingUpdate", "rollingUpdate": limits})
    };
    for (given, strategy, port) in [
        ("{}", rolling(json!("10%"), 0), json!(null)),
        (
            "{rollingUpdate: {maxSurge: 2}}",
            rolling(json!(2), 0),
            json!(null),
        ),
        (
            "{rollingUpdate: {maxUnavailable: 1}}",
            rolling(json!(0), 1),
            json!(9100),
        ),
        ("{type: OnDelete}", json!({"type": "OnDelete"}), json!(9100)),
    ] {
        let values = format!("{{updateStrategy: {given}, flags: {{listen: '[::]:9100'}}}}");
        let rendering = Rendering::of(&values)?;
        assert_eq!(
            rendering.first("DaemonSet")?["spec"]["updateStrategy"],
            strategy
        );
        assert_eq!(rendering.agent()?["ports"][0]["containerPort"], port);
        assert_eq!(
            rendering.first("Service")?["spec"]["ports"][0]["port"],
            9100
        );
    }
    Ok(())
}

#[test]
fn alerts_can_be_left_out_and_labelled() -> Result<()> {
    let rendering = Rendering::of(
        "prometheusRule: {enabled: true, disabled: [NodeportAgentDown], alertLabels: {team: net}}",
    )?;
    let rules = &rendering.first("PrometheusRule")?["spec"]["groups"][0]["rules"];
    assert!(items(rules).all(|rule| rule["alert"] != "NodeportAgentDown"));
    assert_eq!(
        rules[0]["labels"],
        json!({"severity": "warning", "team": "net"})
    );
    Ok(())
}
