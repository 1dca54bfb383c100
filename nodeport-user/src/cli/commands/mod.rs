//! The subcommands, one to a file.

pub(crate) mod answer;
pub(crate) mod audit;
pub(crate) mod bugreport;
pub(crate) mod bypass;
pub(crate) mod check;
pub(crate) mod explain;
pub(crate) mod flows;
pub(crate) mod lifecycle;
pub(crate) mod list;
pub(crate) mod preflight;
pub(crate) mod probe;
pub(crate) mod reclaim;
pub(crate) mod status;
pub(crate) mod top;
pub(crate) mod trace;
pub(crate) mod uninstall;
pub(crate) mod wait;
