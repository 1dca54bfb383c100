//! The checks to make before installing. They change nothing.

mod kernel;
mod network;
mod ports;

use std::fmt;

use anyhow::Result;
use serde::Serialize;

use self::network::PlannedInterface;
use crate::{
    host::route::RouteReport,
    report::finding::{Finding, Kind, Severity},
    text::Table,
};

/// A node can have hundreds of devices, rules or listeners.
const ITEMS_NAMED: usize = 8;

#[derive(Default, Serialize)]
pub struct Preflight {
    checks: Vec<Check>,
    interfaces: Vec<PlannedInterface>,
    route: Option<RouteReport>,
}

/// A finding, or what was in order.
#[derive(Serialize)]
struct Check {
    check: &'static str,
    result: Grade,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Grade {
    Ok,
    /// It would run, but something would differ or could not be looked at.
    Warning,
    Failed,
}

impl Preflight {
    pub fn worst(&self) -> Grade {
        self.checks
            .iter()
            .map(|check| check.result)
            .max()
            .unwrap_or(Grade::Ok)
    }

    fn pass(&mut self, check: &'static str, message: impl Into<String>) {
        self.checks.push(Check {
            check,
            result: Grade::Ok,
            message: message.into(),
        });
    }

    fn add(&mut self, check: &'static str, finding: Finding) {
        let result = match finding.severity {
            Severity::Warning => Grade::Warning,
            Severity::Error => Grade::Failed,
        };
        self.checks.push(Check {
            check,
            result,
            message: finding.message,
        });
    }

    /// Records something without which the agent cannot run.
    pub fn require<T>(
        &mut self,
        check: &'static str,
        outcome: Result<T>,
        describe: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        match &outcome {
            Ok(value) => self.pass(check, describe(value)),
            Err(error) => self.add(check, Finding::error(Kind::Setup, format!("{error:#}"))),
        }
        outcome.ok()
    }

    /// Each concern, or the failure to look, or else `all_well`.
    fn warn(&mut self, check: &'static str, concerns: Result<Vec<Finding>>, all_well: &str) {
        let concerns = concerns.unwrap_or_else(|error| vec![unknown(&error)]);
        if concerns.is_empty() {
            self.pass(check, all_well);
        }
        for concern in concerns {
            self.add(check, concern);
        }
    }
}

fn unknown(error: &anyhow::Error) -> Finding {
    Finding::warning(Kind::Unknown, format!("unknown: {error:#}"))
}

/// `None` for no items.
fn enumerate(items: impl IntoIterator<Item = impl ToString>) -> Option<String> {
    let mut items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    items.dedup();
    if items.len() > ITEMS_NAMED {
        let rest = items.split_off(ITEMS_NAMED);
        items.push(format!("and {} more", rest.len()));
    }
    (!items.is_empty()).then(|| items.join(", "))
}

impl fmt::Display for Preflight {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut checks = Table::new(["CHECK", "RESULT", "DETAIL"]);
        for check in &self.checks {
            let result = match check.result {
                Grade::Ok => "ok",
                Grade::Warning => "warning",
                Grade::Failed => "FAILED",
            };
            checks.row([&check.check, &result, &check.message]);
        }
        let mut interfaces = Table::new(["INTERFACE", "HOOKS", "NODE PORTS ON"]);
        for interface in &self.interfaces {
            let addresses = enumerate(&interface.node_port_addresses).unwrap_or("-".to_owned());
            let hooks = enumerate(&interface.hooks).unwrap_or("-".to_owned());
            interfaces.row([&interface.name, &hooks, &addresses]);
        }
        let verdict = match self.worst() {
            Grade::Ok => "This node can run nodeport.",
            Grade::Warning => "This node can run nodeport; read the warnings first.",
            Grade::Failed => "This node cannot run nodeport as it is.",
        };
        for table in [checks, interfaces] {
            fmt::Display::fmt(&table, out)?;
            writeln!(out)?;
        }
        writeln!(out, "{verdict}")
    }
}
