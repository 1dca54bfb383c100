//! Reads the few fields that decide whether a plain packet needs parsing at all.

use nodeport_common::{Family, Protocol, Signal};

use super::{
    interest::Ends,
    parse::{IPV4_FRAGMENT_BITS, PLAIN_IPV4, tcp_signal},
};
use crate::hook::Hook;

/// The ends of any packet that can be parsed in place.
#[inline(always)]
pub fn ends<H: Hook>(hook: H, family: Family) -> Option<Ends> {
    match family {
        Family::IPv4 => ends_of_ipv4(hook.read(H::LINK_HEADER)?),
        Family::IPv6 => ends_of_ipv6(hook.read(H::LINK_HEADER)?),
    }
}

#[inline(always)]
pub fn is_plain_ipv4(first_word: u32, second_word: u32) -> bool {
    first_word as u8 == PLAIN_IPV4 && (second_word >> 16) as u16 & IPV4_FRAGMENT_BITS == 0
}

#[inline(always)]
pub fn ends_of_ipv4(header: [u32; 6]) -> Option<Ends> {
    if !is_plain_ipv4(header[0], header[1]) {
        return None;
    }
    plain_ends((header[2] >> 8) as u8, header[3], header[4], header[5])
}

#[inline(always)]
pub fn ends_of_ipv6(header: [u32; 11]) -> Option<Ends> {
    plain_ends((header[1] >> 16) as u8, header[5], header[9], header[10])
}

#[inline(always)]
fn plain_ends(protocol: u8, source: u32, destination: u32, ports: u32) -> Option<Ends> {
    let is_plain = protocol == Protocol::TCP as u8 || protocol == Protocol::UDP as u8;
    is_plain.then_some(Ends {
        source,
        destination,
        ports,
    })
}

/// Of a packet that has [`ends`].
#[inline(always)]
pub fn is_tcp<H: Hook>(hook: H, family: Family) -> bool {
    let protocol = match family {
        Family::IPv4 => hook.read(H::LINK_HEADER + 9),
        Family::IPv6 => hook.read(H::LINK_HEADER + 6),
    };
    protocol == Some(Protocol::TCP as u8)
}

/// Of a TCP segment that has [`ends`].
#[inline(always)]
pub fn is_tcp_data<H: Hook>(hook: H, family: Family) -> bool {
    let flags = match family {
        Family::IPv4 => hook.read(H::LINK_HEADER + 20 + 13),
        Family::IPv6 => hook.read(H::LINK_HEADER + 40 + 13),
    };
    flags.is_some_and(|flags| matches!(tcp_signal(flags), Signal::Data))
}
