//! What an agent says about itself.

mod findings;
mod socket;

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::collisions::Collision;
use crate::{config::ports::Dialled, dataplane::frontends::PortKey, host::route::RouteReport};

pub(crate) use self::socket::{ask, socket_path};
pub use self::socket::{query, query_socket};

/// Every field has a default, so that a command can ask an agent of another version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct AgentState {
    /// In the agent's own PID namespace.
    pub pid: u32,
    pub version: String,
    pub node_name: String,
    /// It holds the lock. Otherwise it stands by.
    pub active: bool,
    /// The API server's URL, or the folder of manifests.
    pub source: String,
    pub reads_manifests: bool,
    /// Everything has been listed since the start.
    pub synced: bool,
    /// Why it is not ready, unless it is.
    pub not_ready: Option<String>,
    /// The last full list.
    pub last_sync_unix_time: Option<u64>,
    pub last_event_unix_time: Option<u64>,
    /// The latest, for as long as the trouble lasts.
    pub source_problem: Option<String>,
    pub service_selector: Option<String>,
    /// As `--serve` writes it.
    pub(crate) serve: String,
    /// As `--reserved-ports` writes them, the agent's own included.
    pub reserved_ports: String,
    pub write_failures: Vec<PortProblem>,
    /// Services that ask for a reserved port.
    pub reserved_claims: Vec<PortProblem>,
    /// Services that lose their port to another.
    pub lost_claims: Vec<PortProblem>,
    pub annotation_mistakes: Vec<PortProblem>,
    pub missing_hooks: Vec<MissingHook>,
    /// Why the host's network cannot be followed, for as long as it cannot.
    pub host_problem: Option<String>,
    /// Why every flow crosses the host's stack, if it does.
    pub stack_only: Option<String>,
    pub route: Option<RouteReport>,
    /// What is wrong with the host route's table, or with conntrack.
    pub host_route_problems: Vec<String>,
    /// Its Node is being deleted, or is about to be.
    pub is_node_leaving: bool,
    pub collisions: Vec<Collision>,
    /// Node ports on which a hostNetwork pod of the Service itself listens here, ready or not.
    pub backend_ports: Vec<u16>,
    pub listen: String,
    pub listen_problem: Option<String>,
    /// `None` is never.
    pub stale_after_seconds: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PortProblem {
    /// Zero for a port at an address.
    pub node_port: u16,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) address: Option<SocketAddr>,
    pub protocol: String,
    pub family: String,
    /// `None` for a port that was to be removed.
    pub service: Option<String>,
    pub uid: String,
    pub cause: String,
}

impl PortProblem {
    /// `service` is its name and its UID.
    pub(crate) fn new(key: PortKey, service: Option<(&str, &str)>, cause: String) -> Self {
        Self {
            node_port: key.node_port(),
            address: key.socket(),
            protocol: key.service.protocol.name().to_owned(),
            family: key.service.family.name().to_owned(),
            service: service.map(|(name, _)| name.to_owned()),
            uid: service.map_or("", |(_, uid)| uid).to_owned(),
            cause,
        }
    }

    pub(crate) fn dialled(&self) -> Dialled {
        Dialled::of(self.node_port, self.address)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MissingHook {
    pub device: String,
    pub hook: String,
    pub cause: String,
    /// XDP under `--mode auto`, which TC stands in for.
    pub optional: bool,
}
