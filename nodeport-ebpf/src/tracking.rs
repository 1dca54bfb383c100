//! Follows a known flow through its states, and decides when it is over.

use nodeport_common::{Direction, Flow, PacketKind, Protocol, Reason, Route, Signal, State};

use crate::{
    backend, claim, clock, detour,
    hook::Hook,
    hop,
    maps::{Entries, PENDING, SETTINGS, Values},
    shortcut,
    tables::{self, Table},
    work::Work,
};

/// How far past the peer's last acknowledgement a sequence number is believed.
const SEQUENCE_WINDOW: u32 = 1 << 17;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Resumed {
    Live,
    /// The flow has ended, and the packet may start another.
    Gone,
    /// The packet has the flow's tuple, but is not its own.
    Disowned,
}

#[inline(never)]
pub fn resume<H: Hook>(hook: H, mut work: Work) -> Resumed {
    if matches!(work.flow.route, Route::Detour) {
        return if detour::is_live(work) {
            Resumed::Live
        } else {
            Resumed::Gone
        };
    }
    if matches!(work.packet.kind, PacketKind::IcmpError) {
        return Resumed::Live;
    }
    if work.flow.arrival != work.arrival {
        if !H::IS_EGRESS && !hop::load_arrival(hook, work) {
            return Resumed::Disowned;
        }
        if !hop::is_believable(hook, work) {
            work.reason = Reason::Forged;
            return Resumed::Disowned;
        }
        work.flow.arrival = work.arrival;
        work.flow.generation = 0;
    }
    if !load_pair(work) {
        return Resumed::Gone;
    }
    if is_expired(work) || is_superseded(work) {
        remove_pair(work);
        return Resumed::Gone;
    }
    advance(work);
    Resumed::Live
}

/// Removes the flow under `packet.tuple` if it has been idle for too long.
#[inline(always)]
pub fn expire(work: Work) -> bool {
    clock::update(work);
    tables::load_flow(work);
    if work.table == Table::None {
        return false;
    }
    if !load_pair(work) {
        return true;
    }
    let is_over = is_expired(work);
    if is_over {
        remove_pair(work);
    }
    is_over
}

/// Loads the other direction, rebuilding it if it was evicted. If its tuple now belongs to another
/// flow, this half is removed.
#[inline(always)]
fn load_pair(mut work: Work) -> bool {
    work.twin_key = work.flow.to.reversed();
    if matches!(work.packet.signal, Signal::Reset) {
        // It may have the newest acknowledgement, which the reset is checked against.
        shortcut::forget(&work.twin_key);
    }
    tables::load_own_twin(work);
    let is_whole = match (work.twin_table, work.table) {
        (Table::None, Table::Pending) => {
            claim::mirror(work);
            work.twin.generation = 0;
            work.twin.state = State::Opening;
            work.twin_table = Table::Pending;
            PENDING.put_new(&work.twin_key, &work.twin)
        }
        (Table::None, _) => false,
        _ => work.twin.to.answers(&work.packet.tuple),
    };
    if !is_whole {
        tables::delete(&work.packet.tuple, work.table);
    }
    is_whole
}

#[inline(always)]
fn remove_pair(work: Work) {
    tables::delete(&work.packet.tuple, work.table);
    tables::delete(&work.twin_key, work.twin_table);
}

#[inline(always)]
fn is_expired(work: Work) -> bool {
    let settings = SETTINGS.find(&0);
    settings.is_some_and(|settings| {
        work.flow
            .is_expired(&work.twin, &settings.timeouts, work.now)
    })
}

/// Whether the packet must get a fresh choice of backend, or none.
#[inline(always)]
fn is_superseded(work: Work) -> bool {
    let is_request = matches!(work.flow.direction, Direction::Request);
    let is_reopened = is_request && matches!(work.packet.signal, Signal::Open);
    let is_refusal = is_request && work.flow.to.destination_port.0 == 0;
    if is_refusal {
        return work.packet.opens_flow();
    }
    if is_reopened && (work.flow.closed || has_finished(&work.flow) || has_finished(&work.twin)) {
        return true;
    }
    (is_reopened || work.packet.is_udp())
        && backend::has_changed(&work.flow)
        && !backend::still_serves(work)
}

