//! Waits on this host or on the chosen nodes, and follows the Service that is waited for.

use std::{
    collections::BTreeSet,
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use futures::{Stream, StreamExt, future, stream};
use k8s_openapi::api::core::v1 as core;
use kube::{Api, runtime::watcher::watch_object};

use super::{
    Progress, State,
    maps::{Current, Goal},
    unbound,
};
use crate::{
    cluster::{
        client::{Cluster, cause_of},
        services::{objects::Service, selector::LabelSelector},
    },
    config::{Common, invocation::require_node, ports::Dialled},
    inspect::{
        remote::{self, Agent, NodeFlags, question::Question},
        survey::node::Entry,
        view::View,
    },
};

const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// A command in a pod outlives its connection, so none is told to wait for longer.
const LONGEST_QUESTION: Duration = Duration::from_secs(30);

/// Each node's name, or `None` for this host, and how its wait ended.
pub type Results = Vec<(Option<String>, Progress)>;

/// A Service that is recreated meanwhile starts the wait over, within the same time.
pub async fn wait(
    common: &Common,
    cluster: Result<Cluster>,
    nodes: &NodeFlags,
    mut goal: Goal,
    timeout: Duration,
) -> Result<Results> {
    let started = Instant::now();
    let time_left = || timeout.saturating_sub(started.elapsed());
    let cluster = View::from(cluster);
    let agents = match (nodes.is_remote(), cluster.get()) {
        (true, Ok(cluster)) => Some(nodes.agents(cluster).await?),
        (true, Err(reason)) => return Err(anyhow!(reason.to_owned())),
        (false, _) => {
            require_node(common)?;
            None
        }
    };
    let mut versions = match (&goal.service, &cluster) {
        (Some(name), View::Known(cluster)) if goal.is_programmed => {
            follow(cluster, name, goal.dialled()).boxed()
        }
        _ => stream::iter([cluster.map(|_| None)])
            .chain(stream::pending())
            .boxed(),
    };
    goal.current = match tokio::time::timeout(FIRST_ANSWER_TIMEOUT, versions.next()).await {
        Ok(Some(version)) => version,
        _ => View::Unknown("the API server does not answer".to_owned()),
    };
    loop {
        let attempt = goal.clone();
        let waiting = async {
            match &agents {
                None => Ok(vec![(None, attempt.wait_here(common, time_left()).await?)]),
                Some(agents) => {
                    let question = |time| Question::Wait(attempt.clone(), time);
                    Ok(wait_on_each(agents, question, time_left).await)
                }
            }
        };
        // An outage of the API server leaves the last version standing.
        let mut changes = (&mut versions).filter(|version| {
            future::ready(version.known().is_some() && version.known() != attempt.current.known())
        });
        match future::select(pin!(waiting), changes.next()).await {
            future::Either::Left((results, _)) => return results,
            future::Either::Right((Some(version), _)) => goal.current = version,
            future::Either::Right((None, waiting)) => return waiting.await,
        }
    }
}

pub(crate) async fn until_unbound(
    common: &Common,
    nodes: &NodeFlags,
    port: u16,
    timeout: Duration,
) -> Result<Results> {
    if !nodes.is_remote() {
        require_node(common)?;
        return Ok(vec![(None, unbound::wait_here(port, timeout).await?)]);
    }
    let started = Instant::now();
    let agents = nodes.agents(&common.cluster().await?).await?;
    let time_left = || timeout.saturating_sub(started.elapsed());
    Ok(wait_on_each(&agents, |time| Question::Unbound(port, time), time_left).await)
}

async fn wait_on_each(
    agents: &[Agent],
    question: impl Fn(Duration) -> Question,
    time_left: impl Fn() -> Duration,
) -> Results {
    remote::ask_each(agents, async |agent| {
        let progress = wait_on(agent, &question, &time_left).await;
        (Some(agent.node.clone()), progress)
    })
    .await
}

/// Outlasts the agent's pod, which an update or an eviction may replace meanwhile.
async fn wait_on(
    agent: &Agent,
    question: impl Fn(Duration) -> Question,
    time_left: impl Fn() -> Duration,
) -> Progress {
    let mut agent = agent.clone();
    let mut is_being_replaced = false;
    loop {
        let question = || question(time_left().min(LONGEST_QUESTION));
        match Question::put::<Progress>(&agent, question).await {
            Ok(progress) if progress.state == State::TimedOut && !time_left().is_zero() => {}
            Ok(progress) => return progress,
            Err(error) => {
                is_being_replaced |= Agent::was_interrupted(&error);
                is_being_replaced |= agent.find_pods_again().await.unwrap_or(false);
                if !is_being_replaced || time_left().is_zero() {
                    return Progress::new(State::Unknown, format!("cannot be asked: {error:#}"));
                }
                tokio::time::sleep(RETRY_PAUSE.min(time_left())).await;
            }
        }
    }
}

fn follow(
    cluster: &Cluster,
    name: &str,
    port: Dialled,
) -> impl Stream<Item = View<Option<Current>>> + use<> {
    let (namespace, name) = name.split_once('/').unwrap_or_default();
    let versions = watch_object(
        Api::<core::Service>::namespaced(cluster.client.clone(), namespace),
        name,
    );
    let (mut has_failed, server) = (false, cluster.server().to_owned());
    versions.then(move |version| {
        let is_retry = std::mem::replace(&mut has_failed, version.is_err()) && has_failed;
        let server = server.clone();
        async move {
            if is_retry {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            match version {
                Ok(service) => View::Known(service.map(|service| current(service, port))),
                Err(error) => {
                    View::Unknown(format!("the API server at {server}: {}", cause_of(&error)))
                }
            }
        }
    })
}

fn current(object: core::Service, port: Dialled) -> Current {
    let uid = object.metadata.uid.clone().unwrap_or_default();
    let service = Service::new(object, &LabelSelector::default());
    let keys = service.iter().flat_map(Service::all_keys);
    Current {
        uid,
        entries: BTreeSet::from_iter(keys.filter(|key| key.dialled() == port))
            .into_iter()
            .map(|key| Entry::label_of(key.service))
            .collect(),
    }
}
