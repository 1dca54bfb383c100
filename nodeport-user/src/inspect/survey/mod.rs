//! Gathers every view that is in reach, of one port or of all.

mod claims;
mod drift;
pub(crate) mod listeners;
pub(crate) mod node;
pub(crate) mod nodes;
mod risks;
mod workloads;

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use anyhow::{Result, anyhow};
use futures::{FutureExt, StreamExt, future, stream};

use self::{drift::Objects, node::AgentView, nodes::NodeReport, workloads::Workloads};
use super::{
    remote::{Agent, NodeFlags},
    rules::ports::PortUse,
    view::View,
};
use crate::{
    cluster::{
        allocation::{
            Claims, KnownRange, Owner, PORTS_PER_REQUEST, Pods, PortRange, Probe, RangeFlag,
        },
        client::Cluster,
    },
    config::{
        Common,
        ports::{Dialled, PortSet, ReservedFlag},
    },
};

/// Longer than a healthy agent takes to follow a change.
const SETTLING_TIME: Duration = Duration::from_millis(150);
const PROBES_AT_ONCE: usize = 4;
/// Under a small quota, ports must be probed a few at a time.
const PROBING_TIME: Duration = Duration::from_secs(15);

/// The flags that `explain` and `audit` share.
#[derive(Debug, clap::Args)]
pub struct SurveyFlags {
    #[command(flatten)]
    range: RangeFlag,

    #[command(flatten)]
    reserved: ReservedFlag,

    /// This host's name in the cluster, for when no agent runs to say it
    #[arg(long, value_name = "NAME", env = "NODEPORT_NODE_NAME")]
    node_name: Option<String>,

    #[command(flatten)]
    nodes: NodeFlags,
}

pub struct Survey {
    pub(crate) range: KnownRange,
    pub(crate) reserved: PortSet,
    pub(crate) claims: Rc<View<Claims>>,
    /// The one port, or each in the range without an owner.
    pub(crate) probes: BTreeMap<u16, Probe>,
    pub(crate) pods: View<Pods>,
    /// Empty in a survey of one port.
    pub(crate) workloads: View<Workloads>,
    pub(crate) nodes: Vec<NodeReport>,
    /// Whether nodes were asked for by a flag.
    is_remote: bool,
}

impl Survey {
    pub async fn take(common: &Common, flags: &SurveyFlags, port: Option<u16>) -> Self {
        Self::take_at(common, flags, port.map(|port| Dialled::of(port, None))).await
    }

    pub(crate) async fn take_at(
        common: &Common,
        flags: &SurveyFlags,
        port: Option<Dialled>,
    ) -> Self {
        let cluster = View::from(common.cluster().await);
        let scout = Scout {
            common,
            flags,
            cluster: &cluster,
            port,
        };
        let claims = scout.ask(Claims::list).map(Rc::new).shared();
        let ((range, probes), pods, workloads, (nodes, agents)) = futures::join!(
            async {
                let (range, claims) =
                    futures::join!(flags.range.resolve(cluster.known()), claims.clone());
                (range, scout.probe(range.range, &claims).await)
            },
            scout.ask(Cluster::pods),
            scout.ask(async |cluster| match port {
                Some(_) => Ok(Workloads::default()),
                None => Workloads::list(cluster).await,
            }),
            async {
                let agents = nodes::chosen(&flags.nodes, cluster.get()).await;
                (scout.nodes(agents.as_ref(), claims.clone()).await, agents)
            },
        );
        let mut survey = Self {
            range,
            reserved: flags.reserved.ports(),
            claims: claims.await,
            probes,
            pods,
            workloads,
            nodes,
            is_remote: agents.is_some(),
        };
        if survey.leaked_ports().next().is_some()
            || survey.nodes.iter().any(|node| !node.drifts().is_empty())
        {
            survey.confirm(&scout, agents.as_ref()).await;
        }
        survey.name_pods();
        survey
    }

    /// A change between two looks passes for a leak or for drift, so only what lasts counts.
    async fn confirm(&mut self, scout: &Scout<'_>, agents: Option<&View<Vec<Agent>>>) {
        tokio::time::sleep(SETTLING_TIME).await;
        let suspects: Vec<_> = self.leaked_ports().collect();
        self.claims = Rc::new(scout.ask(Claims::list).await);
        if let Some(cluster) = scout.cluster.known() {
            let namespace = cluster.default_namespace();
            self.probes
                .extend(cluster.probe_all(namespace, &suspects).await);
            let suspects: Vec<_> = self.leaked_ports().collect();
            self.probes
                .extend(cluster.falsely_taken(namespace, &suspects).await);
        }
        if self.nodes.iter().all(|node| node.drifts().is_empty()) {
            return;
        }
        let again = scout
            .nodes(agents, future::ready(self.claims.clone()))
            .await;
        for (node, mut later) in self.nodes.iter_mut().zip(again) {
            if let View::Known(drifts) = &mut later.drift {
                drifts.retain(|drift| drift.lasts_since(node.drifts()));
            }
            *node = later;
        }
    }

    fn name_pods(&mut self) {
        for node in &mut self.nodes {
            if let (View::Known(sockets), View::Known(pods)) = (&mut node.view.sockets, &self.pods)
            {
                sockets
                    .listeners
                    .iter_mut()
                    .chain(&mut sockets.connection)
                    .for_each(|listener| listener.name_pod(pods));
            }
        }
    }