#[inline(always)]
fn has_finished(flow: &Flow) -> bool {
    matches!(flow.state, State::Finished)
}

#[inline(always)]
fn is_just_past(sequence: u32, base: u32) -> bool {
    u32::from_be(sequence).wrapping_sub(u32::from_be(base)) < SEQUENCE_WINDOW
}

/// Applies the packet to the states of both directions.
#[inline(always)]
fn advance(mut work: Work) {
    if !matches!(
        work.packet.kind,
        PacketKind::Whole | PacketKind::FirstFragment
    ) {
        return;
    }
    match work.packet.signal {
        Signal::Open => return,
        Signal::Reset if is_genuine_reset(work) => work.flow.state = State::Reset,
        Signal::Reset => {}
        _ if work.flow.is_confirmed() => work.flow.acknowledged = work.packet.acknowledgement,
        // This also revives a direction that goes on talking after a reset in its name.
        _ if matches!(work.flow.direction, Direction::Reply) => {
            work.flow.state = State::Answered;
            work.flow.acknowledged = work.packet.sequence;
        }
        _ => confirm(work),
    }
    if matches!(work.packet.signal, Signal::Finish) && work.flow.is_confirmed() {
        work.flow.state = State::Finished;
    }
}

/// Backends answer every SYN, so only a client that has heard the answer proves its address.
#[inline(always)]
fn confirm(mut work: Work) {
    if matches!(work.twin.state, State::Answered) {
        if matches!(work.packet.tuple.protocol, Protocol::TCP) {
            if !is_just_past(work.packet.acknowledgement, work.twin.acknowledged) {
                return;
            }
            work.twin.acknowledged = work.packet.sequence;
        }
        work.twin.state = State::Established;
    }
    if work.twin.is_confirmed() {
        work.flow.state = State::Established;
        work.flow.acknowledged = work.packet.acknowledgement;
    }
}

/// A reset is checked against what the *other* end has acknowledged, which its forger cannot set.
#[inline(always)]
fn is_genuine_reset(work: Work) -> bool {
    let sequence = work.packet.sequence;
    match work.packet.tuple.protocol {
        _ if !work.twin.is_confirmed() => true,
        Protocol::TCP => is_just_past(sequence, work.twin.acknowledged),
        _ => sequence == work.flow.acknowledged || sequence == work.twin.acknowledged,
    }
}

/// Stores what the packet changed, in the table where the flow now belongs.
#[inline(never)]
pub fn save(mut work: Work) {
    if matches!(work.flow.route, Route::Detour) || matches!(work.packet.kind, PacketKind::IcmpError)
    {
        return;
    }
    let was_closed = work.flow.closed;
    let is_closed = matches!(work.flow.state, State::Reset)
        || matches!(work.twin.state, State::Reset)
        || (has_finished(&work.flow) && has_finished(&work.twin));
    work.flow.closed = is_closed;
    work.twin.closed = is_closed;

    if !is_closed && work.flow.is_confirmed() && work.twin.is_confirmed() {
        if work.table != Table::Established {
            if tables::promote(work) {
                return;
            }
            remember_confirmation(work);
        }
    } else if is_closed != was_closed {
        return tables::demote(work);
    }
    // Only this direction's entry is written: another CPU may be at work on the other.
    if let Some(stored) = tables::stored_flow(work) {
        stored.hop = work.flow.hop;
        stored.arrival = work.flow.arrival;
        stored.acknowledged = work.flow.acknowledged;
        stored.revision = work.flow.revision;
        stored.slot = work.flow.slot;
        stored.state = work.flow.state;
        stored.checked = work.flow.checked;
        stored.generation = work.flow.generation;
    }
}

/// For a flow that found no room, so that a later packet tries again.
#[inline(always)]
fn remember_confirmation(work: Work) {
    if let Some(twin) = PENDING.find(&work.twin_key)
        && matches!(twin.state, State::Answered)
    {
        twin.acknowledged = work.twin.acknowledged;
        twin.state = work.twin.state;
    }
}
