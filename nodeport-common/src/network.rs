//! What the agent tells the programs about the host's network.

use crate::Address;

pub const LOOPBACK_IFINDEX: u32 = 1;

stored! {
    #[repr(C)]
    pub struct Network {
        /// Changes with every route, neighbour or device that a cached hop could depend on. Never zero.
        pub generation: u32,
        /// No new flow takes the direct route.
        pub stack_only: bool,
        /// `prefixes` lists destinations of IPsec policies.
        pub has_ipsec: bool,
        /// The node itself may dial node ports at its loopback addresses.
        pub serves_localhost: bool,
        /// Nobody may at its other addresses.
        pub leaves_node_ports: bool,
    }

    #[repr(C)]
    pub struct Interface {
        /// The device that routes see: the bridge for one of its ports, otherwise this one.
        pub routed_ifindex: u32,
        /// The MAC address of frames meant for this host, as three words.
        pub host_mac: [u16; 3],
        pub has_link_header: bool,
        pub runs_our_xdp: bool,
        /// Containers or guests sit behind it, so a source must be routed through it to be believed.
        pub faces_workloads: bool,
        /// Its clients are pods of this node.
        pub faces_pods: bool,
        /// No flow that crosses it takes the direct route.
        pub host_route_only: bool,
        pub is_ip_tunnel: bool,
    }

    #[repr(C)]
    pub struct HostAddress {
        pub serves_node_ports: bool,
    }

    /// The data of a longest-prefix key.
    #[repr(C)]
    pub struct ScopedAddress {
        /// A device's index in `sources`; one of the `SCOPE_` constants in `prefixes`.
        pub scope: u32,
        pub address: Address,
    }

    /// A whole longest-prefix key, whose length counts the scope's 32 bits too.
    #[repr(C)]
    pub struct PrefixKey {
        pub length: u32,
        pub data: ScopedAddress,
    }

    #[repr(u8)]
    pub enum PrefixKind {
        Pods,
        /// The host encrypts some of what it sends there.
        Encrypted,
        /// The host encrypts all that it sends or forwards there.
        AlwaysEncrypted,
        /// The host takes these addresses for its own by a route, and they serve node ports.
        Local,
    }
}

pub const SCOPE_PODS: u32 = 0;
pub const SCOPE_IPSEC: u32 = 1;
pub const SCOPE_LOCAL: u32 = 2;

/// Set in a scope for IPv6, whose short prefixes would otherwise cover mapped IPv4 addresses.
const IPV6_SCOPE: u32 = 1 << 31;

impl PrefixKey {
    pub const fn scope(&self) -> u32 {
        self.data.scope & !IPV6_SCOPE
    }

    /// `bits` counts in the 128-bit form of the address.
    pub const fn new(scope: u32, address: &Address, bits: u32) -> Self {
        Self {
            length: u32::BITS + bits,
            data: ScopedAddress {
                scope: if address.is_mapped() {
                    scope
                } else {
                    scope | IPV6_SCOPE
                },
                address: *address,
            },
        }
    }
}
