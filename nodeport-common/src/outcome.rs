//! What becomes of new flows, and which backends are passed over for it.

use crate::{Endpoint, Reason, Tick, Ticks, WirePort};

/// A SYN that comes again after this long got no answer. Clients wait about a second.
pub const ANSWER_PATIENCE: Ticks = Ticks::from_nanos(500_000_000);
/// So many failures in a row have a backend passed over.
pub const MOST_STRIKES: u32 = 3;
/// A backend is passed over for this long, and then tried with one flow.
pub const REST: Ticks = Ticks::from_secs(10);

/// The bits of a time that stay the same for about a second.
const SECOND_SHIFT: u32 = 6;

stored! {
    /// The first thing that came back to a flow.
    #[repr(u8)]
    pub enum Outcome {
        None,
        Answered,
        /// A reset, or an ICMP port unreachable.
        Refused,
        /// An ICMP error that says that there is no route or no neighbour.
        Unreachable,
        /// Any other ICMP unreachable, as firewalls send.
        Prohibited,
    }

    /// Its numbers are as people write them, for bpftool.
    #[repr(C)]
    pub struct BackendId {
        pub slot: u32,
        pub address: [u8; 16],
        pub port: u16,
        /// What clients dial.
        pub dialled_port: u16,
    }

    /// The flows of one second that have had no outcome yet.
    #[derive(Default)]
    #[repr(C)]
    pub struct Waiting {
        pub second: u32,
        pub flows: i32,
    }

    #[derive(Default)]
    #[repr(C)]
    pub struct Tally {
        pub opened: i64,
        pub answered: i64,
        pub refused: i64,
        /// With those that have only just been opened, which `waiting` counts too.
        pub unanswered: i64,
        /// Connections that were moved to another backend.
        pub failovers: i64,
        /// For each answered flow, the latest time to a first answer.
        pub first_answer_micros: i64,
        pub waiting: [Waiting; 2],
    }

    /// For one slot.
    #[repr(C)]
    pub struct PortOutcomes {
        pub flows: Tally,
        pub last_opened: Tick,
        pub last_answered: Tick,
        /// Until it has, its flows look at neither `suspects` nor `retries`.
        pub has_failed: bool,
        pub reserved: [u8; 7],
    }

    #[repr(C)]
    pub struct BackendOutcomes {
        pub flows: Tally,
        /// One flow at a time is timed, as by TCP. Zero for none.
        pub timed_flow: u32,
        pub timed_since_micros: u32,
        pub last_answer_micros: u32,
        /// The last first packet, or its repetition.
        pub last_tried: Tick,
        /// The first flow since the last outcome, while `is_waiting`.
        pub waiting_since: Tick,
        pub last_outcome_at: Tick,
        /// When it last lost a flow to another backend, if `was_passed_over`.
        pub last_passed_over: Tick,
        pub last_outcome: Outcome,
        /// That outcome was this host's own word.
        pub came_from_this_host: bool,
        pub is_waiting: bool,
        pub was_passed_over: bool,
    }

    /// A backend that has failed since it last answered.
    #[repr(C)]
    pub struct Suspect {
        pub strikes: u32,
        /// The last failure, or the last flow that was sent to try it.
        pub tried: Tick,
        /// The start of its rest. The agent moves it, by what its own probes find.
        pub resting_since: Tick,
    }

    /// A connection that was moved, stored under its client's tuple.
    #[repr(C)]
    pub struct Retry {
        /// The backend that did not answer.
        pub silent: Endpoint,
        /// Of the client's SYN, and of the next backend's answer.
        pub sequence: u32,
        pub answer_sequence: u32,
        pub is_answered: bool,
        pub reserved: [u8; 3],
    }

    #[repr(C)]
    pub struct RejectionKey {
        pub slot: u32,
        pub reason: Reason,
        pub reserved: [u8; 3],
    }

    /// The first packets that a port has turned away for one reason.
    #[repr(C)]
    pub struct Rejection {
        pub packets: i64,
        /// The port's count of flows at the last one. A tick is too coarse to say which came first.
        pub opened_before: i64,
        pub last_at: Tick,
        /// Where the reason is about one.
        pub last_backend: Endpoint,
    }
}

impl BackendId {
    pub const fn new(slot: u32, dialled_port: WirePort, backend: &Endpoint) -> Self {
        Self {
            slot,
            address: backend.address.octets(),
            port: backend.port.number(),
            dialled_port: dialled_port.number(),
        }
    }
}

impl Waiting {
    pub const fn second_of(time: Tick) -> u32 {
        time.0 >> SECOND_SHIFT
    }
}

impl Tally {
    /// The flows that have waited in vain for a second or two.
    pub fn overdue(&self, now: Tick) -> u64 {
        let is_recent = |waiting: &&Waiting| {
            (Waiting::second_of(now).wrapping_sub(waiting.second) as i32).abs() <= 1
        };
        let recent = self.waiting.iter().filter(is_recent);
        let recent: i64 = recent.map(|waiting| i64::from(waiting.flows.max(0))).sum();
        (self.unanswered - recent).max(0) as u64
    }
}

impl Suspect {
    pub const fn is_resting(&self, now: Tick) -> bool {
        self.strikes >= MOST_STRIKES && now.is_within(REST, self.resting_since)
    }
}
