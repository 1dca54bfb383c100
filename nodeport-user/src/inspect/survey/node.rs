//! The views that only a node has: its agent, its maps and its sockets. They travel as JSON from
//! the agent's pod to the plugin, which may be newer: a field that is added needs a default.

use std::{collections::HashSet, net::SocketAddr};

use anyhow::{Context, Result};
use nodeport_common::{ReleaseCause, ServiceKey};
use serde::{Deserialize, Serialize};

use super::listeners::{Listener, SocketsView};
use crate::{
    config::{
        Common,
        ports::{Dialled, PortSet},
    },
    dataplane::{
        clock,
        frontends::PortKey,
        maps::Maps,
        pins::Pins,
        ports::{self, Served, ServedBackend},
        text::from_field,
    },
    host::flows,
    inspect::{failure::evidence::Evidence, view::View},
    report::state::{self, AgentState},
};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct NodeView {
    pub agent: View<AgentView>,
    pub maps: View<MapsView>,
    pub sockets: View<SocketsView>,
    /// Gathered only for a single port.
    pub traffic: View<Evidence>,
}

/// The agent's flags that decide what the maps should hold.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct AgentView {
    pub node_name: String,
    pub service_selector: String,
    pub reserved_ports: String,
    pub reads_manifests: bool,
    #[serde(default)]
    pub serve: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct MapsView {
    /// The node ports.
    pub entries: Vec<Entry>,
    #[serde(default, rename = "atAddresses")]
    pub at_addresses: Vec<Entry>,
    pub releases: Vec<Release>,
    /// Counted only for a single port.
    pub flows: Option<FlowCount>,
    pub bypass: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Entry {
    #[serde(rename = "nodePort")]
    pub port: u16,
    /// Where there is one, `port` is zero.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<SocketAddr>,
    pub protocol: String,
    pub family: String,
    pub service: String,
    pub uid: String,
    pub external_traffic_policy: String,
    pub affinity_seconds: Option<u32>,
    pub backends: Vec<SocketAddr>,
    pub flows: u64,
    pub packets: u64,
    pub bytes: u64,
}

/// One Service's leaving a port, in all its protocols and families.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Release {
    #[serde(rename = "nodePort")]
    pub port: u16,
    pub service: String,
    pub uid: String,
    /// Otherwise the Service lives on, and was handed over to the host.
    pub was_deleted: bool,
    pub seconds_ago: u64,
    pub unix_time: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct FlowCount {
    pub open: usize,
    /// Those whose backend would get no new flow.
    pub draining: usize,
}

impl NodeView {
    /// Of one port, or of all.
    pub(crate) fn of_this_host(common: &Common, only: Option<Dialled>) -> Self {
        let port = only.map(|only| only.port);
        let agent =
            state::query(&common.run_dir).and_then(|state| state.context("no agent is running"));
        let maps = common.maps();
        let backend_ports = agent.as_ref().map_or(&[][..], |agent| &agent.backend_ports);
        let sockets = SocketsView::read(maps.as_ref().ok(), backend_ports, port);
        let traffic = match (&maps, port) {
            (Err(error), _) => View::Unknown(format!("{error:#}")),
            (Ok(maps), Some(_)) => Evidence::gather(common, maps, agent.as_ref().ok(), only).into(),
            (Ok(_), None) => View::Known(Evidence::default()),
        };
        Self {
            traffic,
            agent: agent.map(AgentView::from).into(),
            maps: maps
                .and_then(|maps| MapsView::read(common, &maps, only))
                .into(),
            sockets: sockets.into(),
        }
    }

    pub(crate) fn unknown(reason: &str) -> Self {
        Self {
            agent: View::Unknown(reason.to_owned()),
            maps: View::Unknown(reason.to_owned()),
            sockets: View::Unknown(reason.to_owned()),
            traffic: View::Unknown(reason.to_owned()),
        }
    }

    pub(crate) fn entries(&self) -> &[Entry] {
        self.maps.known().map_or(&[], |maps| &maps.entries)
    }

    pub(crate) fn at_addresses(&self) -> &[Entry] {
        self.maps.known().map_or(&[], |maps| &maps.at_addresses)
    }

    pub(crate) fn releases(&self) -> &[Release] {
        self.maps.known().map_or(&[], |maps| &maps.releases)
    }

    pub(crate) fn listeners(&self) -> &[Listener] {
        self.sockets
            .known()
            .map_or(&[], |sockets| &sockets.listeners)
    }
}

impl From<AgentState> for AgentView {
    fn from(state: AgentState) -> Self {
        Self {
            node_name: state.node_name,
            service_selector: state.service_selector.unwrap_or_default(),
            reserved_ports: state.reserved_ports,
            reads_manifests: state.reads_manifests,
            serve: state.serve,
        }
    }
}

impl AgentView {
    pub(crate) fn reserves(&self, port: u16) -> bool {
        self.reserved_ports
            .parse::<PortSet>()
            .is_ok_and(|ports| ports.contains(port))
    }
}

impl MapsView {
    fn read(common: &Common, maps: &Maps, only: Option<Dialled>) -> Result<Self> {
        let served = ports::served(maps, |key, _| only.is_none_or(|only| key.is_among(only)))?;
        let (entries, at_addresses): (Vec<_>, Vec<_>) =
            (served.into_iter().map(Entry::from)).partition(|entry| entry.address.is_none());
        let mut records = maps.released.entries()?;
        records.retain(|&(key, _)| only.is_none_or(|only| PortKey::from(key).is_among(only)));
        let port = only
            .filter(|only| only.address.is_none())
            .map(|only| only.port);
        let mut releases: Vec<_> = records
            .into_iter()
            .map(|(key, record)| Release {
                port: key.node_port,
                service: from_field(&record.owner.service),
                uid: from_field(&record.owner.uid),
                was_deleted: record.cause != ReleaseCause::HandedOver,
                seconds_ago: clock::elapsed(record.at).as_secs(),
                unix_time: record.unix_time.try_into().unwrap_or(u32::MAX),
            })
            .collect();
        releases.sort_by_key(|release| (release.port, release.seconds_ago));
        releases
            .dedup_by_key(|release| (release.port, release.service.clone(), release.uid.clone()));
        Ok(Self {
            flows: port
                .map(|port| FlowCount::read(common, maps, port, &entries))
                .transpose()?,
            bypass: maps.is_bypassed()?,
            entries,
            at_addresses,
            releases,
        })
    }
}

impl FlowCount {
    fn read(common: &Common, maps: &Maps, port: u16, entries: &[Entry]) -> Result<Self> {
        let mut open = flows::tracked(&Pins::new(&common.pin_dir), maps, Some(port))?;
        open.retain(|flow| flow.state.is_open());
        let current: HashSet<_> = entries.iter().flat_map(|entry| &entry.backends).collect();
        let backends = open.iter().filter_map(|flow| flow.backend);
        Ok(Self {
            open: open.len(),
            draining: backends
                .filter(|backend| !current.contains(backend))
                .count(),
        })
    }
}

impl From<Served> for Entry {
    fn from(
        Served {
            key, port: served, ..
        }: Served,
    ) -> Self {
        Self {
            address: key.socket(),
            port: served.node_port,
            protocol: served.protocol.to_owned(),
            family: served.family.to_owned(),
            service: served.service,
            uid: served.uid,
            external_traffic_policy: served.external_traffic_policy.to_owned(),
            affinity_seconds: served.affinity_seconds,
            backends: served.backends.iter().map(ServedBackend::socket).collect(),
            flows: served.counters.flows,
            packets: served.counters.packets,
            bytes: served.counters.bytes,
        }
    }
}

impl Entry {
    pub(crate) fn dialled(&self) -> Dialled {
        Dialled::of(self.port, self.address)
    }

    /// Such as `TCP/IPv4`.
    pub(crate) fn label(&self) -> String {
        format!("{}/{}", self.protocol, self.family)
    }

    pub(crate) fn label_of(key: ServiceKey) -> String {
        format!("{}/{}", key.protocol.name(), key.family.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fails when a field is renamed, or added without a default.
    #[test]
    fn an_older_agents_answer_is_understood() {
        let answer = r#"{
            "agent": {"known": {"nodeName": "a", "serviceSelector": "", "reservedPorts": "22", "readsManifests": false}},
            "maps": {"known": {
                "entries": [{
                    "nodePort": 30080, "protocol": "TCP", "family": "IPv4", "service": "default/web", "uid": "1",
                    "externalTrafficPolicy": "Cluster", "backends": [], "flows": 0, "packets": 0, "bytes": 0
                }],
                "releases": [{"nodePort": 30080, "service": "default/old", "uid": "0", "wasDeleted": true, "secondsAgo": 1, "unixTime": 1}],
                "flows": {"open": 0, "draining": 0},
                "bypass": false
            }},
            "sockets": {"known": {
                "listeners": [{"protocol": "TCP", "address": "[::]:30080", "state": "listening", "holder": "sshd"}],
                "connections": 0, "timeWait": 0
            }}
        }"#;
        let view: NodeView = serde_json::from_str(answer).unwrap();
        assert_eq!(view.entries()[0].port, 30080);
        let lacking: NodeView = serde_json::from_str("{}").unwrap();
        assert!(lacking.sockets.known().is_none());
    }
}
