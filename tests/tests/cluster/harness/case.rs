//! One run of a Service scenario: a protocol, a family, and ports of its own.

use anyhow::Result;
use nodeport_lab::{Endpoint, Family, Host, Lab, Node, Pod, Protocol, Server, Service};
use serde_json::Value;

use super::{Route, for_each_variant};

/// Takes node ports to target ports, which are then as unique as they are.
const TARGET_PORT_OFFSET: u16 = 26_000;

pub struct Case<'a> {
    pub lab: &'a Lab,
    pub protocol: Protocol,
    pub family: Family,
    pub node_port: u16,
    pub target_port: u16,
    /// The node that is dialled, unless a scenario says otherwise.
    pub node: &'a Node,
    pub other_node: &'a Node,
    /// Pods on `node`.
    pub local: [&'a Pod; 2],
    /// Pods on `other_node`.
    pub remote: [&'a Pod; 2],
    servers: Vec<Server>,
}

impl<'a> Case<'a> {
    pub fn run_all(
        lab: &Lab,
        protocols: &[Protocol],
        scenario: impl Fn(&Case) -> Result<()> + Sync,
    ) -> Result<()> {
        for_each_variant(protocols, |protocol, family| {
            let case = Case::new(lab, protocol, family)?;
            scenario(&case)?;
            case.clear_away()
        })
    }

    fn new(lab: &'a Lab, protocol: Protocol, family: Family) -> Result<Self> {
        let node_port = lab.fresh_node_port();
        let target_port = node_port - TARGET_PORT_OFFSET;
        let [node, other_node] = &lab.nodes;
        Ok(Self {
            lab,
            protocol,
            family,
            node_port,
            target_port,
            node,
            other_node,
            local: [&node.pods[0], &node.pods[1]],
            remote: [&other_node.pods[0], &other_node.pods[1]],
            servers: lab
                .pods()
                .map(|pod| pod.serve(target_port))
                .collect::<Result<_>>()?,
        })
    }

    /// kube-proxy slows down as a shared lab fills up.
    fn clear_away(&self) -> Result<()> {
        let Ok(control_plane) = self.lab.control_plane() else {
            return Ok(());
        };
        let name = self.service().name;
        for path in [
            format!("/api/v1/namespaces/default/services?fieldSelector=metadata.name={name}"),
            format!(
                "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector={}={name}",
                Service::SLICE_LABEL
            ),
        ] {
            control_plane.server.api.call("DELETE", &path, None)?;
        }
        Ok(())
    }

    /// Whether the lab runs this dataplane, and not only kube-proxy.
    pub fn is_ours(&self) -> bool {
        !self.lab.agents.is_empty()
    }

    /// This case's Service, with no endpoints yet.
    pub fn service(&self) -> Service {
        Service::new(&format!("case-{}", self.node_port), self.node_port)
            .protocols(&[self.protocol])
            .families(&[self.family])
            .target_port(self.target_port)
    }

    /// A further slice of [`Self::service`].
    pub fn slice(&self, suffix: &str, endpoints: &[Endpoint]) -> Value {
        self.service().slice(suffix, self.family, endpoints)
    }

    /// From the outside client to the node port.
    pub fn route(&self) -> Route<'a> {
        self.route_to(self.node)
    }

    pub fn route_to(&self, node: &Host) -> Route<'a> {
        Route::new(
            &self.lab.client,
            self.protocol,
            self.family,
            node,
            self.node_port,
        )
    }

    /// How many of this case's connections and datagrams have reached the pod.
    pub fn arrivals(&self, pod: &Pod) -> u64 {
        let servers = self.lab.pods().zip(&self.servers);
        let its_own = servers.filter(|(other, _)| other.name() == pod.name());
        its_own.map(|(_, server)| server.arrivals()).sum()
    }

    pub fn apply(&self, service: &Service) -> Result<()> {
        self.lab.cluster().apply(service)?;
        self.settle()
    }

    pub fn apply_objects(&self, objects: &[Value]) -> Result<()> {
        for object in objects {
            self.lab.cluster().apply_object(object)?;
        }
        self.settle()
    }

    pub fn delete(&self, service: &Service) -> Result<()> {
        self.lab.cluster().delete(service)?;
        self.settle()
    }

    /// Waits until both nodes have acted on every change so far, so that checks need no retries.
    ///
    /// Watches deliver in order, so that is when a Service created after them answers.
    pub fn settle(&self) -> Result<()> {
        let port = self.lab.fresh_node_port();
        let marker = Service::new(&format!("marker-{port}"), port)
            .protocols(&[Protocol::Tcp])
            .families(&[self.family])
            .pods(self.local);
        self.lab.cluster().apply(&marker)?;
        for node in &self.lab.nodes {
            Route::new(&self.lab.client, Protocol::Tcp, self.family, node, port)
                .wait_for_answer()?;
        }
        self.lab.cluster().delete(&marker)
    }
}
