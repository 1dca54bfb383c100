//! What the packet path needs of the place where it runs.

pub mod skb;
pub mod socket;
pub mod tc;
pub mod view;
pub mod xdp;

use core::ffi::c_void;

use nodeport_common::{Family, Side};

use self::skb::Skb;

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
    /// As `DROP`, with no second opinion.
    const DISCARD: i32 = Self::DROP;

    fn context(self) -> *mut c_void;
    /// `None` at XDP, which runs before there is one.
    fn skb(self) -> Option<Skb>;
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

    /// With any further buffers.
    #[inline(always)]
    fn whole_length(self) -> u32 {
        self.frame_length()
    }

    /// The frame's bytes at a constant offset. BPF allows unaligned access to them.
    #[inline(always)]
    fn place<T>(self, offset: u32) -> Option<*mut T> {
        let (start, end) = self.bounds();
        let position = start + offset as usize;
        (position + size_of::<T>() <= end).then_some(position as *mut T)
    }

    /// `T` must be an integer, or an array of them.
    #[inline(always)]
    fn read<T: Copy>(self, offset: u32) -> Option<T> {
        // SAFETY: the bytes are within the frame.
        self.place(offset).map(|place| unsafe { *place })
    }

    #[inline(always)]
    fn is_addressed_to(self, mac: &[u16; 3]) -> bool {
        Self::LINK_HEADER == 0
            || self.read::<[u16; 3]>(0).is_some_and(|target| {
                (target[0] ^ mac[0]) | (target[1] ^ mac[1]) | (target[2] ^ mac[2]) == 0
            })
    }
}

#[inline(always)]
fn family_of_ethertype(ethertype: u16) -> Option<Family> {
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
use context_field;
