//! What is wrong with each port. A problem is logged when it arises, however often it is met.

use std::collections::{BTreeMap, BTreeSet};

use nodeport_common::ServiceKey;

use crate::{
    cluster::services::catalog::{Catalog, Wanted},
    report::state::{AgentState, PortProblem},
    text::printable,
};

#[derive(Default)]
pub(crate) struct Problems {
    write_failures: Ledger,
    reserved_claims: Ledger,
    lost_claims: Ledger,
    annotation_mistakes: Ledger,
    backend_ports: BTreeSet<ServiceKey>,
    has_news: bool,
}

#[derive(Default)]
struct Ledger(BTreeMap<ServiceKey, Vec<PortProblem>>);

impl Ledger {
    /// Tells whether that changed anything.
    fn set(&mut self, key: ServiceKey, problems: Vec<PortProblem>) -> bool {
        let old = self.0.remove(&key).unwrap_or_default();
        for problem in problems.iter().filter(|problem| !old.contains(problem)) {
            tracing::warn!(
                port = problem.node_port,
                protocol = problem.protocol,
                family = problem.family,
                service = &*printable(problem.service.as_deref().unwrap_or_default()),
                "{}",
                printable(&problem.cause)
            );
        }
        let has_changed = old != problems;
        if !problems.is_empty() {
            self.0.insert(key, problems);
        }
        has_changed
    }

    fn all(&self) -> Vec<PortProblem> {
        self.0.values().flatten().cloned().collect()
    }
}

pub(crate) fn problem(
    key: ServiceKey,
    service: Option<(&str, &str)>,
    cause: String,
) -> PortProblem {
    PortProblem {
        node_port: key.node_port,
        protocol: key.protocol.name().to_owned(),
        family: key.family.name().to_owned(),
        service: service.map(|(name, _)| name.to_owned()),
        uid: service.map_or("", |(_, uid)| uid).to_owned(),
        cause,
    }
}

impl Problems {
    pub(crate) fn failed_keys(&self) -> impl ExactSizeIterator<Item = &ServiceKey> {
        self.write_failures.0.keys()
    }

    pub(crate) fn note_write(
        &mut self,
        key: ServiceKey,
        wanted: &Wanted,
        error: Option<anyhow::Error>,
    ) {
        let service = match wanted {
            Wanted::Served(frontend) => Some((frontend.service.as_str(), &*frontend.uid)),
            _ => None,
        };
        let cause = error.map(|error| format!("cannot write the port, and will retry: {error:#}"));
        let failures = cause
            .map(|cause| problem(key, service, cause))
            .into_iter()
            .collect();
        if self.write_failures.set(key, failures) {
            self.has_news = true;
            if self.write_failures.0.is_empty() {
                tracing::info!("every port is written again");
            }
        }
    }

    pub(crate) fn note_claims(&mut self, key: ServiceKey, wanted: &Wanted, catalog: &Catalog) {
        let claimants = catalog.claimants(key.node_port);
        let (mut reserved, mut lost, mut mistakes) = (Vec::new(), Vec::new(), Vec::new());
        for (name, service) in
            claimants.filter(|(_, service)| service.is_ours && service.keys().any(|own| own == key))
        {
            let mistake = service.annotation_mistake();
            let service = Some((name.as_str(), &*service.uid));
            mistakes.extend(mistake.map(|cause| problem(key, service, cause)));
            match wanted {
                Wanted::Served(winner) if winner.service != *name => {
                    let cause = format!("{} claims the same port, and gets it", winner.service);
                    lost.push(problem(key, service, cause));
                }
                _ if catalog.is_reserved(key.node_port) => {
                    let cause =
                        "a Service has a reserved port, which is not served; see --reserved-ports";
                    reserved.push(problem(key, service, cause.to_owned()));
                }
                _ => {}
            }
        }
        self.has_news |= self.reserved_claims.set(key, reserved) | self.lost_claims.set(key, lost);
        self.has_news |= self.annotation_mistakes.set(key, mistakes);
        self.has_news |= match catalog.has_host_endpoint_on(key) {
            true => self.backend_ports.insert(key),
            false => self.backend_ports.remove(&key),
        };
    }

    /// Costs nothing unless something has changed since the last call.
    pub(crate) fn publish(&mut self, state: &mut AgentState) {
        if std::mem::take(&mut self.has_news) {
            state.write_failures = self.write_failures.all();
            state.reserved_claims = self.reserved_claims.all();
            state.annotation_mistakes = self.annotation_mistakes.all();
            state.lost_claims = self.lost_claims.all();
            state.backend_ports = self.backend_ports.iter().map(|key| key.node_port).collect();
            state.backend_ports.dedup();
        }
    }
}
