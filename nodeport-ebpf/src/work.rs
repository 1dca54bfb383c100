//! The state of one packet. It lives in a per-CPU map: the BPF stack is too small for it, and the
//! verifier does not follow values through map memory, which keeps its work small too.

use core::ops::{Deref, DerefMut};

use nodeport_common::*;

use crate::{
    hop::{Gateway, RouteQuery},
    maps::{SCRATCH, Values},
    plain::Headers,
    tables::Table,
};

#[repr(C)]
pub struct Packet {
    pub tuple: Tuple,
    /// The words of the IPv4 header, added up.
    pub header_sum: u64,
    /// From the network header on.
    pub length: u32,
    /// The same, of each packet that an offloaded one becomes on the wire.
    pub wire_length: u32,
    pub transport_offset: u32,
    /// For SCTP both are the verification tag.
    pub sequence: u32,
    pub acknowledgement: u32,
    /// The first word of the network header, which has the traffic class.
    pub first_word: u32,
    /// The word that has the TTL or hop limit.
    pub hop_word: u32,
    pub hops_left: u8,
    pub kind: PacketKind,
    pub signal: Signal,
    /// IPv4 options or IPv6 extension headers, which a router may have to act on.
    pub has_options: bool,
    pub fragment_id: u32,
    /// A later fragment whose first crossed the stack.
    pub follows_detour: bool,
    /// Only of UDP.
    pub lacks_checksum: bool,
    /// Of an ICMP error: who sent it, and where the quoted headers start.
    pub reporter: Address,
    pub quoted_network_offset: u32,
    pub quoted_transport_offset: u32,
}

impl Packet {
    /// Whether it may start a flow. Only a SYN does for TCP, so older connections are left alone.
    #[inline(always)]
    pub fn opens_flow(&self) -> bool {
        matches!(self.kind, PacketKind::Whole | PacketKind::FirstFragment)
            && (self.is_udp() || matches!(self.signal, Signal::Open))
    }

    #[inline(always)]
    pub fn is_udp(&self) -> bool {
        matches!(self.tuple.protocol, Protocol::UDP)
    }

    #[inline(always)]
    pub fn is_ipv4(&self) -> bool {
        matches!(self.tuple.family, Family::IPv4)
    }
}

#[repr(C)]
pub struct Scratch {
    pub packet: Packet,
    /// When `now` was read.
    pub jiffies: u64,
    pub now: Tick,
    pub arrival: u32,
    pub network: Network,
    pub reason: Reason,

    /// Copies of the packet's flow entry and of the other direction's, and where they came from.
    pub table: Table,
    pub twin_table: Table,
    pub flow: Flow,
    pub twin: Flow,
    pub twin_key: Tuple,

    pub headers: Headers,
    pub service: ServiceKey,
    pub frontend: Frontend,
    pub backend: Endpoint,
    pub interface: Interface,
    pub query: RouteQuery,
    pub gateway: Gateway,
    pub buffer: [u32; 10],
    pub event: TraceEvent,
}

/// What to do with the packet.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Decision {
    Pass,
    Drop,
    /// Translate it by `flow`.
    Forward,
}

/// This CPU's scratch. It is a pointer rather than a reference because callees share it.
#[derive(Clone, Copy)]
pub struct Work(*mut Scratch);

impl Work {
    #[inline(always)]
    pub fn of_this_cpu() -> Option<Self> {
        SCRATCH.pointer(&0).map(Self)
    }

    /// For a program that the agent runs, which a packet can interrupt before Linux 6.3.
    #[inline(always)]
    pub fn apart_from_packets() -> Option<Self> {
        SCRATCH.pointer(&1).map(Self)
    }

    #[inline(always)]
    pub fn pass(mut self, reason: Reason) -> Decision {
        self.reason = reason;
        Decision::Pass
    }

    #[inline(always)]
    pub fn drop(mut self, reason: Reason) -> Decision {
        self.reason = reason;
        Decision::Drop
    }
}

impl Deref for Work {
    type Target = Scratch;

    #[inline(always)]
    fn deref(&self) -> &Scratch {
        // SAFETY: the value is this CPU's own, and its users do not interrupt one another.
        unsafe { &*self.0 }
    }
}

impl DerefMut for Work {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Scratch {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.0 }
    }
}
