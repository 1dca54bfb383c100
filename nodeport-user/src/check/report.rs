//! What `check` found, as text and as JSON.

use std::fmt;

use serde::Serialize;

use crate::allocation::{KnownRange, Owner};
use crate::output::printable;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub(super) services: usize,
    /// Distinct hard-coded numbers.
    pub(super) ports: usize,
    pub(super) range: KnownRange,
    pub(super) cluster_checked: bool,
    pub(super) findings: Vec<Finding>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Finding {
    pub file: String,
    pub line: usize,
    pub service: String,
    pub port: u16,
    #[serde(flatten)]
    pub problem: Problem,
    /// A port of the static band to use instead.
    pub suggestion: Option<u16>,
}

#[derive(Serialize)]
pub(super) struct Problem {
    pub severity: Severity,
    pub kind: &'static str,
    pub message: String,
    pub owner: Option<Owner>,
    /// Whether another number would solve it.
    #[serde(skip)]
    pub needs_other_port: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Warning,
    Error,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Warning => "warning",
            Self::Error => "error",
        })
    }
}

impl Report {
    pub fn fails(&self, strict: bool) -> bool {
        self.count(Severity::Error) > 0 || (strict && !self.findings.is_empty())
    }

    fn count(&self, severity: Severity) -> usize {
        self.findings
            .iter()
            .filter(|finding| finding.problem.severity == severity)
            .count()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Finding {
            file,
            line,
            service,
            port,
            problem,
            suggestion,
        } in &self.findings
        {
            let Problem {
                severity,
                kind,
                message,
                ..
            } = problem;
            let advice = match (suggestion, self.cluster_checked) {
                (Some(other), true) => format!("; try {other}, which no Service holds"),
                (Some(other), false) => format!("; try {other}, which this input does not use"),
                (None, _) => String::new(),
            };
            let text = format!(
                "{file}:{line}: {severity}: {service}: port {port} {message}{advice} [{kind}]"
            );
            writeln!(f, "{}", printable(&text))?;
        }
        writeln!(
            f,
            "Checked {} with {}{}: {}, {}.",
            counted(self.services, "Service"),
            counted(self.ports, "hard-coded port"),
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

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
