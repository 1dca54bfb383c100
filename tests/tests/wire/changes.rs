//! Addresses, devices, neighbours and routes that change under a running dataplane.

use std::fs;

use anyhow::{Context, Result, ensure};
use nodeport_lab::{
    Access, Connection, Outcome, PodNetwork, Protocol, Service, Subnet, cases, eventually,
    fresh_source_port,
    link::Device,
    network::UPLINK,
    rig::{Path, Rig},
    setup::{BOTH, FLOATING, Setup},
    wire::{Packet, Tap},
};

cases!([tc, xdp, stack]: udp_flows_go_on_when_the_address_that_backends_see_changes);
cases!([tc, xdp]:
    an_address_is_served_for_as_long_as_the_node_has_it,
    new_devices_are_served,
    the_first_packet_waits_for_an_unknown_neighbour,
    live_flows_follow_a_new_mac,
    live_flows_follow_a_new_route,
);

fn an_address_is_served_for_as_long_as_the_node_has_it(setup: Setup) -> Result<()> {
    let rig = setup.start()?;
    rig.add_address(FLOATING)?;
    rig.each(BOTH, |path| path.at(FLOATING).carry(10_000))?;

    // The address moves to the other node, while packets for it still come by way of this one.
    let [node, other] = &rig.nodes;
    let cidrs = [
        format!("{}/32", FLOATING.v4),
        format!("{}/128", FLOATING.v6),
    ];
    rig.fabric.route(cidrs.clone(), node.addresses)?;
    node.namespace.sysctl("ipv4/conf/all/send_redirects", "0")?;
    for cidr in &cidrs {
        node.namespace
            .ip(&format!("address del {cidr} dev {UPLINK}"))?;
    }
    other.namespace.device("lo").add_addresses(cidrs.clone())?;
    node.namespace.route(cidrs, other.addresses)?;
    rig.each(BOTH, |path| {
        eventually("the other node refuses", || {
            let outcome = path.at(FLOATING).dial().briefly().ask()?;
            ensure!(outcome == Outcome::Refused, "{outcome:?}");
            Ok(())
        })
    })
}

fn new_devices_are_served(setup: Setup) -> Result<()> {
    let rig = setup.start()?;
    let node = rig.node();
    let pinned = || {
        Ok::<_, anyhow::Error>(
            fs::read_dir(rig.sandbox.outside(rig.agent.pin_dir().join("links")))?.count(),
        )
    };
    let before = pinned()?;
    let (client, addresses) = rig.add_client(Access::SecondNic)?;
    let pod = node.add_pod()?;
    let port = rig.fresh_node_port();
    rig.publish(&Service::new("new", port).pods([&pod]))?;
    rig.each(BOTH, |path| {
        let to_new_pod = Path {
            pod: &pod,
            ..path.port(port)
        };
        for path in [path.by(&client).at(addresses), path.by(&pod), to_new_pod] {
            path.wait()?;
            path.carry(10_000)?;
        }
        Ok(())
    })?;

    // Before TCX the hooks are filters, which have no pins and go with their device.
    ensure!(pinned()? > before || nodeport_lab::tools::kernel_version()? < (6, 6));
    node.namespace
        .ip(&format!("link del eth2\nlink del {}", pod.veth))?;
    eventually("their hooks are gone", || {
        ensure!(pinned()? == before);
        Ok(())
    })?;
    rig.each(BOTH, |path| path.carry(10_000))
}

fn the_first_packet_waits_for_an_unknown_neighbour(setup: Setup) -> Result<()> {
    let rig = setup.share()?;
    let tap = Tap::on_client(&rig)?;
    rig.each(BOTH, |path| {
        // A flow that knows the neighbour must not lend it to the next.
        let _earlier = path.open()?;
        rig.forget_neighbours()?;
        let sent = Packet::opening(path, fresh_source_port());
        tap.send(&sent)?;
        tap.find("the answer to the only packet", |frame| {
            Packet::parse(frame).filter(|reply| {
                (reply.source, reply.destination) == (sent.destination, sent.source)
            })
        })?;
        Ok(())
    })
}

fn open_all(rig: &Rig) -> Result<Vec<(Path<'_>, Connection)>> {
    let paths = rig.paths(BOTH).into_iter();
    paths.map(|path| Ok((path, path.open()?))).collect()
}

fn all_go_on(flows: &mut [(Path, Connection)]) -> Result<()> {
    for (path, connection) in flows {
        match path.protocol {
            Protocol::Tcp => path.ask(connection)?,
            Protocol::Udp => eventually(&format!("{path} goes on"), || {
                connection.ask_briefly()?.answer()
            })?,
        };
    }
    Ok(())
}

