//! What the host's network means for the programs: which devices get which hooks, and what goes
//! into the network maps. Pure.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use ipnet::IpNet;
use nodeport_common::*;

use super::{
    node::Node,
    options::{AddressChoice, Forward, Mode, NetworkOptions},
    snapshot::{Device, Framing, Kind, Snapshot},
    sources, xdp_drivers,
};

/// kube-proxy's IPVS mode puts every ClusterIP on this device.
const IPVS_DEVICE: &str = "kube-ipvs0";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Point {
    // In the order of attachment: replies must be translated before requests are.
    Egress,
    Ingress,
    Xdp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Hook {
    pub point: Point,
    pub device: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub hooks: BTreeSet<Hook>,
    /// `runs_our_xdp` and `host_route_only` are false throughout: they depend on what is on the host's hooks.
    pub interfaces: HashMap<u32, Interface>,
    pub addresses: HashMap<Address, HostAddress>,
    pub prefixes: HashMap<PrefixKey, PrefixKind>,
    pub sources: HashMap<PrefixKey, Address>,
    /// Why no flow takes the direct route, if none does.
    pub stack_only: Option<&'static str>,
    pub has_ipsec: bool,
    pub uplinks: BTreeSet<u32>,
    /// The Ethernet device that has each address, for clients that bind to it.
    pub address_devices: HashMap<Address, u32>,
    /// The NICs that `--mode auto` leaves to TC, and what XDP would gain and cost there.
    pub spared_from_xdp: Vec<(String, String)>,
}

struct Planner<'a> {
    snapshot: &'a Snapshot,
    options: &'a NetworkOptions,
    node: &'a Node,
    uplinks: BTreeSet<u32>,
}

pub fn plan(snapshot: &Snapshot, options: &NetworkOptions, node: &Node) -> Plan {
    let planner = Planner {
        snapshot,
        options,
        node,
        uplinks: uplinks(snapshot, options, node),
    };
    let devices = || snapshot.devices.iter();
    let hooks = |device: &Device| {
        let index = device.index;
        planner.points(device).into_iter().map(move |point| Hook {
            point,
            device: index,
        })
    };
    let sources = sources::by_destination(snapshot, &node.addresses).into_iter();
    let pods = planner
        .pod_cidrs()
        .iter()
        .map(|&cidr| (prefix_key(SCOPE_PODS, cidr), PrefixKind::Pods));
    let has_ipsec = !snapshot.ipsec_policies.is_empty();
    Plan {
        hooks: devices().flat_map(hooks).collect(),
        interfaces: devices()
            .map(|device| (device.index, planner.interface(device)))
            .collect(),
        addresses: planner.addresses(),
        prefixes: pods
            .chain(planner.encrypted_destinations())
            .chain(planner.local_routes())
            .collect(),
        sources: sources
            .map(|((device, net), source)| (prefix_key(device, net), source.into()))
            .collect(),
        stack_only: match options.forward {
            Forward::Stack => Some("--forward stack"),
            _ if has_ipsec => Some("the host has IPsec policies"),
            _ => snapshot
                .routes_by_mark
                .then_some("the host routes by firewall mark"),
        },
        has_ipsec,
        address_devices: planner.address_devices(),
        spared_from_xdp: devices()
            .filter_map(|device| planner.spared_from_xdp(device))
            .collect(),
        uplinks: planner.uplinks,
    }
}

pub(crate) fn prefix_key(scope: u32, net: IpNet) -> PrefixKey {
    let host_bits = net.max_prefix_len() - net.prefix_len();
    PrefixKey::new(scope, &net.network().into(), 128 - u32::from(host_bits))
}

fn uplinks(snapshot: &Snapshot, options: &NetworkOptions, node: &Node) -> BTreeSet<u32> {
    if !options.uplinks.is_empty() {
        let named = snapshot
            .devices
            .iter()
            .filter(|device| options.uplinks.contains(&device.name));
        return named.map(|device| device.index).collect();
    }
    default_uplinks(snapshot, node)
}

