//! The answer in one sentence, and the next step.

use serde::Serialize;

use super::failing::{self, Failing};
use crate::{
    cluster::allocation::Probe,
    config::{invocation::program_name, ports::Dialled},
    inspect::{
        failure::Failure,
        survey::{Survey, node::Entry},
    },
    report::finding::{Finding, Kind, Severity},
};

#[derive(Serialize)]
pub(super) struct Verdict {
    pub state: State,
    pub message: String,
    pub next: String,
    /// Of a failing port: what was seen, and what is inferred from it.
    #[serde(flatten)]
    pub failure: Option<Failure>,
    /// The message, without those.
    #[serde(skip)]
    pub headline: Option<String>,
    /// The index of the finding that it is made of.
    #[serde(skip)]
    pub repeated_finding: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum State {
    /// A Service has it.
    Held,
    /// A Service that could not be listed has it, or it is leaked.
    Allocated,
    Terminating,
    Leaked,
    Collision,
    Drift,
    /// A Service has it, and its clients fail.
    Failing,
    /// A process or a pod has it, and no Service.
    Host,
    /// A Service can have it, but not every other view was in reach.
    Allocatable,
    Free,
    Unknown,
}

/// The errors that are an answer in themselves, the most telling first.
const TROUBLES: [(Kind, State); 6] = [
    (Kind::Terminating, State::Terminating),
    (Kind::Leaked, State::Leaked),
    (Kind::Collision, State::Collision),
    (Kind::HostPort, State::Collision),
    (Kind::Drift, State::Drift),
    (Kind::Failing, State::Failing),
];

impl Verdict {
    pub(super) fn reach(
        survey: &Survey,
        port: u16,
        findings: &[Finding],
        failing: Option<Failing>,
    ) -> Self {
        Self::of(Dialled::of(port, None), findings, failing, || {
            service(survey, port)
                .or_else(|| at_addresses(survey))
                .or_else(|| host(survey, port))
                .or_else(|| connection(survey))
                .unwrap_or_else(|| nobody(survey, port))
        })
    }

    /// `otherwise` answers where no finding does.
    pub(super) fn of(
        port: Dialled,
        findings: &[Finding],
        failing: Option<Failing>,
        otherwise: impl FnOnce() -> Answer,
    ) -> Self {
        for (kind, state) in TROUBLES {
            let is_it =
                |finding: &Finding| finding.kind == kind && finding.severity == Severity::Error;
            if let Some(index) = findings.iter().position(is_it) {
                let failing = failing.filter(|_| state == State::Failing);
                return Self {
                    state,
                    headline: (failing.as_ref())
                        .map(|failing| format!("Port {port} {}.", failing.predicate)),
                    failure: failing.map(|failing| failing.failure),
                    message: findings[index].message.clone(),
                    next: findings[index].next.clone(),
                    repeated_finding: Some(index),
                };
            }
        }
        let (state, predicate, next) = otherwise();
        Self {
            state,
            message: format!("Port {port} {predicate}."),
            next,
            failure: None,
            headline: None,
            repeated_finding: None,
        }
    }

