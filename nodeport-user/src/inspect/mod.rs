//! The work behind the commands that only look.
//!
//! A `survey` gathers each `view` that is in reach, from the cluster and from nodes, and turns it into
//! findings, which `explain` and `audit` present for one port or for all. A rule that two commands
//! share is in `rules`.

pub(crate) mod audit;
pub(crate) mod bugreport;
pub(crate) mod check;
pub(crate) mod explain;
pub(crate) mod failure;
pub(crate) mod listing;
pub(crate) mod preflight;
pub(crate) mod rates;
pub(crate) mod remote;
mod rules;
pub(crate) mod status;
pub(crate) mod survey;
mod view;
pub(crate) mod wait;

/// How a command that did its job ends: exit status 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Fine,
    Finding,
}

impl Outcome {
    pub fn finding_if(has_finding: bool) -> Self {
        match has_finding {
            true => Self::Finding,
            false => Self::Fine,
        }
    }
}
