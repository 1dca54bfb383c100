//! What the nodes' evidence says of one port's clients.

use std::time::Duration;

use crate::{
    config::ports::Dialled,
    inspect::{
        failure::{Failure, evidence::PortEvidence},
        survey::nodes::NodeReport,
    },
    report::{
        finding::{Finding, Kind, Severity},
        health::RECENT,
    },
    text::age,
};

/// A failure on one node, in one or more protocols and families.
pub(super) struct Failing {
    /// Completes "Port N ...".
    pub predicate: String,
    pub failure: Failure,
}

/// The first of them, and a finding for each and for each backend that is passed over.
pub(super) fn find(port: Dialled, nodes: &[NodeReport]) -> (Option<Failing>, Vec<Finding>) {
    let (mut first, mut findings) = (None, Vec::new());
    for node in nodes {
        let Some(evidence) = node.view.traffic.known() else {
            continue;
        };
        let mut failures: Vec<(Failure, Vec<&str>)> = Vec::new();
        for entry in &evidence.ports {
            // A process that has the number answers an unserved port's clients.
            let failure = Failure::of(entry, &evidence.host)
                .filter(|_| entry.is_served || node.view.listeners().is_empty());
            if let Some(failure) = failure {
                let protocol = entry.label.rsplit('/').next().unwrap_or_default();
                match failures.iter_mut().find(|(known, _)| *known == failure) {
                    Some((_, protocols)) => protocols.push(protocol),
                    None => failures.push((failure, vec![protocol])),
                }
            }
            let resting = entry
                .health
                .backend_outcomes
                .iter()
                .filter(|backend| backend.passed_over);
            findings.extend(resting.filter_map(|backend| {
                let predicate = format!("on {}: {}", node.place(), backend.passing_over()?);
                let next = "It comes back by itself once it answers.";
                Some(
                    Finding::at(port, Severity::Warning, Kind::PassedOver, predicate, next)
                        .on(node.name.clone()),
                )
            }));
        }
        for (failure, protocols) in failures {
            let predicate = format!("is failing on {} ({})", node.place(), protocols.join(", "));
            let whole = format!("{predicate}: {}", failure.summary());
            findings.push(
                Finding::at(port, Severity::Error, Kind::Failing, whole, &failure.next)
                    .on(node.name.clone()),
            );
            first.get_or_insert(Failing { predicate, failure });
        }
    }
    (first, findings)
}

/// Of a port that is not failing: what its clients have done. Completes "Port N belongs to ...", and
/// is followed by the next step if there is one.
pub(super) fn activity(nodes: &[NodeReport]) -> Option<(String, Option<String>)> {
    let evidence: Vec<_> = nodes
        .iter()
        .map(|node| node.view.traffic.known())
        .collect::<Option<_>>()?;
    let entries = || {
        evidence
            .iter()
            .flat_map(|evidence| &evidence.ports)
            .filter(|entry| entry.is_served)
    };
    entries()
        .next()
        .filter(|_| evidence.iter().all(|evidence| !evidence.host.is_abstaining))?;
    let place = match nodes {
        [only] => only.place(),
        _ => "any node".to_owned(),
    };
    let kept_out = entries()
        .filter_map(|entry| entry.kept_out)
        .min_by_key(|&(_, seconds)| seconds);
    if let Some((client, seconds)) = kept_out.filter(|&(_, seconds)| seconds < RECENT.as_secs()) {
        let next = "If that client should get in, add it to the Service's source ranges.";
        return Some((
            format!("its source ranges kept out {client} {seconds}s ago"),
            Some(next.to_owned()),
        ));
    }
    let before_the_node = "If clients fail, the fault is before the node: look at the address that they dial, and at the firewalls, security groups and load balancers on the way.";
    Some(match entries().filter_map(last_arrival).min() {
        None => (
            format!("nothing has arrived for it on {place}"),
            Some(before_the_node.to_owned()),
        ),
        Some(since) if since >= RECENT => (
            format!(
                "no new flow has arrived for it on {place} in {}",
                age(since)
            ),
            Some(before_the_node.to_owned()),
        ),
        Some(since) => (format!("its last client came {} ago", age(since)), None),
    })
}

fn last_arrival(entry: &PortEvidence) -> Option<Duration> {
    let turned_away = entry
        .health
        .turned_away
        .iter()
        .map(|turned| turned.seconds_ago);
    turned_away
        .chain(entry.health.last_flow_seconds_ago)
        .min()
        .map(Duration::from_secs)
}

/// Why the next client would fail there.
pub(super) fn foreseen(node: &NodeReport) -> Option<Failure> {
    node.view
        .traffic
        .known()?
        .ports
        .iter()
        .find_map(Failure::foreseen)
}
