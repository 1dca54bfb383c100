//! Where the agent's threads publish what they know. Nobody holds it for longer than a copy takes.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use super::serve::{directory::Directory, metrics::Instruments};
use crate::{
    dataplane::usage::FlowEntries,
    report::{
        liveness::LONGEST_TURN,
        state::{AgentState, PortProblem},
    },
};

/// A kube-proxy that is absent for longer has been removed, and is not just restarting.
const KUBE_PROXY_ABSENCE: Duration = Duration::from_secs(15 * 60);

pub struct SharedState {
    current: Mutex<Current>,
    pub instruments: Instruments,
    pub ports_changed: Notify,
    pub(crate) directory: Arc<Directory>,
}

pub struct Current {
    pub state: AgentState,
    /// As of the last sweep.
    pub flow_entries: FlowEntries,
    /// When the main loop last came round.
    pub last_turn: Instant,
    /// With the backend that each is about.
    pub(crate) passed_over: Vec<(SocketAddr, PortProblem)>,
    pub(crate) host_sockets: Vec<PortProblem>,
    kube_proxy_seen: Option<Instant>,
    failing_jobs: BTreeMap<&'static str, String>,
}

impl SharedState {
    pub fn new(state: AgentState) -> Self {
        Self {
            current: Mutex::new(Current {
                state,
                flow_entries: FlowEntries::default(),
                last_turn: Instant::now(),
                passed_over: Vec::new(),
                host_sockets: Vec::new(),
                kube_proxy_seen: None,
                failing_jobs: BTreeMap::new(),
            }),
            instruments: Instruments::new(),
            ports_changed: Notify::new(),
            directory: Arc::default(),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Current> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn state(&self) -> AgentState {
        self.lock().state.clone()
    }

    /// Logs a problem of the host route when it arises, and keeps it until `job` next succeeds.
    pub fn note_outcome(&self, job: &'static str, outcome: anyhow::Result<()>) {
        let mut current = self.lock();
        match outcome {
            Ok(()) => drop(current.failing_jobs.remove(job)),
            Err(error) => {
                if current
                    .failing_jobs
                    .insert(job, format!("{error:#}"))
                    .is_none()
                {
                    tracing::warn!("{error:#}");
                }
            }
        }
        current.state.host_route_problems = current.failing_jobs.values().cloned().collect();
    }

    pub fn is_live(&self) -> bool {
        self.lock().last_turn.elapsed() < LONGEST_TURN
    }

    pub fn is_beside_kube_proxy(&self) -> bool {
        let seen = self.lock().kube_proxy_seen;
        seen.is_some_and(|seen| seen.elapsed() < KUBE_PROXY_ABSENCE)
    }

    pub fn note_kube_proxy(&self) {
        self.lock().kube_proxy_seen = Some(Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_main_loop_that_has_not_come_round_is_not_live() {
        let shared = SharedState::new(AgentState::default());
        assert!(shared.is_live());
        shared.lock().last_turn -= LONGEST_TURN;
        assert!(!shared.is_live());
    }

    #[test]
    fn a_kube_proxy_that_stays_away_is_forgotten() {
        let shared = SharedState::new(AgentState::default());
        assert!(!shared.is_beside_kube_proxy());
        shared.note_kube_proxy();
        assert!(shared.is_beside_kube_proxy());
        shared.lock().kube_proxy_seen = Some(Instant::now() - KUBE_PROXY_ABSENCE);
        assert!(!shared.is_beside_kube_proxy());
    }
}
