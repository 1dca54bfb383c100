//! Other people's flows to backends that the flow cache has just let pass at egress.
//!
//! One word stands for each, so their packets leave with no parsing and seldom a wait for memory. The
//! word includes the time and the generation, and so lapses by itself before the flow's line does.

use nodeport_common::{Family, Protocol, RECHECK_PERIOD, Ticks};

use crate::{
    clock,
    hook::Hook,
    maps::{NETWORK, PASSING, PASSING_LOG2, SETTINGS},
    packet::{glance, interest::Ends},
    shared::{Shared, Values, field},
};

/// A word lasts for up to 64 of the kernel's ticks, which are at most 10 ms.
const JIFFIES_LOG2: u32 = 6;
/// The age up to which a line outlasts a word.
pub const YOUNG_LINE: Ticks =
    Ticks(RECHECK_PERIOD.0 - Ticks::from_nanos(10_000_000 << JIFFIES_LOG2).0);

/// The flow's place, and what it holds if the flow is there.
#[inline(always)]
fn place<H: Hook>(hook: H, family: Family, ends: Ends, is_tcp: bool) -> Option<(Shared<u32>, u32)> {
    const MIX: u64 = 0x9e37_79b9_7f4a_7c15;
    let mix = |hash: u64, word: u64| (hash.rotate_left(32) ^ word).wrapping_mul(MIX);
    let settings = SETTINGS.find(&0)?;
    let protocol = if is_tcp { Protocol::TCP } else { Protocol::UDP };
    let network = NETWORK.find(&0)?;
    let salt = field!(settings.stamp_secret).get() ^ field!(network.generation).get();
    let mut hash = u64::from(salt) | (protocol as u64) << 32;
    if matches!(family, Family::IPv6) {
        let [a, b, c, d] = hook.read::<[u64; 4]>(H::LINK_HEADER + 8)?;
        hash = mix(mix(mix(mix(hash, a), b), c), d);
    }
    hash = mix(
        hash,
        u64::from(ends.source) << 32 | u64::from(ends.destination),
    );
    hash = mix(hash, ends.ports.into());
    let cell = PASSING.find(&((hash >> (u64::BITS - PASSING_LOG2)) as u32))?;
    Some((
        cell,
        (hash >> 16) as u32 ^ (clock::jiffies() >> JIFFIES_LOG2) as u32,
    ))
}

/// Of a packet that has [`glance::ends`]. One that opens or closes a connection removes its word.
#[inline(always)]
pub fn has<H: Hook>(hook: H, family: Family, ends: Ends) -> bool {
    let is_tcp = glance::is_tcp(hook, family);
    let Some((cell, word)) = place(hook, family, ends, is_tcp) else {
        return false;
    };
    if cell.get() != word {
        return false;
    }
    let is_data = !is_tcp || glance::is_tcp_data(hook, family);
    if !is_data {
        cell.set(0);
    }
    is_data
}

#[inline(never)]
pub fn note<H: Hook>(hook: H, family: Family, is_passing: bool) {
    if let Some(ends) = glance::ends(hook, family)
        && let Some((cell, word)) = place(hook, family, ends, glance::is_tcp(hook, family))
    {
        cell.set(if is_passing { word } else { 0 });
    }
}
