//! The lab's topology. Every address has an IPv6 twin, and no route leads out.
//!
//! ```text
//! client 198.51.100.2 -- fabric -- lan 192.0.2.0/24 -+- .10 control plane
//!                                                    +- .11 node-a -- pods 10.244.1.0/24
//!                                                    +- .12 node-b -- pods 10.244.2.0/24
//! ```

mod access;
mod cni;
mod node;

use std::sync::Mutex;

pub use access::Access;
use anyhow::{Result, ensure};
pub use cni::Cni;
pub use node::{Node, Pod};

use crate::{
    Addresses, Dial, Family, Namespace, Protocol, Sandbox, Subnet, eventually,
    link::{self, Relay},
};

pub const LAN: Subnet = Subnet::new([192, 0, 2], [0x2001, 0xdb8, 0]);
pub const OUTSIDE: Subnet = Subnet::new([198, 51, 100], [0x2001, 0xdb8, 1]);
/// Joins the nodes when their pods' traffic does not use the LAN.
pub const BACKPLANE: Subnet = Subnet::new([203, 0, 113], [0x2001, 0xdb8, 2]);
/// The Services' own addresses, which no host has until a test gives it one.
pub const BALANCED: Subnet = Subnet::new([198, 18, 9], [0x2001, 0xdb8, 0x109]);
/// Covers every node's pods.
pub const CLUSTER_CIDRS: &str = "10.244.0.0/16,fd00:244::/32";
/// The device that has a host's default route.
pub const UPLINK: &str = "eth0";

const ROUTER: u8 = 1;
const LAN_BRIDGE: &str = "lan";

/// How pods hang off their node, and how they reach the other node's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PodNetwork {
    /// A veth and a route for each pod.
    #[default]
    Routed,
    /// Pods on `cni0`, with hairpin mode and br_netfilter.
    Bridged,
    /// Routed, and between nodes through `vxlan0`.
    Vxlan,
    /// Routed, and between nodes through `eth1`.
    SecondNic,
    /// Routed, and between nodes through the L3 device `tun0`.
    Tunnel,
    /// Its rules come with a [`Lab`](crate::Lab) that has kube-proxy.
    Real(Cni),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct NetworkOptions {
    pub pods: PodNetwork,
    /// Prepares the far ends of the nodes' NICs for native XDP.
    pub xdp: bool,
}

/// A namespace and its main addresses.
#[derive(Clone)]
pub struct Host {
    pub namespace: Namespace,
    pub addresses: Addresses,
}

pub struct Network {
    pub nodes: [Node; 2],
    pub client: Host,
    /// The switch and router. Its port to each host has that host's name.
    pub fabric: Namespace,
    options: NetworkOptions,
    /// Relays and routers that must live as long as the network.
    kept: Mutex<Vec<Box<dyn Send>>>,
}

impl Network {
    pub fn build(sandbox: &Sandbox, options: NetworkOptions) -> Result<Self> {
        let fabric = sandbox.namespace("fabric")?;
        fabric.enable_forwarding()?;
        link::bridge(fabric.device(LAN_BRIDGE), "02:00:00:00:00:01")?;
        fabric
            .device(LAN_BRIDGE)
            .add_addresses(LAN.host_cidrs(ROUTER))?;

        let client = sandbox.namespace("client")?;
        let client = access::behind(fabric.device("client"), client, OUTSIDE)?;

        let node = |number, name| -> Result<Node> {
            let host = join_lan(&fabric, name, 10 + number)?;
            let node = Node::new(&fabric, host, number, options.pods)?;
            fabric.route(node.pod_subnet.cidrs(), node.addresses)?;
            Ok(node)
        };
        let network = Self {
            nodes: [node(1, "node-a")?, node(2, "node-b")?],
            client,
            fabric,
            options,
            kept: Mutex::default(),
        };
        network.join_pod_subnets()?;
        if options.xdp {
            network.fit_for_xdp()?;
        }
        network.wait_for_links()?;
        Ok(network)
    }

