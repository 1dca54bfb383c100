//! Makes conntrack forget a connection that has had no answer, with no help from the agent.

use super::rewrite::TCP_CHECKSUM;
use crate::{hook::skb::Skb, packet::checksum::Delta, scratch::Packet};

const SEQUENCE: u32 = 4;
const FLAGS_WORD: u32 = 12;
const FLAGS: u32 = 0x00ff_0000_u32.to_be();
const RESET: u32 = 0x0004_0000_u32.to_be();

/// Turns a repeated SYN into the client's reset, on which conntrack drops such a connection, and has
/// the SYN itself come in again behind it. Tells whether it will.
#[inline(never)]
pub fn reset_and_repeat(skb: Skb, packet: &Packet) -> bool {
    let (header, mut old) = (packet.transport_offset, 0_u32);
    if !skb.load(header + FLAGS_WORD, &mut old) || !skb.receive_copy(packet.arrival) {
        return false;
    }
    let new = old & !FLAGS | RESET;
    let sequence = u32::from_be(packet.sequence).wrapping_add(1).to_be();
    let delta = Delta::of_word(old, new) + Delta::of_word(packet.sequence, sequence);
    skb.store(header + FLAGS_WORD, &new)
        && skb.store(header + SEQUENCE, &sequence)
        && skb.patch_checksum(header + TCP_CHECKSUM, delta.folded(), 0)
}
