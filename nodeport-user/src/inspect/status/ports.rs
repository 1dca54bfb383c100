//! The ports whose clients fail or have been turned away, and the backends that are passed over.

use std::time::Duration;

use crate::{
    inspect::failure::{
        Failure, MORE_PORTS, Nature,
        evidence::{Evidence, PortEvidence},
    },
    report::{
        finding::{Finding, Kind},
        health::REMEMBERED,
    },
    text::age,
};

/// The ports that turn clients away for want of a backend. The node is in order, so these are no findings.
pub(super) fn notices(evidence: &Evidence) -> Vec<String> {
    let ports = evidence.ports.iter();
    ports
        .filter_map(|port| failure(port, evidence, Nature::Lack))
        .collect()
}

fn subject(port: &PortEvidence) -> String {
    format!("{} of {}", port.label, port.service)
}

fn failure(port: &PortEvidence, evidence: &Evidence, nature: Nature) -> Option<String> {
    let failure = Failure::of(port, &evidence.host).filter(|failure| failure.nature == nature)?;
    Some(format!(
        "{} is failing: {}",
        subject(port),
        failure.summary()
    ))
}

pub(super) fn findings(evidence: &Evidence) -> Vec<Finding> {
    let mut findings = Vec::new();
    for port in &evidence.ports {
        let (subject, fault) = (subject(port), failure(port, evidence, Nature::Fault));
        findings.extend(fault.map(|message| Finding::error(Kind::Failing, message)));
        let backends = port.health.backend_outcomes.iter();
        findings.extend(backends.filter_map(|backend| {
            Some(Finding::warning(
                Kind::PassedOver,
                format!("{subject}: {}", backend.passing_over()?),
            ))
        }));
        findings.extend(shortages(port, &subject));
    }
    findings.sort_by_key(|finding| finding.kind);
    findings
}

fn shortages(port: &PortEvidence, subject: &str) -> impl Iterator<Item = Finding> {
    port.health.turned_away.iter().filter_map(move |turned| {
        let (kind, cause) = match &*turned.reason {
            "table_full" => (
                Kind::TableFull,
                "it had used up its share of the flow table; raise --max-flows".to_owned(),
            ),
            "no_source_port" => (
                Kind::NoSourcePort,
                format!(
                    "every source port to {} was in use; {MORE_PORTS}",
                    turned.last_backend
                ),
            ),
            _ => return None,
        };
        let for_udp = match port.label.contains("/UDP") {
            true => ", or shorten --udp-timeout",
            false => "",
        };
        let since = Duration::from_secs(turned.seconds_ago);
        let message = format!(
            "{subject} refused a flow {} ago: {cause}{for_udp}",
            age(since)
        );
        (since < REMEMBERED).then(|| Finding::error(kind, message))
    })
}
