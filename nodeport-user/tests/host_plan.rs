//! What a host's devices, addresses and routes mean for the hooks and the network maps.

use std::net::IpAddr;

use nodeport::{
    host::{
        ipsec::Policy,
        options::{Mode, NetworkOptions},
        plan::{Plan, Point, plan},
        snapshot::{Device, DeviceAddress, Framing, Kind, MAIN_TABLE, Route, Snapshot},
    },
    services::objects::Node,
};
use nodeport_common::{Address, PrefixKind};

const ETH0: u32 = 2;

fn device(index: u32, kind: Kind, master: Option<u32>) -> Device {
    Device {
        index,
        name: format!("dev{index}"),
        kind,
        mac: [2, 0, 0, 0, 0, index as u8],
        master,
        ..Device::default()
    }
}

fn address(device: u32, net: &str) -> DeviceAddress {
    DeviceAddress {
        device,
        net: net.parse().unwrap(),
        is_usable_source: true,
    }
}

fn route(device: u32, destination: &str, gateway: Option<&str>, source: Option<&str>) -> Route {
    Route {
        table: MAIN_TABLE,
        destination: destination.parse().unwrap(),
        device,
        gateway: gateway.map(ip),
        source: source.map(ip),
        metric: 0,
    }
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// One NIC with the default route, and these devices.
fn host(others: impl IntoIterator<Item = Device>) -> Snapshot {
    Snapshot {
        devices: [device(ETH0, Kind::Hardware, None)]
            .into_iter()
            .chain(others)
            .collect(),
        addresses: vec![address(ETH0, "192.0.2.10/24")],
        routes: vec![route(ETH0, "0.0.0.0/0", Some("192.0.2.1"), None)],
        ..Snapshot::default()
    }
}

fn plan_for(snapshot: &Snapshot, mode: Mode) -> Plan {
    let options = NetworkOptions {
        mode,
        ..NetworkOptions::default()
    };
    plan(snapshot, &options, &Node::default())
}

fn points(plan: &Plan, device: u32) -> Vec<Point> {
    plan.hooks
        .iter()
        .filter(|hook| hook.device == device)
        .map(|hook| hook.point)
        .collect()
}

#[test]
fn stacked_devices_see_each_packet_once() {
    let snapshot = host([
        device(3, Kind::Bridge, None),
        device(4, Kind::Pipe, Some(3)),
        device(5, Kind::Other, None),
        device(6, Kind::Hardware, Some(5)),
        device(7, Kind::Vrf, None),
        device(8, Kind::Hardware, Some(7)),
        Device {
            framing: Framing::Unsupported,
            ..device(9, Kind::Other, None)
        },
    ]);
    let plan = plan_for(&snapshot, Mode::Tc);
    let both = [Point::Egress, Point::Ingress];
    assert_eq!(points(&plan, 4), [Point::Ingress], "a bridge port");
    assert_eq!(plan.interfaces[&4].host_mac, plan.interfaces[&3].host_mac);
    assert_eq!(points(&plan, 5), both, "a bond");
    assert_eq!(points(&plan, 6), [], "its member");
    assert_eq!(points(&plan, 8), both, "a device in a VRF");
    assert_eq!(points(&plan, 9), [], "an unknown link layer");
}

#[test]
fn auto_mode_puts_xdp_only_on_a_nic_without_vlans() {
    let has_xdp =
        |snapshot: &Snapshot, mode| points(&plan_for(snapshot, mode), ETH0).contains(&Point::Xdp);
    let nic = host([device(3, Kind::Hardware, None)]);
    assert!(has_xdp(&nic, Mode::Auto) && !has_xdp(&nic, Mode::Tc));
    assert!(
        !points(&plan_for(&nic, Mode::Xdp), 3).contains(&Point::Xdp),
        "not an uplink"
    );

    let with_vlan = host([Device {
        parent: Some(ETH0),
        ..device(3, Kind::Vlan, None)
    }]);
    let mut veth = host([]);
    veth.devices[0].kind = Kind::Pipe;
    for snapshot in [with_vlan, veth] {
        assert!(!has_xdp(&snapshot, Mode::Auto) && has_xdp(&snapshot, Mode::Xdp));
    }
}

#[test]
fn a_nic_keeps_xdp_while_it_has_no_route() {
    let mut snapshot = host([]);
    snapshot.routes.clear();
    assert!(!points(&plan_for(&snapshot, Mode::Auto), ETH0).contains(&Point::Xdp));
    snapshot.chosen_for_xdp.insert(ETH0);
    assert!(points(&plan_for(&snapshot, Mode::Auto), ETH0).contains(&Point::Xdp));
}

#[test]
fn a_bare_veth_is_taken_for_a_pod_unless_a_flag_says_what_pods_are() {
    let mut snapshot = host([device(3, Kind::Pipe, None), device(4, Kind::Pipe, None)]);
    snapshot.addresses.push(address(4, "198.51.100.1/24"));
    let pod_cidrs = vec!["10.244.1.0/24".parse().unwrap()];
    let node = Node {
        pod_cidrs: pod_cidrs.clone(),
        ..Node::default()
    };
    let facing_pods = |options| {
        let plan = plan(&snapshot, &options, &node);
        [ETH0, 3, 4].map(|index| plan.interfaces[&index].faces_pods)
    };
    assert_eq!(facing_pods(NetworkOptions::default()), [false, true, false]);
    let told = NetworkOptions {
        pod_cidrs,
        ..NetworkOptions::default()
    };
    assert_eq!(facing_pods(told), [false; 3]);
}

#[test]
fn routes_with_the_usual_source_take_no_room() {
    let mut snapshot = host([]);
    let odd = route(ETH0, "10.0.0.0/24", None, Some("198.51.100.10"));
    snapshot.routes.push(odd);
    let needed = plan_for(&snapshot, Mode::Tc).sources;
    let usual = |subnet| {
        route(
            ETH0,
            &format!("10.1.{subnet}.0/24"),
            Some("192.0.2.1"),
            None,
        )
    };
    snapshot.routes.extend((0..=255).map(usual));
    assert_eq!(plan_for(&snapshot, Mode::Tc).sources, needed);
}

#[test]
fn the_source_is_the_one_that_the_route_would_use() {
    let mut snapshot = host([device(3, Kind::Other, None), device(4, Kind::Pipe, None)]);
    snapshot
        .addresses
        .extend([address(ETH0, "198.51.100.10/24"), address(3, "10.1.0.0/32")]);
    snapshot.routes.extend([
        route(ETH0, "10.2.0.0/16", Some("198.51.100.1"), None),
        route(ETH0, "10.2.3.0/24", Some("192.0.2.1"), None),
        route(3, "10.3.0.0/24", Some("10.3.0.0"), None),
        route(3, "10.4.0.0/24", None, Some("192.0.2.10")),
    ]);
    let plan = plan_for(&snapshot, Mode::Tc);
    let source = |device: u32, backend: &str| {
        let bits = |address: Address| {
            address
                .0
                .iter()
                .fold(0, |bits, &word| bits << 32 | u128::from(u32::from_be(word)))
        };
        let covering = plan.sources.iter().filter(|(key, _)| {
            key.data.scope == device
                && (bits(key.data.address) ^ bits(ip(backend).into())).leading_zeros() + 32
                    >= key.length
        });
        covering.max_by_key(|(key, _)| key.length).unwrap().1.ip()
    };
    assert_eq!(
        source(ETH0, "203.0.113.1"),
        ip("192.0.2.10"),
        "the default route"
    );
    assert_eq!(
        source(ETH0, "10.2.0.5"),
        ip("198.51.100.10"),
        "the gateway's subnet"
    );
    assert_eq!(
        source(ETH0, "10.2.3.5"),
        ip("192.0.2.10"),
        "a route inside that one"
    );
    assert_eq!(
        source(3, "10.3.0.5"),
        ip("10.1.0.0"),
        "an overlay's own address"
    );
    assert_eq!(
        source(3, "10.4.0.5"),
        ip("192.0.2.10"),
        "the route's own choice"
    );
    assert_eq!(
        source(4, "10.1.0.5"),
        ip("192.0.2.10"),
        "a device with no address"
    );
}

#[test]
fn only_policies_that_can_match_the_hosts_packets_mark_a_destination() {
    let policy = |source: &str, destination: &str| Policy {
        source: source.parse().unwrap(),
        destination: destination.parse().unwrap(),
        is_unconditional: source == "0.0.0.0/0",
    };
    for (policy, expected) in [
        (
            policy("0.0.0.0/0", "10.2.0.0/16"),
            Some(PrefixKind::AlwaysEncrypted),
        ),
        (
            policy("192.0.2.10/32", "10.2.0.0/16"),
            Some(PrefixKind::Encrypted),
        ),
        (policy("10.1.0.0/16", "10.2.0.0/16"), None),
    ] {
        let plan = plan_for(
            &Snapshot {
                ipsec_policies: vec![policy],
                ..host([])
            },
            Mode::Tc,
        );
        assert!(plan.stack_only.is_some());
        assert_eq!(plan.prefixes.into_values().next(), expected);
    }
}
