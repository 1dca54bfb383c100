//! The agent's part in failover: it tries the backends that are passed over, so that no client has to,
//! and says which they are. The programs manage without it.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::future::join_all;
use nodeport_common::*;
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};

use super::shared_state::SharedState;
use crate::{
    dataplane::{
        clock,
        maps::Maps,
        outcomes::{OutcomeMaps, id_of, socket_of},
        ports::{self, Served},
    },
    report::{
        directory::Directory,
        health::{self, HealthReader},
        state::PortProblem,
    },
    text::printable,
};

const PERIOD: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_millis(800);
const MOST_PROBES: usize = 256;
/// A rule may keep out the node and not its clients, so one of them gets to try after this and a rest.
const LONGEST_EXTENSION: Duration = Duration::from_secs(50);
const TIDY_PERIOD: Duration = Duration::from_secs(60);

pub(crate) struct Failover {
    maps: Arc<Maps>,
    outcomes: OutcomeMaps,
    shared: Arc<SharedState>,
    /// When a probe last ended a backend's rest, and how long until one may again: a rule may also let
    /// the node in, and not its clients.
    pardons: HashMap<BackendId, (Instant, Duration)>,
    last_tidied: Option<Instant>,
}

impl Failover {
    pub(crate) fn new(maps: Arc<Maps>, outcomes: OutcomeMaps, shared: Arc<SharedState>) -> Self {
        Self {
            maps,
            outcomes,
            shared,
            pardons: HashMap::new(),
            last_tidied: None,
        }
    }

    pub(crate) async fn run(mut self) {
        let mut is_failing = false;
        loop {
            sleep(PERIOD).await;
            let outcome = self.turn().await;
            if let Some(error) = outcome.as_ref().err().filter(|_| !is_failing) {
                tracing::warn!("cannot look after failing backends, and will retry: {error:#}");
            }
            is_failing = outcome.is_err();
        }
    }

    async fn turn(&mut self) -> Result<()> {
        if !self.shared.lock().state.synced {
            return Ok(());
        }
        let mut suspects: HashMap<_, _> = self.outcomes.suspects.entries()?.into_iter().collect();
        self.pardons.retain(|id, _| suspects.contains_key(id));
        suspects.retain(|_, suspect| suspect.is_resting(clock::now()));
        let mut slots: HashSet<_> = suspects.keys().map(|id| id.slot).collect();
        // Backends may have been passed over, and have come back, while no agent ran.
        if self.last_tidied.is_none() {
            slots.extend(health::troubled_slots(&self.outcomes)?);
        }
        if self
            .last_tidied
            .is_none_or(|time| time.elapsed() > TIDY_PERIOD)
        {
            self.tidy()?;
        }
        let served = match slots.is_empty() {
            true => Vec::new(),
            false => ports::served(&self.maps, |_, service| {
                slots.contains(&service.frontend.slot)
            })?,
        };
        self.publish(&served)?;

        let mut resting = Vec::new();
        for served in served
            .iter()
            .filter(|served| served.key.service.protocol == Protocol::TCP)
        {
            let all = served
                .port
                .backends
                .iter()
                .chain(&served.port.other_backends);
            let ids = all.map(|backend| id_of(served.slot, served.key.port(), backend.socket()));
            let (own, others): (Vec<_>, Vec<_>) = ids.partition(|id| suspects.contains_key(id));
            // Where all are resting, clients try them anyway.
            if !others.is_empty() {
                resting.extend(own);
            }
        }
        let results = join_all(resting.into_iter().take(MOST_PROBES).map(probe)).await;
        (results.into_iter()).try_for_each(|(id, has_answered)| self.judge(id, has_answered))
    }

    /// An answer ends the rest, and a client's flow then decides. Silence prolongs it.
    fn judge(&mut self, id: BackendId, has_answered: bool) -> Result<()> {
        let Some(mut suspect) = self.outcomes.suspects.get(&id)? else {
            return Ok(());
        };
        let last = self.pardons.get(&id).copied();
        if has_answered && last.is_none_or(|(time, wait)| time.elapsed() >= wait) {
            let wait = last.map_or(4 * PERIOD, |(_, wait)| (2 * wait).min(LONGEST_EXTENSION));
            self.pardons.insert(id, (Instant::now(), wait));
            suspect.resting_since = Tick(clock::now().0.wrapping_sub(REST.0 + 1));
        } else if clock::elapsed(suspect.tried) < LONGEST_EXTENSION {
            suspect.resting_since = clock::now();
        }
        self.outcomes.suspects.replace(&id, &suspect)
    }

    fn publish(&self, served: &[Served]) -> Result<()> {
        let mut found = Vec::new();
        if !served.is_empty() {
            let services: HashSet<_> = served.iter().map(|served| &*served.port.service).collect();
            let directory = Directory::of(
                self.shared
                    .directory
                    .listing(|name| services.contains(name)),
            );
            let reader = HealthReader::new(Some(&self.outcomes), &directory)?;
            for served in served {
                let owner = Some((&*served.port.service, &*served.port.uid));
                found.extend(
                    reader
                        .read(served)?
                        .backend_outcomes
                        .iter()
                        .filter_map(|backend| {
                            Some((
                                backend.socket(),
                                PortProblem::new(served.key, owner, backend.passing_over()?),
                            ))
                        }),
                );
            }
        }
        let known = std::mem::replace(&mut self.shared.lock().passed_over, found.clone());
        let known: BTreeSet<_> = known
            .iter()
            .map(|(backend, old)| (*backend, old.dialled()))
            .collect();
        for (_, new) in
            (found.iter()).filter(|(backend, new)| !known.contains(&(*backend, new.dialled())))
        {
            tracing::warn!(port = %new.dialled(), "{}", printable(&new.cause));
        }
        Ok(())
    }

    /// A flow can bring a backend's entry back just as the writer removes it.
    fn tidy(&mut self) -> Result<()> {
        self.last_tidied = Some(Instant::now());
        let mut counted = Vec::new();
        self.outcomes.outcomes.for_each(|id, _| counted.push(id))?;
        self.outcomes.suspects.for_each(|id, _| counted.push(id))?;
        let slots: HashSet<_> = self
            .maps
            .ports()?
            .iter()
            .map(|(_, entry)| entry.service.frontend.slot)
            .collect();
        counted.retain(|id| !slots.contains(&id.slot));
        counted.iter().try_for_each(|id| self.outcomes.forget(id))
    }
}

async fn probe(backend: BackendId) -> (BackendId, bool) {
    let connected = timeout(PROBE_TIMEOUT, TcpStream::connect(socket_of(&backend))).await;
    (backend, matches!(connected, Ok(Ok(_))))
}
