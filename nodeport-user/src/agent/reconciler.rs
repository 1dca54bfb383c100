//! Applies updates to the catalog, and what they affect to the maps.

use std::collections::{BTreeMap, BTreeSet};

use nodeport_common::ServiceKey;

use super::health::HealthChecks;
use crate::{
    output::printable,
    services::{
        catalog::{Affected, Catalog, Change, Wanted},
        objects::Name,
        writer::Writer,
    },
    source::Knowledge,
};

/// A port that could not be written. It is retried.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// `None` if the port was to be removed.
    pub service: Option<Name>,
    pub cause: String,
}

pub struct Reconciler {
    pub catalog: Catalog,
    pub knowledge: Knowledge,
    pub failures: BTreeMap<ServiceKey, Failure>,
    pub health_checks: HealthChecks,
    /// `None` while another agent holds the lock.
    pub writer: Option<Writer>,
    affected: Affected,
    /// Ports from before this agent that no known object has claimed yet.
    inherited: BTreeSet<ServiceKey>,
}

impl Reconciler {
    pub fn new(catalog: Catalog) -> Self {
        Self {
            catalog,
            knowledge: Knowledge::Incomplete,
            failures: BTreeMap::new(),
            health_checks: HealthChecks::default(),
            writer: None,
            affected: Affected::default(),
            inherited: BTreeSet::new(),
        }
    }

    pub fn start_writing(&mut self, writer: Writer) {
        self.inherited = writer.installed_keys().collect();
        self.affected.keys.extend(
            self.catalog
                .services()
                .flat_map(|(_, service)| service.keys()),
        );
        self.writer = Some(writer);
        self.flush();
    }

    pub fn update(&mut self, changes: Vec<Change>, knowledge: Knowledge) {
        for change in changes {
            self.catalog.apply(change, &mut self.affected);
        }
        self.knowledge = knowledge;
        self.flush();
    }

    pub fn retry(&mut self) {
        self.affected.keys.extend(self.failures.keys());
        self.health_checks.retry();
        self.flush();
    }

    fn flush(&mut self) {
        if self.knowledge == Knowledge::Incomplete {
            return;
        }
        let Affected {
            mut keys,
            health_check_ports,
        } = std::mem::take(&mut self.affected);
        if self.knowledge == Knowledge::Complete {
            keys.append(&mut self.inherited);
        }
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
    }

    fn write(&mut self, key: ServiceKey) {
        let Some(writer) = &mut self.writer else {
            return;
        };
        let wanted = self.catalog.wanted(key);
        let (port, protocol, family) = (key.node_port, key.protocol.name(), key.family.name());
        let service = match &wanted {
            Wanted::Served(frontend) => Some(frontend.service.clone()),
            _ => None,
        };
        // While a file is unreadable, the endpoints of an inherited port may be in it.
        let has_no_backends =
            matches!(&wanted, Wanted::Served(frontend) if frontend.backends == Default::default());
        if has_no_backends && self.inherited.contains(&key) {
            return;
        }
        if wanted == Wanted::LeftAlone && self.catalog.is_reserved(port) {
            tracing::warn!(
                port,
                protocol,
                family,
                "a Service has a reserved port, which is not served; see --reserved-ports"
            );
        }
        let name = printable(service.as_ref().map_or("", Name::as_str)).into_owned();
        match writer.write(key, &wanted) {
            Ok(()) => {
                tracing::debug!(port, protocol, family, service = name, "written");
                self.failures.remove(&key);
            }
            Err(error) => {
                let failure = Failure {
                    service,
                    cause: format!("{error:#}"),
                };
                if self.failures.insert(key, failure.clone()).as_ref() != Some(&failure) {
                    tracing::error!(
                        port,
                        protocol,
                        family,
                        service = name,
                        "cannot write the port, and will retry: {}",
                        failure.cause
                    );
                }
            }
        }
    }
}
