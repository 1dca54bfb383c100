//! What is wrong in a survey, and what to do about it.

use std::{collections::HashSet, time::Duration};

use super::{Survey, listeners::Listener, nodes::NodeReport};
use crate::{
    cluster::allocation::{HostPort, LONGEST_REPAIR, Owner, Role},
    config::{invocation::program_name, ports::Dialled},
    report::{
        collisions,
        finding::{Finding, Kind, Severity},
    },
    text::age,
};

impl Survey {
    /// In order of port.
    pub(crate) fn risks(&self, only: Option<u16>) -> Vec<Finding> {
        let owners = self
            .claims
            .known()
            .into_iter()
            .flat_map(|claims| claims.owners.iter());
        let mut findings: Vec<_> = owners
            .flat_map(|owner| self.risks_of_owner(owner))
            .collect();
        findings.extend(self.leaked_ports().map(|port| self.leak(port)));
        findings.extend(
            self.host_ports()
                .filter_map(|declared| self.risk_of_host_port(declared)),
        );
        for node in &self.nodes {
            let listeners = node.view.listeners().iter();
            let risks = listeners.filter_map(|listener| self.risk_of_listener(node, listener));
            findings.extend(
                risks
                    .chain(drift(node))
                    .map(|finding| finding.on(node.name.clone())),
            );
        }
        let mut told = HashSet::new();
        let mistakes = self.nodes.iter().flat_map(|node| &node.mistakes);
        findings.extend(
            mistakes
                .filter(|finding| told.insert(&finding.message))
                .cloned(),
        );
        findings.retain(|finding| only.is_none() || finding.port == only);
        findings.sort_by_key(|finding| finding.port);
        findings
    }

    pub(crate) fn host_ports(&self) -> impl Iterator<Item = &HostPort> {
        self.pods
            .known()
            .into_iter()
            .flat_map(|pods| &pods.host_ports)
    }

    fn risks_of_owner(&self, owner: &Owner) -> Vec<Finding> {
        let Owner { port, service, .. } = owner;
        let mut findings = Vec::new();
        let mut add = |severity, kind, predicate: String, next: &str| {
            findings.push(Finding::about(*port, severity, kind, predicate, next))
        };
        if owner.terminating_since.is_some() {
            let next = format!(
                "Mend the controller behind the finalizer. If it is gone for good, remove the finalizer: kubectl edit {}",
                owner.for_kubectl()
            );
            add(
                Severity::Error,
                Kind::Terminating,
                format!("is kept by {service}, which {}", owner.deletion()),
                &next,
            );
        }
        if let [first, ..] = self.owners_of(*port)
            && first.service != *service
        {
            let predicate = format!(
                "belongs to both {} and {service}, of which the newer is served",
                first.service
            );
            add(
                Severity::Error,
                Kind::Duplicate,
                predicate,
                "Recreate one of them with another port.",
            );
        }
        if let Some(severity) = self.port_use().out_of_range(*port) {
            let predicate = format!("of {service} is out of range {}", self.range);
            add(
                severity,
                Kind::OutOfRange,
                predicate,
                "Move it into the range: the Service could not be created again as it is.",
            );
        }
        if self.port_use().is_reserved(*port) {
            let predicate = format!(
                "of {service} is reserved for the node itself, so nodeport does not serve it"
            );
            add(
                Severity::Error,
                Kind::Reserved,
                predicate,
                "Give the Service another port, or change --reserved-ports.",
            );
        }
        findings
    }

    fn leak(&self, port: u16) -> Finding {
        let releases = self.nodes.iter().flat_map(|node| node.view.releases());
        let deleted = releases.filter(|release| release.port == port && release.was_deleted);
        let since = deleted
            .map(|release| Duration::from_secs(release.seconds_ago))
            .min();
        let expectation = match since.map(|since| LONGEST_REPAIR.checked_sub(since)) {
            None => {
                "The API server's repair frees a port 6 to 9 minutes after it leaks.".to_owned()
            }
            Some(Some(left)) => format!(
                "The API server's repair should free it within {}.",
                age(left)
            ),
            Some(None) => {
                "The API server's repair is overdue: look for `portallocator` in its log."
                    .to_owned()
            }
        };
        Finding::about(
            port,
            Severity::Error,
            Kind::Leaked,
            "is probably leaked: it is allocated, but no Service holds it",
            format!(
                "Free it now: `{program} reclaim {port}`. {expectation} To wait for that: `{program} wait {port} --for free --timeout 10m`.",
                program = program_name()
            ),
        )
    }

