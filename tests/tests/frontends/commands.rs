//! What the commands, the metrics and bpftool say of a port at an address.

use anyhow::{Result, ensure};
use nodeport_lab::{network::BALANCED, rig::Rig, *};
use serde_json::json;

use crate::support::*;

#[test]
fn every_view_knows_an_address() -> Result<()> {
    let (rig, address) = (
        Rig::without_services(Mode::Tc, LabOptions::default())?,
        BALANCED.host(1),
    );
    rig.announce()?;
    let (pod, service) = (
        rig.remote_pod(),
        Service::new("web", 30_080).load_balancer(address),
    );
    let call = Call::at(&rig, address, service.own_port);
    let target = call.target(Family::V4);
    let ask = |line: &str| rig.ask(&line.replace("TARGET", &target.to_string()));
    rig.cluster().apply(&service.clone().pods([pod]))?;
    rig.agent.start(&[])?;
    ensure!(rig.agent.dump("frontends")?.is_empty());
    ask("explain TARGET")?.expect(0, &["is not served", "--serve load-balancers"])?;

    rig.agent.restart(&[Agent::SERVE_ALL])?;
    ask("wait TARGET --for programmed --service web --min-backends 1")?
        .expect(0, &["198.18.9.1:80"])?;
    ask("wait TARGET --for free")?.expect(2, &["only with --for programmed or removed"])?;
    ask("explain 198.18.9.1:http")?.expect(2, &["not an address with a port"])?;
    let tracer = rig
        .node()
        .namespace
        .spawn("trace", rig.agent.command(&["trace", "--port", "80"])?)?;
    wait_for_line(|| tracer.log(), "tracing")?;
    let _open = call.open()?;
    wait_for_line(|| tracer.log(), &format!("> {target} "))?;

    ask("list")?.expect(
        0,
        &["198.18.9.1:80/TCP", "[2001:db8:109::1]:80/UDP", "30080/TCP"],
    )?;
    let row = ask("list --port TARGET -o json")?.json()[0].take();
    let shown = json!([
        row["frontend"],
        row["address"],
        row["nodePort"],
        row["counters"]["flows"]
    ]);
    ensure!(shown == json!(["load-balancer", target, 0, 1]), "{row}");
    let flow = ask("flows --port 80 -o json")?.json()[0].take();
    ensure!(
        json!([flow["frontend"], flow["nodeAddress"]]) == json!(["load-balancer", target]),
        "{flow}"
    );
    ask("flows")?.expect(0, &["198.18.9.1:80/TCP"])?;
    ask("top --interval 100ms")?.expect(0, &["198.18.9.1:80/TCP"])?;
    ask("status")?.expect(0, &["node-ports,load-balancers,external-ips,localhost"])?;
    ask("audit")?.expect(0, &[])?;
    ask("explain TARGET")?.expect(0, &["is served for Service default/web", pod.name()])?;
    ask("explain 80")?.expect(0, &["explain 198.18.9.1:80"])?;
    ask("explain default/web")?.expect(0, &["Port 30080", "Port 198.18.9.1:80"])?;
    let labels = format!(
        r#"service_namespace="default",service_name="web",frontend="load-balancer",address="{target}",protocol="TCP",family="IPv4""#
    );
    rig.wait_for_metric(&format!("flows_total{{{labels}}}"), |flows| flows == 1.0)?;
    let entries = rig.agent.dump("frontends")?;
    let is_named = |entry: &serde_json::Value| {
        let value = entry["value"].to_string();
        entry["key"]["port"] == 80
            && [&target.to_string(), "default/web", "LoadBalancer"]
                .iter()
                .all(|part| value.contains(part))
    };
    ensure!(entries.iter().any(is_named), "{entries:?}");

    rig.cluster()
        .apply(&service.clone().pods([pod]).target_port(9))?;
    call.comes_to_be_refused()?;
    eventually("it is failing", || {
        call.dial(Protocol::Tcp, Family::V4).ask()?;
        ask("explain TARGET")?.expect(1, &["198.18.9.1:80 is failing", "targetPort"])
    })?;
    rig.cluster().delete(&service)?;
    ask("wait TARGET --for removed")?.expect(0, &[])
}
