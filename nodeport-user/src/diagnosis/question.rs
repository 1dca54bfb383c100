//! What only a node can answer, and how the plugin asks: by the hidden `nodeport answer`.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{node::NodeView, wait::maps::Goal};
use crate::{
    commands::{Common, Outcome},
    output,
    plugin::Agent,
};

const OTHER_VERSION: &str = "the plugin and the agent differ in version; use the agent's";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Question {
    /// A [`NodeView`] of one port, or of all.
    View(Option<u16>),
    /// The goal's `Progress`, once it is reached or the time is up.
    Wait(Goal, Duration),
}

impl Question {
    /// `question` is made anew for each pod that is tried.
    pub async fn put<T: DeserializeOwned>(agent: &Agent, question: impl Fn() -> Self) -> Result<T> {
        let command = || {
            let question = question();
            let json = serde_json::to_string(&question).expect("a question has only text keys");
            let blocks_for = match question {
                Self::View(_) => Duration::ZERO,
                Self::Wait(_, timeout) => timeout,
            };
            (vec!["answer".to_owned(), json], blocks_for)
        };
        serde_json::from_str(&agent.run(command).await?.stdout).context(OTHER_VERSION)
    }
}

pub async fn answer(common: &Common, question: &str) -> Result<Outcome> {
    let json = match serde_json::from_str(question).context(OTHER_VERSION)? {
        Question::View(port) => serde_json::to_string(&NodeView::of_this_host(common, port)),
        Question::Wait(goal, timeout) => {
            serde_json::to_string(&goal.wait_here(common, timeout).await?)
        }
    };
    output::print(output::escape_json(&json?) + "\n")?;
    Ok(Outcome::Fine)
}