fn default_uplinks(snapshot: &Snapshot, node: &Node) -> BTreeSet<u32> {
    let node_addresses = snapshot
        .addresses
        .iter()
        .filter(|address| node.addresses.contains(&address.net.addr()));
    let with_default_route = snapshot
        .default_routes()
        .into_iter()
        .map(|route| route.device);
    with_default_route
        .chain(node_addresses.map(|address| address.device))
        .collect()
}

impl Planner<'_> {
    fn pod_cidrs(&self) -> &[IpNet] {
        if self.options.pod_cidrs.is_empty() {
            &self.node.pod_cidrs
        } else {
            &self.options.pod_cidrs
        }
    }

    fn master(&self, device: &Device) -> Option<&Device> {
        self.snapshot
            .device(device.master?)
            .filter(|master| master.kind != Kind::Vrf)
    }

    fn points(&self, device: &Device) -> Vec<Point> {
        match self.master(device).map(|master| master.kind) {
            _ if device.framing == Framing::Unsupported => vec![],
            // br_netfilter runs before the bridge's own ingress. Egress would see merely bridged frames.
            Some(Kind::Bridge) => vec![Point::Ingress],
            // The master of a bond or a team sees all that its members carry.
            Some(_) => vec![],
            None if device.lacks_egress_hook => vec![Point::Ingress],
            None if self.wants_xdp(device, self.options.mode) => {
                vec![Point::Egress, Point::Ingress, Point::Xdp]
            }
            None => vec![Point::Egress, Point::Ingress],
        }
    }

    fn spared_from_xdp(&self, device: &Device) -> Option<(String, String)> {
        let is_spared = self.options.mode == Mode::Auto
            && self.master(device).is_none()
            && self.wants_xdp(device, Mode::Xdp)
            && !self.wants_xdp(device, Mode::Auto);
        let driver = device
            .driver
            .as_deref()
            .filter(|driver| is_spared && !xdp_drivers::is_quiet(driver))?;
        Some((device.name.clone(), xdp_drivers::trade_off(driver)))
    }

    fn wants_xdp(&self, device: &Device, mode: Mode) -> bool {
        // Attaching and detaching can each reset the link, and so cost it its address and routes.
        let is_chosen = self.snapshot.chosen_for_xdp.contains(&device.index);
        let is_uplink = is_chosen || self.uplinks.contains(&device.index);
        let is_quiet = device.kind == Kind::Hardware
            && device.driver.as_deref().is_none_or(xdp_drivers::is_quiet);
        let is_possible =
            is_uplink && device.framing == Framing::Ethernet && device.kind != Kind::Loopback;
        // A NIC strips VLAN tags before XDP can see them. On veth, a redirect loses the sender's
        // unfinished checksum.
        let carries_vlans = || {
            self.snapshot
                .devices
                .iter()
                .any(|upper| upper.parent == Some(device.index))
        };
        match mode {
            Mode::Auto => is_possible && (is_chosen || is_quiet) && !carries_vlans(),
            Mode::Xdp => is_possible,
            Mode::Tc => false,
        }
    }

    fn interface(&self, device: &Device) -> Interface {
        let routed = self
            .master(device)
            .filter(|master| master.kind == Kind::Bridge)
            .unwrap_or(device);
        let is_named_for_pods = |device: &Device| {
            let prefixes = &self.options.pod_interfaces;
            prefixes
                .iter()
                .any(|prefix| !prefix.is_empty() && device.name.starts_with(prefix))
        };
        let is_named = is_named_for_pods(device) || is_named_for_pods(routed);
        let faces_workloads = is_named || self.faces_workloads(routed);
        // A pod taken for an outside client would escape NetworkPolicy, and some network plugins
        // ignore the Node's podCIDRs.
        let must_guess =
            self.options.pod_cidrs.is_empty() && self.options.pod_interfaces.is_empty();
        Interface {
            routed_ifindex: routed.index,
            host_mac: [0, 2, 4].map(|at| u16::from_ne_bytes([routed.mac[at], routed.mac[at + 1]])),
            has_link_header: device.framing == Framing::Ethernet,
            runs_our_xdp: false,
            faces_workloads,
            faces_pods: is_named || (must_guess && faces_workloads),
            host_route_only: false,
            is_ip_tunnel: device.is_ip_tunnel,
        }
    }

    /// A pipe with a subnet of its own is a link to a network, as in a node that is itself a container.
    fn faces_workloads(&self, device: &Device) -> bool {
        let has_subnet = || {
            let mut addresses = self.snapshot.addresses_of(device.index);
            addresses.any(|address| {
                address.is_usable_source && address.net.prefix_len() < address.net.max_prefix_len()
            })
        };
        let has_only_pipes = || {
            let mut ports = self
                .snapshot
                .devices
                .iter()
                .filter(|port| port.master == Some(device.index));
            ports.all(|port| port.kind == Kind::Pipe)
        };
        let is_uplink = || {
            self.uplinks.contains(&device.index)
                || default_uplinks(self.snapshot, self.node).contains(&device.index)
        };
        match device.kind {
            Kind::Pipe => !has_subnet() && !is_uplink(),
            Kind::Bridge => has_only_pipes() && !is_uplink(),
            _ => false,
        }
    }

    fn addresses(&self) -> HashMap<Address, HostAddress> {
        let choices = &self.options.nodeport_addresses;
        let primaries =
            Family::ALL.map(|family| sources::primary(self.snapshot, &self.node.addresses, family));
        let is_chosen = |ip: IpAddr| {
            choices.is_empty()
                || choices.iter().any(|choice| match choice {
                    AddressChoice::Primary => primaries.contains(&Some(ip)),
                    AddressChoice::Within(net) => net.contains(&ip),
                })
        };
        let mut addresses = HashMap::new();
        for address in &self.snapshot.addresses {
            let ip = address.net.addr();
            let is_reachable =
                !ip.is_loopback() && !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
            let is_cluster_ip = self
                .snapshot
                .device(address.device)
                .is_some_and(|device| device.name == IPVS_DEVICE);
            let entry = addresses.entry(ip.into()).or_insert(HostAddress {
                serves_node_ports: false,
            });
            entry.serves_node_ports |= is_reachable && !is_cluster_ip && is_chosen(ip);
        }
        addresses
    }

    fn local_routes(&self) -> impl Iterator<Item = (PrefixKey, PrefixKind)> {
        let choices = &self.options.nodeport_addresses;
        let chosen_part = move |&route: &IpNet| {
            let within = choices.iter().filter_map(move |choice| match *choice {
                AddressChoice::Within(net) if net.contains(&route) => Some(route),
                AddressChoice::Within(net) if route.contains(&net) => Some(net),
                _ => None,
            });
            within.chain(choices.is_empty().then_some(route))
        };
        let served = self.snapshot.local_routes.iter().flat_map(chosen_part);
        served
            .filter(|net| !net.addr().is_loopback())
            .map(|net| (prefix_key(SCOPE_LOCAL, net), PrefixKind::Local))
    }

    fn address_devices(&self) -> HashMap<Address, u32> {
        let is_fit = |device: &Device| {
            device.framing == Framing::Ethernet
                && device.kind != Kind::Loopback
                && self.points(device).contains(&Point::Egress)
        };
        let addresses = self.snapshot.addresses.iter().rev();
        let on_fit =
            addresses.filter(|address| self.snapshot.device(address.device).is_some_and(is_fit));
        on_fit
            .map(|address| (address.net.addr().into(), address.device))
            .collect()
    }

    /// Where policies apply to packets from this host's own addresses, which translated ones have.
    fn encrypted_destinations(&self) -> impl Iterator<Item = (PrefixKey, PrefixKind)> {
        let policies = &self.snapshot.ipsec_policies;
        let own = || {
            self.snapshot
                .addresses
                .iter()
                .map(|address| address.net.addr())
        };
        policies
            .iter()
            .filter(move |policy| own().any(|ip| policy.source.contains(&ip)))
            .map(|policy| {
                let is_always = policies.iter().any(|other| {
                    other.is_unconditional && other.destination.contains(&policy.destination)
                });
                let kind = if is_always {
                    PrefixKind::AlwaysEncrypted
                } else {
                    PrefixKind::Encrypted
                };
                (prefix_key(SCOPE_IPSEC, policy.destination), kind)
            })
    }
}
