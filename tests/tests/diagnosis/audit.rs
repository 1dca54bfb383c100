//! `audit`, which sees the other tests' Services too. Ports 30069-30085 are for its bands.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use nodeport_lab::{Agent, Cluster, Mode, Run, Service, Source};
use serde_json::{Value, json};

use crate::{
    explain_host::listen,
    fixture::{Fixture, service},
};

/// Each finding about `ports`, as `30080 leaked`.
pub fn findings(report: &Value, ports: RangeInclusive<u64>) -> Vec<String> {
    let all = report["findings"].as_array().into_iter().flatten();
    let chosen = all.filter(|finding| {
        finding["port"]
            .as_u64()
            .is_some_and(|port| ports.contains(&port))
    });
    chosen
        .map(|finding| {
            format!(
                "{} {}",
                finding["port"],
                finding["kind"].as_str().unwrap_or("?")
            )
        })
        .collect()
}

#[test]
fn it_finds_each_risk_and_measures_the_bands() -> Result<()> {
    let lab = Fixture::shared();
    lab.strand(service("stuck-69", &[30069]))?;
    lab.api().apply_object(&service("lost-70", &[30070]))?;
    lab.leak("default", "lost-70")?;
    let _listeners = (listen("0.0.0.0:30071")?, listen("0.0.0.0:30073")?);
    lab.serve(&Service::new("web-71", 30071))?;
    lab.api().apply_object(&service("web-72", &[30072]))?;
    let ports = json!({"ports": [{"containerPort": 80, "hostPort": 30074}]});
    lab.add_pod("audited/proxy", json!({}), ports)?;
    lab.serve(&Service::new("web-85", 30085))?;

    let flags = "--node-port-range 30069-30085 --reserved-ports 30072";
    let run = lab.on_node(&format!("audit {flags} -o json"))?;
    run.expect(1, &["no Service holds 30075."])?;
    let report = run.json();
    let expected = [
        "30069 terminating",
        "30070 leaked",
        "30071 collision",
        "30072 reserved",
        "30073 listener",
        "30074 host-port",
        "30085 automatic-band",
    ];
    assert_eq!(findings(&report, 30069..=30085), expected);
    assert_eq!(
        report["bands"][0],
        json!({"name": "static", "first": 30069, "last": 30084, "size": 16, "used": 4, "hardCoded": 3, "leaked": 1})
    );
    lab.on_node(&format!("audit {flags}"))?.expect(
        1,
        &[
            "30085-30085  1     0     100%",
            "automatic band has 0 ports left",
        ],
    )?;
    let narrow = lab
        .on_node("audit --node-port-range 30069-30084 -o json")?
        .json();
    assert_eq!(findings(&narrow, 30085..=30085), ["30085 out-of-range"]);
    Ok(())
}

#[test]
fn a_port_that_kubernetes_chose_is_no_risk_and_a_missing_view_is_named() -> Result<()> {
    let lab = Fixture::shared();
    let stored = lab.api().apply_object(&service("automatic", &[0]))?;
    let port = stored["spec"]["ports"][0]["nodePort"]
        .as_u64()
        .unwrap_or_default();
    let report = Run::line(lab.nodeport()?, "audit -o json")?.json();
    assert_eq!(findings(&report, port..=port), [""; 0]);
    assert_ne!(report["bands"][1]["used"], 0);
    assert_eq!(report["unknown"][0]["view"], "drift on this host");
    lab.on_node_alone("audit")?
        .expect(2, &["unknown: Services", "--kubeconfig"])
}

#[test]
fn frozen_maps_show_as_drift_and_an_earlier_namesake_never_satisfies_a_wait() -> Result<()> {
    let lab = Fixture::shared();
    let node = &lab.network.nodes[1];
    let source = Source::Kubeconfig(lab.control_plane.server.kubeconfig.clone());
    let agent = Agent::new(&node.namespace, source, Mode::Tc);
    let run = |line: &str| Run::line(agent.command(&[])?, line);
    let drift = |flags: &str| {
        let report = run(&format!("audit -o json {flags}"))?.json();
        ensure!(report["nodesCompared"] == 1, "{report}");
        Ok(findings(&report, 30046..=30049))
    };
    let [reborn, scaled, deleted, late] = [30046, 30047, 30048, 30049]
        .map(|port| Service::new(&format!("web-{port}"), port).pods(&node.pods));
    for service in [&reborn, &scaled, &deleted] {
        lab.api().apply(service)?;
    }
    agent.start(&[])?;
    assert_eq!(drift("")?, [""; 0]);

    agent.stop()?;
    lab.api().delete(&reborn)?;
    lab.api().apply(&reborn)?;
    lab.api().apply(&scaled.pods(&lab.node().pods[..1]))?;
    lab.api().delete(&deleted)?;
    lab.api().apply(&late.label("canary", "no"))?;
    let named = format!("--node-name {}", node.name());
    assert_eq!(
        drift(&named)?,
        // Each family lacks a backend of its own.
        [
            "30046 drift",
            "30047 drift",
            "30047 drift",
            "30048 drift",
            "30049 drift"
        ]
    );
    for (port, difference) in [
        (30046, "for an earlier default/web-30046"),
        (30047, "lacks 1 backend of default/web-30047 (10."),
        (30048, "should not have it"),
        (30049, "missing from the maps"),
    ] {
        run(&format!("explain {port} {named}"))?.expect(1, &[difference, "No agent answers"])?;
    }
    let wait = "wait 30046 --for programmed --service web-30046 --min-backends 1";
    run(&format!("{wait} --timeout 100ms"))?.expect(1, &["an earlier default/web-30046"])?;

    // What the agent's selector leaves out is not missing.
    agent.start(&["--service-selector", "canary notin (no)"])?;
    run(wait)?.expect(0, &[])?;
    assert_eq!(drift("")?, [""; 0]);
    assert_eq!(agent.list_port(30049)?.len(), 0);
    Ok(())
}
