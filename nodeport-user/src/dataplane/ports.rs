//! Reads served ports back from the maps.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use nodeport_common::*;
use serde::Serialize;

use super::{maps::Maps, text::from_field};

/// One entry of `services`, with its backends and counters.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ServedPort {
    pub node_port: u16,
    pub protocol: &'static str,
    pub family: &'static str,
    pub service: String,
    pub uid: String,
    pub external_traffic_policy: &'static str,
    /// Absent without session affinity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub affinity_seconds: Option<u32>,
    /// Those that new flows from outside go to.
    pub backends: Vec<ServedBackend>,
    /// Those that only keep their flows, or take new ones from the node and its pods.
    pub other_backends: Vec<ServedBackend>,
    pub counters: PortCounters,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ServedBackend {
    pub address: IpAddr,
    pub port: u16,
    pub local: bool,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PortCounters {
    pub packets: u64,
    pub bytes: u64,
    pub flows: u64,
    pub xdp_packets: u64,
}

impl ServedBackend {
    pub fn socket(&self) -> SocketAddr {
        SocketAddr::new(self.address, self.port)
    }
}

/// Every key that a port number can have.
pub fn keys_of(node_port: u16) -> impl Iterator<Item = ServiceKey> {
    let with_protocol = move |protocol| {
        Family::ALL.map(|family| ServiceKey {
            node_port,
            protocol,
            family,
        })
    };
    Protocol::ALL.into_iter().flat_map(with_protocol)
}

/// A port, and its place in the maps that count for it.
pub(crate) struct Served {
    pub key: ServiceKey,
    pub slot: u32,
    pub port: ServedPort,
}

impl Served {
    /// Such as `30080/TCP`, or `30080/TCP6` for IPv6.
    pub(crate) fn label(&self) -> String {
        label(self.key)
    }
}

impl ServedPort {
    pub(crate) fn label(&self) -> String {
        label_of(self.node_port, self.protocol, self.family)
    }

    pub(crate) fn is_udp(&self) -> bool {
        self.protocol == Protocol::UDP.name()
    }
}

pub(crate) fn label(key: ServiceKey) -> String {
    label_of(key.node_port, key.protocol.name(), key.family.name())
}

pub(crate) fn label_of(port: impl std::fmt::Display, protocol: &str, family: &str) -> String {
    let suffix = if family == Family::IPv6.name() {
        "6"
    } else {
        ""
    };
    format!("{port}/{protocol}{suffix}")
}

/// In order of port, protocol and family.
pub fn all(maps: &Maps) -> Result<Vec<ServedPort>> {
    Ok(ports_of(served(maps, |_, _| true)?))
}

pub fn on_port(maps: &Maps, node_port: u16) -> Result<Vec<ServedPort>> {
    Ok(ports_of(served_on(maps, node_port)?))
}

fn ports_of(served: Vec<Served>) -> Vec<ServedPort> {
    served.into_iter().map(|served| served.port).collect()
}

/// In the same order. Only the wanted ones' backends are read.
pub(crate) fn served(
    maps: &Maps,
    is_wanted: impl Fn(ServiceKey, &Service) -> bool,
) -> Result<Vec<Served>> {
    let owners = owners(maps)?.into_iter();
    let wanted = owners.filter(|(key, service)| is_wanted(*key, service));
    read_each(maps, wanted.map(|(key, _)| key))
}

/// Every port without its backends, in the same order.
pub(crate) fn owners(maps: &Maps) -> Result<Vec<(ServiceKey, Service)>> {
    let mut owners = maps.services.entries()?;
    owners.sort_unstable_by_key(|&(key, _)| key);
    Ok(owners)
}

pub(crate) fn served_on(maps: &Maps, node_port: u16) -> Result<Vec<Served>> {
    read_each(maps, keys_of(node_port))
}

fn read_each(maps: &Maps, keys: impl IntoIterator<Item = ServiceKey>) -> Result<Vec<Served>> {
    keys.into_iter()
        .filter_map(|key| read(maps, key).transpose())
        .collect()
}

fn read(maps: &Maps, key: ServiceKey) -> Result<Option<Served>> {
    let Some((service, set)) = read_consistently(maps, key)? else {
        return Ok(None);
    };
    let frontend = service.frontend;
    let local_start = frontend.cluster_backends as usize;
    let (policy, chosen) = match frontend.policy {
        TrafficPolicy::Cluster => ("Cluster", 0..local_start),
        TrafficPolicy::Local => (
            "Local",
            local_start..local_start + frontend.local_backends as usize,
        ),
    };
    let backends = describe(set.get(chosen).unwrap_or_default());
    let mut other_backends = describe(&set);
    other_backends.retain(|backend| backends.binary_search(backend).is_err());
    let Counters {
        packets,
        bytes,
        flows,
        xdp_packets,
    } = maps.counters_of(frontend.slot)?;
    let port = ServedPort {
        node_port: key.node_port,
        protocol: key.protocol.name(),
        family: key.family.name(),
        service: from_field(&service.owner.service),
        uid: from_field(&service.owner.uid),
        external_traffic_policy: policy,
        affinity_seconds: Some(frontend.affinity_seconds).filter(|&seconds| seconds != 0),
        backends,
        other_backends,
        counters: PortCounters {
            packets,
            bytes,
            flows,
            xdp_packets,
        },
    };
    let slot = frontend.slot;
    Ok(Some(Served { key, slot, port }))
}

/// Reads again when the agent replaces the set in mid-read.
pub fn read_consistently(maps: &Maps, key: ServiceKey) -> Result<Option<(Service, Vec<Endpoint>)>> {
    let mut current = maps.services.get(&key)?;
    while let Some(service) = current {
        let revision = service.frontend.revision;
        let mut set = Vec::new();
        for index in 0..service.frontend.set_size() {
            let backend = maps.backends.get(&BackendKey {
                service: key,
                revision,
                index,
            })?;
            set.extend(backend.map(|backend| backend.wire));
        }
        current = maps.services.get(&key)?;
        if current == Some(service) {
            return Ok(Some((service, set)));
        }
    }
    Ok(None)
}

fn describe(endpoints: &[Endpoint]) -> Vec<ServedBackend> {
    let describe = |endpoint: &Endpoint| ServedBackend {
        address: endpoint.address.ip(),
        port: endpoint.port.number(),
        local: endpoint.on_this_node,
    };
    let mut backends: Vec<_> = endpoints.iter().map(describe).collect();
    backends.sort();
    backends.dedup();
    backends
}
