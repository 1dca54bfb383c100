//! What only a node can answer, and how the plugin asks: by the hidden `nodeport answer`.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::Agent;
use crate::{config::ports::Dialled, inspect::wait::maps::Goal};

pub(crate) const OTHER_VERSION: &str =
    "the plugin and the agent differ in version; use the agent's";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Question {
    /// A `NodeView` of one port, or of all.
    View(Option<u16>),
    /// The same, of a port at one address.
    ViewAt(SocketAddr),
    /// The goal's `Progress`, once it is reached or the time is up.
    Wait(Goal, Duration),
    /// The same, for a port that no process is to hold.
    Unbound(u16, Duration),
    /// The files of a bug report.
    Bugreport,
}

impl Question {
    pub(crate) fn view(only: Option<Dialled>) -> Self {
        match only {
            Some(Dialled {
                address: Some(address),
                port,
            }) => Self::ViewAt(SocketAddr::new(address, port)),
            _ => Self::View(only.map(|only| only.port)),
        }
    }

    /// `question` is made anew for each pod that is tried.
    pub(crate) async fn put<T: DeserializeOwned>(
        agent: &Agent,
        question: impl Fn() -> Self,
    ) -> Result<T> {
        let command = || {
            let question = question();
            let json = serde_json::to_string(&question).expect("a question has only text keys");
            let blocks_for = match question {
                Self::View(_) | Self::ViewAt(_) | Self::Bugreport => Duration::ZERO,
                Self::Wait(_, timeout) | Self::Unbound(_, timeout) => timeout,
            };
            (vec!["answer".to_owned(), json], blocks_for)
        };
        serde_json::from_str(&agent.run(command).await?.stdout).context(OTHER_VERSION)
    }
}
