//! The API server that every contender watches.

use std::{net::Ipv4Addr, path::Path};

use anyhow::Result;
use nodeport_lab::{
    Cluster as _, ControlPlane, Endpoint, Namespace, Sandbox, Service, Subnet, link,
};

use crate::topology::{GATEWAY, LOCAL_PODS, NODE, Side, Target};

/// Each contender has a namespace of its own, and takes itself for this one Node.
const NODE_NAME: &str = "node";
const API_ADDRESS: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);

pub struct Cluster {
    namespace: Namespace,
    control_plane: ControlPlane,
}

impl Cluster {
    pub fn start() -> Result<Self> {
        let namespace = Sandbox::new()?.namespace("control")?;
        namespace.ip(&format!("address add {API_ADDRESS} dev lo"))?;
        let control_plane = ControlPlane::start(&namespace, API_ADDRESS)?;
        let addresses = Side::Clients.node_addresses();
        control_plane.register_node(NODE_NAME, addresses, LOCAL_PODS, "bench")?;
        for (target, host) in [
            (Target::RemoteBackends, "elsewhere"),
            (Target::LocalBackends, NODE_NAME),
        ] {
            let port = target.node_port().expect("backends are behind a node port");
            let endpoints = target.pods().map(|pod| Endpoint::new(pod, host));
            let service = Service::new(&format!("on-{host}"), port).endpoints(endpoints);
            control_plane.server.api.apply(&service)?;
        }
        Ok(Self {
            namespace,
            control_plane,
        })
    }

    /// A namespace in a sandbox of its own, with a link to the API server and its credentials.
    pub fn new_node(&self, number: u8) -> Result<Namespace> {
        let node = Sandbox::new()?.namespace(NODE_NAME)?;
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
        node.ip(&format!("route add {API_ADDRESS} via {gateway}"))?;
        Ok(node)
    }

    pub fn kubeconfig(&self) -> &Path {
        &self.control_plane.server.kubeconfig
    }
}
