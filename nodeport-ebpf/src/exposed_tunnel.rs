//! Tunnels that show TC their outer header: GRE with no fixed remote, and IPIP before Linux 5.14.

use nodeport_common::Family;

use crate::{
    hook::{Hook, skb},
    packet::glance,
    relevance,
};

/// For a packet behind such a header. One that may concern us comes in again without it.
#[inline(always)]
pub fn strip_outer_header<H: Hook>(hook: H) -> Option<i32> {
    Some(in_own_frame(hook)).filter(|&action| action != NOT_EXPOSED)
}

/// No action of TC's.
const NOT_EXPOSED: i32 = i32::MIN;

/// Keeps the header off the program's own frame: older verifiers round each frame up to 32 bytes, and
/// the deepest chain of calls has none to spare.
#[inline(never)]
fn in_own_frame<H: Hook>(hook: H) -> i32 {
    strip(hook).unwrap_or(NOT_EXPOSED)
}

#[inline(always)]
fn strip<H: Hook>(hook: H) -> Option<i32> {
    let (skb, family) = hook.skb().zip(hook.family())?;
    let mut header = [0_u32; 11];
    let is_loaded = match family {
        Family::IPv4 => skb.load_from_network_header(header.first_chunk_mut::<6>()?),
        Family::IPv6 => skb.load_from_network_header(&mut header),
    };
    let mut first_word = 0_u32;
    if !is_loaded || !skb.load(0, &mut first_word) || first_word == header[0] {
        return None;
    }
    let ends = match family {
        Family::IPv4 => glance::ends_of_ipv4(*header.first_chunk()?),
        Family::IPv6 => glance::ends_of_ipv6(header),
    };
    Some(
        match ends.is_none_or(|ends| relevance::concerns_us::<H>(ends, || true)) {
            true => skb::receive_again(hook.ifindex()),
            false => H::NEXT,
        },
    )
}
