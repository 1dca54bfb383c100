//! Counts what becomes of new flows, for each backend and each port. Only a flow's first packets come here.

use nodeport_common::*;

use crate::{
    clock,
    maps::{OUTCOMES, PORT_OUTCOMES, REJECTIONS},
    scratch::{Attempt, Choice, Packet},
    shared::{Entries, Shared, Values, field},
};

/// A timed flow that has waited for longer gives way to the next.
const LONGEST_TIMING_MICROS: u32 = 1_000_000;

impl Attempt {
    /// `client` must be filled in.
    #[inline(always)]
    pub fn describe(&mut self, slot: u32, backend: &Endpoint, opened: Tick) {
        self.backend = BackendId::new(slot, self.client.destination_port, backend);
        self.opened = opened;
    }

    /// Never zero.
    #[inline(always)]
    fn fingerprint(&self) -> u32 {
        (self.client.source.0[3].rotate_left(16) ^ self.client.ports()) | 1 << 31
    }
}

#[inline(always)]
fn micros() -> u32 {
    (clock::precise_nanos() / 1_000) as u32
}

#[inline(always)]
fn waiting_of(tally: Shared<Tally>, second: u32) -> Shared<Waiting> {
    match second & 1 {
        0 => field!(tally.waiting[0]),
        _ => field!(tally.waiting[1]),
    }
}

#[inline(never)]
fn count_open(tally: Shared<Tally>, now: Tick) {
    let second = Waiting::second_of(now);
    let waiting = waiting_of(tally, second);
    if field!(waiting.second).get() != second {
        waiting.set(Waiting { second, flows: 0 });
    }
    field!(waiting.flows).add_atomically(1);
    field!(tally.opened).add_atomically(1);
    field!(tally.unanswered).add_atomically(1);
}

#[inline(never)]
fn count_outcome(tally: Shared<Tally>, opened: Tick, is_answer: bool, micros: u32) {
    field!(tally.unanswered).add_atomically(-1);
    let second = Waiting::second_of(opened);
    let waiting = waiting_of(tally, second);
    if field!(waiting.second).get() == second {
        field!(waiting.flows).add_atomically(-1);
    }
    if is_answer {
        field!(tally.answered).add_atomically(1);
        field!(tally.first_answer_micros).add_atomically(micros.into());
    } else {
        field!(tally.refused).add_atomically(1);
    }
}

/// The entry of `choice.attempt`'s backend, which is made if there is none.
#[inline(always)]
pub fn entry(choice: &Choice) -> Option<Shared<BackendOutcomes>> {
    let id = &choice.attempt.backend;
    OUTCOMES.find(id).or_else(|| {
        OUTCOMES.put_new(id, &choice.no_outcomes);
        OUTCOMES.find(id)
    })
}

/// The packet has opened a flow to the chosen backend.
#[inline(never)]
pub fn open(packet: &Packet, choice: &mut Choice) {
    let (slot, now) = (choice.frontend.slot, packet.now);
    choice.attempt.client = packet.tuple;
    choice.attempt.describe(slot, &choice.backend, now);
    let Some(backend) = entry(choice) else {
        return;
    };
    count_open(field!(backend.flows), now);
    note_try(backend, now);
    let started = micros();
    if field!(backend.timed_flow).get() == 0
        || started.wrapping_sub(field!(backend.timed_since_micros).get()) > LONGEST_TIMING_MICROS
    {
        field!(backend.timed_since_micros).set(started);
        field!(backend.timed_flow).set(choice.attempt.fingerprint());
    }
    if let Some(port) = PORT_OUTCOMES.find(&slot) {
        count_open(field!(port.flows), now);
        field!(port.last_opened).set(now);
    }
}

#[inline(always)]
pub fn note_try(backend: Shared<BackendOutcomes>, now: Tick) {
    field!(backend.last_tried).set(now);
    if !field!(backend.is_waiting).get() {
        field!(backend.waiting_since).set(now);
        field!(backend.is_waiting).set(true);
    }
}

/// Something has come back to a flow that has had no answer. Only the first such thing is counted.
#[inline(never)]
pub fn settle(packet: &Packet, attempt: &Attempt, outcome: Outcome, is_first: bool) {
    let Some(backend) = OUTCOMES.find(&attempt.backend) else {
        return;
    };
    let is_answer = matches!(outcome, Outcome::Answered);
    field!(backend.is_waiting).set(false);
    field!(backend.last_outcome).set(outcome);
    field!(backend.last_outcome_at).set(packet.now);
    field!(backend.came_from_this_host).set(packet.arrival == 0);
    if field!(backend.timed_flow).get() == attempt.fingerprint() {
        if is_answer {
            let waited = micros().wrapping_sub(field!(backend.timed_since_micros).get());
            field!(backend.last_answer_micros).set(waited);
        }
        field!(backend.timed_flow).set(0);
    }
    let Some(port) = PORT_OUTCOMES.find(&attempt.backend.slot) else {
        return;
    };
    if is_answer {
        field!(port.last_answered).set(packet.now);
    }
    // A flow from before an upgrade was never counted as opened.
    if is_first && field!(backend.flows.unanswered).get() > 0 {
        let waited = field!(backend.last_answer_micros).get();
        count_outcome(field!(backend.flows), attempt.opened, is_answer, waited);
        count_outcome(field!(port.flows), attempt.opened, is_answer, waited);
    }
}

/// The port has turned a first packet away.
#[inline(never)]
pub fn reject(choice: &Choice, reason: Reason, now: Tick) {
    let key = RejectionKey {
        slot: choice.frontend.slot,
        reason,
        reserved: [0; 3],
    };
    let opened_before = match PORT_OUTCOMES.find(&key.slot) {
        Some(port) => field!(port.flows.opened).get(),
        None => 0,
    };
    if let Some(known) = REJECTIONS.find(&key) {
        field!(known.packets).add_atomically(1);
        field!(known.opened_before).set(opened_before);
        field!(known.last_at).set(now);
        return field!(known.last_backend).copy_from(&choice.backend);
    }
    let first = Rejection {
        packets: 1,
        opened_before,
        last_at: now,
        last_backend: choice.backend,
    };
    REJECTIONS.put(&key, &first);
}
