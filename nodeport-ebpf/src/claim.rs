//! Stores a new flow, after finding a source port that makes its reply tuple its own.

use nodeport_common::*;

use crate::{
    backend::random_below,
    foreign,
    hook::Hook,
    hop, interest,
    maps::{Entries, PENDING, Values},
    shortcut,
    socket::{self, Socket},
    tables::{self, Table},
    work::{Decision, Work},
};

/// Lower ports would lend the client the trust that some servers give to a host's root.
const FIRST_SOURCE_PORT: u32 = 1024;
/// With 50,000 of the ports to one backend taken, all of these miss once in 10^14 flows.
const ATTEMPTS: u32 = 128;
/// A closed flow's port is a second choice, since the backend may hold it in TIME_WAIT.
const TAKE_CLOSED_FROM: u32 = 8;
/// An unconfirmed flow's is the last, so that a flood cannot keep every port.
const TAKE_UNCONFIRMED_FROM: u32 = 32;

/// Starts `work.flow` as a request that changes nothing.
#[inline(always)]
pub fn start_flow(mut work: Work, route: Route) {
    work.flow.to = work.packet.tuple;
    work.flow.to.side = if matches!(route, Route::Stack) {
        Side::Egress
    } else {
        Side::Ingress
    };
    work.flow.hop = hop::CONTINUE;
    work.flow.generation = work.network.generation;
    work.flow.checked = work.now;
    work.flow.arrival = work.arrival;
    work.flow.acknowledged = 0;
    work.flow.revision = 0;
    work.flow.slot = NO_SLOT;
    work.flow.created = work.now;
    work.flow.route = route;
    work.flow.direction = Direction::Request;
    work.flow.state = State::Opening;
    work.flow.closed = false;
    work.flow.masquerade = false;
    work.flow.internal = false;
    work.flow.reserved = [0; 2];
}

/// Makes `work.twin` the other direction of `work.flow`. Its hop and generation are left as they are.
#[inline(always)]
pub fn mirror(mut work: Work) {
    let (hop, generation) = (work.twin.hop, work.twin.generation);
    work.twin = work.flow;
    work.twin.to = work.packet.tuple.reversed();
    work.twin.hop = hop;
    work.twin.generation = generation;
    // No device has this index, so the first packet has its arrival checked.
    work.twin.arrival = u32::MAX;
    work.twin.direction = match work.flow.direction {
        Direction::Request => Direction::Reply,
        Direction::Reply => Direction::Request,
    };
}

#[inline(never)]
pub fn insert<H: Hook>(hook: H, mut work: Work) -> Decision {
    mirror(work);
    if matches!(work.flow.route, Route::Direct) {
        work.twin.arrival = work.flow.hop.ifindex;
    } else {
        work.twin.generation = 0;
    }
    work.twin_key = work.flow.to.reversed();
    if !claim_reply_tuple(hook, work) {
        return work.drop(Reason::NoReplyPort);
    }
    work.flow.to.source_port = work.twin_key.destination_port;
    if work.packet.is_udp() {
        // The other protocols' answers are not routine, and so remove an old shortcut themselves.
        shortcut::forget(&work.twin_key);
    }
    if PENDING.put_new(&work.packet.tuple, &work.flow) {
        return Decision::Forward;
    }
    // Another CPU has opened the same flow meanwhile, and its choice stands.
    PENDING.delete(&work.twin_key);
    tables::load_flow(work);
    match work.table {
        Table::None => work.drop(Reason::Busy),
        _ => Decision::Forward,
    }
}

#[inline(always)]
fn claim_reply_tuple<H: Hook>(hook: H, work: Work) -> bool {
    // A connection of the host that has been idle since before we watched is in no map of ours.
    let may_meet_socket = matches!(work.twin_key.side, Side::Ingress)
        && matches!(work.twin_key.protocol, Protocol::TCP);
    let mut attempt = 0;
    for _ in 0..4 {
        attempt = nodeport_claim(attempt);
        if attempt == 0 {
            return false;
        }
        if !may_meet_socket || socket::find(hook, work, &work.twin_key) != Socket::Connected {
            return true;
        }
        PENDING.delete(&work.twin_key);
    }
    false
}

/// Inserts `work.twin` under `work.twin_key`, with the client's own port or else random ones.
/// Returns the number of attempts made so far, or zero if all have failed.
///
/// Exported, so that the verifier checks it once rather than at each call.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn nodeport_claim(attempts_made: u32) -> u32 {
    for attempt in 0..ATTEMPTS {
        if nodeport_try_port(attempts_made + attempt) != 0 {
            return attempts_made + attempt + 1;
        }
    }
    0
}

/// Exported, as [`nodeport_claim`] is.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn nodeport_try_port(attempt: u32) -> u32 {
    let Some(mut work) = Work::of_this_cpu() else {
        return 0;
    };
    if attempt != 0 {
        let port = FIRST_SOURCE_PORT + random_below(0x1_0000 - FIRST_SOURCE_PORT);
        work.twin_key.destination_port = WirePort::new(port as u16);
    }
    let key = &work.twin_key;
    let is_host_port = matches!(key.side, Side::Ingress);
    let port = key.destination_port;
    if is_host_port
        && (u32::from(port.number()) < FIRST_SOURCE_PORT || interest::may_be_node_port(port))
    {
        return 0;
    }
    // A pending entry would hide an established one from other CPUs, however briefly.
    if !make_vacant(key, attempt) || tables::is_established(key) {
        return 0;
    }
    if !PENDING.put_new(key, &work.twin) {
        return 0;
    }
    // Checked again, since another CPU may have claimed and promoted the tuple meanwhile.
    if tables::is_established(key) || foreign::is_expected(work.now, key) {
        PENDING.delete(key);
        return 0;
    }
    1
}

#[inline(always)]
fn make_vacant(key: &Tuple, attempt: u32) -> bool {
    let Some(holder) = PENDING.find(key) else {
        return true;
    };
    let may_take = match holder.closed {
        true => attempt >= TAKE_CLOSED_FROM,
        false => attempt >= TAKE_UNCONFIRMED_FROM && !holder.is_confirmed(),
    };
    if may_take {
        PENDING.delete(key);
    }
    may_take
}
