//! The addresses around a node, which are the same for every contender.

use std::net::{Ipv4Addr, Ipv6Addr};

use nodeport_lab::{Addresses, Subnet, wire::Mac};

use super::frame::Step;

pub const NODE_MAC: Mac = [2, 0, 0, 0, 0, 1];
pub const WIRE_MAC: Mac = [2, 0, 0, 0, 0, 2];
/// The node's number in each of its subnets.
pub const NODE: u8 = 1;
pub const GATEWAY: u8 = 2;
pub const LOCAL_PODS: Subnet = Subnet::new([10, 244, 1], [0xfd00, 0x244, 1]);
const REMOTE_PODS: Subnet = Subnet::new([10, 244, 2], [0xfd00, 0x244, 2]);
pub const REMOTE_POD_CIDRS: [&str; 2] = ["10.128.0.0/9", "fd00:244::/32"];
const NUMBERED_PODS: Subnet = Subnet::new([10, 128, 0], [0xfd00, 0x244, 3]);
pub const PODS_PER_SERVICE: u32 = 10;

/// What is behind one of the node's devices.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Clients,
    OtherNodes,
    LocalPods,
}

impl Side {
    pub const ALL: [Self; 3] = [Self::Clients, Self::OtherNodes, Self::LocalPods];

    pub fn subnet(self) -> Subnet {
        match self {
            Self::Clients => Subnet::new([192, 0, 2], [0x2001, 0xdb8, 0]),
            Self::OtherNodes => Subnet::new([198, 51, 100], [0x2001, 0xdb8, 1]),
            Self::LocalPods => LOCAL_PODS,
        }
    }

    pub fn node_addresses(self) -> Addresses {
        self.subnet().host(NODE)
    }

    pub fn neighbours(self) -> Vec<Addresses> {
        match self {
            Self::Clients | Self::OtherNodes => vec![self.subnet().host(GATEWAY)],
            Self::LocalPods => Target::LocalBackends.frontend().pods().collect(),
        }
    }
}

/// Where clients' packets end up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    RemoteBackends,
    LocalBackends,
    /// Remote pods of no Service: the node only routes.
    OtherPods,
    /// The remote backends, addressed directly: the node only routes, but cannot tell at a glance.
    BackendsDirectly,
}

/// What the wires need to know of a node.
#[derive(Clone, Copy)]
pub struct Layout {
    /// In the order of [`Side::ALL`].
    pub ends: [NodeEnd; 3],
    pub remote: Frontend,
    pub local: Frontend,
    pub clients: Clients,
}

/// Which addresses the clients have.
#[derive(Clone, Copy)]
pub enum Clients {
    Anywhere,
    In(Subnet),
    /// The IPv4 ones are those of [`spaced`] from this one.
    Spaced(Ipv4Addr),
}

pub const SPACED_ADDRESSES: u32 = 10_000;

/// Far enough apart that no two make one range.
pub fn spaced(first: Ipv4Addr, number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(first.to_bits() + 4 * (number % SPACED_ADDRESSES))
}

/// The node, as one side sees it.
#[derive(Clone, Copy)]
pub struct NodeEnd {
    pub mac: Mac,
    pub addresses: Addresses,
}

impl Layout {
    pub fn routed() -> Self {
        Self {
            ends: Side::ALL.map(|side| NodeEnd {
                mac: NODE_MAC,
                addresses: side.node_addresses(),
            }),
            remote: Frontend::remote(REMOTE_PODS.host(10)),
            local: Frontend::local(LOCAL_PODS.host(10)),
            clients: Clients::Anywhere,
        }
    }

    pub fn frontend(&self, target: Target) -> Frontend {
        let Self { remote, local, .. } = *self;
        match target {
            Target::RemoteBackends => remote,
            Target::LocalBackends => local,
            Target::OtherPods => Frontend {
                node_port: None,
                first_pod: after(remote.first_pod, 90),
                ..remote
            },
            Target::BackendsDirectly => Frontend {
                node_port: None,
                ..remote
            },
        }
    }
}

pub fn spell(mac: Mac) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

impl Target {
    /// On the routed network.
    pub fn frontend(self) -> Frontend {
        Layout::routed().frontend(self)
    }

    pub fn side(self) -> Side {
        match self {
            Self::LocalBackends => Side::LocalPods,
            Self::RemoteBackends | Self::OtherPods | Self::BackendsDirectly => Side::OtherNodes,
        }
    }

    /// The side that sends a step's packets, and the side that receives them.
    pub fn path(self, step: Step) -> [Side; 2] {
        match step.is_from_client() {
            true => [Side::Clients, self.side()],
            false => [self.side(), Side::Clients],
        }
    }
}

/// Pods with consecutive addresses, and the node port that leads to them.
#[derive(Clone, Copy)]
pub struct Frontend {
    pub node_port: Option<u16>,
    /// Where that port is dialled, if not at the node's own addresses.
    pub addresses: Option<Addresses>,
    first_pod: Addresses,
    pod_count: u32,
}

impl Frontend {
    /// Above the ports that kube-proxy and the agent listen on.
    pub const FIRST_PORT: u16 = 12_000;

    fn new(node_port: u16, first_pod: Addresses) -> Self {
        Self {
            node_port: Some(node_port),
            addresses: None,
            first_pod,
            pod_count: PODS_PER_SERVICE,
        }
    }

    pub fn remote(first_pod: Addresses) -> Self {
        Self::new(30_080, first_pod)
    }

    pub fn local(first_pod: Addresses) -> Self {
        Self::new(30_081, first_pod)
    }

    /// One of many, each with remote pods of its own.
    pub fn numbered(number: u16) -> Self {
        Self::new(
            Self::FIRST_PORT + number,
            after(NUMBERED_PODS.host(1), u32::from(number) * PODS_PER_SERVICE),
        )
    }

    /// The same pods, by another way in.
    pub fn at(self, addresses: Option<Addresses>, port: u16) -> Self {
        Self {
            node_port: Some(port),
            addresses,
            ..self
        }
    }

    pub fn of_one_pod(self) -> Self {
        Self {
            pod_count: 1,
            ..self
        }
    }

    /// The same, with one pod gone and another come.
    pub fn rolled(self) -> Self {
        Self {
            first_pod: self.pod(1),
            ..self
        }
    }

    pub fn pod(self, index: u32) -> Addresses {
        after(self.first_pod, index % self.pod_count)
    }

    pub fn pods(self) -> impl Iterator<Item = Addresses> {
        (0..self.pod_count).map(move |index| self.pod(index))
    }
}

fn after(first: Addresses, count: u32) -> Addresses {
    Addresses {
        v4: Ipv4Addr::from_bits(first.v4.to_bits() + count),
        v6: Ipv6Addr::from_bits(first.v6.to_bits() + u128::from(count)),
    }
}
