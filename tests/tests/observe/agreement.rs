//! The agent and the commands say the same about a port.

use anyhow::{Result, ensure};
use nodeport_lab::*;
use serde_json::{Value, json};

use crate::{events::wait_for_event, support::*};

/// One story, since a control plane takes seconds to start.
#[test]
fn the_agent_and_the_commands_agree() -> Result<()> {
    let options = LabOptions {
        feed: Feed::Api,
        kube_proxy: Some(ProxyMode::Nftables),
        ..LabOptions::default()
    };
    let rig = Rig::without_services(Mode::Tc, options)?;
    let listen_port = rig.fresh_node_port();
    rig.agent
        .start(&["--listen", &format!("[::]:{listen_port}")])?;
    check_knows_where_the_agent_listens(&rig, listen_port)?;
    kube_proxys_listener_is_in_nobodys_way(&rig)?;
    a_contested_port_gets_an_event(&rig)
}

fn check_knows_where_the_agent_listens(rig: &Rig, port: u16) -> Result<()> {
    let mut check = rig.agent.command(&["check", "-f-", "-ojson"])?;
    let run = Run::of(&mut check, Service::new("new", port).object().to_string())?;
    assert_eq!(run.verdict(), format!("1: {port} reserved"));
    Ok(())
}

fn kube_proxys_listener_is_in_nobodys_way(rig: &Rig) -> Result<()> {
    let [port, health] = [(); 2].map(|()| rig.fresh_node_port());
    let service = Service::new("balanced", port)
        .pods([rig.local_pod()])
        .local_policy()
        .spec("type", "LoadBalancer")
        .spec("healthCheckNodePort", health);
    rig.publish(&service)?;
    let explanation = eventually("kube-proxy listens", || {
        let (_, report) = rig.report(&["explain", &health.to_string()])?;
        let listeners = &report["nodes"][0]["sockets"]["known"]["listeners"];
        ensure!(listeners.to_string().contains("kube-proxy"), "{report}");
        Ok(report)
    })?;
    assert_eq!(explanation["verdict"]["state"], "held");

    let (_, audit) = rig.report(&["audit"])?;
    let on_its_port = |finding: &&Value| finding["port"] == health;
    let kinds = rows(&audit["findings"]).iter().filter(on_its_port);
    let mut kinds = kinds.map(|finding| &finding["kind"]);
    assert!(kinds.all(|kind| kind == "automatic-band"), "{audit}");
    let range = format!("--node-port-range={health}-{health}");
    let (_, preflight) = rig.report(&["preflight", &range])?;
    assert_has(preflight, &["none in the node port range"]);
    rig.wait_for_findings(&[]).map(drop)
}

fn a_contested_port_gets_an_event(rig: &Rig) -> Result<()> {
    let port = rig.fresh_node_port();
    rig.publish(&Service::new("first", port).pods([rig.remote_pod()]))?;
    // Deleting this makes the API server release a number that it never allocated for it.
    let impostor = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"namespace": "default", "name": "impostor"},
        "spec": {"type": "ExternalName", "externalName": "example.com", "ports": [{"port": 80, "nodePort": port}]},
    });
    let api = &rig.control_plane()?.server.api;
    api.apply_object(&impostor)?;
    api.delete_object(&impostor)?;
    // The newer wins, and within one second the first by name.
    rig.cluster().apply(&Service::new("another", port))?;

    assert_has(
        Value::from(wait_for_event(rig, "first")?),
        &["NodePortContested", "default/another"],
    );
    rig.wait_for_findings(&["contested-port"]).map(drop)
}
