//! The annotation `nodeport/source-ranges`.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use nodeport_common::Reason;
use nodeport_lab::{
    network::{LAN, OUTSIDE},
    rig::Rig,
    wire::{Packet, Tap},
    *,
};

use crate::support::*;

const ANNOTATION: &str = "nodeport/source-ranges";
const MANY: u32 = 10_000;

cases!([tc, xdp, stack, xdp_on_the_host_route = Setup { mode: Mode::Xdp, ..Setup::stack() }]: only_the_listed_outside_clients_get_in);
cases!([#[ignore = "cargo xtask test --long"] iptables, nftables = Setup { mode: Mode::Xdp, ..Setup::nftables() }]: kube_proxy_never_gets_the_others);

fn limited(service: &Service, ranges: &str) -> Service {
    service.clone().annotation(ANNOTATION, ranges)
}

fn list(subnet: Subnet) -> String {
    subnet.cidrs().join(", ")
}

/// No two are adjacent, so they stay as many.
fn many(set: u32) -> String {
    let numbers =
        (set * MANY..(set + 1) * MANY).map(|number| Ipv4Addr::from_bits((11 << 24) + 2 * number));
    numbers.map(|address| format!("{address},")).collect()
}

fn only_the_listed_outside_clients_get_in(setup: Setup) -> Result<()> {
    let rig = setup.start()?;
    let (neighbour, pod) = (rig.add_lan_host("neighbour", 20)?, rig.remote_pod());
    let service = fresh(&rig).pods([pod]);
    let call = Call::node_port(&rig, &service);
    rig.publish(&limited(&service, &(many(0) + &list(OUTSIDE))))?;
    for caller in [&rig.client, rig.node(), rig.local_pod()] {
        call.by(caller).reaches(pod)?;
    }
    let tracer = rig
        .node()
        .namespace
        .spawn("trace", rig.agent.command(&["trace", "--drops"])?)?;
    wait_for_line(|| tracer.log(), "tracing")?;
    rig.counting(Reason::SourceRange, 4, || call.by(&neighbour).is_dropped())?;
    let line = wait_for_line(|| tracer.log(), "dropped [source_range]")?;
    ensure!(
        line.contains("eth0 xdp") == (setup.mode == Mode::Xdp),
        "{line}"
    );
    rig.ask(&format!("explain {}", service.node_port))?
        .expect(0, &["its source ranges kept out"])?;
    Call::at(&rig, rig.node().addresses, Rig::REMOTE_PORT)
        .by(&neighbour)
        .reaches(pod)?;

    let mut connections = call.open()?;
    rig.cluster().apply(&limited(&service, &list(LAN)))?;
    call.by(&neighbour).reaches(pod)?;
    call.is_dropped()?;
    for mut datagrams in connections.split_off(2) {
        eventually("a UDP flow is cut off", || {
            ensure!(datagrams.ask_briefly()? == Outcome::TimedOut);
            Ok(())
        })?;
    }
    all_answer(&mut connections)?;
    rig.cluster().apply(&service)?;
    call.reaches(pod)?;
    ensure!(rig.agent.dump("source_ranges")?.is_empty() && rig.agent.dump("guards")?.is_empty());
    Ok(())
}

fn kube_proxy_never_gets_the_others(setup: Setup) -> Result<()> {
    const FLAGS: &[&str] = &["--stale-after", "3s"];
    let rig = Setup {
        flags: FLAGS,
        ..setup
    }
    .start()?;
    let (neighbour, pod) = (rig.add_lan_host("neighbour", 20)?, rig.remote_pod());
    let service = fresh(&rig).pods([pod]);
    let call = Call::node_port(&rig, &service);
    let is_closed = || {
        call.by(&neighbour)
            .reaches(pod)
            .and_then(|_| call.is_dropped())
    };
    let mistyped = limited(&service, &format!("{}, 198.51.100.0/2", list(LAN)));
    rig.publish(&mistyped)?;
    is_closed()?;
    ensure!(event(&rig, &service, "NodePortBadAnnotation")?.contains("198.51.100.0/2"));
    ensure!(
        rig.agent
            .findings("annotation")?
            .concat()
            .contains("198.51.100.0/2")
    );
    let check = Run::of(
        &mut rig.agent.command(&["check", "-f", "-"])?,
        format!("{:#}", mistyped.object()),
    )?;
    check.expect(1, &["198.51.100.0/2", "beyond its prefix"])?;
    rig.ask("audit")?.expect(1, &["198.51.100.0/2"])?;

    rig.ask("bypass on")?.expect(0, &[])?;
    is_closed()?;
    no_packet_hides_its_port(&rig, call)?;
    rig.ask("bypass off")?.expect(0, &[])?;
    rig.agent.kill();
    eventually("the maps are stale", || {
        ensure!(rig.agent.status()?["stale"] == true);
        Ok(())
    })?;
    is_closed()?;
    rig.agent.start(&["--service-selector", "canary=yes"])?;
    ensure!(rig.agent.list()?.is_empty());
    is_closed()?;
    rig.cluster().apply(&service)?;
    call.reaches(pod).map(drop)
}

/// The host finds the port for kube-proxy's rules, so a SYN that got through would be answered.
fn no_packet_hides_its_port(rig: &Rig, call: Call) -> Result<()> {
    let (wire, backend) = (
        Tap::facing(rig, rig.node())?,
        Tap::on_pod(rig, rig.remote_pod())?,
    );
    for (id, cut, reason) in [(1, 8, Reason::HiddenPort), (2, 24, Reason::SourceRange)] {
        let source = rig.client.addresses.socket(Family::V4, fresh_source_port());
        let syn = Packet::new(Protocol::Tcp, source, call.target(Family::V4)).carrying(&[0; 64]);
        rig.counting(reason, 1, || {
            syn.fragments(id, cut)
                .iter()
                .try_for_each(|part| wire.send_frame(&wire.frame(part)))
        })?;
    }
    for (headers, reason) in [(12, Reason::HiddenPort), (2, Reason::SourceRange)] {
        let source = rig.client.addresses.socket(Family::V6, fresh_source_port());
        let syn = Packet::new(Protocol::Tcp, source, call.target(Family::V6)).carrying(&[0; 64]);
        let padded = (0..headers).fold(syn.bytes(), |packet, _| with_empty_options(packet));
        rig.counting(reason, 1, || wire.send_frame(&wire.frame(&padded)))?;
    }
    call.is_dropped()?;
    let arrived = backend.drain()?;
    ensure!(
        arrived.iter().all(|packet| packet.payload != [0; 64]),
        "{arrived:?}"
    );
    Ok(())
}

/// Puts a header of destination options, which holds only padding, first in an IPv6 packet.
fn with_empty_options(mut packet: Vec<u8>) -> Vec<u8> {
    const DESTINATION_OPTIONS: u8 = 60;
    let next = std::mem::replace(&mut packet[6], DESTINATION_OPTIONS);
    packet.splice(40..40, [next, 0, 1, 4, 0, 0, 0, 0]);
    let length = packet.len() as u16 - 40;
    packet[4..6].copy_from_slice(&length.to_be_bytes());
    packet
}

#[test]
fn a_map_that_takes_no_more_opens_nothing() -> Result<()> {
    const SETS_THAT_FIT: u32 = 26;
    let rig = Setup::tc().start()?;
    let (neighbour, pod) = (rig.add_lan_host("neighbour", 20)?, rig.remote_pod());
    let hogs: Vec<_> = (0..=SETS_THAT_FIT)
        .map(|set| limited(&fresh(&rig), &many(set)))
        .collect();
    hogs.iter().try_for_each(|hog| rig.cluster().apply(hog))?;
    rig.wait_for_findings(&["write-failure"])?;
    let service = limited(&fresh(&rig).pods([pod]), &list(OUTSIDE));
    let call = Call::node_port(&rig, &service);
    rig.publish(&service)?;
    call.by(&neighbour).is_dropped()?;
    call.is_dropped()?;
    let found = rig.agent.findings("write-failure")?.concat();
    ensure!(
        found.contains(&service.name) && found.contains("source_ranges"),
        "{found}"
    );
    rig.cluster().delete(&hogs[0])?;
    call.reaches(pod)?;
    call.by(&neighbour).is_dropped()?;

    let open = fresh(&rig).pods([pod]);
    rig.publish(&open)?;
    let guards = rig.agent.pin_dir().join("guards");
    rig.node()
        .namespace
        .run(&format!("bpftool map freeze pinned {}", guards.display()))?;
    rig.cluster().apply(&limited(&open, &list(LAN)))?;
    Call::node_port(&rig, &open).comes_to_be_refused()?;
    ensure!(
        rig.agent.list_port(open.node_port)?.len() == 4,
        "the port is left to the host"
    );
    Ok(())
}
