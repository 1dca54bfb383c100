//! The host's network: reading it, deciding what it means for the programs, and hooking its devices.

mod attacher;
mod changes;
pub mod clsact;
pub(crate) mod conntrack;
pub(crate) mod firewall;
pub(crate) mod flows;
pub mod follower;
pub(crate) mod forwarding;
mod grants;
pub mod hooks;
pub mod ipsec;
pub(crate) mod kube_proxy;
mod links;
pub(crate) mod nat_table;
mod neighbours;
pub mod netlink;
pub(crate) mod nft;
pub(crate) mod node;
mod offload;
pub mod options;
pub(crate) mod path;
pub mod plan;
pub(crate) mod raw_netlink;
pub(crate) mod route;
mod routes;
pub mod snapshot;
pub(crate) mod sockets;
mod sources;
pub(crate) mod traffic_control;
pub(crate) mod xdp_drivers;

use std::net::IpAddr;

/// As in a packet's header.
pub(crate) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
