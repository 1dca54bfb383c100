//! What the packet path needs of the place where it runs.

use core::ffi::c_void;

use nodeport_common::{Family, Flow, Side, Verdict};

use crate::{interest::Ends, parse::Parsed, work::Work};

/// The length of an Ethernet header.
pub const ETHERNET: u32 = 14;
pub const ETHERTYPE_IPV4: u16 = 0x0800_u16.to_be();
pub const ETHERTYPE_IPV6: u16 = 0x86dd_u16.to_be();

pub trait Hook: Copy {
    const IS_XDP: bool;
    const SIDE: Side;
    const IS_EGRESS: bool = matches!(Self::SIDE, Side::Egress);
    const LINK_HEADER: u32;
    /// The return value that leaves the packet to whoever is next.
    const NEXT: i32;
    const DROP: i32;

    fn context(self) -> *mut c_void;
    /// The start and end of the bytes that can be read in place.
    fn bounds(self) -> (usize, usize);
    /// `None` for other protocols, and for tagged frames, which are the VLAN device's to handle.
    fn family(self) -> Option<Family>;
    fn frame_length(self) -> u32;
    /// The payload of each segment of an offloaded packet, or zero.
    fn segment_size(self) -> u32;
    fn ifindex(self) -> u32;
    /// The device that the packet came in by; zero for one that this host sends.
    fn arrival(self) -> u32;
    /// Parses what is not plain TCP or UDP in the linear area.
    fn parse_unusual(self, work: Work, family: Family) -> Parsed;
    /// Whether one of our hooks has already done what this one would.
    fn is_translated(self, ends: Ends) -> bool;
    /// Translates the packet and sends it on. Returns what was done, and the program's return value.
    fn forward(self, work: Work, flow: &Flow) -> (Verdict, i32);

    /// The frame's bytes at a constant offset.
    #[inline(always)]
    fn in_place<'run, T>(self, offset: u32) -> Option<&'run mut T> {
        let (start, end) = self.bounds();
        let position = start + offset as usize;
        // SAFETY: the bytes are within the frame. BPF allows unaligned access to them.
        (position + size_of::<T>() <= end).then(|| unsafe { &mut *(position as *mut T) })
    }

    #[inline(always)]
    fn is_addressed_to(self, mac: &[u16; 3]) -> bool {
        Self::LINK_HEADER == 0
            || self.in_place::<[u16; 3]>(0).is_some_and(|target| {
                (target[0] ^ mac[0]) | (target[1] ^ mac[1]) | (target[2] ^ mac[2]) == 0
            })
    }
}

#[inline(always)]
pub fn family_of_ethertype(ethertype: u16) -> Option<Family> {
    match ethertype {
        ETHERTYPE_IPV4 => Some(Family::IPv4),
        ETHERTYPE_IPV6 => Some(Family::IPv6),
        _ => None,
    }
}

/// Reads one field of a program's context. The verifier allows only whole, separate loads there.
macro_rules! context_field {
    ($context:expr, $field:ident) => {
        // SAFETY: the kernel's context is valid for the whole run.
        unsafe { (&raw const (*$context).$field).read_volatile() }
    };
}
pub(crate) use context_field;
