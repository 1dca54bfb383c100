//! The host route: the programs choose a flow's backend, and netfilter translates it.

use crate::{Address, Endpoint, Protocol, RECHECK_PERIOD, Tick, Ticks, Timeouts, Tuple, WirePort};

/// The bit of `skb->mark` for which kube-proxy's rules accept a packet and masquerade it.
pub const MASQUERADE_MARK: u32 = 0x4000;
/// Entries of `nat_use`.
pub const NAT_CELLS: u32 = 1 << NAT_CELLS_LOG2;
const NAT_CELLS_LOG2: u32 = 13;

stored! {
    /// What TC leaves in `skb->priority` for the nftables table: a [`Treatment`], then the ids of a
    /// backend's address and port. No id is zero.
    #[repr(transparent)]
    pub struct Tag(pub u32);

    /// A flow on the host route, stored under the tuple that its client sends. Conntrack has its
    /// translation, so the loss of this record harms no connection.
    #[repr(C)]
    pub struct HostFlow {
        /// The port is zero for a refused flow.
        pub backend: Endpoint,
        pub tag: Tag,
        pub slot: u32,
        /// The Service revision that last vouched for the backend.
        pub revision: u32,
        pub created: Tick,
        /// The last packet, to within a recheck period.
        pub seen: Tick,
        /// The devices that each direction comes in by, or one of the values of no device.
        pub request_arrival: u32,
        pub reply_arrival: u32,
        pub client_finished: bool,
        pub backend_finished: bool,
        /// The client is a pod of this node.
        pub internal: bool,
        /// Its backend is gone, and the agent has yet to remove conntrack's entry.
        pub superseded: bool,
    }

    /// Written by the agent as it sweeps. A cell of `nat_use` holds the last epoch in which the
    /// programs' own NAT had a flow to one of its backends.
    #[derive(Default)]
    #[repr(C)]
    pub struct NatEpochs {
        pub current: u32,
        /// The cells of earlier epochs have no such flow.
        pub oldest_in_use: u32,
    }
}

/// Nothing has come yet.
pub const NO_DEVICE: u32 = u32::MAX;
/// Nothing but a reset or an ICMP error has.
pub const ONLY_REFUSALS: u32 = u32::MAX - 1;
/// The client has had an answer that passed no hook, as across a bridge.
pub const UNSEEN_DEVICE: u32 = u32::MAX - 2;

/// What becomes of a flow's source.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Treatment {
    /// As kube-proxy leaves it under the Local policy.
    Unmarked = 1 << 30,
    /// It has kube-proxy's mark while the host's rules see it, and then keeps its address.
    Kept = 2 << 30,
    Masqueraded = 3 << 30,
}

impl Tag {
    pub const TREATMENT_BITS: u32 = 3 << 30;
    /// The treatments that have the mark share this bit.
    pub const MARK_BIT: u32 = Treatment::Kept as u32;
    pub const ADDRESS_BITS: u32 = !(Self::TREATMENT_BITS | Self::PORT_BITS);
    pub const PORT_BITS: u32 = (1 << 12) - 1;

    pub const REFUSE: Self = Self(Treatment::Unmarked as u32);
    /// A packet of a direct flow, which no rule may masquerade as it crosses the stack.
    pub const DETOUR: Self = Self(Treatment::Kept as u32);

    /// `address_ids` and `port_ids` hold the ids in their places.
    pub const fn of_ids(address_id: u32, port_id: u32) -> Self {
        Self(address_id | port_id)
    }

    pub const fn with(self, treatment: Treatment) -> Self {
        Self(self.0 | treatment as u32)
    }

    pub const fn could_be(priority: u32) -> bool {
        priority & Self::TREATMENT_BITS != 0
    }
}

impl HostFlow {
    pub const fn is_refused(&self) -> bool {
        self.backend.port.0 == 0
    }

    pub const fn is_answered(&self) -> bool {
        !matches!(self.reply_arrival, NO_DEVICE | ONLY_REFUSALS)
    }

    pub const fn is_closed(&self) -> bool {
        self.client_finished && self.backend_finished
    }

    pub const fn is_expired(&self, key: &Tuple, timeouts: &Timeouts, now: Tick) -> bool {
        let allowed = match key.protocol {
            Protocol::UDP if !self.is_answered() => timeouts.udp_unconfirmed,
            Protocol::UDP => timeouts.udp_established,
            _ if self.is_closed() => timeouts.closed,
            _ if !self.is_answered() && !self.internal => timeouts.opening,
            _ if self.client_finished || self.backend_finished => timeouts.half_closed,
            _ => timeouts.established,
        };
        !now.is_within(Ticks(allowed.0 + RECHECK_PERIOD.0), self.seen)
    }
}

/// A backend's index in `nat_use`. Like its interest bit, it hashes the address's last word only.
pub const fn nat_cell(address: &Address, port: WirePort) -> u32 {
    let packed = (address.0[3] as u64) << 16 | port.0 as u64;
    (packed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - NAT_CELLS_LOG2)) as u32
}

/// A node port's index in the same array, and in `host_use`.
pub const fn port_cell(node_port: WirePort) -> u32 {
    nat_cell(&Address::from_ipv4_word(0), node_port)
}
