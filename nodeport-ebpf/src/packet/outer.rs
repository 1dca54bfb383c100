//! The outer headers of VXLAN and IPIP packets, where they are of the inner packet's family.

use nodeport_common::{Family, Protocol, Tuple};

use super::{checksum, glance};
use crate::{
    hook::{ETHERNET, Hook},
    scratch::Packet,
};

/// What each kind of tunnel puts before the network header.
pub const IPIP: u32 = 20;
pub const VXLAN_IPV4: u32 = 50;
pub const VXLAN_IPV6: u32 = 70;
/// The UDP, VXLAN and inner link headers.
pub const VXLAN_HEADERS: u32 = 30;
pub const PROTOCOL_IPIP: u8 = 4;
/// The first word of a VXLAN header with a network id and no extension.
pub const PLAIN_VXLAN: u32 = 0x0800_0000_u32.to_be();
pub const DONT_FRAGMENT: u32 = 0x4000_u32.to_be();

/// Of a frame that looks like a tunnel's.
#[inline(always)]
pub fn length<H: Hook>(hook: H, family: Family) -> Option<u32> {
    const UDP: u8 = Protocol::UDP as u8;
    if H::LINK_HEADER != ETHERNET {
        return None;
    }
    match family {
        Family::IPv4 => {
            let header = hook.read::<[u32; 8]>(ETHERNET)?;
            let length = match (header[2] >> 8) as u8 {
                UDP if header[7] == PLAIN_VXLAN => VXLAN_IPV4,
                PROTOCOL_IPIP => IPIP,
                _ => return None,
            };
            glance::is_plain_ipv4(header[0], header[1]).then_some(length)
        }
        Family::IPv6 => {
            let header = hook.read::<[u32; 13]>(ETHERNET)?;
            ((header[1] >> 16) as u8 == UDP && header[12] == PLAIN_VXLAN).then_some(VXLAN_IPV6)
        }
    }
}

/// Where the first word of a network header has its two ECN bits.
#[inline(always)]
pub const fn ecn_shift(is_ipv4: bool) -> u32 {
    if is_ipv4 { 8 } else { 12 }
}

/// RFC 6040: the packet's own, but never the mark of congestion.
#[inline(always)]
pub fn ecn_of(packet: &Packet, is_ipv4: bool) -> u32 {
    const CAPABLE: u32 = 2;
    const CONGESTED: u32 = 3;
    match packet.first_word >> ecn_shift(is_ipv4) & CONGESTED {
        CONGESTED => CAPABLE,
        own => own,
    }
}

#[inline(always)]
pub fn sum<const N: usize>(words: [u32; N]) -> u64 {
    words.iter().map(|&word| u64::from(word)).sum()
}

/// The part of a pseudo-header that is not addresses.
#[inline(always)]
pub fn protocol_and_length(protocol: Protocol, length: u32) -> u64 {
    u64::from((protocol as u16).to_be()) + u64::from((length as u16).to_be())
}

/// The folded sum of the packet's pseudo-header, which an unfinished checksum holds.
#[inline(always)]
pub fn pseudo_header(packet: &Packet, tuple: &Tuple, is_ipv4: bool) -> u16 {
    let (addresses, header) = match is_ipv4 {
        true => (sum([tuple.source.0[3], tuple.destination.0[3]]), 20),
        false => (sum(tuple.source.0) + sum(tuple.destination.0), 40),
    };
    checksum::fold(addresses + protocol_and_length(packet.tuple.protocol, packet.length - header))
}

/// The sum of a whole packet whose own checksums are right, which its headers alone give.
#[inline(always)]
pub fn sum_of_packet(packet: &Packet, tuple: &Tuple, second_word: u32, is_ipv4: bool) -> u64 {
    let network = match is_ipv4 {
        true => 0,
        false => {
            sum([packet.first_word, second_word]) + sum(tuple.source.0) + sum(tuple.destination.0)
        }
    };
    network + u64::from(!pseudo_header(packet, tuple, is_ipv4))
}
