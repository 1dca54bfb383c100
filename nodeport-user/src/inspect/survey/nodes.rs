//! Asks this host, or the nodes that flags have chosen, for their views.

use anyhow::{Result, anyhow};
use serde::Serialize;

use super::{drift::Drift, node::NodeView};
use crate::{
    cluster::client::Cluster,
    config::{Common, invocation::require_node, ports::Dialled},
    inspect::{
        remote::{self, Agent, NodeFlags, question::Question},
        view::View,
    },
    report::finding::Finding,
};

#[derive(Serialize)]
pub(crate) struct NodeReport {
    pub name: Option<String>,
    #[serde(flatten)]
    pub view: NodeView,
    pub drift: View<Vec<Drift>>,
    /// What its agent would find wrong with the Services themselves.
    #[serde(skip)]
    pub mistakes: Vec<Finding>,
    #[serde(skip)]
    pub was_reached: bool,
}

impl NodeReport {
    fn new(name: Option<String>, view: Result<NodeView>) -> Self {
        let was_reached = view.is_ok();
        let view = view.unwrap_or_else(|error| NodeView::unknown(&format!("{error:#}")));
        Self {
            name: name.or_else(|| Some(view.agent.known()?.node_name.clone())),
            drift: view.maps.map(|_| Vec::new()),
            view,
            mistakes: Vec::new(),
            was_reached,
        }
    }

    pub(crate) fn drifts(&self) -> &[Drift] {
        self.drift.known().map_or(&[], Vec::as_slice)
    }

    pub(crate) fn place(&self) -> String {
        self.name
            .as_ref()
            .map_or("this host".to_owned(), |name| format!("node {name}"))
    }
}

/// `None` unless a flag chose nodes.
pub(crate) async fn chosen(
    flags: &NodeFlags,
    cluster: Result<&Cluster, &str>,
) -> Option<View<Vec<Agent>>> {
    match (flags.is_remote(), cluster) {
        (false, _) => None,
        (true, Ok(cluster)) => Some(flags.agents(cluster).await.into()),
        (true, Err(reason)) => Some(View::Unknown(reason.to_owned())),
    }
}

/// About one port, or all. Drift is left for the caller to fill in.
pub(crate) async fn ask(
    common: &Common,
    own_name: Option<String>,
    agents: Option<&View<Vec<Agent>>>,
    port: Option<Dialled>,
) -> Vec<NodeReport> {
    match agents {
        None => vec![match require_node(common) {
            Ok(()) => NodeReport::new(own_name, Ok(NodeView::of_this_host(common, port))),
            Err(error) => NodeReport::new(None, Err(error)),
        }],
        Some(View::Unknown(reason)) => vec![NodeReport::new(None, Err(anyhow!(reason.clone())))],
        Some(View::Known(agents)) => {
            remote::ask_each(agents, async |agent| {
                let view = Question::put(agent, || Question::view(port)).await;
                NodeReport::new(Some(agent.node.clone()), view)
            })
            .await
        }
    }
}
