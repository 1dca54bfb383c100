//! Applies updates to the catalog, and what they affect to the maps.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use nodeport_common::ServiceKey;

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
    /// Ports from before this agent that no known object has claimed yet.
    inherited: BTreeSet<ServiceKey>,
    /// After a takeover, the ports that have yet to be compared with the maps.
    backlog: Option<BTreeSet<ServiceKey>>,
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
            inherited: BTreeSet::new(),
            backlog: None,
        }
    }

    pub(crate) fn start_writing(&mut self, writer: Writer, host_route: HostRoute) {
        self.inherited = writer.installed_keys().collect();
        let services = self.catalog.services();
        let mut backlog: BTreeSet<_> = services.flat_map(|(_, service)| service.keys()).collect();
        if self.knowledge == Knowledge::Complete {
            backlog.append(&mut self.inherited);
        }
        self.host_route = Some(host_route);
        self.want_ids(&backlog);
        (self.writer, self.backlog) = (Some(writer), Some(backlog));
        self.health_checks.open();
    }

    /// All at once, so that one transaction serves them, and with the addresses of this node's future pods.
    fn want_ids(&self, keys: &BTreeSet<ServiceKey>) {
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
        self.affected.keys.extend(next);
        self.flush();
        Ok(())
    }

    /// Tells whether any port was written.
    pub(crate) fn update(&mut self, changes: Vec<Change>, knowledge: Knowledge) -> bool {
        for change in changes {
            self.directory.follow(&change);
            self.catalog.apply(change, &mut self.affected);
        }
        // Before that, the agent must not look ready while a port waits.
        if self.knowledge != Knowledge::Incomplete && !self.is_catching_up() {
            let mut keys = std::mem::take(&mut self.affected.keys);
            let large: Vec<_> = keys.extract_if(.., |&key| self.may_wait(key)).collect();
            large.into_iter().for_each(|key| self.deferred.push(key));
            self.affected.keys = keys;
        }
        self.knowledge = knowledge;
        self.flush()
    }

    /// A port that comes, goes or changes hands never waits.
    fn may_wait(&self, key: ServiceKey) -> bool {
        let both = self.writer.as_ref().zip(self.catalog.owner_of(key));
        both.is_some_and(|(writer, (name, service))| {
            let slices = self.catalog.slices_for(key);
            let endpoints: usize = slices.map(|slice| slice.endpoints.len()).sum();
            service.is_ours
                && (1 + endpoints) * service.ports.len() * service.families.len() > LARGE
                && writer.has_given(key, name, &service.uid)
        })
    }

    /// Takes one turn, and tells how long each of its ports had waited.
    pub(crate) fn write_deferred(&mut self) -> Vec<Duration> {
        let (started, mut waits) = (Instant::now(), Vec::new());
        while let Some((key, since)) = self.deferred.pop() {
            self.affected.keys.insert(key);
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
        self.affected.keys.extend(self.problems.failed_keys());
        self.health_checks.retry();
        self.flush();
    }

    fn flush(&mut self) -> bool {
        if self.knowledge == Knowledge::Incomplete {
            return false;
        }
        let Affected {
            mut keys,
            health_check_ports,
        } = std::mem::take(&mut self.affected);
        if self.knowledge == Knowledge::Complete {
            keys.append(&mut self.inherited);
        }
        let has_writes = self.writer.is_some() && !keys.is_empty();
        self.want_ids(&keys);
        // Removals come first, since they make room.
        let (served, removed): (Vec<_>, Vec<_>) = keys
            .into_iter()
            .partition(|&key| self.catalog.is_claimed(key));
        for key in removed.into_iter().chain(served) {
            self.write(key);
        }
        for port in health_check_ports {
            self.health_checks
                .set(port, self.catalog.health_check(port));
        }
        has_writes
    }

    fn write(&mut self, key: ServiceKey) {
        let Some(writer) = &mut self.writer else {
            return;
        };
        let wanted = self.catalog.wanted(key);
        // While a file is unreadable, the endpoints of an inherited port may be in it.
        let has_no_backends =
            matches!(&wanted, Wanted::Served(frontend) if frontend.backends == Default::default());
        if has_no_backends && self.inherited.contains(&key) {
            return;
        }
        let (revision, losses) = (writer.last_revision(), writer.losses());
        let error = writer.write(key, &wanted).err();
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
            let (protocol, family) = (key.protocol.name(), key.family.name());
            tracing::debug!(port = key.node_port, protocol, family, "written");
        }
        let owner = self.catalog.owner_of(key).map(|(name, _)| name.clone());
        (self.directory).set_lack(key, owner.zip(self.catalog.lack(key, &wanted)));
        self.problems.note_write(key, &wanted, error);
        self.problems.note_claims(key, &wanted, &self.catalog);
    }
}
