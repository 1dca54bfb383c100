//! Where the agent's threads post what they know. Nobody holds it for longer than a copy takes.

use std::{
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use super::{metrics::Instruments, state::AgentState};
use crate::dataplane::usage::FlowEntries;

/// Longer than the largest first sync keeps the main loop busy.
const LONGEST_TURN: Duration = Duration::from_secs(10);

pub struct Board {
    posted: Mutex<Posted>,
    pub instruments: Instruments,
    pub ports_changed: Notify,
    has_seen_kube_proxy: AtomicBool,
}

pub struct Posted {
    pub state: AgentState,
    /// As of the last sweep.
    pub flow_entries: FlowEntries,
    /// When the main loop last came round.
    pub last_turn: Instant,
}

impl Board {
    pub fn new(state: AgentState) -> Self {
        Self {
            posted: Mutex::new(Posted {
                state,
                flow_entries: FlowEntries::default(),
                last_turn: Instant::now(),
            }),
            instruments: Instruments::new(),
            ports_changed: Notify::new(),
            has_seen_kube_proxy: AtomicBool::new(false),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Posted> {
        self.posted.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn state(&self) -> AgentState {
        self.lock().state.clone()
    }

    pub fn is_live(&self) -> bool {
        self.lock().last_turn.elapsed() < LONGEST_TURN
    }

    pub fn has_seen_kube_proxy(&self) -> bool {
        self.has_seen_kube_proxy.load(Ordering::Relaxed)
    }

    pub fn note_kube_proxy(&self) {
        self.has_seen_kube_proxy.store(true, Ordering::Relaxed);
    }
}
