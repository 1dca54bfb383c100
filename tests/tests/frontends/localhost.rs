//! Node ports at the loopback addresses.

use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::{Result, ensure};
use nodeport_lab::{
    rig::Rig,
    wire::{Packet, Tap},
    *,
};

use crate::support::*;

const LOCALHOST: Addresses = Addresses {
    v4: Ipv4Addr::LOCALHOST,
    v6: Ipv6Addr::LOCALHOST,
};

cases!([tc, strict, stack, #[ignore = "cargo xtask test --long"] beside_iptables = Setup::iptables(), beside_nftables = Setup::nftables()]: the_node_alone_has_localhost);

fn the_node_alone_has_localhost(setup: Setup) -> Result<()> {
    const HOST_NETWORK_PORT: u16 = 9090;
    let rig = serving_all(setup)?;
    let node = rig.node();
    let call = |port| Call::at(&rig, LOCALHOST, port).by(node);
    let _server = node.serve(HOST_NETWORK_PORT)?;
    let (own, empty) = (
        fresh(&rig)
            .endpoints([node.endpoint()])
            .target_port(HOST_NETWORK_PORT),
        fresh(&rig),
    );
    rig.publish(&own)?;
    rig.publish(&empty)?;
    let backends: [(u16, &Host); 3] = [
        (Rig::LOCAL_PORT, rig.local_pod()),
        (Rig::REMOTE_PORT, rig.remote_pod()),
        (own.node_port, node),
    ];
    // Behind that firewall the last, and a refusal, meet a limit that docs/compatibility.md lists.
    for &(port, backend) in &backends[..if setup.is_strict { 2 } else { 3 }] {
        call(port).reaches(backend)?;
        call(port).open()?;
    }
    if !setup.is_strict {
        call(empty.node_port).comes_to_be_refused()?;
    }
    if setup.kube_proxy.is_some() {
        return Ok(());
    }
    let routes_localnet = node
        .namespace
        .run("cat /proc/sys/net/ipv4/conf/all/route_localnet")?;
    ensure!(routes_localnet.trim() == "0");
    a_neighbour_gets_nowhere(&rig)?;

    let server = Server::start(&node.namespace, LOCALHOST, Rig::REMOTE_PORT)?;
    call(Rig::REMOTE_PORT).reaches(node)?;
    drop(server);
    rig.agent
        .restart(&[setup.flags, &["--serve=localhost"]].concat())?;
    call(Rig::LOCAL_PORT).reaches(rig.local_pod())?;
    Call::at(&rig, node.addresses, Rig::LOCAL_PORT).comes_to_be_refused()?;
    rig.agent.restart(setup.flags)?;
    call(Rig::LOCAL_PORT).comes_to_be_refused()
}

fn a_neighbour_gets_nowhere(rig: &Rig) -> Result<()> {
    let pod = rig.local_pod();
    let taps = [
        (Tap::facing(rig, rig.node())?, &rig.client),
        (Tap::on_pod(rig, &rig.node().pods[1])?, &rig.node().pods[1]),
    ];
    for (tap, sender) in taps {
        for family in Family::ALL {
            let before = pod.server.arrivals();
            for address in [LOCALHOST, rig.node().addresses] {
                let source = sender.addresses.socket(family, fresh_source_port());
                tap.send(
                    &Packet::new(
                        Protocol::Udp,
                        source,
                        address.socket(family, Rig::LOCAL_PORT),
                    )
                    .carrying(b"?"),
                )?;
            }
            eventually("only the second datagram arrives", || {
                ensure!(pod.server.arrivals() > before);
                Ok(())
            })?;
            let flows = serde_json::to_string(
                &rig.agent
                    .flows()?
                    .into_iter()
                    .filter(|flow| flow["frontend"] == "localhost")
                    .collect::<Vec<_>>(),
            )?;
            ensure!(
                pod.server.arrivals() == before + 1
                    && !flows.contains(&sender.addresses.of(family).to_string()),
                "{flows}"
            );
        }
    }
    Ok(())
}