    /// Fails if too little was in reach to say anything.
    pub(super) fn has_finding(
        &self,
        port: impl std::fmt::Display,
        findings: &[Finding],
    ) -> anyhow::Result<bool> {
        // A backend that is passed over fails no client.
        let has_finding = findings
            .iter()
            .any(|finding| finding.kind != Kind::PassedOver);
        anyhow::ensure!(
            has_finding || self.state != State::Unknown,
            "whether port {port} is free is unknown"
        );
        Ok(has_finding)
    }
}

/// The text completes "Port N ...", and is followed by the next step.
pub(super) type Answer = (State, String, String);

fn service(survey: &Survey, port: u16) -> Option<Answer> {
    let mut entries = survey
        .nodes
        .iter()
        .flat_map(|node| node.view.entries().iter().map(move |entry| (node, entry)));
    if let [owner, ..] = survey.owners_of(port) {
        let (predicate, target) = (
            format!("belongs to Service {} ({})", owner.service, owner.usage()),
            owner.for_kubectl(),
        );
        // Under the Local policy, a node without one of the pods is meant to have none.
        let has_none_anywhere =
            survey.nodes.len() > 1 && entries.clone().all(|(_, entry)| entry.backends.is_empty());
        let lacks_backends = |entry: &Entry| {
            entry.backends.is_empty()
                && (has_none_anywhere || entry.external_traffic_policy != "Local")
        };
        return Some(match entries.find(|(_, entry)| lacks_backends(entry)) {
            Some((node, entry)) => {
                let lack = format!(
                    "{predicate}, which has no {} backends for {}",
                    entry.label(),
                    node.place()
                );
                match failing::foreseen(node) {
                    Some(failure) => (
                        State::Held,
                        format!("{lack}: {}", failure.cause),
                        failure.next,
                    ),
                    None => (
                        State::Held,
                        lack,
                        format!(
                            "Look at its selector and its pods' readiness: kubectl describe {target}"
                        ),
                    ),
                }
            }
            None => held(
                survey,
                predicate,
                format!("take it from that Service: kubectl edit {target}"),
            ),
        });
    }
    if let Some((node, entry)) = entries.next() {
        let predicate = format!(
            "is forwarded for Service {} on {}",
            entry.service,
            node.place()
        );
        return Some(held(
            survey,
            predicate,
            "take it from that Service.".to_owned(),
        ));
    }
    (survey.probes.get(&port) == Some(&Probe::Taken)).then(|| {
        let predicate = "is allocated: to a Service that could not be listed, or leaked".to_owned();
        (
            State::Allocated,
            predicate,
            "Use another port, or ask again when the Services of all namespaces can be listed."
                .to_owned(),
        )
    })
}

fn at_addresses(survey: &Survey) -> Option<Answer> {
    let entry = survey
        .nodes
        .iter()
        .find_map(|node| node.view.at_addresses().first())?;
    let next = format!(
        "That is no node port. For its clients, ask `{} explain {}`.",
        program_name(),
        entry.dialled()
    );
    let has_host_holder = survey
        .nodes
        .iter()
        .any(|node| !node.view.listeners().is_empty());
    (!has_host_holder && !survey.range.range.contains(entry.dialled().port)).then(|| {
        (
            State::Held,
            format!(
                "is served for Service {} at {}",
                entry.service,
                entry.dialled()
            ),
            next,
        )
    })
}

/// The asker may want the number, or may have clients that fail.
fn held(survey: &Survey, predicate: String, taking: String) -> Answer {
    let to_have_it = format!("To have the number, {taking}");
    match failing::activity(&survey.nodes) {
        None => (
            State::Held,
            predicate,
            format!("Use another port, or {taking}"),
        ),
        Some((activity, None)) => (State::Held, format!("{predicate}; {activity}"), to_have_it),
        Some((activity, Some(next))) => (
            State::Held,
            format!("{predicate}; {activity}"),
            format!("{next} {to_have_it}"),
        ),
    }
}

fn host(survey: &Survey, port: u16) -> Option<Answer> {
    let listener = survey.nodes.iter().find_map(|node| {
        Some(format!(
            "is held by {} on {}",
            node.view.listeners().first()?.holder,
            node.place()
        ))
    });
    let declared = || {
        let declared = survey.host_ports().find(|declared| declared.port == port)?;
        Some(format!("is a hostPort of pod {}", declared.pod))
    };
    let next = "Use another port, or move what holds this one.".to_owned();
    Some((State::Host, listener.or_else(declared)?, next))
}

fn connection(survey: &Survey) -> Option<Answer> {
    survey.nodes.iter().find_map(|node| {
        let connection = node.view.sockets.known()?.connection.as_ref()?;
        let predicate = format!(
            "is the local port of a {} connection on {}, held by {}",
            connection.protocol,
            node.place(),
            connection.holder
        );
        let next = "A bind can fail until that ends. To keep outgoing connections off the port, add it to net.ipv4.ip_local_reserved_ports.";
        Some((State::Host, predicate, next.to_owned()))
    })
}

fn nobody(survey: &Survey, port: u16) -> Answer {
    let is_in_range = survey.range.range.contains(port);
    // A dry run accepts any port outside the range.
    let is_unallocated = survey.probes.get(&port) == Some(&Probe::Free);
    let is_allocatable = is_in_range && is_unallocated && survey.claims.known().is_some();
    let is_ruled_out = survey.range.rules_out(port);
    let knows_hosts = survey.pods.known().is_some()
        && survey
            .nodes
            .iter()
            .all(|node| node.view.sockets.known().is_some());
    let knows_maps = survey
        .nodes
        .iter()
        .all(|node| node.view.maps.known().is_some());
    let place = match survey.nodes.as_slice() {
        [only] => only.place(),
        _ => "any node".to_owned(),
    };
    let sockets = survey
        .nodes
        .iter()
        .filter_map(|node| node.view.sockets.known());
    let leftovers = match sockets.map(|sockets| sockets.time_wait).sum::<usize>() {
        0 => "",
        _ => {
            " The TIME_WAIT leftovers end within a minute, and stop only a bind without SO_REUSEADDR."
        }
    };
    if is_allocatable && knows_hosts && knows_maps {
        let predicate =
            format!("is free: no Service or pod claims it, and nothing listens on {place}");
        (
            State::Free,
            predicate,
            format!("A Service can have it now.{leftovers}"),
        )
    } else if is_allocatable {
        let predicate =
            "can be allocated; whether something on the nodes uses it is unknown".to_owned();
        let next = format!(
            "A Service can have it now. `{} explain {port} --all-nodes` looks at the nodes.",
            program_name()
        );
        (State::Allocatable, predicate, next + leftovers)
    } else if !is_in_range
        && (is_unallocated || is_ruled_out)
        && knows_hosts
        && knows_maps
        && survey.knows_all_owners()
    {
        let assumed = if is_ruled_out { "" } else { "assumed " };
        let predicate = format!("is unused: no pod claims it, and nothing listens on {place}");
        (
            State::Free,
            predicate,
            format!(
                "A process can have it, but no Service: it is outside the {assumed}node port range.{leftovers}"
            ),
        )
    } else {
        let predicate =
            "has no holder in the views within reach, but the others are unknown".to_owned();
        (
            State::Unknown,
            predicate,
            format!("Mend what the unknown views name, and ask again.{leftovers}"),
        )
    }
}
