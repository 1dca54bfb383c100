//! Moves a connection whose backend does not answer, and passes over backends that keep failing.
//!
//! Anybody can send a SYN that no backend will answer, such as one with a wrong checksum. So silence
//! counts against a backend only once the same client has finished its handshake with another.

use nodeport_common::*;

use super::{backend, frontend, outcomes};
use crate::{
    conntrack::state,
    maps::{OUTCOMES, PORT_OUTCOMES, RETRIES, SETTINGS, SUSPECTS},
    scratch::{Attempt, Choice, Packet},
    shared::{Entries, Values, field},
};

/// The first half are drawn, which spreads the load. The rest follow on, which misses none of a few.
const MOST_TRIED: u64 = 16;
/// Failures that are further apart are not in a row.
const MEMORY: Ticks = Ticks::from_secs(120);

#[inline(always)]
fn is_on() -> bool {
    (SETTINGS.find(&0)).is_some_and(|settings| field!(settings.fails_over).get())
}

#[inline(always)]
fn has_failed(slot: u32) -> bool {
    (PORT_OUTCOMES.find(&slot)).is_some_and(|port| field!(port.has_failed).get())
}

/// For a first packet that comes again, of `choice.attempt`, which has had nothing back. Tells
/// whether the flow is to be dropped, so that the packet gets another backend than `choice.backend`.
#[inline(always)]
pub fn is_due(packet: &Packet, is_internal: bool, choice: &mut Choice) -> bool {
    // Not in the next frame, under which the stack has no room.
    frontend::locate(&packet.tuple, choice);
    note_repetition(packet, is_internal, choice)
}

#[inline(never)]
fn note_repetition(packet: &Packet, is_internal: bool, choice: &mut Choice) -> bool {
    let Some(silent) = OUTCOMES.find(&choice.attempt.backend) else {
        return false;
    };
    outcomes::note_try(silent, packet.now);
    let is_due = packet.is_tcp()
        && matches!(packet.kind, PacketKind::Whole)
        && !packet.now.is_within(ANSWER_PATIENCE, choice.attempt.opened)
        && is_on()
        && backend::has_alternatives(is_internal, choice);
    let Some(port) = PORT_OUTCOMES.find(&choice.attempt.backend.slot) else {
        return false;
    };
    if is_due {
        field!(port.has_failed).set(true);
        field!(port.flows.failovers).add_atomically(1);
        field!(silent.flows.failovers).add_atomically(1);
        let retry = Retry {
            silent: choice.backend,
            sequence: packet.sequence,
            answer_sequence: 0,
            is_answered: false,
            reserved: [0; 3],
        };
        RETRIES.put(&packet.tuple, &retry);
    }
    is_due
}

/// Replaces the chosen backend if it has just failed this client, or is passed over, and another will
/// do. Tells whether the choice holds: if not, the Service has changed meanwhile.
#[inline(never)]
pub fn steer(packet: &Packet, is_internal: bool, choice: &mut Choice) -> bool {
    if !has_failed(choice.frontend.slot) || !is_on() {
        return true;
    }
    if !has_just_failed(packet, choice) {
        if !is_resting(packet, choice) {
            return true;
        }
    } else {
        choice.attempt.backend.slot = NO_SLOT;
    }
    let passed_over = OUTCOMES.find(&choice.attempt.backend);
    choice.drawn = choice.backend;
    if !find_another(packet, is_internal, choice) {
        choice.backend = choice.drawn;
        return true;
    }
    if let Some(passed_over) = passed_over {
        field!(passed_over.last_passed_over).set(packet.now);
        field!(passed_over.was_passed_over).set(true);
    }
    backend::settle_on(packet, choice)
}

#[inline(never)]
fn find_another(packet: &Packet, is_internal: bool, choice: &mut Choice) -> bool {
    let mut index = 0;
    // Before Linux 5.16 the verifier loses track of a counter on the stack, unless it has 64 bits.
    for step in 1..MOST_TRIED + 1 {
        let run = backend::eligible(&choice.frontend, is_internal);
        index = match index + 1 {
            _ if step <= MOST_TRIED / 2 => {
                run.start + backend::draw(packet, step as u32, run.end - run.start)
            }
            next if next < run.end => next,
            _ => run.start,
        };
        if !backend::load(choice, index) {
            return false;
        }
        if !has_just_failed(packet, choice) && !is_resting(packet, choice) {
            return true;
        }
    }
    false
}

