//! The ways in which kube-proxy gets a node's traffic back.

use std::{io::Read, net::UdpSocket, thread, time::Duration};

use anyhow::{Result, ensure};
use nodeport_lab::{ledger::Ledger, *};

use crate::setup::start;

const FLAGS: &[&str] = &["--stale-after", "3s"];

/// Each node has one kind of kube-proxy, and one mode of ours.
#[test]
fn no_flow_fails_as_bypass_staleness_and_uninstall_hand_over_to_kube_proxy() -> Result<()> {
    let lab = Lab::start(LabOptions::default())?;
    let server = &lab.control_plane()?.server;
    let services: Vec<_> = (lab.nodes.iter())
        .map(|node| Service::new(node.name(), lab.fresh_node_port()).pods(&node.pods[..1]))
        .collect();
    for service in &services {
        lab.cluster().apply(service)?;
    }
    let kinds = [
        (Mode::Xdp, ProxyMode::Iptables),
        (Mode::Tc, ProxyMode::Nftables),
    ];
    let mut proxies = Vec::new();
    for (node, (_, proxy)) in lab.nodes.iter().zip(kinds) {
        lab.fabric.device(node.name()).face_xdp()?;
        proxies.push(KubeProxy::start(
            &node.namespace,
            &server.kubeconfig,
            proxy,
        )?);
    }
    for (node, (mode, _)) in lab.nodes.iter().zip(kinds) {
        let agent = lab.agent_for(node, mode);
        agent.start(FLAGS)?;
        Ledger::of_services(&services)?.ensure_held_by(&agent)?;
        let to_each = services.iter().zip(&lab.nodes);
        let targets = to_each.flat_map(|(service, home)| {
            Target::all(&lab.client, node, service.node_port, &home.pods[..1])
        });
        hand_over(&agent, &targets.map(Target::movable).collect::<Vec<_>>())?;
    }
    Ok(())
}

fn hand_over(agent: &Agent, targets: &[Target]) -> Result<()> {
    let run = |words: &[&str]| agent.command(words)?.read().map(drop);
    let load = || Load::on(targets.to_vec());
    let our_flows =
        || -> Result<u64> { Ok(agent.list()?.iter().map(|row| row.counters.flows).sum()) };
    let we_forward = |load: &Load| {
        load.round()?;
        let before = our_flows()?;
        load.round()?;
        anyhow::Ok(our_flows()? > before)
    };

    load().survives(|ours| {
        ensure!(we_forward(ours)?);
        run(&["bypass", "on"])?;
        ensure!(!we_forward(ours)?);
        // These are kube-proxy's, and must outlive the bypass.
        load().only_held_flows().survives(|_| {
            run(&["bypass", "off"])?;
            ensure!(we_forward(ours)?);
            Ok(())
        })?;

        agent.kill();
        eventually("the programs notice", || {
            ensure!(agent.status()?["stale"] == true);
            Ok(())
        })?;
        ensure!(!we_forward(ours)?);
        agent.start(&["--stale-after", "never"])?;
        ensure!(we_forward(ours)?);
        Ok(())
    })?;

    load().only_new_flows().survives(|load| {
        agent.stop()?;
        ensure!(we_forward(load)?);
        run(&["uninstall"])
    })
}

#[test]
fn uninstall_waits_for_the_reply_to_a_datagram() -> Result<()> {
    const SLOW_PORT: u16 = 9000;
    let rig = start(Mode::Tc, &[])?;
    let path = rig.paths(&[Protocol::Udp])[2].port(rig.fresh_node_port());
    let service = Service::new("slow", path.target.port()).target_port(SLOW_PORT);
    rig.publish(&service.pods([path.pod]))?;
    let address = path.pod.addresses.socket(path.family, SLOW_PORT);
    let backend = path.pod.namespace.enter(|| Ok(UdpSocket::bind(address)?))?;
    backend.set_read_timeout(Some(wait::PATIENCE))?;
    rig.agent.stop()?;

    let client = path.dial().connect()?;
    client.socket().send(b"?")?;
    let (_, peer) = backend.recv_from(&mut [0])?;
    let mut uninstall = rig.agent.command(&["uninstall", "--drain", "10s"])?;
    thread::scope(|scope| {
        let uninstall = scope.spawn(|| uninstall.read());
        eventually("it has begun to drain", || {
            ensure!(rig.agent.status()?["bypass"] == true);
            Ok(())
        })?;
        // Time enough for it to finish, if it did not wait.
        thread::sleep(Duration::from_secs(1));
        backend.send_to(b"!", peer)?;
        ensure!(client.socket().read(&mut [0])? == 1);
        uninstall.join().expect("it reports its errors").map(drop)
    })
}