    pub(super) fn captor(&self, port: u16, protocol: &str) -> Option<&Owner> {
        self.claims.known()?.owners.captor(port, protocol)
    }

    fn risk_of_host_port(&self, declared: &HostPort) -> Option<Finding> {
        let HostPort {
            port,
            protocol,
            pod,
            ..
        } = declared;
        let subject = format!("is a {protocol} hostPort of pod {pod}");
        let (severity, predicate, next) = if let Some(owner) = self.captor(*port, protocol) {
            if declared.host_network && owner.selects(declared) {
                return None;
            }
            (
                Severity::Error,
                format!("{subject}, and a node port of {}", owner.service),
                "Move the pod or the Service to another port.",
            )
        } else if let Some(rival) = self.rival_of(declared) {
            (
                Severity::Error,
                format!("{subject}, but {} has it on that node", rival.holder),
                "Move one of them to another port.",
            )
        } else if self.range.range.contains(*port) {
            (
                Severity::Warning,
                format!("{subject}, and inside the node port range"),
                "Move the pod out of the range, before a Service is given this port.",
            )
        } else {
            return None;
        };
        let finding = Finding::about(*port, severity, Kind::HostPort, predicate, next);
        Some(finding.on(declared.node.clone()))
    }

    /// A listener that keeps a host-network pod from binding the port that it declares.
    fn rival_of(&self, declared: &HostPort) -> Option<&Listener> {
        let node = self
            .nodes
            .iter()
            .find(|node| node.name.is_some() && node.name == declared.node)?;
        let mut listeners = node.view.listeners().iter().filter(|listener| {
            listener.address.port() == declared.port && listener.protocol == declared.protocol
        });
        let may_be_its_own = |listener: &Listener| {
            listener.cgroup.is_none() || listener.pod.as_ref() == Some(&declared.pod)
        };
        (declared.host_network && !listeners.clone().any(may_be_its_own))
            .then(|| listeners.next())?
    }

    fn risk_of_listener(&self, node: &NodeReport, listener: &Listener) -> Option<Finding> {
        let port = listener.address.port();
        let Listener {
            protocol,
            address,
            holder,
            ..
        } = listener;
        let subject = format!(
            "has a {protocol} listener on {}, {holder} at {address}",
            node.place()
        );
        if let Some(service) = &listener.collides_with {
            let predicate = format!("{subject}; {service} keeps the port and takes its traffic");
            return Some(Finding::about(
                port,
                Severity::Error,
                Kind::Collision,
                predicate,
                "Move the listener or the Service to another port.",
            ));
        }
        if !collisions::is_exposed(*address, listener.command.as_deref()) {
            return None;
        }
        let is_served_here = node
            .view
            .entries()
            .iter()
            .any(|entry| entry.port == port && entry.protocol == *protocol);
        let is_backend = |owner: &Owner| {
            self.host_ports().any(|declared| {
                listener.pod.as_ref() == Some(&declared.pod) && owner.selects(declared)
            })
        };
        match self.captor(port, protocol) {
            Some(owner) if is_backend(owner) => None,
            // The node's proxy answers health checks itself; a served port's listeners were judged above.
            Some(owner) if owner.role == Role::HealthCheckNodePort || is_served_here => None,
            Some(owner) => {
                let predicate = format!("{subject}, and is a node port of {}", owner.service);
                Some(Finding::about(port, Severity::Error, Kind::Collision, predicate, "Move the listener or the Service to another port."))
            }
            None => (self.range.range.contains(port) && !is_served_here && !self.port_use().is_reserved(port)).then(|| {
                let predicate = format!("{subject}, inside the node port range");
                let next = "Move the listener out of the range: Kubernetes may give this port to any Service.";
                Finding::about(port, Severity::Warning, Kind::Listener, predicate, next)
            }),
        }
    }
}

fn drift(node: &NodeReport) -> impl Iterator<Item = Finding> {
    let next = match node.view.agent.known() {
        Some(_) => "The agent is behind the API: see `nodeport status` and its log.",
        None => "No agent answers there, so the maps are frozen: start it.",
    };
    node.drifts().iter().map(move |drift| {
        let predicate = format!(
            "({}) on {} {}",
            drift.entries.join(", "),
            node.place(),
            drift.difference
        );
        let dialled = Dialled {
            address: drift.address,
            port: drift.port,
        };
        Finding::at(dialled, Severity::Error, Kind::Drift, predicate, next)
    })
}
