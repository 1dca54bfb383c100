//! One thing that is wrong, and the next step.

use std::fmt;

use serde::Serialize;

use super::survey::NodeReport;
use crate::output::{Severity, printable};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Terminating,
    Leaked,
    Duplicate,
    Reserved,
    Collision,
    Drift,
    OutOfRange,
    HostPort,
    Listener,
    AutomaticBand,
    BandFull,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub kind: Kind,
    pub port: Option<u16>,
    pub node: Option<String>,
    pub message: String,
    /// The next step.
    pub next: String,
}

impl Finding {
    /// `predicate` completes "Port N ...".
    pub fn about(
        port: u16,
        severity: Severity,
        kind: Kind,
        predicate: impl fmt::Display,
        next: impl Into<String>,
    ) -> Self {
        Self {
            severity,
            kind,
            port: Some(port),
            node: None,
            message: format!("Port {port} {predicate}."),
            next: next.into(),
        }
    }

    pub fn on(self, node: &NodeReport) -> Self {
        Self {
            node: node.name.clone(),
            ..self
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{}: {} [{}]",
            self.severity,
            printable(&self.message),
            self.kind
        )?;
        writeln!(f, "  {}", printable(&self.next))
    }
}
