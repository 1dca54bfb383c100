//! Has the kernel route a translated packet anew.
//!
//! Before Linux 6.18 `bpf_redirect_neigh` never releases the route that the packet had, and a namespace
//! with such a route cannot end. A packet that came by `lo` has one, so it first comes in there once
//! more, which drops the route.

use nodeport_common::LOOPBACK_IFINDEX;

use crate::{
    hook::{
        Hook,
        skb::{self, Skb},
    },
    scratch::Packet,
};

/// In `skb->tc_index`, on the second arrival.
const IS_ROUTELESS: u32 = 0xc000;
/// The device waits in the link header's source address, which the kernel is about to replace.
const DEVICE_OFFSET: u32 = 8;

/// Returns the program's return value.
#[inline(always)]
pub fn begin<H: Hook>(skb: Skb, packet: &Packet, ifindex: u32) -> i32 {
    match packet.arrival {
        LOOPBACK_IFINDEX if H::LINK_HEADER != 0 => drop_route::<H>(skb, ifindex),
        _ => skb::redirect_by_route(ifindex),
    }
}

#[inline(never)]
fn drop_route<H: Hook>(skb: Skb, ifindex: u32) -> i32 {
    if !skb.store(DEVICE_OFFSET, &ifindex) {
        return H::DROP;
    }
    skb.set_tc_index(IS_ROUTELESS);
    skb::receive_again(LOOPBACK_IFINDEX)
}

/// For a packet that comes in the second time. Only at `lo`, where no workload can set the mark.
#[inline(always)]
pub fn finish<H: Hook>(hook: H) -> Option<i32> {
    let skb = hook.skb()?;
    if hook.ifindex() != LOOPBACK_IFINDEX || skb.tc_index() != IS_ROUTELESS {
        return None;
    }
    skb.set_tc_index(0);
    Some(
        hook.read(DEVICE_OFFSET)
            .map_or(H::DROP, skb::redirect_by_route),
    )
}
