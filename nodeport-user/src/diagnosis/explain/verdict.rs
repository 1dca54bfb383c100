//! The answer in one sentence, and the next step.

use serde::Serialize;

use crate::{
    allocation::Probe,
    check::Severity,
    diagnosis::{risks::Finding, survey::Survey},
    plugin::program_name,
};

#[derive(Serialize)]
pub struct Verdict {
    pub state: State,
    pub message: String,
    pub next: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    /// A Service has it.
    Held,
    Terminating,
    Leaked,
    Collision,
    Drift,
    /// A process or a pod has it, and no Service.
    Host,
    /// A Service can have it, but not every other view was in reach.
    Allocatable,
    Free,
    Unknown,
}

impl State {
    pub fn is_trouble(self) -> bool {
        matches!(
            self,
            Self::Terminating | Self::Leaked | Self::Collision | Self::Drift
        )
    }
}

/// The errors that are an answer in themselves, the most telling first.
const TROUBLES: [(&str, State); 5] = [
    ("terminating", State::Terminating),
    ("leaked", State::Leaked),
    ("collision", State::Collision),
    ("host-port", State::Collision),
    ("drift", State::Drift),
];

impl Verdict {
    /// A finding that becomes the verdict is taken out of `findings`.
    pub fn reach(survey: &Survey, port: u16, findings: &mut Vec<Finding>) -> Self {
        for (kind, state) in TROUBLES {
            let is_it =
                |finding: &Finding| finding.kind == kind && finding.severity == Severity::Error;
            if let Some(index) = findings.iter().position(is_it) {
                let Finding { message, next, .. } = findings.remove(index);
                return Self {
                    state,
                    message,
                    next,
                };
            }
        }
        let (state, predicate, next) = service(survey, port)
            .or_else(|| host(survey, port))
            .unwrap_or_else(|| nobody(survey, port));
        Self {
            state,
            message: format!("Port {port} {predicate}."),
            next,
        }
    }
}

/// The text completes "Port N ...", and is followed by the next step.
type Answer = (State, String, String);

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
        return Some(match entries.find(|(_, entry)| entry.backends.is_empty()) {
            Some((node, entry)) => (
                State::Held,
                format!(
                    "{predicate}, which has no {} backends for {}",
                    entry.label(),
                    node.place()
                ),
                format!(
                    "Look at its selector, its pods' readiness and its traffic policy: kubectl describe {target}"
                ),
            ),
            None => (
                State::Held,
                predicate,
                format!("Use another port, or take it from that Service: kubectl edit {target}"),
            ),
        });
    }
    if let Some((node, entry)) = entries.next() {
        let predicate = format!(
            "is forwarded for Service {} on {}",
            entry.service,
            node.place()
        );
        return Some((
            State::Held,
            predicate,
            "Use another port, or take it from that Service.".to_owned(),
        ));
    }
    (survey.probes.get(&port) == Some(&Probe::Taken)).then(|| {
        let predicate = "is allocated: to a Service that you may not list, or leaked".to_owned();
        (
            State::Held,
            predicate,
            "Use another port, or ask someone who may list Services in all namespaces.".to_owned(),
        )
    })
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

fn nobody(survey: &Survey, port: u16) -> Answer {
    let is_in_range = survey.range.range.contains(port);
    let is_allocatable =
        survey.claims.known().is_some() && survey.probes.get(&port) == Some(&Probe::Free);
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
    } else if !is_in_range && knows_hosts && survey.knows_all_owners() {
        let predicate = format!("is unused: no pod claims it, and nothing listens on {place}");
        (
            State::Free,
            predicate,
            format!(
                "A process can have it, but no Service: it is outside the node port range.{leftovers}"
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
