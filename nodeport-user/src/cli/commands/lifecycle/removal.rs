//! Takes a release off its nodes.
//!
//! A free lock does not show that an agent has gone for good: it is also free during an eviction or
//! a restart. So a node is cleaned only once the agents' DaemonSet no longer exists.

use std::{env, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Pod};
use kube::{
    Api, Client,
    api::{DeleteParams, ListParams},
};
use tokio::time::{sleep, timeout};

use crate::{cli::output, inspect::Outcome};

/// The labels of the chart's pods, and the default names of their DaemonSets.
const AGENTS: &str = "nodeport";
const CLEANERS: &str = "nodeport-uninstall";

/// Set by the chart where its objects have another name.
const NAME_VARIABLE: &str = "NODEPORT_DAEMON_SET";

const PAUSE: Duration = Duration::from_secs(1);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// The release in the client's namespace.
pub(super) struct Release {
    agents: String,
    cleaners: String,
    daemon_sets: Api<DaemonSet>,
    pods: Api<Pod>,
}

impl Release {
    pub(super) fn new(client: Client) -> Self {
        let agents = env::var(NAME_VARIABLE).unwrap_or_else(|_| AGENTS.to_owned());
        Self {
            cleaners: format!("{agents}-uninstall"),
            agents,
            daemon_sets: Api::default_namespaced(client.clone()),
            pods: Api::default_namespaced(client),
        }
    }

    /// Returns when the node has no agent, and will get none.
    pub(super) async fn leaves(self, node_name: &str) {
        let here = pods_of(AGENTS).fields(&format!("spec.nodeName={node_name}"));
        retry(async || {
            let agents = answer(self.daemon_sets.get_opt(&self.agents)).await?;
            ensure!(
                agents.is_none(),
                "the DaemonSet {} still exists",
                self.agents
            );
            let pods = answer(self.pods.list(&here)).await?;
            ensure!(pods.items.is_empty(), "the agent has not stopped yet");
            Ok(())
        })
        .await
    }

    pub(super) async fn remove(self, patience: Duration) -> Result<Outcome> {
        let removal = async {
            retry(async || self.delete_agents().await).await;
            retry(async || self.count_nodes_if_all_are_clean().await).await
        };
        if let Ok(nodes) = timeout(patience, removal).await {
            output::print(format!("Every node is clean ({nodes} in all).\n"))?;
            return Ok(Outcome::Fine);
        }
        let cleaners = answer(self.pods.list(&pods_of(CLEANERS))).await;
        let cleaners = cleaners.context("timed out, and cannot tell which nodes are clean")?;
        for line in cleaners.iter().filter_map(unfinished) {
            output::note(&line);
        }
        output::note(&format!(
            "not every node was clean after {}; those that are not go on forwarding as last programmed: \
             remove the release again, or give up on them with `helm uninstall --no-hooks`, which \
             leaves their pins until `nodeport uninstall` or a reboot, and the objects named {}",
            humantime::format_duration(patience),
            self.cleaners
        ));
        Ok(Outcome::Finding)
    }

    async fn delete_agents(&self) -> Result<()> {
        // Agents that stop with nothing to clean up after them would leave stale forwarding.
        answer(self.daemon_sets.get(&self.cleaners)).await?;
        if answer(self.daemon_sets.get_opt(&self.agents))
            .await?
            .is_some()
        {
            answer(
                self.daemon_sets
                    .delete(&self.agents, &DeleteParams::background()),
            )
            .await?;
        }
        Ok(())
    }

    async fn count_nodes_if_all_are_clean(&self) -> Result<i32> {
        let cleaners = answer(self.daemon_sets.get(&self.cleaners)).await?;
        let status = cleaners.status.unwrap_or_default();
        match (status.number_ready, status.desired_number_scheduled) {
            (_, 0) => bail!("the DaemonSet {} has no node to run on yet", self.cleaners),
            (clean, all) if clean < all => bail!("{clean} of {all} nodes are clean"),
            (_, all) => Ok(all),
        }
    }
}

fn pods_of(label: &str) -> ListParams {
    ListParams::default().labels(&format!("app.kubernetes.io/name={label}"))
}

async fn answer<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let reply = timeout(REQUEST_TIMEOUT, request).await;
    match reply.context("no answer from the API server")? {
        Err(kube::Error::Api(refusal)) => Err(anyhow!(refusal.message)),
        reply => reply.context("cannot reach the API server"),
    }
}

/// Tries until it works, and says each new reason why it does not.
async fn retry<T>(attempt: impl AsyncFn() -> Result<T>) -> T {
    let mut said = String::new();
    loop {
        let reason = match attempt().await {
            Ok(value) => return value,
            Err(error) => format!("waiting: {error:#}"),
        };
        if reason != said {
            output::note(&reason);
            said = reason;
        }
        sleep(PAUSE).await;
    }
}

/// Names the node of a cleaner that has not finished, and why.
fn unfinished(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    let mut conditions = status.conditions.iter().flatten();
    if conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True") {
        return None;
    }
    let cleaner = status.init_container_statuses.iter().flatten().next();
    let states = cleaner
        .into_iter()
        .flat_map(|cleaner| [&cleaner.last_state, &cleaner.state]);
    let reason = states.flatten().find_map(|state| {
        let failure = state
            .terminated
            .as_ref()
            .and_then(|end| end.message.clone());
        failure
            .or_else(|| state.waiting.as_ref()?.reason.clone())
            .or_else(|| {
                Some("it is waiting for the agent to stop".to_owned())
                    .filter(|_| state.running.is_some())
            })
    });
    Some(format!(
        "{} is not clean: {}",
        intended_node(pod).or(pod.metadata.name.as_deref())?,
        reason
            .as_deref()
            .unwrap_or("its kubelet has not reported on the clean-up")
            .trim()
    ))
}

/// Before a DaemonSet's pod is scheduled, only its affinity names its node.
fn intended_node(pod: &Pod) -> Option<&str> {
    let affinity = pod
        .spec
        .as_ref()?
        .affinity
        .as_ref()?
        .node_affinity
        .as_ref()?;
    let required = affinity
        .required_during_scheduling_ignored_during_execution
        .as_ref()?;
    let field = required
        .node_selector_terms
        .first()?
        .match_fields
        .as_ref()?
        .first()?;
    field.values.as_ref()?.first().map(String::as_str)
}
