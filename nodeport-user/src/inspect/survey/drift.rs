//! Differences between a node's maps and what the agent would make of the API's objects.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
};

use anyhow::{Context, Result};
use k8s_openapi::api::{core::v1 as core, discovery::v1::EndpointSlice};
use kube::{Resource, api::ListParams, core::Request};
use nodeport_common::TrafficPolicy;
use serde::Serialize;

use super::{
    claims,
    node::{AgentView, Entry, MapsView},
};
use crate::{
    cluster::{
        allocation::Owner,
        client::Cluster,
        services::{
            catalog::{Affected, Catalog, Change, Frontend, Wanted},
            objects::{Name, Service, Slice},
        },
    },
    config::{ports::Dialled, serve::Served},
    dataplane::frontends::PortKey,
    host::node::Node,
    report::finding::Finding,
    text::{counted, some_of},
};

const BACKENDS_NAMED: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Drift {
    pub port: u16,
    /// Absent for a node port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    /// Such as `TCP/IPv4`.
    pub entries: Vec<String>,
    /// Completes "the port ...".
    pub difference: String,
    /// What the API called for in each of `entries`.
    #[serde(skip)]
    wanted: Vec<Option<Frontend>>,
}

impl Drift {
    /// In a rollout each look may catch the agent behind another change, which is not drift.
    pub(crate) fn lasts_since(&self, earlier: &[Self]) -> bool {
        earlier.iter().any(|earlier| {
            (earlier.port, earlier.address, &earlier.wanted)
                == (self.port, self.address, &self.wanted)
        })
    }
}

/// The objects that the agents follow.
#[derive(Default)]
pub(super) struct Objects {
    services: Vec<core::Service>,
    slices: Vec<EndpointSlice>,
    nodes: Vec<core::Node>,
}

impl Objects {
    /// For all Services, or only for `owners`; for all Nodes, or only for `node`.
    pub(super) async fn list(
        cluster: &Cluster,
        owners: Option<&[Owner]>,
        node: Option<&str>,
    ) -> Result<Self> {
        let named = |name: Option<&str>| ListParams {
            field_selector: name.map(|name| format!("metadata.name={name}")),
            ..ListParams::default()
        };
        let scopes = match owners {
            None => vec![(None, None)],
            Some(owners) => owners
                .iter()
                .map(|owner| owner.service.split_once('/').unzip())
                .collect(),
        };
        let mut objects = Self::default();
        for (namespace, name) in scopes {
            let of_service = ListParams::default().labels(&match name {
                Some(name) => format!("kubernetes.io/service-name={name}"),
                None => "!service.kubernetes.io/headless".to_owned(),
            });
            let (services, slices) = futures::join!(
                cluster.list("services", namespace, named(name)),
                cluster.list_at(
                    Request::new(EndpointSlice::url_path(&(), namespace)),
                    of_service
                ),
            );
            objects
                .services
                .extend(services.context("cannot list Services")?);
            objects
                .slices
                .extend(slices.context("cannot list EndpointSlices")?);
        }
        if !objects.services.is_empty() {
            let nodes = cluster.list("nodes", None, named(node)).await;
            objects.nodes = nodes.context("cannot list Nodes")?;
        }
        Ok(objects)
    }

    /// The drift, and what is wrong with the Services themselves.
    pub(super) fn compare(
        &self,
        node: Option<&str>,
        agent: &AgentView,
        maps: &MapsView,
        only: Option<Dialled>,
    ) -> Result<(Vec<Drift>, Vec<Finding>)> {
        let catalog = self.catalog(node.unwrap_or_default(), agent)?;
        let is_meant = |dialled: Dialled| only.is_none_or(|only| only == dialled);
        let keys: BTreeSet<_> = catalog
            .keys()
            .filter(|key| is_meant(key.dialled()))
            .collect();
        let entries = maps.entries.iter().chain(&maps.at_addresses);
        let entries = entries.filter(|entry| is_meant(entry.dialled()));
        Ok((
            drift(&catalog, &keys, entries, node.is_some()),
            claims::mistakes(&catalog, &keys),
        ))
    }

    fn catalog(&self, node: &str, agent: &AgentView) -> Result<Catalog> {
        let selector = agent.service_selector.parse()?;
        let services: HashMap<_, _> = self
            .services
            .iter()
            .filter_map(|object| {
                Some((
                    Name::of(&object.metadata),
                    Service::new(object.clone(), &selector)?,
                ))
            })
            .collect();
        let slices = self.slices.iter().filter_map(|object| {
            Some((
                Name::of(&object.metadata),
                Slice::new(object.clone(), node)?,
            ))
        });
        let own = self
            .nodes
            .iter()
            .find(|object| object.metadata.name.as_deref() == Some(node));
        let (mut catalog, mut affected) = (
            Catalog::new(agent.reserved_ports.parse()?).serving(Served::parse(&agent.serve)),
            Affected::default(),
        );
        for change in [
            Change::Node(own.cloned().map(Node::new).unwrap_or_default()),
            Change::AllServices(services),
            Change::AllSlices(slices.collect()),
        ] {
            catalog.apply(change, &mut affected);
        }
        Ok(catalog)
    }
}

