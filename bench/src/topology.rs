//! The addresses around a node, which are the same for every contender.

use nodeport_lab::{Addresses, Subnet};

use crate::frame::{Mac, Step};

pub const NODE_MAC: Mac = [2, 0, 0, 0, 0, 1];
pub const WIRE_MAC: Mac = [2, 0, 0, 0, 0, 2];
/// The node's number in each of its subnets.
pub const NODE: u8 = 1;
pub const GATEWAY: u8 = 2;
pub const LOCAL_PODS: Subnet = Subnet::new([10, 244, 1], [0xfd00, 0x244, 1]);
pub const REMOTE_PODS: Subnet = Subnet::new([10, 244, 2], [0xfd00, 0x244, 2]);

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
            Self::LocalPods => Target::LocalBackends.pods().into(),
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

impl Target {
    pub fn pods(self) -> [Addresses; 10] {
        let (subnet, first) = match self {
            Self::LocalBackends => (LOCAL_PODS, 10),
            Self::RemoteBackends | Self::BackendsDirectly => (REMOTE_PODS, 10),
            Self::OtherPods => (REMOTE_PODS, 100),
        };
        std::array::from_fn(|index| subnet.host(first + index as u8))
    }

    pub fn node_port(self) -> Option<u16> {
        match self {
            Self::RemoteBackends => Some(30080),
            Self::LocalBackends => Some(30081),
            Self::OtherPods | Self::BackendsDirectly => None,
        }
    }

    pub fn side(self) -> Side {
        match self {
            Self::LocalBackends => Side::LocalPods,
            Self::RemoteBackends | Self::OtherPods | Self::BackendsDirectly => Side::OtherNodes,
        }
    }

    /// The side that sends a step's packets, and the side that receives them.
    pub fn path(self, step: Step) -> [Side; 2] {
        match step {
            Step::Open | Step::Request => [Side::Clients, self.side()],
            Step::Accept | Step::Reply => [self.side(), Side::Clients],
        }
    }
}
