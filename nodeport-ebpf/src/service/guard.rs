//! Keeps out the clients that a way in's source ranges do not name. It asks nothing of `services`, so
//! it holds for whatever is left to the host too.

use nodeport_common::*;

use super::frontend;
use crate::{
    counters,
    maps::{GUARDS, SOURCE_RANGES, longest_match},
    packet::interest,
    scratch::{Choice, Packet},
    shared::{Values, field},
};

/// A load balancer's ranges hold for every client, and a node port's for those from outside.
#[inline(always)]
pub fn keeps_out(choice: &Choice, is_internal: bool, now: Tick) -> bool {
    interest::may_be_guarded(WirePort::new(choice.dialled.port))
        && is_outside_ranges(choice, is_internal, now)
}

#[inline(never)]
fn is_outside_ranges(choice: &Choice, is_internal: bool, now: Tick) -> bool {
    let mut key = choice.dialled;
    if !frontend::is_at_address(choice) {
        if is_internal || frontend::of_host(&key.address).is_none() {
            return false;
        }
        key.address = ANY_NODE_ADDRESS;
    }
    // The agent deletes a set once its guard has the next, so a miss counts only if the set still stands.
    for _ in 0..2 {
        let Some(guard) = GUARDS.find(&key) else {
            return false;
        };
        let set = field!(guard.set).get();
        if longest_match(&SOURCE_RANGES, set, &choice.client).is_some() {
            return false;
        }
        if GUARDS
            .find(&key)
            .is_some_and(|guard| field!(guard.set).get() == set)
        {
            // Under a flood, every CPU would fight for the line.
            if field!(guard.last_dropped_at).get().0 != now.0 {
                field!(guard.last_dropped_at).set(now);
                field!(guard.last_dropped).set(choice.client);
            }
            break;
        }
    }
    true
}

/// For a packet that could not be parsed. The host would reassemble or read it, and kube-proxy serve it.
#[inline(never)]
pub fn fears_hidden_port(packet: &Packet) -> bool {
    let is_feared = packet.may_hide_port && interest::may_be_guarded(WirePort(0));
    if is_feared {
        counters::count_reason(Reason::HiddenPort);
    }
    is_feared
}