/// Without the node's name, which backends it should have is left open.
fn drift<'a>(
    catalog: &Catalog,
    keys: &BTreeSet<PortKey>,
    entries: impl Iterator<Item = &'a Entry>,
    knows_node: bool,
) -> Vec<Drift> {
    let mut pairs = BTreeMap::<_, (Option<Frontend>, Option<&Entry>)>::new();
    for &key in keys {
        if let Wanted::Served(frontend) = catalog.wanted_at(key) {
            pairs
                .entry((key.dialled(), Entry::label_of(key.service)))
                .or_default()
                .0 = Some(frontend);
        }
    }
    for entry in entries {
        pairs.entry((entry.dialled(), entry.label())).or_default().1 = Some(entry);
    }
    let mut grouped = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for ((port, label), (wanted, found)) in pairs {
        if let Some(difference) = difference(wanted.as_ref(), found, knows_node) {
            grouped
                .entry((port, difference))
                .or_default()
                .extend([(label, wanted)]);
        }
    }
    let drifts = grouped.into_iter();
    drifts
        .map(|((dialled, difference), (entries, wanted))| Drift {
            port: dialled.port,
            address: dialled.address,
            entries,
            difference,
            wanted,
        })
        .collect()
}

fn difference(
    wanted: Option<&Frontend>,
    found: Option<&Entry>,
    with_backends: bool,
) -> Option<String> {
    let (wanted, found) = match (wanted, found) {
        (None, None) => return None,
        (Some(wanted), None) => {
            return Some(format!(
                "is missing from the maps, though {} has it",
                wanted.service
            ));
        }
        (None, Some(found)) => {
            return Some(format!(
                "is still forwarded for {}, which should not have it",
                found.service
            ));
        }
        (Some(wanted), Some(found)) => (wanted, found),
    };
    let service = &wanted.service;
    let (policy, backends) = match wanted.policy {
        TrafficPolicy::Cluster => ("Cluster", &wanted.backends.cluster),
        TrafficPolicy::Local => ("Local", &wanted.backends.local),
    };
    let backends: BTreeSet<_> = backends.iter().map(|backend| backend.socket).collect();
    let present: BTreeSet<_> = found.backends.iter().copied().collect();
    let affinity = wanted.affinity.map(|timeout| timeout.as_secs());
    Some(if found.service != service.as_str() {
        format!(
            "is still forwarded for {}, though {service} has it now",
            found.service
        )
    } else if found.uid != *wanted.uid {
        format!(
            "is still forwarded for an earlier {service} (UID {})",
            found.uid
        )
    } else if found.external_traffic_policy != policy
        || found.affinity_seconds.map(u64::from) != affinity
    {
        format!("has an outdated traffic policy or session affinity for {service}")
    } else if with_backends && present != backends {
        let part = |verb: &str, sockets: Vec<_>, relation: &str| {
            let (count, names) = (
                counted(sockets.len(), "backend"),
                some_of(&sockets, BACKENDS_NAMED),
            );
            (!sockets.is_empty()).then(|| format!("{verb} {count} {relation} ({names})"))
        };
        let parts = [
            part(
                "lacks",
                backends.difference(&present).collect(),
                &format!("of {service}"),
            ),
            part(
                "has",
                present.difference(&backends).collect(),
                &format!("that {service} does not"),
            ),
        ];
        parts
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(", and ")
    } else {
        return None;
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    /// What a look at empty maps finds while the Service has this one backend.
    fn look(backend: &str) -> Vec<Drift> {
        let service = json!({
            "metadata": {"namespace": "default", "name": "web", "uid": "1"},
            "spec": {
                "type": "NodePort",
                "ipFamilies": ["IPv4"],
                "clusterIP": "10.96.0.9",
                "ports": [{"name": "http", "port": 80, "nodePort": 30080, "protocol": "TCP"}],
            },
        });
        let slice = json!({
            "metadata": {"namespace": "default", "name": "web-a", "labels": {"kubernetes.io/service-name": "web"}},
            "addressType": "IPv4",
            "ports": [{"name": "http", "port": 8080, "protocol": "TCP"}],
            "endpoints": [{"addresses": [backend]}],
        });
        let objects = Objects {
            services: vec![from_value(service).unwrap()],
            slices: vec![from_value(slice).unwrap()],
            nodes: Vec::new(),
        };
        let catalog = objects.catalog("a", &AgentView::default()).unwrap();
        drift(&catalog, &catalog.keys().collect(), [].into_iter(), true)
    }

    #[test]
    fn drift_lasts_only_while_the_api_wants_the_same() {
        let first = look("10.244.1.1");
        assert!(look("10.244.1.1")[0].lasts_since(&first));
        assert!(!look("10.244.1.2")[0].lasts_since(&first));
    }
}
