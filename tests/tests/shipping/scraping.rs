//! Prometheus finds the lab's agents by the PodMonitor, and the dashboard and the rules read what it scrapes.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use nodeport_lab::{CommandExt, LabOptions, Mode, Protocol, eventually, rig::Rig};
use serde_json::{Value, json};

use crate::{
    helm::{Rendering, items},
    prometheus::Prometheus,
};

#[test]
fn every_query_finds_series_and_real_trouble_raises_its_alerts() -> Result<()> {
    let chart = Rendering::of(
        "{podMonitor: {enabled: true}, prometheusRule: {enabled: true}, dashboard: {enabled: true}}",
    )?;
    let rig = Rig::new(Mode::Tc, LabOptions::default())?;
    let [first, second] = &rig.nodes;
    let other_agent = rig.agent_for(second, Mode::Tc);
    rig.agent.start(&[])?;
    other_agent.start(&[])?;
    // The first node has two pods, as during an update.
    for (pod, node, address) in [
        ("old", first, first.addresses.v4.into()),
        ("new", first, first.addresses.v4.into()),
        ("only", second, second.addresses.v6.into()),
    ] {
        store_pod(&rig, &chart, pod, node.name(), address)?;
    }
    let host = rig.add_lan_host("monitor", 30)?;
    let kubeconfig = &rig.control_plane()?.server.kubeconfig;
    let prometheus = Prometheus::start(&host.namespace, kubeconfig, &chart)?;
    let comes_to = |query: &str, label: &str, expected: &[&str]| {
        eventually(&format!("{query} has {expected:?}"), || {
            let series = prometheus.query(query)?;
            let values = series.iter().map(|series| series["metric"][label].as_str());
            let mut values: Vec<_> = values.map(Option::unwrap_or_default).collect();
            values.sort_unstable();
            ensure!(values == expected, "{series:?}");
            Ok(())
        })
    };
    let nodes = [first.name(), second.name()];
    comes_to(r#"up{job="nodeport"} == 1"#, "instance", &nodes)?;

    for query in dashboard_queries(&chart)?
        .iter()
        .chain(&rule_queries(&chart)?)
    {
        eventually(&format!("{query} has a number"), || {
            // So that rates and quantiles have something to work on.
            let port = rig.serve([rig.remote_pod()])?;
            rig.dial(Protocol::Tcp, port).ask()?;
            rig.dial(Protocol::Tcp, Rig::REMOTE_PORT).ask()?.answer()?;
            let series = prometheus.query(query)?;
            ensure!(series.iter().any(|series| series["value"][1] != "NaN"));
            Ok(())
        })?;
    }

    comes_to("ALERTS", "alertname", &[])?;
    rig.agent.command(&["bypass", "on"])?.read()?;
    other_agent.stop()?;
    let raised = r#"ALERTS{alertname=~"Nodeport(AgentDown|BypassLeftOn)"}"#;
    comes_to(raised, "instance", &nodes)
}

/// As the DaemonSet's controller and a kubelet would.
fn store_pod(rig: &Rig, chart: &Rendering, name: &str, node: &str, address: IpAddr) -> Result<()> {
    let namespace =
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "dataplane"}});
    for object in [&namespace, chart.first("ServiceAccount")?] {
        rig.cluster().apply_object(object)?;
    }
    let mut pod = chart.first("DaemonSet")?["spec"]["template"].clone();
    (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into());
    pod["metadata"]["name"] = name.into();
    pod["metadata"]["namespace"] = "dataplane".into();
    pod["spec"]["nodeName"] = node.into();
    let mut pod = eventually("admission takes the pod", || {
        rig.cluster().apply_object(&pod)
    })?;
    pod["status"] = json!({"phase": "Running", "podIP": address});
    let path = format!("/api/v1/namespaces/dataplane/pods/{name}/status");
    (rig.control_plane()?
        .server
        .api
        .call("PUT", &path, Some(&pod)))
    .map(drop)
}

/// With the variables as Grafana first sets them.
fn dashboard_queries(chart: &Rendering) -> Result<Vec<String>> {
    let text = chart.first("ConfigMap")?["data"]["nodeport.json"].as_str();
    let dashboard: Value = serde_json::from_str(text.context("no dashboard")?)?;
    let mut queries = Vec::new();
    for panel in items(&dashboard["panels"]) {
        let targets = items(&panel["targets"]).map(|target| target["expr"].as_str());
        let targets: Option<Vec<_>> = targets.collect();
        let targets = targets.filter(|targets| !targets.is_empty());
        let targets = targets.with_context(|| format!("{} has no query", panel["title"]))?;
        queries.extend(
            targets
                .iter()
                .map(|query| query.replace("$__rate_interval", "1m")),
        );
    }
    ensure!(!queries.is_empty(), "the dashboard has no panel");
    for variable in items(&dashboard["templating"]["list"]).filter(|one| one["type"] == "query") {
        let field = |name: &str| variable[name].as_str().unwrap_or_default();
        for query in &mut queries {
            *query = query.replace(&format!("${}", field("name")), field("allValue"));
        }
        let arguments = field("query").strip_prefix("label_values(");
        let arguments = arguments.and_then(|rest| rest.strip_suffix(')')?.split_once(", "));
        let (metric, label) = arguments.context("a variable that lists no label")?;
        queries.push(format!(r#"{metric}{{{label}!=""}}"#));
    }
    Ok(queries)
}

/// Each rule compares something with a number. This is the something, which a healthy node has too.
fn rule_queries(chart: &Rendering) -> Result<Vec<String>> {
    let rules = &chart.first("PrometheusRule")?["spec"]["groups"][0]["rules"];
    let measured = |rule: &Value| Some(rule["expr"].as_str()?.rsplitn(3, ' ').nth(2)?.to_owned());
    (items(rules).map(measured).collect::<Option<_>>()).context("a rule that compares nothing")
}