    /// Lets the nodes' uplinks run native XDP.
    pub fn fit_for_xdp(&self) -> Result<()> {
        let mut nodes = self.nodes.iter();
        nodes.try_for_each(|node| self.fabric.device(node.name()).face_xdp())
    }

    /// Routes [`BALANCED`] to node-a, as a load balancer's announcement does.
    pub fn announce(&self) -> Result<()> {
        self.fabric.route(BALANCED.cidrs(), self.nodes[0].addresses)
    }

    /// Adds a host to the nodes' LAN, with the given last byte in its addresses.
    pub fn add_lan_host(&self, name: &str, number: u8) -> Result<Host> {
        join_lan(&self.fabric, name, number)
    }

    fn join_pod_subnets(&self) -> Result<()> {
        let [a, b] = &self.nodes;
        let ends = |name| (a.namespace.device(name), b.namespace.device(name));
        let backplane = match self.options.pods {
            PodNetwork::Real(cni) => return cni.join(self),
            PodNetwork::Routed | PodNetwork::Bridged => None,
            PodNetwork::Vxlan => {
                let (near, far) = ends("vxlan0");
                link::vxlan(1, (near, a.addresses), (far, b.addresses))?;
                Some((near, far))
            }
            PodNetwork::SecondNic => {
                let (near, far) = ends("eth1");
                link::veth(near, far)?;
                if self.options.xdp {
                    near.face_xdp()?;
                    far.face_xdp()?;
                }
                Some((near, far))
            }
            PodNetwork::Tunnel => {
                let (near, far) = ends("tun0");
                self.keep(Relay::start(near, far)?);
                Some((near, far))
            }
        };
        let (via_a, via_b) = match backplane {
            None => (a.addresses, b.addresses),
            Some((near, far)) => {
                near.add_addresses(BACKPLANE.host_cidrs(1))?;
                far.add_addresses(BACKPLANE.host_cidrs(2))?;
                (BACKPLANE.host(1), BACKPLANE.host(2))
            }
        };
        a.namespace.route(b.pod_subnet.cidrs(), via_b)?;
        b.namespace.route(a.pod_subnet.cidrs(), via_a)
    }

    /// The kernel notices a new link's carrier up to a second late, and IPv6 waits for it.
    fn wait_for_links(&self) -> Result<()> {
        let [a, b] = &self.nodes;
        // A real network's pods have no route from outside.
        let is_real = matches!(self.options.pods, PodNetwork::Real(_));
        let far = if is_real {
            &a.pods[1].namespace
        } else {
            &self.client.namespace
        };
        for from in [far, &a.namespace, &b.namespace] {
            for pod in self.pods() {
                wait_for_path(from, pod)?;
            }
        }
        Ok(())
    }

    /// The pods that every node starts with, node-a's first.
    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.nodes.iter().flat_map(|node| &node.pods)
    }

    fn keep(&self, part: impl Send + 'static) {
        self.kept
            .lock()
            .expect("a push cannot panic")
            .push(Box::new(part));
    }
}

fn join_lan(fabric: &Namespace, name: &str, number: u8) -> Result<Host> {
    let namespace = fabric.sandbox().namespace(name)?;
    link::veth(fabric.device(name), namespace.device(UPLINK))?;
    fabric.device(name).set(&format!("master {LAN_BRIDGE}"))?;
    namespace
        .device(UPLINK)
        .add_addresses(LAN.host_cidrs(number))?;
    namespace.default_route(LAN.host(ROUTER))?;
    Ok(Host {
        namespace,
        addresses: LAN.host(number),
    })
}

fn wait_for_path(from: &Namespace, pod: &Pod) -> Result<()> {
    Family::ALL.into_iter().try_for_each(|family| {
        let target = pod.addresses.socket(family, Pod::PORT);
        eventually(&format!("{} reaches {target}", from.name()), || {
            let outcome = Dial::new(from, Protocol::Tcp, target).briefly().ask()?;
            ensure!(outcome.pod() == Some(pod.name()), "{outcome:?}");
            Ok(())
        })
    })
}