fn live_flows_follow_a_new_mac(setup: Setup) -> Result<()> {
    let rig = setup.start()?;
    let node = rig.node();
    let neighbours = [
        rig.nodes[1].namespace.device(UPLINK),
        rig.fabric.device("lan"),
        node.pods[0].namespace.device(UPLINK),
    ];
    let mut flows = open_all(&rig)?;
    for round in 0..2 {
        for (number, device) in neighbours.into_iter().enumerate() {
            change_mac(device, 10 * round + number, true)?;
        }
        all_go_on(&mut flows).with_context(|| format!("after change {round}"))?;
        // Later changes are the programs' alone to notice.
        rig.agent.kill();
    }

    // Unannounced, a change is found only by the kernel's probes, which redirects must not starve.
    for family in ["ipv4", "ipv6"] {
        for (timer, value) in [
            ("base_reachable_time_ms", "200"),
            ("delay_first_probe_time", "0"),
            ("retrans_time_ms", "100"),
        ] {
            node.namespace
                .sysctl(&format!("{family}/neigh/{UPLINK}/{timer}"), value)?;
        }
    }
    node.namespace
        .ip(&format!("neighbour flush dev {UPLINK}"))?;
    let mut flows = open_all(&rig)?;
    // Finding it takes a few packets, and TCP doubles the time between them.
    for (_, connection) in &flows {
        connection.set_timeout(nodeport_lab::wait::PATIENCE)?;
    }
    change_mac(neighbours[0], 20, false)?;
    all_go_on(&mut flows).context("after a silent change")
}

fn change_mac(device: Device, number: usize, is_announced: bool) -> Result<()> {
    let (namespace, name) = (device.namespace, device.name);
    let announce = if is_announced { "1" } else { "0" };
    namespace.sysctl(&format!("ipv4/conf/{name}/arp_notify"), announce)?;
    namespace.sysctl(&format!("ipv6/conf/{name}/ndisc_notify"), announce)?;
    device.set(&format!("address 02:00:00:00:aa:{number:02}"))
}

fn live_flows_follow_a_new_route(setup: Setup) -> Result<()> {
    let rig = setup.on(PodNetwork::SecondNic).start()?;
    let [node, other] = &rig.nodes;
    let mut flows = open_all(&rig)?;
    other.namespace.nft(
        "table netdev cut { chain wire { type filter hook ingress device eth1 priority 0; th dport 8080 meta l4proto { tcp, udp } drop; }; }",
    )?;
    node.namespace
        .route(other.pod_subnet.cidrs(), other.addresses)?;
    all_go_on(&mut flows)?;
    rig.each(BOTH, |path| path.carry(10_000))
}

fn udp_flows_go_on_when_the_address_that_backends_see_changes(setup: Setup) -> Result<()> {
    // Like the backend's in their first bits, which is how netfilter's masquerade chooses for IPv6.
    const LINK: Subnet = Subnet::new([100, 90, 0], [0xfd00, 0x244, 0x90]);
    let rig = setup.start()?;
    for (node, host) in rig.nodes.iter().zip(1..) {
        node.namespace
            .device(UPLINK)
            .add_addresses(LINK.host_cidrs(host))?;
    }
    let node = &rig.node().namespace;
    let paths = rig.paths(&[Protocol::Udp]).into_iter();
    for (path, cidr) in paths.filter(|path| !path.is_local).zip(LINK.host_cidrs(1)) {
        let [old, gateway, backend, usual] = [
            LINK.host(1),
            LINK.host(2),
            path.pod.addresses,
            rig.node().addresses,
        ]
        .map(|addresses| addresses.of(path.family));
        node.ip(&format!("route add {backend} via {gateway} src {old}"))?;
        let mut flow = eventually("new flows get the address", || {
            let mut flow = path.open_from(fresh_source_port())?;
            ensure!(path.ask(&mut flow)?.peer.ip() == old);
            Ok(flow)
        })?;
        node.ip(&format!(
            "route delete {backend}\naddress delete {cidr} dev {UPLINK}"
        ))?;
        rig.nodes[1]
            .namespace
            .ip(&format!("neighbour flush dev {UPLINK}"))?;
        eventually("the flow goes on", || {
            ensure!(flow.ask_briefly()?.answer()?.peer.ip() == usual);
            Ok(())
        })?;
    }
    Ok(())
}
