//! What is wrong with each port. A problem is logged when it arises, however often it is met.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    cluster::services::catalog::{Catalog, Wanted},
    dataplane::frontends::PortKey,
    report::state::{AgentState, PortProblem},
    text::printable,
};

#[derive(Default)]
pub(crate) struct Problems {
    write_failures: Ledger,
    reserved_claims: Ledger,
    lost_claims: Ledger,
    annotation_mistakes: Ledger,
    backend_ports: BTreeSet<PortKey>,
    has_news: bool,
}

#[derive(Default)]
struct Ledger(BTreeMap<PortKey, Vec<PortProblem>>);

impl Ledger {
    /// Tells whether that changed anything.
    fn set(&mut self, key: PortKey, problems: Vec<PortProblem>) -> bool {
        let old = self.0.remove(&key).unwrap_or_default();
        for problem in problems.iter().filter(|problem| !old.contains(problem)) {
            tracing::warn!(
                port = problem.dialled().port,
                address = problem
                    .address
                    .map(|address| tracing::field::display(address.ip())),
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

impl Problems {
    pub(crate) fn failed_keys(&self) -> impl ExactSizeIterator<Item = &PortKey> {
        self.write_failures.0.keys()
    }

    pub(crate) fn note_write(
        &mut self,
        key: PortKey,
        catalog: &Catalog,
        error: Option<anyhow::Error>,
    ) {
        let service = catalog
            .owner_of(key)
            .map(|(name, service)| (name.as_str(), &*service.uid));
        let cause = error.map(|error| format!("cannot write the port, and will retry: {error:#}"));
        let failures = cause
            .map(|cause| PortProblem::new(key, service, cause))
            .into_iter()
            .collect();
        if self.write_failures.set(key, failures) {
            self.has_news = true;
            if self.write_failures.0.is_empty() {
                tracing::info!("every port is written again");
            }
        }
    }

    pub(crate) fn note_claims(&mut self, key: PortKey, wanted: &Wanted, catalog: &Catalog) {
        let (mut reserved, mut lost, mut mistakes) = (Vec::new(), Vec::new(), Vec::new());
        let winner = catalog.owner_of(key).map(|(name, _)| name);
        for (name, claimant) in catalog.claimants_of(key) {
            let service = Some((name.as_str(), &*claimant.uid));
            let is_served = claimant.is_ours && catalog.is_of_served_kind(key, claimant);
            // Its node ports' ranges hold whoever serves them.
            if is_served || catalog.ranges(key).is_some() {
                mistakes.extend(
                    claimant
                        .annotation_mistakes()
                        .map(|cause| PortProblem::new(key, service, cause)),
                );
            }
            match winner {
                _ if !is_served => {}
                Some(winner)
                    if winner != name
                        && (key.address.is_some() || matches!(wanted, Wanted::Served(_))) =>
                {
                    let cause = format!("{winner} claims the same port, and gets it");
                    lost.push(PortProblem::new(key, service, cause));
                }
                _ if catalog.withholds(key, claimant) => {
                    let cause =
                        "a Service has a reserved port, which is not served; see --reserved-ports";
                    reserved.push(PortProblem::new(key, service, cause.to_owned()));
                }
                _ => {}
            }
        }
        self.has_news |= self.reserved_claims.set(key, reserved) | self.lost_claims.set(key, lost);
        self.has_news |= self.annotation_mistakes.set(key, mistakes);
        self.has_news |= match key.address.is_none() && catalog.has_host_endpoint_on(key.service) {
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
            state.backend_ports = self.backend_ports.iter().map(|key| key.port()).collect();
            state.backend_ports.dedup();
        }
    }
}
