//! An EndpointSlice.

use std::{net::IpAddr, sync::Arc};

use k8s_openapi::api::discovery::v1 as discovery;
use nodeport_common::Family;
use serde::{Deserialize, Serialize};

use super::{Name, Port, Service, compact, family_named};

const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub service: Name,
    /// The Service that the slice was made for, where it says.
    pub owner_uid: Option<Box<str>>,
    pub family: Family,
    pub ports: Vec<Port>,
    pub endpoints: Vec<Endpoint>,
    /// Shared with the thread that tells them to the commands.
    pub(crate) pods: Arc<[Pod]>,
}

/// The names behind an endpoint's address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pod {
    pub address: IpAddr,
    pub name: Option<Box<str>>,
    pub node: Option<Box<str>>,
}

impl Pod {
    fn of(endpoint: &discovery::Endpoint) -> Option<Self> {
        let target = endpoint.target_ref.as_ref();
        let pod = target.filter(|target| target.kind.as_deref() == Some("Pod"));
        Some(Self {
            address: endpoint.addresses.first()?.parse().ok()?,
            name: pod.and_then(|pod| pod.name.as_deref()).map(Into::into),
            node: endpoint.node_name.as_deref().map(Into::into),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub address: IpAddr,
    pub terminating: bool,
    pub ready: bool,
    pub serving: bool,
    pub on_this_node: bool,
    /// Whether its node hints name this node, if it has any.
    pub hinted_here: Option<bool>,
    pub zone_hints: Box<[Box<str>]>,
}

impl Slice {
    /// `None` for a slice of names, or of no Service.
    pub fn new(slice: discovery::EndpointSlice, node_name: &str) -> Option<Self> {
        let metadata = slice.metadata;
        let service_name = metadata.labels.as_ref()?.get(SERVICE_NAME_LABEL)?;
        let family = family_named(&slice.address_type)?;
        let mut owners = metadata.owner_references.iter().flatten();
        let owner = owners.find(|owner| {
            owner.kind == "Service" && owner.api_version == "v1" && owner.name == *service_name
        });
        Some(Self {
            service: Name::beside(&metadata, service_name),
            owner_uid: owner.map(|owner| owner.uid.as_str().into()),
            family,
            ports: compact(slice.ports.unwrap_or_default(), |port| {
                Port::new(port.name, port.protocol.as_deref(), port.port)
            }),
            pods: slice.endpoints.iter().filter_map(Pod::of).collect(),
            endpoints: compact(slice.endpoints, |endpoint| {
                Endpoint::new(endpoint, family, node_name)
            }),
        })
    }

    /// A slice that outlives its Service must not feed the next one of that name.
    pub fn belongs_to(&self, service: &Service) -> bool {
        service.uid.is_empty()
            || self
                .owner_uid
                .as_ref()
                .is_none_or(|uid| *uid == service.uid)
    }
}

impl Endpoint {
    fn new(endpoint: discovery::Endpoint, family: Family, node_name: &str) -> Option<Self> {
        let address = endpoint
            .addresses
            .first()?
            .parse::<IpAddr>()
            .ok()?
            .to_canonical();
        let conditions = endpoint.conditions.unwrap_or_default();
        let hints = endpoint.hints.unwrap_or_default();
        let node_hints = hints.for_nodes.filter(|nodes| !nodes.is_empty());
        (Family::of(address) == family).then(|| Self {
            address,
            terminating: conditions.terminating.unwrap_or(false),
            ready: conditions.ready.unwrap_or(true),
            serving: conditions.serving.unwrap_or(true),
            on_this_node: endpoint.node_name.as_deref() == Some(node_name),
            hinted_here: node_hints.map(|nodes| nodes.iter().any(|node| node.name == node_name)),
            zone_hints: hints
                .for_zones
                .into_iter()
                .flatten()
                .map(|zone| zone.name.into())
                .collect(),
        })
    }
}
