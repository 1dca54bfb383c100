//! An API server that contenders watch, and the Services on it.

use std::{
    net::Ipv4Addr,
    path::Path,
    sync::atomic::{AtomicU8, Ordering},
};

use anyhow::{Context, Result};
use nodeport_lab::{
    Api, Cluster as _, ControlPlane, Endpoint, Family, Namespace, Protocol, Sandbox, Service,
    Subnet, link, network::LAN,
};

use super::{
    seed,
    topology::{Frontend, GATEWAY, LOCAL_PODS, NODE, Side, Target},
};
use crate::progress;

/// Each contender has a namespace of its own, and takes itself for this one Node.
pub const NODE_NAME: &str = "node";
const OTHER_NODE_NAME: &str = "elsewhere";
const API_ADDRESS: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
pub const SERVICES_PATH: &str = "/api/v1/namespaces/default/services";
pub const SLICES_PATH: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";

pub struct Cluster {
    namespace: Namespace,
    control_plane: ControlPlane,
    nodes_made: AtomicU8,
}

impl Cluster {
    /// Has a dual-stack TCP and UDP Service for the remote backends, and one for the local ones.
    pub fn with_two_services() -> Result<Self> {
        let cluster = Self::start()?;
        for (target, host) in [
            (Target::RemoteBackends, OTHER_NODE_NAME),
            (Target::LocalBackends, NODE_NAME),
        ] {
            cluster.api().apply(&service(target.frontend(), host))?;
        }
        Ok(cluster)
    }

    /// Has a [`numbered_service`] for each of the first `count` numbered frontends.
    pub fn with_services(count: u16) -> Result<Self> {
        let cluster = Self::start()?;
        seed::write(&cluster.namespace, cluster.api(), count)?;
        Ok(cluster)
    }

    /// Has the lab's first node, and no Service.
    pub fn for_real_networks() -> Result<Self> {
        let cluster = Self::start()?;
        (cluster.control_plane).register_node("node-a", LAN.host(11), LOCAL_PODS, "bench")?;
        Ok(cluster)
    }

    /// Has no Service.
    pub fn start() -> Result<Self> {
        progress::show("starting etcd and kube-apiserver");
        let namespace = Sandbox::new()?.namespace("control")?;
        namespace.ip(&format!("address add {API_ADDRESS} dev lo"))?;
        let range = format!("--service-node-port-range={}", node_port_range());
        let control_plane = ControlPlane::start_with(&namespace, API_ADDRESS, &[&range])?;
        let addresses = Side::Clients.node_addresses();
        control_plane.register_node(NODE_NAME, addresses, LOCAL_PODS, "bench")?;
        Ok(Self {
            namespace,
            control_plane,
            nodes_made: AtomicU8::new(0),
        })
    }

    pub fn create_slices(&self, frontend: Frontend) -> Result<()> {
        let create = |slice| self.api().apply_object(slice).map(drop);
        numbered_service(frontend)
            .slices()
            .iter()
            .try_for_each(create)
    }

    /// Gives a node in another sandbox a link to the API server, and its credentials.
    pub fn connect(&self, node: &Namespace) -> Result<()> {
        let number = (self.nodes_made)
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| n.checked_add(1))
            .ok()
            .context("a cluster can have 255 nodes; ask for fewer --rounds")?;
        let credentials = self.namespace.sandbox();
        for file in [self.kubeconfig(), &self.control_plane.certificate()] {
            std::fs::copy(credentials.outside(file), node.sandbox().outside(file))?;
        }

        let subnet = Subnet::new(
            [172, 16, number],
            [0x2001, 0xdb8, 0x100 + u16::from(number)],
        );
        let port = format!("node{number}");
        let (near, far) = (node.device("api"), self.namespace.device(&port));
        link::veth(near, far)?;
        near.add_addresses(subnet.host_cidrs(NODE))?;
        far.add_addresses(subnet.host_cidrs(GATEWAY))?;
        let gateway = subnet.host(GATEWAY).v4;
        node.ip(&format!("route add {API_ADDRESS} via {gateway}"))
    }

    pub fn api(&self) -> &Api {
        &self.control_plane.server.api
    }

    pub fn kubeconfig(&self) -> &Path {
        &self.control_plane.server.kubeconfig
    }
}

pub fn node_port_range() -> String {
    format!("{}-32767", Frontend::FIRST_PORT)
}

/// One TCP port over IPv4, with remote endpoints.
pub fn numbered_service(frontend: Frontend) -> Service {
    let service = service(frontend, OTHER_NODE_NAME);
    service.protocols(&[Protocol::Tcp]).families(&[Family::V4])
}

fn service(frontend: Frontend, host: &str) -> Service {
    let port = frontend.node_port.expect("a Service has a node port");
    let endpoints = frontend.pods().map(|pod| Endpoint::new(pod, host));
    Service::new(&format!("on-{port}"), port).endpoints(endpoints)
}
