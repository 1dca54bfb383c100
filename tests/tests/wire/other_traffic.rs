//! Traffic and programs that are not ours.

use anyhow::{Result, ensure};
use nodeport_common::Reason;
use nodeport_lab::{
    Family, Protocol, cases, fresh_source_port, link,
    network::UPLINK,
    rig::Rig,
    setup::{BOTH, Setup},
    wire::{Packet, Program, Tap},
};

cases!([tc, xdp]:
    the_next_tc_filter_sees_other_traffic_unchanged,
    malformed_frames_are_never_rewritten,
    transit_to_the_same_port_number_is_not_captured,
);
cases!([xdp]: another_owners_xdp_program_stays);

/// Receives a copy of every frame that passes our hook at the ingress of node-a's uplink.
fn mirror_of_uplink(rig: &Rig) -> Result<Tap> {
    let node = &rig.node().namespace;
    let observer = rig.sandbox.namespace("observer")?;
    let (near, far) = (node.device("mirror"), observer.device(UPLINK));
    link::veth(near, far)?;
    node.run(&format!("tc qdisc replace dev {UPLINK} clsact"))?;
    node.run(&format!(
        "tc filter add dev {UPLINK} ingress pref 100 u32 match u32 0 0 action mirred egress mirror dev mirror"
    ))?;
    let (tap, sender) = (Tap::open(far, near)?, Tap::open(near, far)?);
    // The kernel starts a new link's queue a moment after its carrier.
    nodeport_lab::eventually("the mirror is up", || {
        ensure!(node.run("ip link show mirror")?.contains("state UP"));
        sender.send_frame(&sender.frame(&[0; 46]))
    })?;
    Ok(tap)
}

fn passes_unchanged(sender: &Tap, receiver: &Tap, frame: &[u8]) -> Result<()> {
    sender.send_frame(frame)?;
    receiver.find(&format!("{frame:02x?}"), |seen| {
        (seen == frame).then_some(())
    })
}

fn the_next_tc_filter_sees_other_traffic_unchanged(setup: Setup) -> Result<()> {
    let rig = setup.prepare()?;
    let mirror = mirror_of_uplink(&rig)?;
    rig.agent.start(&[])?;
    let node = rig.node();
    let outside = Tap::facing(&rig, node)?;
    let inside = Tap::open(
        node.namespace.device(UPLINK),
        rig.fabric.device(node.name()),
    )?;
    rig.each(BOTH, |path| {
        let _live = path.open()?;
        let frame = |packet: Packet| {
            Ok::<_, anyhow::Error>(outside.frame(&packet.carrying(b"other").bytes()))
        };
        let ours = frame(Packet::opening(path, fresh_source_port()))?;
        let (mut for_another_mac, mut not_ip) = (ours.clone(), ours.clone());
        for_another_mac[5] ^= 1;
        not_ip[12..14].copy_from_slice(&[0x88, 0xb5]);
        let from_node_port = Packet::new(
            path.protocol,
            path.target,
            path.caller
                .addresses
                .socket(path.family, fresh_source_port()),
        );
        let mut frames = vec![
            for_another_mac,
            not_ip,
            frame(Packet::opening(path.port(30_003), fresh_source_port()))?,
            frame(Packet::opening(
                path.at(node.pods[1].addresses),
                fresh_source_port(),
            ))?,
            frame(Packet::opening(path.directly(), fresh_source_port()))?,
        ];
        if path.protocol == Protocol::Tcp {
            frames.push(frame(Packet::opening(path, fresh_source_port()).later())?);
        }
        for frame in &frames {
            passes_unchanged(&outside, &mirror, frame)?;
        }
        for packet in [
            from_node_port,
            Packet::opening(path.by(node).directly(), fresh_source_port()),
        ] {
            passes_unchanged(&inside, &outside, &inside.frame(&packet.bytes()))?;
        }

        // The mirror comes after our hook, and sees node port traffic as it would under kube-proxy.
        outside.send(&Packet::opening(path, fresh_source_port()).carrying(b"ours"))?;
        ensure!(mirror.find_payload(b"ours")?.0.destination == path.target);
        Ok(())
    })
}

fn malformed_frames_are_never_rewritten(setup: Setup) -> Result<()> {
    // The mirror's filter reads one word after the link header.
    const SHORTEST: usize = 18;
    const IPV4_CHECKSUM: usize = 24;
    let rig = setup.share()?;
    let (mirror, outside) = (mirror_of_uplink(&rig)?, Tap::facing(&rig, rig.node())?);
    rig.each(BOTH, |path| {
        let mut connection = path.open()?;
        for packet in [
            Packet::opening(path, fresh_source_port()),
            Packet::within(path, &connection)?,
        ] {
            let mut frame = outside.frame(&packet.carrying(b"cut short").bytes());
            for length in SHORTEST..frame.len() {
                passes_unchanged(&outside, &mirror, &frame[..length])?;
            }
            if path.family == Family::V4 {
                frame[IPV4_CHECKSUM] ^= 1;
                rig.counting(Reason::Malformed, 1, || {
                    passes_unchanged(&outside, &mirror, &frame)
                })?;
            }
        }
        path.ask(&mut connection).map(drop)
    })?;
    // Before Linux 6.6 the qdisc holds our hooks too, which the rig's next case needs.
    rig.node()
        .namespace
        .run(&format!("tc filter del dev {UPLINK} ingress pref 100"))
        .map(drop)
}

fn transit_to_the_same_port_number_is_not_captured(setup: Setup) -> Result<()> {
    let rig = setup.share()?;
    let bystander = &rig.node().pods[1];
    let _servers = [
        bystander.serve(Rig::LOCAL_PORT)?,
        bystander.serve(Rig::REMOTE_PORT)?,
    ];
    rig.each(BOTH, |path| {
        path.open()?;
        let mut connection = path.at(bystander.addresses).dial().connect()?;
        let answer = connection.ask()?.answer()?;
        ensure!(answer.pod == bystander.name(), "{answer}");
        ensure!(answer.peer == connection.local_address()?, "{answer}");
        Ok(())
    })
}

fn another_owners_xdp_program_stays(setup: Setup) -> Result<()> {
    let rig = setup.prepare()?;
    let node = &rig.node().namespace;
    let pin = Program::xdp_that_passes()?.pin(&rig.sandbox, "theirs")?;
    node.device(UPLINK)
        .set(&format!("xdpdrv pinned {}", pin.display()))?;
    let attached = || -> Result<serde_json::Value> {
        let links: serde_json::Value =
            serde_json::from_str(&node.run(&format!("ip -j link show {UPLINK}"))?)?;
        Ok(links[0]["xdp"]["prog"]["id"].clone())
    };
    let theirs = attached()?;
    ensure!(theirs.is_number());

    rig.agent.start(&[])?;
    rig.each(BOTH, |path| path.carry(100_000))?;
    ensure!(attached()? == theirs, "replaced at the start");
    ensure!(rig.agent.log()?.contains("another XDP program"));
    rig.agent.stop()?;
    ensure!(
        rig.agent
            .command(&["uninstall"])?
            .output()?
            .status
            .success()
    );
    ensure!(attached()? == theirs, "removed by uninstall");
    Ok(())
}
