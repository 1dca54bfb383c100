//! Makes conntrack forget the flows that must move: it would go on sending them to their old backends.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nodeport_common::*;

use crate::{
    dataplane::{clock::cpu_time, frontends::PortKey, host_route::HostMaps, maps::Maps, ports},
    host::conntrack::{Conntrack, Entry},
};

/// How soon a flow that the programs have found superseded is seen to.
const POLL: Duration = Duration::from_millis(100);
/// A pass that takes longer is followed by a rest, as on a host with very many flows.
const QUICK_PASS: Duration = Duration::from_millis(20);
const REST: u32 = 3;

/// The main loop spends at most a tenth of its time on this, and this much at a stretch.
const OWN_TIME: Duration = Duration::from_millis(50);
const OWN_REST: u32 = 10;

pub(crate) struct StaleFlows {
    maps: Arc<Maps>,
    host_maps: Arc<HostMaps>,
    conntrack: Option<Conntrack>,
}

/// The main loop's side. A datagram that finds its flow stale is dropped, so while changes are few
/// the main loop moves the recorded flows itself, before it reads the next event.
pub(crate) struct ChangedPorts {
    thread: mpsc::Sender<PortKey>,
    own: StaleFlows,
    narrowed: BTreeSet<PortKey>,
    paid_until: Instant,
}

impl ChangedPorts {
    pub(crate) fn new(own: StaleFlows) -> (Self, mpsc::Receiver<PortKey>) {
        let (thread, changes) = mpsc::channel();
        (
            Self {
                thread,
                own,
                narrowed: BTreeSet::new(),
                paid_until: Instant::now(),
            },
            changes,
        )
    }

    pub(crate) fn note(&mut self, key: PortKey, has_lost_backends: bool) {
        if key.service.protocol == Protocol::UDP {
            // The end of that thread is reported by itself.
            let _ = self.thread.send(key);
            self.narrowed.extend(has_lost_backends.then_some(key));
        }
    }

    pub(crate) fn move_flows(&mut self) {
        let (narrowed, started) = (std::mem::take(&mut self.narrowed), Instant::now());
        if !narrowed.is_empty() && self.paid_until < started + OWN_TIME * OWN_REST {
            let used = cpu_time();
            // The thread does the rest, and reports what fails.
            let _ = self.own.forget_recorded(&narrowed, Some(used + OWN_TIME));
            self.paid_until = self.paid_until.max(started) + (cpu_time() - used) * OWN_REST;
        }
    }
}

/// What a UDP port's flows may lead to now.
enum Allowed {
    Backends {
        serving: HashSet<(Address, WirePort)>,
        is_local_only: bool,
    },
    /// The Service is gone.
    Nothing,
}

impl Allowed {
    fn keeps_record(&self, record: &HostFlow) -> bool {
        match self {
            _ if record.is_refused() => true,
            Self::Backends {
                is_local_only: true,
                ..
            } if !record.internal && !record.backend.on_this_node => false,
            Self::Backends { serving, .. } => {
                serving.contains(&(record.backend.address, record.backend.port))
            }
            Self::Nothing => false,
        }
    }

    /// An entry from before the Service had endpoints would keep its client from ever being translated.
    fn keeps_entry(&self, entry: &Entry) -> bool {
        match self {
            Self::Backends { serving, .. } => {
                serving.contains(&(entry.reply.source, entry.reply.source_port))
            }
            Self::Nothing => !entry.is_on_host_route,
        }
    }
}

/// Whether a flow may be of one of these ways in.
fn may_be_among(keys: &BTreeSet<PortKey>, request: &Tuple) -> bool {
    let key = PortKey::of_request(request);
    keys.contains(&key) || keys.contains(&key.service.into())
}

impl StaleFlows {
    pub(crate) fn new(maps: Arc<Maps>, host_maps: Arc<HostMaps>) -> Self {
        Self {
            maps,
            host_maps,
            conntrack: None,
        }
    }

    fn conntrack(&mut self) -> Result<&mut Conntrack> {
        let conntrack = self.conntrack.take().map_or_else(Conntrack::open, Ok)?;
        Ok(self.conntrack.insert(conntrack))
    }

