use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use nodeport_lab::*;
use serde_json::{Value, json};

use crate::support::*;

fn start(rig: &Rig, flags: &[&str]) -> Result<Process> {
    let mut command = rig.agent.command(&["trace"])?;
    command.args(flags);
    let tracer = rig.node().namespace.spawn("trace", command)?;
    wait_for_line(|| tracer.log(), "tracing")?;
    Ok(tracer)
}

fn is_on(rig: &Rig) -> Result<bool> {
    Ok(rig.agent.dump("tracing")?[0]["value"]["enabled"] == true)
}

#[test]
fn trace_shows_decisions_and_is_off_without_a_tracer() -> Result<()> {
    let rig = running(&[])?;
    let (port, empty) = (rig.serve([rig.remote_pod()])?, rig.serve([])?);
    assert!(!is_on(&rig)?);

    let mut tracer = start(&rig, &[])?;
    assert_eq!(rig.dial(Protocol::Tcp, empty).ask()?, Outcome::Refused);
    let refusal = wait_for_line(|| tracer.log(), "no_backend")?;
    assert_has(
        refusal,
        &[
            "eth0 ingress TCP",
            &format!("> {} open", rig.address(empty)),
            "refused",
        ],
    );
    let (code, complaint) = finish(&mut rig.agent.command(&["trace"])?)?;
    assert_eq!(code, 2);
    assert_has(complaint, &["another `nodeport trace`"]);
    assert!(is_on(&rig)?);
    tracer.signal(Signal::SIGINT)?;
    eventually("Ctrl-C turns it off", || {
        ensure!(!is_on(&rig)?);
        Ok(())
    })?;
    drop(tracer);

    drop(start(&rig, &[])?);
    // These packets also leave events behind, which the next tracer must not show.
    eventually("a killed tracer's lease runs out", || {
        rig.dial(Protocol::Udp, port).ask()?.answer()?;
        ensure!(!is_on(&rig)?);
        Ok(())
    })?;

    let tracer = start(
        &rig,
        &["--port", &port.to_string(), "-o", "json", "--count", "2"],
    )?;
    rig.dial(Protocol::Tcp, empty).ask()?;
    let mut connection = rig.dial(Protocol::Udp, port).connect()?;
    let (seen_as, client) = (
        connection.ask()?.answer()?.peer,
        connection.local_address()?,
    );
    wait_for_line(|| tracer.log(), "reply")?;
    let summarise = |line| {
        let packet: Value = serde_json::from_str(line).unwrap();
        let to = &packet["translation"];
        json!([
            packet["source"],
            packet["destination"],
            packet["verdict"],
            to["source"],
            to["destination"],
            to["route"]
        ])
    };
    let (node, backend) = (
        rig.address(port),
        rig.remote_pod().addresses.socket(Family::ALL[0], Pod::PORT),
    );
    assert_eq!(
        tracer
            .log()?
            .lines()
            .skip(1)
            .map(summarise)
            .collect::<Vec<_>>(),
        [
            json!([client, node, "redirected", seen_as, backend, "direct"]),
            json!([backend, seen_as, "redirected", node, client, "direct"]),
        ]
    );
    Ok(())
}

#[test]
fn trace_and_status_see_xdp() -> Result<()> {
    let rig = Rig::without_services(Mode::Xdp, LabOptions::default())?;
    rig.agent.start(&[])?;
    let port = rig.serve([rig.remote_pod()])?;
    let tracer = start(&rig, &[])?;
    let mut connection = rig.dial(Protocol::Udp, port).connect()?;
    eventually("XDP has forwarded a packet", || {
        connection.ask_briefly()?;
        ensure!(tracer.log()?.contains("eth0 xdp UDP"), "{}", tracer.log()?);
        Ok(())
    })?;
    assert_has(&rig.wait_for_findings(&[])?["interfaces"], &["native"]);
    Ok(())
}

#[test]
fn trace_can_show_only_what_is_turned_away() -> Result<()> {
    let rig = running(&[])?;
    let (live, empty) = (rig.serve([rig.remote_pod()])?, rig.serve([])?);
    let local = Service::new("local", rig.fresh_node_port())
        .local_policy()
        .pods([rig.remote_pod()]);
    rig.cluster().apply(&local)?;
    rig.ask(&format!("wait {} --for programmed", local.node_port))?
        .expect(0, &[])?;
    let tracer = start(&rig, &["--drops"])?;
    for port in [live, empty, local.node_port] {
        rig.dial(Protocol::Tcp, port).briefly().ask()?;
    }
    wait_for_line(|| tracer.log(), "dropped [no_local_backend]")?;
    let log = tracer.log()?;
    assert!(
        log.contains("refused [no_backend]") && !log.contains(&format!(":{live}")),
        "{log}"
    );
    Ok(())
}
