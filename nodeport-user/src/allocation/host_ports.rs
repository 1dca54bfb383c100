//! Pods that declare a port of their node. Kubernetes never compares these with node ports.

use anyhow::{Context, Result};
use kube::api::ListParams;
use serde::{Deserialize, Serialize};

use super::Cluster;

/// A `hostPort`. The API server also sets one for each `containerPort` of a host-network pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HostPort {
    pub port: u16,
    pub protocol: String,
    /// `namespace/name`
    pub pod: String,
    pub pod_uid: String,
    /// Absent until the pod is scheduled.
    pub node: Option<String>,
    pub host_ip: Option<String>,
    pub host_network: bool,
}

impl Cluster {
    /// The host ports of pods that have not finished, on one node or on all, in order of port.
    pub async fn host_ports(&self, node: Option<&str>) -> Result<Vec<HostPort>> {
        let on_node = node
            .map(|node| format!(",spec.nodeName={node}"))
            .unwrap_or_default();
        let selector = format!("status.phase!=Succeeded,status.phase!=Failed{on_node}");
        let pods = self
            .list::<Pod>("pods", None, ListParams::default().fields(&selector))
            .await;
        let mut ports: Vec<_> = pods
            .context("cannot list pods")?
            .iter()
            .flat_map(Pod::host_ports)
            .collect();
        ports.sort_by_key(|declared| declared.port);
        Ok(ports)
    }
}

#[derive(Deserialize)]
struct Pod {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Deserialize)]
struct Metadata {
    namespace: String,
    name: String,
    uid: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Option<String>,
    host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    ports: Vec<Port>,
    restart_policy: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Port {
    host_port: u16,
    protocol: String,
    #[serde(rename = "hostIP")]
    host_ip: Option<String>,
}

impl Pod {
    fn host_ports(&self) -> impl Iterator<Item = HostPort> {
        let is_sidecar =
            |container: &&Container| container.restart_policy.as_deref() == Some("Always");
        let sidecars = self.spec.init_containers.iter().filter(is_sidecar);
        let ports = self
            .spec
            .containers
            .iter()
            .chain(sidecars)
            .flat_map(|container| &container.ports);
        ports
            .filter(|port| port.host_port != 0)
            .map(|port| HostPort {
                port: port.host_port,
                protocol: port.protocol.clone(),
                pod: format!("{}/{}", self.metadata.namespace, self.metadata.name),
                pod_uid: self.metadata.uid.clone(),
                node: self.spec.node_name.clone(),
                host_ip: port.host_ip.clone(),
                host_network: self.spec.host_network,
            })
    }
}