    /// `changes` has the UDP ports that were written. `report` gets the outcome of each pass.
    pub(crate) fn run(
        mut self,
        changes: &mpsc::Receiver<PortKey>,
        report: impl Fn(Result<()>),
    ) -> Result<()> {
        // An earlier agent may have died between a write and its pass.
        let served = self.maps.ports()?.into_iter().map(|(key, _)| key);
        let released = self
            .maps
            .released
            .entries()?
            .into_iter()
            .map(|(key, _)| key.into());
        let mut changed: BTreeSet<_> = served
            .chain(released)
            .filter(|key| key.service.protocol == Protocol::UDP)
            .collect();
        let (mut superseded, mut unsearched, mut next_search) =
            (0, BTreeSet::new(), Instant::now());
        loop {
            changed.extend(changes.try_iter());
            let (started, count) = (cpu_time(), self.maps.count_of(Reason::Superseded)?);
            let mut outcome = None;
            if !changed.is_empty() || count != superseded {
                outcome = Some(self.forget_recorded(&changed, None).map(|()| {
                    superseded = count;
                    unsearched.append(&mut changed);
                }));
                std::thread::sleep((cpu_time() - started).saturating_sub(QUICK_PASS) * REST);
            }
            // This reads all of conntrack's table, so it waits its turn, and the recorded flows do not wait for it.
            if !unsearched.is_empty()
                && next_search <= Instant::now()
                && outcome.as_ref().is_none_or(Result::is_ok)
            {
                let started = cpu_time();
                outcome = Some(
                    self.forget_unrecorded(&unsearched)
                        .map(|()| unsearched.clear()),
                );
                next_search = Instant::now() + (cpu_time() - started) * OWN_REST;
            }
            if let Some(outcome) = outcome {
                report(
                    outcome.context(
                        "cannot move flows off the backends that have gone, and will retry",
                    ),
                );
            }
            match changes.recv_timeout(POLL) {
                Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(()),
                change => changed.extend(change),
            }
        }
    }

    fn allowed(&self, key: PortKey) -> Result<Option<Allowed>> {
        let Some((entry, set)) = ports::read_whole(&self.maps, key)? else {
            let cause = self
                .maps
                .released
                .get(&key.service)?
                .filter(|_| key.address.is_none())
                .map(|release| release.cause);
            return Ok((cause != Some(ReleaseCause::HandedOver)).then_some(Allowed::Nothing));
        };
        Ok(Some(Allowed::Backends {
            serving: set
                .iter()
                .map(|backend| (backend.address, backend.port))
                .collect(),
            is_local_only: entry.service.frontend.policy == TrafficPolicy::Local,
        }))
    }

    /// Flows are listed before their ports are read, so that none is judged by an older state than its own.
    fn forget_recorded(
        &mut self,
        changed: &BTreeSet<PortKey>,
        deadline: Option<Duration>,
    ) -> Result<()> {
        let mut records = Vec::new();
        self.host_maps.host_flows.for_each(|key, record| {
            if record.superseded || may_be_among(changed, &key) {
                records.push((key, record));
            }
        })?;
        let mut verdicts = Verdicts::default();
        for (key, record) in records
            .into_iter()
            .take_while(|_| deadline.is_none_or(|deadline| cpu_time() < deadline))
        {
            let is_stale = record.superseded
                || verdicts
                    .of(self, &key)?
                    .is_some_and(|allowed| !allowed.keeps_record(&record));
            if is_stale
                && self.host_maps.host_flows.get(&key)?.is_some_and(|now| {
                    (now.backend, now.created) == (record.backend, record.created)
                })
            {
                // The record holds the flow's packets back until conntrack has let go.
                self.conntrack()?.delete_by_tuple(&key)?;
                self.host_maps.host_flows.remove(&key)?;
            }
        }
        Ok(())
    }

    /// Those whose records were pushed out, or that never had one.
    fn forget_unrecorded(&mut self, changed: &BTreeSet<PortKey>) -> Result<()> {
        let families: BTreeSet<_> = changed.iter().map(|key| key.service.family).collect();
        let has_table = self.host_maps.has_table()?;
        for family in families.into_iter().filter(|_| has_table) {
            let entries = self.conntrack()?.entries(family, Protocol::UDP, |entry| {
                may_be_among(changed, &entry.original)
            })?;
            let mut verdicts = Verdicts::default();
            for entry in entries {
                let is_stale = verdicts
                    .of(self, &entry.original)?
                    .is_some_and(|allowed| !allowed.keeps_entry(&entry));
                if is_stale
                    && (entry.is_on_host_route
                        || self.maps.key_of(&entry.original)?.address.is_some()
                        || self.maps.is_of_host(&entry.original.destination)?)
                {
                    self.conntrack()?.delete(&entry)?;
                }
            }
        }
        Ok(())
    }
}

/// Each port is read once for each address that it is dialled at.
#[derive(Default)]
struct Verdicts(HashMap<PortKey, Option<Allowed>>);

impl Verdicts {
    /// `None` for a port that was handed over, whose flows drain.
    fn of(&mut self, flows: &StaleFlows, tuple: &Tuple) -> Result<Option<&Allowed>> {
        let key = PortKey::of_request(tuple);
        if let std::collections::hash_map::Entry::Vacant(place) = self.0.entry(key) {
            place.insert(flows.allowed(flows.maps.key_of(tuple)?)?);
        }
        Ok(self.0[&key].as_ref())
    }
}
