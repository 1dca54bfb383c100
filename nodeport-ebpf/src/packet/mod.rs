//! Reading packets.

pub mod checksum;
pub mod fragment;
pub mod glance;
pub mod interest;
pub mod outer;
pub mod parse;

use nodeport_common::{Family, Outcome, PacketKind, Protocol, Signal};

use crate::scratch::Packet;

impl Packet {
    /// Whether it may start a flow. Only a SYN does for TCP, so older connections are left alone.
    #[inline(always)]
    pub fn opens_flow(&self) -> bool {
        self.has_transport_header() && (self.is_udp() || matches!(self.signal, Signal::Open))
    }

    /// Its own, that is: an ICMP error only quotes one.
    #[inline(always)]
    pub fn has_transport_header(&self) -> bool {
        matches!(self.kind, PacketKind::Whole | PacketKind::FirstFragment)
    }

    #[inline(always)]
    pub fn has_valid_header(&self) -> bool {
        checksum::fold(self.header_sum) == 0xffff
    }

    #[inline(always)]
    pub fn lacks_checksum(&self) -> bool {
        self.is_udp() && self.checksum == 0
    }

    /// Read from memory each time, so that the verifier checks what follows once for all lengths.
    #[inline(always)]
    pub fn is_tunnelled(&self) -> bool {
        // SAFETY: it is a reference.
        unsafe { core::ptr::from_ref(&self.outer_length).read_volatile() != 0 }
    }

    #[inline(always)]
    pub fn is_icmp_error(&self) -> bool {
        matches!(self.kind, PacketKind::IcmpError)
    }

    /// What it says, as the first thing to come back from a backend.
    #[inline(always)]
    pub fn outcome(&self) -> Outcome {
        match (self.kind, self.signal) {
            (PacketKind::IcmpError, _) => self.icmp_outcome,
            (_, Signal::Reset) => Outcome::Refused,
            _ => Outcome::Answered,
        }
    }

    #[inline(always)]
    pub fn has_payload(&self) -> bool {
        self.length > self.headers_length
    }

    #[inline(always)]
    pub fn is_tcp(&self) -> bool {
        matches!(self.tuple.protocol, Protocol::TCP)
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
