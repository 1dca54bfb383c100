//! The AWS VPC CNI: pods have addresses of the nodes' subnet, each of which belongs to one NIC.

use anyhow::Result;

use super::add_bare_veth;
use crate::{
    Addresses, Family, Host, Namespace, Node, link,
    network::{BALANCED, LAN, LAN_BRIDGE, ROUTER},
};

const MTU: u16 = 9001;
const MOST_PODS: u8 = 8;

pub(super) fn pod_addresses(node: &Node, count: u8) -> Addresses {
    LAN.host(100 + 10 * node.number + count)
}

fn nic_of(count: u8) -> &'static str {
    if count.is_multiple_of(2) {
        "eth1"
    } else {
        "eth0"
    }
}

fn second_port(node: &Node) -> String {
    format!("{}-eth1", node.name())
}

fn ip_in_each_family(node: &Node, script: impl Fn(Family) -> String) -> Result<()> {
    Family::ALL
        .into_iter()
        .zip(["-4", "-6"])
        .try_for_each(|(family, flag)| {
            script(family)
                .lines()
                .try_for_each(|line| node.namespace.run(&format!("ip {flag} {line}")).map(drop))
        })
}

fn set_mtu(fabric: &Namespace, node: &Node) -> Result<()> {
    let port = second_port(node);
    let devices = [
        fabric.device(&port),
        fabric.device(node.name()),
        node.namespace.device("eth0"),
        node.namespace.device("eth1"),
    ];
    devices
        .into_iter()
        .try_for_each(|device| device.set(&format!("mtu {MTU}")))
}

pub(super) fn add_secondary_nic(fabric: &Namespace, node: &Node) -> Result<()> {
    let (port, nic) = (second_port(node), node.namespace.device("eth1"));
    link::veth(fabric.device(&port), nic)?;
    fabric.device(&port).set(&format!("master {LAN_BRIDGE}"))?;
    fabric.device(&port).face_xdp()?;
    set_mtu(fabric, node)?;
    nic.add_addresses(LAN.host(30 + node.number).both().map(|ip| ip.to_string()))?;
    for (setting, value) in [
        ("ipv4/conf/eth0/rp_filter", "2"),
        ("ipv4/conf/all/arp_ignore", "1"),
        ("ipv4/conf/all/arp_announce", "2"),
    ] {
        node.namespace.sysctl(setting, value)?;
    }
    for nic in ["eth0", "eth1"] {
        node.namespace
            .sysctl(&format!("ipv6/conf/{nic}/proxy_ndp"), "1")?;
        node.namespace
            .sysctl(&format!("ipv6/neigh/{nic}/proxy_delay"), "0")?;
        node.namespace
            .sysctl(&format!("ipv4/neigh/{nic}/proxy_delay"), "0")?;
    }
    node.namespace.sysctl("ipv6/conf/all/proxy_ndp", "1")?;
    ip_in_each_family(node, |family| {
        format!(
            "route add {0} dev eth1 table 2
             route add default via {0} dev eth1 table 2
             rule add pref 1024 fwmark 0x80/0x80 lookup main",
            LAN.host(ROUTER).of(family)
        )
    })
}

pub(super) fn plug_in(node: &Node, pod: &Host, count: u8) -> Result<String> {
    let (name, nic) = (format!("eni{count}"), nic_of(count));
    add_bare_veth(node, pod, &name, MTU)?;
    pod.namespace
        .ip("neighbour replace 169.254.1.1 lladdr ee:ee:ee:ee:ee:ee dev eth0 nud permanent")?;
    ip_in_each_family(node, |family| {
        let own = pod.addresses.of(family);
        // The proxy stands in for the VPC, which knows each address's NIC.
        let script =
            format!("rule add pref 512 to {own} lookup main\nneighbour add proxy {own} dev {nic}");
        match nic {
            "eth0" => script,
            _ => format!("{script}\nrule add pref 1536 from {own} lookup 2"),
        }
    })?;
    Ok(name)
}

/// The VPC drops a frame whose source does not belong to the NIC that sent it. The Services' own
/// addresses belong to all.
pub(super) fn guard_sources(fabric: &Namespace, node: &Node) -> Result<()> {
    for (nic, port, own) in [
        ("eth0", node.name().to_owned(), node.addresses),
        ("eth1", second_port(node), LAN.host(30 + node.number)),
    ] {
        let pods = (1..=MOST_PODS)
            .filter(|&count| nic_of(count) == nic)
            .map(|count| pod_addresses(node, count));
        let all: Vec<_> = pods.chain([own]).collect();
        let [balanced_v4, balanced_v6] = BALANCED.cidrs();
        let [v4, v6] = Family::ALL.map(|family| {
            all.iter()
                .map(|addresses| addresses.of(family).to_string())
                .collect::<Vec<_>>()
                .join(", ")
        });
        fabric.nft(&format!(
            "table netdev vpc {{
                 chain {port} {{
                     type filter hook ingress device {port} priority 0
                     ip saddr != {{ {v4}, {balanced_v4} }} drop
                     ip6 saddr != {{ {v6}, {balanced_v6}, fe80::/10, :: }} drop
                 }}
             }}"
        ))?;
    }
    Ok(())
}

pub(super) fn rules(node: &Node, family: Family) -> String {
    let (vpc, own) = (&LAN.cidrs()[family as usize], node.addresses.of(family));
    format!(
        "*mangle
         -A PREROUTING -i eth0 -m addrtype --dst-type LOCAL --limit-iface-in -j CONNMARK --set-xmark 0x80/0x80
         -A PREROUTING -i eni+ -j CONNMARK --restore-mark --nfmask 0x80 --ctmask 0x80
         COMMIT
         *nat
         -N AWS-SNAT-CHAIN-0
         -A POSTROUTING -j AWS-SNAT-CHAIN-0
         -A AWS-SNAT-CHAIN-0 -d {vpc} -j RETURN
         -A AWS-SNAT-CHAIN-0 ! -o vlan+ -m addrtype ! --dst-type LOCAL -j SNAT --to-source {own} --random-fully
         COMMIT"
    )
}