    pub(crate) fn port_use(&self) -> PortUse<'_> {
        PortUse {
            range: self.range,
            reserved: &self.reserved,
            owners: self.claims.known().map(|claims| &claims.owners),
            probes: Some(&self.probes),
            pods: self.pods.known(),
            nodes: &self.nodes,
        }
    }

    pub(crate) fn owners_of(&self, port: u16) -> &[Owner] {
        self.claims
            .known()
            .map_or(&[], |claims| claims.owners.of(port))
    }

    /// Whether a port without a known owner really has none.
    pub(crate) fn knows_all_owners(&self) -> bool {
        self.claims
            .known()
            .is_some_and(|claims| claims.only_in.is_none())
    }

    pub(crate) fn leaked_ports(&self) -> impl Iterator<Item = u16> {
        let taken = self
            .probes
            .iter()
            .filter(|(_, probe)| **probe == Probe::Taken);
        taken
            .map(|(&port, _)| port)
            .filter(|&port| self.knows_all_owners() && self.owners_of(port).is_empty())
    }

    /// Fails if a node that the user asked for gave no answer.
    pub fn require_chosen_nodes(&self) -> Result<()> {
        let unasked = self
            .nodes
            .iter()
            .filter(|node| self.is_remote && !node.was_reached);
        let names: Vec<_> = unasked
            .map(|node| node.name.as_deref().unwrap_or("the nodes"))
            .collect();
        anyhow::ensure!(names.is_empty(), "could not ask {}", names.join(", "));
        Ok(())
    }
}

struct Scout<'a> {
    common: &'a Common,
    flags: &'a SurveyFlags,
    cluster: &'a View<Cluster>,
    port: Option<Dialled>,
}

impl Scout<'_> {
    async fn ask<T>(&self, question: impl AsyncFnOnce(&Cluster) -> Result<T>) -> View<T> {
        match self.cluster {
            View::Known(cluster) => question(cluster).await.into(),
            View::Unknown(reason) => View::Unknown(reason.clone()),
        }
    }

    async fn probe(&self, range: PortRange, claims: &View<Claims>) -> BTreeMap<u16, Probe> {
        let has_no_owner = |port: &u16| {
            claims.known().is_some_and(|claims| {
                claims.only_in.is_none() && claims.owners.of(*port).is_empty()
            })
        };
        let ports: Vec<_> = match self.port {
            // The allocator has no say at an address.
            Some(Dialled {
                address: Some(_), ..
            }) => return BTreeMap::new(),
            // Even outside the range, which may be only a guess.
            Some(only) => vec![only.port],
            None => range.ports().filter(has_no_owner).collect(),
        };
        let cluster = match self.cluster.get() {
            Ok(cluster) => cluster,
            Err(reason) => {
                return ports
                    .iter()
                    .map(|&port| (port, Probe::Unanswered(reason.to_owned())))
                    .collect();
            }
        };
        cluster.refresh_allocator(cluster.default_namespace()).await;
        let batches = ports.chunks(PORTS_PER_REQUEST);
        let batches = batches.map(|batch| cluster.probe_all(cluster.default_namespace(), batch));
        let answers = stream::iter(batches)
            .buffer_unordered(PROBES_AT_ONCE)
            .take_until(tokio::time::sleep(PROBING_TIME));
        let mut probes: BTreeMap<_, _> = answers.flat_map(stream::iter).collect().await;
        for &port in &ports {
            probes.entry(port).or_insert_with(|| {
                Probe::Unanswered(
                    "the dry runs took too long; pass -n with a namespace that has no quota"
                        .to_owned(),
                )
            });
        }
        probes
    }

    /// Listing the claims takes longest, so the nodes are asked meanwhile.
    async fn nodes(
        &self,
        agents: Option<&View<Vec<Agent>>>,
        claims: impl Future<Output = Rc<View<Claims>>>,
    ) -> Vec<NodeReport> {
        let name = self.flags.node_name.clone();
        let mut reports = nodes::ask(self.common, name, agents, self.port).await;
        if reports
            .iter()
            .any(|report| report.view.maps.known().is_some())
        {
            self.find_drift(&mut reports, claims).await;
        }
        reports
    }

    async fn find_drift(
        &self,
        reports: &mut [NodeReport],
        claims: impl Future<Output = Rc<View<Claims>>>,
    ) {
        let only_node = match &*reports {
            [only] => only.name.as_deref(),
            _ => None,
        };
        let objects = self.ask(async |cluster| {
            let Some(Dialled {
                address: None,
                port,
            }) = self.port
            else {
                return Objects::list(cluster, None, only_node).await;
            };
            let claims = claims.await;
            let claims = claims.get().map_err(|reason| anyhow!(reason.to_owned()))?;
            anyhow::ensure!(
                claims.only_in.is_none(),
                "you may not list Services in all namespaces"
            );
            Objects::list(cluster, Some(claims.owners.of(port)), only_node).await
        });
        let objects = objects.await;
        let assumed = AgentView {
            reserved_ports: self.flags.reserved.ports().to_string(),
            ..AgentView::default()
        };
        for report in reports {
            let View::Known(maps) = &report.view.maps else {
                continue;
            };
            let agent = report.view.agent.known().unwrap_or(&assumed);
            report.drift = match &objects {
                _ if agent.reads_manifests => {
                    View::Unknown("the agent follows a folder of manifests, not the API".to_owned())
                }
                View::Unknown(reason) => View::Unknown(reason.clone()),
                View::Known(objects) => {
                    match objects.compare(report.name.as_deref(), agent, maps, self.port) {
                        Ok((drifts, mistakes)) => {
                            report.mistakes = mistakes;
                            View::Known(drifts)
                        }
                        Err(error) => View::Unknown(format!("{error:#}")),
                    }
                }
            };
        }
    }
}
