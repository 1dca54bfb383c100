//! Reads served ports back from the maps.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use nodeport_common::*;
use serde::Serialize;

use super::{
    frontends::{AddressTraits, PortEntry, PortKey},
    maps::Maps,
    text::from_field,
};
use crate::config::ports::Dialled;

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

/// A way in, and its place in the maps that count for it.
pub(crate) struct Served {
    pub key: PortKey,
    pub slot: u32,
    pub traits: Option<AddressTraits>,
    /// Its `node_port` is zero at an address.
    pub port: ServedPort,
}

impl ServedPort {
    pub(crate) fn is_udp(&self) -> bool {
        self.protocol == Protocol::UDP.name()
    }
}

/// The node ports, in order of port, protocol and family.
pub fn all(maps: &Maps) -> Result<Vec<ServedPort>> {
    Ok(ports_of(served(maps, |key, _| key.address.is_none())?))
}

pub fn on_port(maps: &Maps, node_port: u16) -> Result<Vec<ServedPort>> {
    let only = Dialled {
        address: None,
        port: node_port,
    };
    Ok(ports_of(served_at(maps, only)?))
}

fn ports_of(served: Vec<Served>) -> Vec<ServedPort> {
    served.into_iter().map(|served| served.port).collect()
}

/// In the order of their keys. Only the wanted ones' backends are read.
pub(crate) fn served(
    maps: &Maps,
    is_wanted: impl Fn(PortKey, &Service) -> bool,
) -> Result<Vec<Served>> {
    let ports = maps.ports()?.into_iter();
    let wanted = ports.filter(|(key, entry)| is_wanted(*key, &entry.service));
    read_each(maps, wanted.map(|(key, _)| key))
}

/// Every key that a node port, or a port at an address, can have.
pub(crate) fn keys_at(Dialled { address, port }: Dialled) -> impl Iterator<Item = PortKey> {
    keys_of(port).map(move |service| PortKey { address, service })
}

pub(crate) fn served_at(maps: &Maps, dialled: Dialled) -> Result<Vec<Served>> {
    read_each(maps, keys_at(dialled))
}

fn read_each(maps: &Maps, keys: impl IntoIterator<Item = PortKey>) -> Result<Vec<Served>> {
    keys.into_iter()
        .filter_map(|key| read(maps, key).transpose())
        .collect()
}

fn read(maps: &Maps, key: PortKey) -> Result<Option<Served>> {
    let Some((PortEntry { service, traits }, set)) = read_whole(maps, key)? else {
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
        node_port: key.node_port(),
        protocol: key.service.protocol.name(),
        family: key.service.family.name(),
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
    Ok(Some(Served {
        key,
        slot,
        traits,
        port,
    }))
}

/// Reads again when the agent replaces the set in mid-read.
pub fn read_consistently(maps: &Maps, key: ServiceKey) -> Result<Option<(Service, Vec<Endpoint>)>> {
    Ok(read_whole(maps, key.into())?.map(|(entry, set)| (entry.service, set)))
}

/// The same, of any way in.
pub(crate) fn read_whole(maps: &Maps, key: PortKey) -> Result<Option<(PortEntry, Vec<Endpoint>)>> {
    let mut current = maps.port(key)?;
    while let Some(entry) = current {
        let (frontend, mut set) = (entry.service.frontend, Vec::new());
        for index in 0..frontend.set_size() {
            let backend = maps.backends_of(key)?.get(&BackendKey {
                service: key.service,
                revision: frontend.revision,
                index,
            })?;
            set.extend(backend.map(|backend| backend.wire));
        }
        current = maps.port(key)?;
        if current == Some(entry) {
            return Ok(Some((entry, set)));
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
