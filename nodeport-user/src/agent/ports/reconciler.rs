//! Applies updates to the catalog, and what they affect to the maps.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{
    deferred::{Deferred, TURN},
    problems::Problems,
    writer::Writer,
};
use crate::{
    agent::{
        host_route::{keeper::Orders, stale_flows::ChangedPorts},
        serve::{directory::Directory, health::HealthChecks},
        source::Knowledge,
    },
    cluster::services::catalog::{Affected, Catalog, Change, Wanted},
    dataplane::frontends::PortKey,
};

/// Few enough that an event waits only milliseconds for its turn.
const CATCH_UP_PORTS: usize = 64;
/// A Service with more map entries takes milliseconds to write.
const LARGE: usize = 2_000;

/// The threads that keep netfilter in step with the maps.
pub(crate) struct HostRoute {
    pub table: Arc<Orders>,
    pub changed_ports: ChangedPorts,
}

pub(crate) struct Reconciler {
    pub catalog: Catalog,
    pub knowledge: Knowledge,
    pub problems: Problems,
    pub health_checks: HealthChecks,
    /// `None` while another agent holds the lock.
    pub writer: Option<Writer>,
    pub host_route: Option<HostRoute>,
    pub(crate) deferred: Deferred,
    directory: Arc<Directory>,
    affected: Affected,
    /// The ports that the next flush writes.
    due: BTreeSet<PortKey>,
    /// One has been served since this was last taken, and the host's rules may name it.
    pub has_new_address: bool,
    /// Ports from before this agent that no known object has claimed yet.
    inherited: BTreeSet<PortKey>,
    /// After a takeover, the ports that have yet to be compared with the maps.
    backlog: Option<BTreeSet<PortKey>>,
}

impl Reconciler {
    pub(crate) fn new(catalog: Catalog, directory: Arc<Directory>) -> Self {
        Self {
            catalog,
            directory,
            knowledge: Knowledge::Incomplete,
            problems: Problems::default(),
            health_checks: HealthChecks::default(),
            writer: None,
            host_route: None,
            deferred: Deferred::default(),
            affected: Affected::default(),
            due: BTreeSet::new(),
            has_new_address: false,
            inherited: BTreeSet::new(),
            backlog: None,
        }
    }

    pub(crate) fn start_writing(&mut self, writer: Writer, host_route: HostRoute) {
        self.inherited = writer.served_keys().chain(writer.guarded_keys()).collect();
        let mut backlog: BTreeSet<_> = self.catalog.keys().collect();
        if self.knowledge == Knowledge::Complete {
            backlog.append(&mut self.inherited);
        }
        self.host_route = Some(host_route);
        self.want_ids(&backlog);
        (self.writer, self.backlog) = (Some(writer), Some(backlog));
        self.health_checks.open();
    }

    /// All at once, so that one transaction serves them, and with the addresses of this node's future pods.
    fn want_ids(&self, keys: &BTreeSet<PortKey>) {
        let Some(host_route) = self.host_route.as_ref().filter(|_| !keys.is_empty()) else {
            return;
        };
        let slices = || keys.iter().flat_map(|&key| self.catalog.slices_for(key));
        let addresses = slices()
            .flat_map(|slice| &slice.endpoints)
            .map(|endpoint| endpoint.address);
        let own_pods = self
            .catalog
            .node()
            .pod_cidrs
            .iter()
            .map(|cidr| cidr.network());
        host_route.table.want(
            addresses.chain(own_pods),
            slices()
                .flat_map(|slice| &slice.ports)
                .map(|port| port.number),
        );
    }

    pub(crate) fn is_catching_up(&self) -> bool {
        self.backlog.is_some()
    }

    /// Does a little of the backlog, so that new events need not wait for all of it.
    pub(crate) fn catch_up(&mut self) -> Result<()> {
        let (Some(backlog), Some(writer)) = (&mut self.backlog, &mut self.writer) else {
            return Ok(());
        };
        if backlog.is_empty() {
            self.backlog = None;
            return writer.finish_adoption();
        }
        let next = std::iter::from_fn(|| backlog.pop_first()).take(CATCH_UP_PORTS);
        self.due.extend(next);
        self.flush();
        Ok(())
    }

