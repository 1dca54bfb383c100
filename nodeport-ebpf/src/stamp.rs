//! Marks a packet as translated, so that later hooks neither translate it again nor take it for
//! somebody else's.
//!
//! The mark is the packet's flow hash, which has to change with the tuple anyway; `skb->mark` is the
//! CNI's. It is a function of the tuple, so it lapses by itself if netfilter translates the packet.

use nodeport_common::{Flow, Route, Transmit};

use crate::{
    interest::Ends,
    maps::{SETTINGS, Values},
    skb::Skb,
};

/// Flips one bit of the stamp of a packet that egress has yet to finish.
const UNFINISHED: u32 = 1;

#[inline(always)]
fn finished(ends: Ends) -> u32 {
    const MIX: u64 = 0x9e37_79b9_7f4a_7c15;
    let addresses = u64::from(ends.source) << 32 | u64::from(ends.destination);
    let mixed = addresses.wrapping_mul(MIX).rotate_left(32) ^ u64::from(ends.ports);
    let secret = SETTINGS
        .find(&0)
        .map_or(0, |settings| settings.stamp_secret);
    (mixed.wrapping_mul(MIX) >> 32) as u32 ^ secret
}

#[inline(always)]
pub fn is_done<const EGRESS: bool>(skb: Skb, ends: Ends) -> bool {
    let difference = skb.hash() ^ finished(ends);
    difference == 0 || (!EGRESS && difference == UNFINISHED)
}

#[inline(always)]
pub fn apply<const EGRESS: bool>(skb: Skb, flow: &Flow) {
    let needs_egress = !EGRESS
        && (flow.masquerade
            || matches!(flow.route, Route::Masquerade)
            || matches!(flow.hop.transmit, Transmit::Detour));
    skb.set_hash(finished(Ends::of(&flow.to)) ^ if needs_egress { UNFINISHED } else { 0 });
}
