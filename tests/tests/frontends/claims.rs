//! Who gets an address and port that two want, and how the other hears of it.

use anyhow::{Result, ensure};
use nodeport_lab::{
    network::{BALANCED, UPLINK},
    rig::Rig,
    *,
};

use crate::support::*;

/// One story, since a control plane takes seconds to start.
#[test]
fn a_claim_that_loses_is_told() -> Result<()> {
    let rig = Rig::new(Mode::Xdp, LabOptions::default())?;
    rig.announce()?;
    rig.agent.start(&[Agent::SERVE_ALL])?;
    the_winner_of_an_address_is_stable(&rig)?;
    the_nodes_own_ports_stay_its_own(&rig)
}

fn the_winner_of_an_address_is_stable(rig: &Rig) -> Result<()> {
    let (address, pods) = (BALANCED.host(1), Vec::from_iter(rig.pods()));
    let claim = |pod| fresh(rig).own_port(443).pods([pod]);
    let (older, newer) = (
        claim(pods[0]).external_ips(address),
        claim(pods[1]).external_ips(address),
    );
    let call = Call::at(rig, address, 443);
    rig.cluster().apply(&older)?;
    rig.cluster().apply(&newer)?;
    let message = event(rig, &newer, "NodePortContested")?;
    ensure!(
        message.contains(":443") && message.contains(&older.name),
        "{message}"
    );
    call.reaches(pods[0])?;
    rig.wait_for_findings(&["contested-port"])?;
    rig.ask("audit")?
        .expect(1, &[&call.target(Family::V4).to_string(), &newer.name])?;
    rig.agent.restart(&[Agent::SERVE_ALL])?;
    call.reaches(pods[0])?;

    let balanced = claim(pods[2]).load_balancer(address);
    for (service, successor) in [(&balanced, 2), (&balanced, 0), (&older, 1)] {
        match successor {
            2 => rig.cluster().apply(service)?,
            _ => rig.cluster().delete(service)?,
        }
        call.reaches(pods[successor])?;
    }
    rig.wait_for_findings(&[]).map(drop)
}

fn the_nodes_own_ports_stay_its_own(rig: &Rig) -> Result<()> {
    const KUBELET: u16 = 10_250;
    let (node, pod) = (rig.node(), rig.remote_pod());
    let at_node = |port| Call::at(rig, node.addresses, port);
    let thief = |port| fresh(rig).own_port(port).pods([pod]);
    let (ssh, later) = (
        thief(2222).external_ips(node.addresses),
        thief(5432).load_balancer(node.addresses),
    );
    let _ssh = node.serve(ssh.own_port)?;
    let others = [
        thief(KUBELET).external_ips(node.addresses),
        thief(22).load_balancer(node.addresses),
        thief(Rig::LOCAL_PORT).external_ips(node.addresses),
    ];
    for service in others.iter().chain([&ssh, &later]) {
        rig.cluster().apply(service)?;
    }
    at_node(later.own_port).reaches(pod)?;
    let _later = node.serve(later.own_port)?;
    for caller in [&rig.client, node, rig.local_pod()] {
        at_node(ssh.own_port).by(caller).reaches(node)?;
        at_node(later.own_port).by(caller).reaches(node)?;
        at_node(Rig::LOCAL_PORT)
            .by(caller)
            .reaches(rig.local_pod())?;
        // Nothing listens there just now, as during a restart.
        at_node(KUBELET).by(caller).comes_to_be_refused()?;
        at_node(22).by(caller).comes_to_be_refused()?;
    }
    let message = event(rig, &ssh, "NodePortHostSocket")?;
    ensure!(
        message.contains(&format!("pid {}", std::process::id())),
        "{message}"
    );
    event(rig, &others[0], "NodePortReserved")?;
    ensure!(
        rig.agent
            .findings("host-socket")?
            .concat()
            .contains(":2222")
    );
    let target = at_node(ssh.own_port).target(Family::V4);
    rig.ask(&format!("explain {target}"))?
        .expect(1, &["listens on the port"])
}

#[test]
fn an_address_that_only_a_route_gives_is_the_load_balancers_but_for_node_ports() -> Result<()> {
    let (rig, address) = (serving_all(Setup::tc())?, BALANCED.host(1));
    let (node, pod) = (rig.node(), rig.remote_pod());
    for ip in address.both() {
        (node.namespace).ip(&format!("route add local {ip} dev {UPLINK}"))?;
    }
    Call::at(&rig, address, Rig::LOCAL_PORT).reaches(rig.local_pod())?;
    let _ssh = node.serve(22)?;
    for port in [Rig::LOCAL_PORT, 22] {
        let service = fresh(&rig).own_port(port).load_balancer(address);
        rig.cluster().apply(&service.pods([pod]))?;
    }
    Call::at(&rig, address, 22).reaches(pod)?;
    Call::at(&rig, node.addresses, 22).reaches(node)?;
    Call::at(&rig, address, Rig::LOCAL_PORT).reaches(rig.local_pod())?;

    rig.wait_for_findings(&["host-socket"])?;
    let found = rig.agent.findings("host-socket")?;
    let is_of_node_port = |message: &String| message.contains("the node port of");
    ensure!(found.iter().all(is_of_node_port), "{found:?}");
    let flows = rig.ask(&format!("flows --port {} -o json", Rig::LOCAL_PORT))?;
    ensure!(flows.json()[0]["frontend"] == "node-port", "{flows:?}");
    Ok(())
}
