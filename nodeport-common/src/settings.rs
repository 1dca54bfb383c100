//! Single-value maps. Each has one writer, so that no update overwrites another's.

use crate::{Tick, Ticks};

stored! {
    /// Idle time allowed in each state.
    #[repr(C)]
    pub struct Timeouts {
        pub opening: Ticks,
        pub established: Ticks,
        pub half_closed: Ticks,
        pub closed: Ticks,
        pub udp_unconfirmed: Ticks,
        pub udp_established: Ticks,
    }

    /// Written by the agent.
    #[repr(C)]
    pub struct Settings {
        pub timeouts: Timeouts,
        pub heartbeat: Tick,
        /// Without a heartbeat for this long, new flows are left to the host. Zero is never.
        pub stale_after: Ticks,
        /// Tells this node's stamps on packets from those of other network namespaces.
        pub stamp_secret: u32,
        pub masquerade_always: bool,
        /// These two are for the next agent.
        pub has_been_ready: bool,
        pub is_beside_kube_proxy: bool,
        pub fails_over: bool,
    }

    /// Written by `nodeport trace`.
    #[repr(C)]
    pub struct Tracing {
        /// The tracer's last sign of life; events stop a lease after it.
        pub renewed: Tick,
        /// Zero for every port.
        pub node_port: u16,
        pub enabled: bool,
        /// Only packets that have a reason.
        pub only_exceptions: bool,
    }
}

pub const TRACE_LEASE: Ticks = Ticks::from_secs(2);

impl Settings {
    pub const fn is_stale(&self, now: Tick) -> bool {
        self.stale_after.0 != 0 && !now.is_within(self.stale_after, self.heartbeat)
    }
}

impl Timeouts {
    /// The kernel's own, for flows that are not ours to time.
    pub const NETFILTER: Self = Self {
        opening: Ticks::from_secs(120),
        established: Ticks::from_secs(5 * 86_400),
        half_closed: Ticks::from_secs(3_600),
        closed: Ticks::from_secs(120),
        udp_unconfirmed: Ticks::from_secs(30),
        udp_established: Ticks::from_secs(120),
    };
}