#[inline(never)]
fn has_just_failed(packet: &Packet, choice: &Choice) -> bool {
    let Some(retry) = RETRIES.find(&packet.tuple) else {
        return false;
    };
    if field!(retry.sequence).get() != packet.sequence {
        // It is of an earlier connection on the tuple.
        RETRIES.delete(&packet.tuple);
        return false;
    }
    field!(retry.silent).get().rank() == choice.backend.rank()
}

/// A backend whose rest is over gets this flow. A connection will show whether it has recovered, so
/// the others keep away meanwhile.
#[inline(never)]
fn is_resting(packet: &Packet, choice: &mut Choice) -> bool {
    let dialled = packet.tuple.destination_port;
    choice.attempt.backend = BackendId::new(choice.frontend.slot, dialled, &choice.backend);
    let Some(suspect) = SUSPECTS.find(&choice.attempt.backend) else {
        return false;
    };
    if suspect.get().is_resting(packet.now) {
        return true;
    }
    if !packet.is_udp() && field!(suspect.strikes).get() >= MOST_STRIKES {
        field!(suspect.resting_since).set(packet.now);
        field!(suspect.tried).set(packet.now);
    }
    false
}

/// The packet is the first thing, or another refusal, to come back from the attempt's backend.
#[inline(always)]
pub fn hear(packet: &Packet, attempt: &Attempt, is_first: bool) {
    let outcome = packet.outcome();
    outcomes::settle(packet, attempt, outcome, is_first);
    // This host's firewall may refuse some clients only, and so may whoever prohibits.
    let is_fault = match outcome {
        Outcome::Refused => packet.arrival != 0,
        Outcome::Unreachable => true,
        Outcome::None | Outcome::Answered | Outcome::Prohibited => false,
    };
    if is_fault && is_first {
        strike(&attempt.backend, packet.now);
    } else if matches!(outcome, Outcome::Answered) {
        note_answer(attempt, packet.sequence);
    }
}

#[inline(always)]
pub fn note_answer(attempt: &Attempt, sequence: u32) {
    if !has_failed(attempt.backend.slot) {
        return;
    }
    SUSPECTS.delete(&attempt.backend);
    if let Some(retry) = RETRIES.find(&attempt.client) {
        field!(retry.answer_sequence).set(sequence);
        field!(retry.is_answered).set(true);
    }
}

/// The client has gone on after its SYN. If it was moved, the backend that it left is to blame.
#[inline(never)]
pub fn confirm(packet: &Packet, slot: u32, attempt: &mut Attempt) {
    if !has_failed(slot) {
        return;
    }
    let Some(retry) = RETRIES.find(&packet.tuple) else {
        return;
    };
    if !field!(retry.is_answered).get()
        || !state::is_just_past(packet.acknowledgement, field!(retry.answer_sequence).get())
    {
        return;
    }
    let silent = field!(retry.silent).get();
    attempt.backend = BackendId::new(slot, packet.tuple.destination_port, &silent);
    RETRIES.delete(&packet.tuple);
    // It may have answered others since.
    if (OUTCOMES.find(&attempt.backend)).is_some_and(|backend| field!(backend.is_waiting).get()) {
        strike(&attempt.backend, packet.now);
    }
}

#[inline(never)]
fn strike(backend: &BackendId, now: Tick) {
    let Some(port) = PORT_OUTCOMES.find(&backend.slot).filter(|_| is_on()) else {
        return;
    };
    field!(port.has_failed).set(true);
    let mut suspect = Suspect {
        strikes: 1,
        tried: now,
        resting_since: now,
    };
    let Some(known) = SUSPECTS.find(backend) else {
        SUSPECTS.put_new(backend, &suspect);
        return;
    };
    if now.is_within(MEMORY, field!(known.tried).get()) {
        suspect.strikes = field!(known.strikes).get().saturating_add(1);
    }
    known.set(suspect);
}