    /// Tells whether any port was written.
    pub(crate) fn update(&mut self, changes: Vec<Change>, knowledge: Knowledge) -> bool {
        for change in changes {
            self.directory.follow(&change);
            self.catalog.apply(change, &mut self.affected);
        }
        self.due.extend(self.affected.take_ports());
        // Before that, the agent must not look ready while a port waits.
        if self.knowledge != Knowledge::Incomplete && !self.is_catching_up() {
            let mut keys = std::mem::take(&mut self.due);
            let large: Vec<_> = keys.extract_if(.., |&key| self.may_wait(key)).collect();
            large.into_iter().for_each(|key| self.deferred.push(key));
            self.due = keys;
        }
        self.knowledge = knowledge;
        self.flush()
    }

    /// A port that comes, goes, changes hands or gets other source ranges never waits.
    fn may_wait(&self, key: PortKey) -> bool {
        let both = self.writer.as_ref().zip(self.catalog.owner_of(key));
        both.is_some_and(|(writer, (name, service))| {
            let slices = self.catalog.slices_for(key);
            let endpoints: usize = slices.map(|slice| slice.endpoints.len()).sum();
            service.is_ours
                && (1 + endpoints) * service.all_keys().count() > LARGE
                && writer.has_given(key, name, &service.uid)
                && writer.has_ranges(key, self.catalog.ranges(key).as_ref())
        })
    }

    /// Takes one turn, and tells how long each of its ports had waited.
    pub(crate) fn write_deferred(&mut self) -> Vec<Duration> {
        let (started, mut waits) = (Instant::now(), Vec::new());
        while let Some((key, since)) = self.deferred.pop() {
            self.due.insert(key);
            self.flush();
            waits.push(since.elapsed());
            if started.elapsed() >= TURN {
                break;
            }
        }
        self.deferred.end_turn(started);
        waits
    }

    pub(crate) fn retry(&mut self) {
        self.due.extend(self.problems.failed_keys());
        self.health_checks.retry();
        self.flush();
    }

    fn flush(&mut self) -> bool {
        if self.knowledge == Knowledge::Incomplete {
            return false;
        }
        let mut keys = std::mem::take(&mut self.due);
        let health_check_ports = std::mem::take(&mut self.affected.health_check_ports);
        if self.knowledge == Knowledge::Complete {
            keys.append(&mut self.inherited);
        }
        let has_writes = self.writer.is_some() && !keys.is_empty();
        self.want_ids(&keys);
        // Removals come first, since they make room.
        let (served, removed): (Vec<_>, Vec<_>) = keys
            .into_iter()
            .partition(|&key| self.catalog.owner_of(key).is_some());
        for key in removed.into_iter().chain(served) {
            self.write(key);
        }
        for port in health_check_ports {
            self.health_checks
                .set(port, self.catalog.health_check(port));
        }
        has_writes
    }

    fn write(&mut self, key: PortKey) {
        let Some(writer) = &mut self.writer else {
            return;
        };
        let wanted = self.catalog.wanted_at(key);
        // While a file is unreadable, the endpoints of an inherited port may be in it.
        let has_no_backends =
            matches!(&wanted, Wanted::Served(frontend) if frontend.backends == Default::default());
        let (traits, ranges) = (self.catalog.traits(key), self.catalog.ranges(key));
        if has_no_backends
            && self.inherited.contains(&key)
            && writer.has_ranges(key, ranges.as_ref())
        {
            return;
        }
        let (revision, losses) = (writer.last_revision(), writer.losses());
        let was_served = writer.serves(key);
        let error = writer.write_at(key, &wanted, traits, ranges.as_ref()).err();
        self.has_new_address |= key.address.is_some() && !was_served && writer.serves(key);
        if let Some(host_route) = self
            .host_route
            .as_mut()
            .filter(|_| writer.last_revision() != revision)
        {
            host_route
                .changed_ports
                .note(key, writer.losses() != losses);
        }
        if error.is_none() {
            self.inherited.remove(&key);
            let (protocol, family) = (key.service.protocol.name(), key.service.family.name());
            let address = key.address.map(tracing::field::display);
            tracing::debug!(port = key.port(), address, protocol, family, "written");
        }
        let owner = self.catalog.owner_of(key).map(|(name, _)| name.clone());
        (self.directory).set_lack(key, owner.zip(self.catalog.lack(key, &wanted)));
        self.problems.note_write(key, &self.catalog, error);
        self.problems.note_claims(key, &wanted, &self.catalog);
    }
}
