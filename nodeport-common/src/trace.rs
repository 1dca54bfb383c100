//! The records of the `trace` ring buffer.

use crate::{Direction, Reason, Route, Tuple};

stored! {
    #[repr(u8)]
    pub enum Verdict {
        /// Left unchanged.
        Passed,
        Dropped,
        /// Translated, and left to go on its way.
        Translated,
        /// Translated, and sent to a device.
        Redirected,
    }

    #[repr(u8)]
    pub enum PacketKind {
        Whole,
        FirstFragment,
        LaterFragment,
        /// Its tuple is that of an answer to the packet that it quotes.
        IcmpError,
    }

    /// What a packet means for its flow. SCTP's chunks map onto TCP's flags.
    #[repr(u8)]
    pub enum Signal {
        Data,
        Open,
        Answer,
        Finish,
        Reset,
    }

    /// `to`, `route` and `direction` hold only for a packet that was translated.
    #[repr(C)]
    pub struct TraceEvent {
        pub tuple: Tuple,
        pub to: Tuple,
        pub monotonic_nanos: u64,
        pub ifindex: u32,
        /// The device that it was redirected to.
        pub next_ifindex: u32,
        pub length: u32,
        pub by_xdp: bool,
        pub verdict: Verdict,
        pub reason: Reason,
        pub route: Route,
        pub direction: Direction,
        pub kind: PacketKind,
        pub signal: Signal,
        pub reserved: [u8; 5],
    }
}
