//! What `check` found, as text and as JSON.

use std::{collections::BTreeSet, fmt};

use anyhow::{Result, ensure};
use serde::{Serialize, Serializer, ser::SerializeStruct};

use crate::{
    cluster::{
        allocation::{KnownRange, Owner},
        manifest::Unread,
    },
    report::finding::{Finding, Kind, Severity},
    text::{counted, printable},
};

pub(super) const SERVICE: &str = "Service";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub(super) services: usize,
    /// Distinct hard-coded numbers.
    pub(super) ports: usize,
    pub(super) host_ports: usize,
    pub(super) range: KnownRange,
    pub(super) cluster_checked: bool,
    pub(super) findings: Vec<Entry>,
    pub(super) unread: Vec<Unread>,
}

/// A problem, at its place in the input.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Entry {
    pub file: String,
    pub line: usize,
    /// The kind of the object that `service` names.
    pub object: String,
    pub service: String,
    pub port: u16,
    #[serde(flatten)]
    pub problem: Problem,
    /// A port of the static band to use instead.
    pub suggestion: Option<u16>,
    #[serde(skip)]
    pub suggestion_has_no_owner: bool,
}

#[derive(Serialize)]
pub(super) struct Problem {
    /// Its message completes "port N ...".
    #[serde(flatten, serialize_with = "without_place")]
    pub finding: Finding,
    pub owner: Option<Owner>,
    /// Whether another number would solve it.
    #[serde(skip)]
    pub needs_other_port: bool,
    /// Whether the cluster said too little for the port to count as checked.
    #[serde(skip)]
    pub is_unseen: bool,
}

fn without_place<S: Serializer>(finding: &Finding, serializer: S) -> Result<S::Ok, S::Error> {
    let mut fields = serializer.serialize_struct("Finding", 3)?;
    fields.serialize_field("severity", &finding.severity)?;
    fields.serialize_field("kind", &finding.kind)?;
    fields.serialize_field("message", &finding.message)?;
    fields.end()
}

impl Report {
    pub(crate) fn suggests_a_port(&self) -> bool {
        self.findings.iter().any(|entry| entry.suggestion.is_some())
    }

    pub(crate) fn has_an_error(&self) -> bool {
        self.count(Severity::Error) > 0
    }

    /// An error is an answer. Without one, a port that could not be seen leaves the job undone.
    pub fn fails(&self, strict: bool) -> Result<bool> {
        if self.has_an_error() {
            return Ok(true);
        }
        let unseen = self.findings.iter().filter(|entry| entry.problem.is_unseen);
        let ports: BTreeSet<_> = unseen.map(|entry| entry.port).collect();
        ensure!(
            ports.is_empty(),
            "could not check {}; mend what the unknown findings name, or pass --offline",
            counted(ports.len(), "port")
        );
        Ok(strict && !self.findings.is_empty())
    }

    fn count(&self, severity: Severity) -> usize {
        self.findings
            .iter()
            .filter(|entry| entry.problem.finding.severity == severity)
            .count()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Entry {
            file,
            line,
            object,
            service,
            port,
            problem,
            suggestion,
            suggestion_has_no_owner,
        } in &self.findings
        {
            let Finding {
                severity,
                kind,
                message,
                ..
            } = &problem.finding;
            let advice = match (suggestion, suggestion_has_no_owner) {
                (Some(other), true) => format!("; try {other}, which no Service holds"),
                (Some(other), false) => format!("; try {other}, which this input does not use"),
                (None, _) => String::new(),
            };
            let subject = match kind {
                Kind::Invalid | Kind::Annotation => format!("{service}:"),
                _ if object == SERVICE => format!("{service}: port {port}"),
                _ => format!("{object} {service}: host port {port}"),
            };
            let text = format!("{file}:{line}: {severity}: {subject} {message}{advice} [{kind}]");
            writeln!(f, "{}", printable(&text))?;
        }
        for unread in &self.unread {
            writeln!(f, "{unread}")?;
        }
        writeln!(
            f,
            "Checked {} with {}{}{}: {}, {}.",
            counted(self.services, "Service"),
            counted(self.ports, "hard-coded port"),
            match self.host_ports {
                0 => String::new(),
                count => format!(" and {}", counted(count, "host port")),
            },
            if self.cluster_checked {
                ""
            } else {
                ", without the cluster"
            },
            counted(self.count(Severity::Error), "error"),
            counted(self.count(Severity::Warning), "warning"),
        )
    }
}
