//! Finding things by their names, and maps that nobody keeps.

use anyhow::Result;
use nodeport_lab::*;
use serde_json::json;

use crate::support::*;

#[test]
fn lists_and_flows_are_narrowed_and_name_pods() -> Result<()> {
    let rig = running(&["--extra-reserved-ports", "9100"])?;
    let (near, far) = (
        rig.serve([rig.local_pod()])?,
        rig.serve([rig.remote_pod()])?,
    );
    let mut foreign = Service::new("foreign", 30_090).object();
    foreign["metadata"]["namespace"] = "shop".into();
    rig.cluster().apply_object(&foreign)?;
    rig.ask("wait 30090 --for programmed")?.expect(0, &[])?;
    let services = |flags: &str| {
        let listed = rig.ask(&format!("list {flags} -o json"))?.json();
        let mut services = column(&listed, "service");
        services.dedup();
        anyhow::Ok(services.join(" "))
    };
    assert_eq!(
        services("")?,
        format!("shop/foreign default/s{near} default/s{far}")
    );
    assert_eq!(services("-n shop")?, "shop/foreign");
    assert_eq!(
        services(&format!("--port {far}"))?,
        format!("default/s{far}")
    );
    assert_eq!(services(&format!("-n shop --port {far}"))?, "");

    let mut open = rig.dial(Protocol::Tcp, far).connect()?;
    open.ask()?.answer()?;
    let pod = &rig.node().pods[1];
    Dial::new(&pod.namespace, Protocol::Udp, rig.address(near))
        .ask()?
        .answer()?;
    let ports = |flags: &str| {
        let flows = rig.ask(&format!("flows {flags} -o json"))?.json();
        anyhow::Ok(json!(Vec::from_iter(
            rows(&flows).iter().map(|flow| &flow["nodePort"])
        )))
    };
    assert_eq!(ports("--state established,closed")?, json!([far]));
    assert_eq!(
        ports(&format!("--client {}", pod.addresses.v4))?,
        json!([near])
    );
    assert_eq!(ports("--client 198.51.100.0/24")?, json!([far]));
    assert_eq!(
        ports(&format!("--client {}", open.local_address()?))?,
        json!([far])
    );
    assert_eq!(ports("--client 198.51.100.2:1")?, json!([]));
    rig.ask("flows --client web")?.expect(2, &["an address"])?;
    for command in ["list", "flows"] {
        rig.ask(&format!("{command} --port {far} -o wide"))?
            .expect(0, &["10.244.2.11:8080 (pod-b1 on node-b)"])?;
    }
    rig.ask(&format!("list --port {far}"))?
        .expect(0, &["1 opened, 1 answered in"])?;
    assert_eq!(
        rig.agent.status()?["agent"]["reservedPorts"],
        "22,2379,2380,6443,10250,9100,10286"
    );

    rig.agent.stop()?;
    let doubt = "the maps may be out of date: no agent has run for";
    rig.ask("list")?.expect(0, &[doubt, "shop/foreign"])?;
    rig.ask("top --interval 100ms")?.expect(0, &[doubt])?;
    rig.ask(&format!("wait {far} --for programmed --timeout 0s"))?
        .expect(1, &[doubt])?;
    rig.ask("wait 30091 --for removed")?.expect(0, &[doubt])?;
    rig.agent.spawn(&[])?;
    rig.ask(&format!("wait {far} --for programmed"))?
        .expect(0, &[])?;
    // An agent that only its heartbeat shows.
    let mut elsewhere = rig.node().namespace.command(tools::nodeport()?)?;
    elsewhere
        .env("NODEPORT_PIN_DIR", rig.agent.pin_dir())
        .env("NODEPORT_RUN_DIR", "/nowhere");
    Run::line(elsewhere, &format!("wait {far} --for programmed"))?.expect(0, &["1 backend."])
}
