//! What only a node can answer, and how the plugin asks: by the hidden `nodeport answer`.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::Agent;
use crate::inspect::wait::maps::Goal;

pub(crate) const OTHER_VERSION: &str =
    "the plugin and the agent differ in version; use the agent's";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Question {
    /// A `NodeView` of one port, or of all.
    View(Option<u16>),
    /// The goal's `Progress`, once it is reached or the time is up.
    Wait(Goal, Duration),
    /// The same, for a port that no process is to hold.
    Unbound(u16, Duration),
    /// The files of a bug report.
    Bugreport,
}

impl Question {
    /// `question` is made anew for each pod that is tried.
    pub(crate) async fn put<T: DeserializeOwned>(
        agent: &Agent,
        question: impl Fn() -> Self,
    ) -> Result<T> {
        let command = || {
            let question = question();
            let json = serde_json::to_string(&question).expect("a question has only text keys");
            let blocks_for = match question {
                Self::View(_) | Self::Bugreport => Duration::ZERO,
                Self::Wait(_, timeout) | Self::Unbound(_, timeout) => timeout,
            };
            (vec!["answer".to_owned(), json], blocks_for)
        };
        serde_json::from_str(&agent.run(command).await?.stdout).context(OTHER_VERSION)
    }
}
