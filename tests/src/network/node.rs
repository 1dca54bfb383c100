//! A node and its pods.

use std::{
    ops::Deref,
    sync::atomic::{AtomicU8, Ordering},
};

use anyhow::Result;

use super::{Host, PodNetwork, ROUTER, UPLINK, wait_for_path};
use crate::{Endpoint, Namespace, Server, Subnet, link};

const POD_BRIDGE: &str = "cni0";
const PODS_AT_START: usize = 2;

pub struct Node {
    host: Host,
    /// Counting from 1.
    pub(super) number: u8,
    pub zone: String,
    pub pod_subnet: Subnet,
    /// The pods that it starts with.
    pub pods: Vec<Pod>,
    pod_network: PodNetwork,
    pods_made: AtomicU8,
}

/// A namespace on a node, with a [`Server`] on [`Pod::PORT`].
pub struct Pod {
    host: Host,
    pub node_name: String,
    /// The node's end of its veth.
    pub veth: String,
    pub server: Server,
}

impl Node {
    pub(super) fn new(
        fabric: &Namespace,
        host: Host,
        number: u8,
        pod_network: PodNetwork,
    ) -> Result<Self> {
        let mut node = Self {
            host,
            number,
            zone: format!("zone-{number}"),
            pod_subnet: Subnet::new([10, 244, number], [0xfd00, 0x244, number.into()]),
            pods: Vec::new(),
            pod_network,
            pods_made: AtomicU8::new(0),
        };
        node.namespace.enable_forwarding()?;
        if pod_network == PodNetwork::Bridged {
            let bridge = node.namespace.device(POD_BRIDGE);
            link::bridge(bridge, &format!("02:00:00:00:01:{number:02x}"))?;
            bridge.set("type bridge nf_call_iptables 1 nf_call_ip6tables 1")?;
            bridge.add_addresses(node.pod_subnet.host_cidrs(ROUTER))?;
        }
        if let PodNetwork::Real(cni) = pod_network {
            cni.prepare(fabric, &node)?;
        }
        for _ in 0..PODS_AT_START {
            node.pods.push(node.plug_in_pod()?);
        }
        Ok(node)
    }

    /// Starts one more pod, which lives until it is dropped.
    pub fn add_pod(&self) -> Result<Pod> {
        let pod = self.plug_in_pod()?;
        wait_for_path(&self.namespace, &pod)?;
        Ok(pod)
    }

    fn plug_in_pod(&self) -> Result<Pod> {
        let count = self.pods_made.fetch_add(1, Ordering::Relaxed) + 1;
        let number = 10 + count;
        let name = format!("{}{count}", self.name().replace("node", "pod"));
        let host = Host {
            namespace: self.namespace.sandbox().namespace(&name)?,
            addresses: match self.pod_network {
                PodNetwork::Real(cni) => cni.pod_addresses(self, count),
                _ => self.pod_subnet.host(number),
            },
        };
        let veth = match self.pod_network {
            PodNetwork::Real(cni) => cni.plug_in(self, &host, count)?,
            _ => self.wire(&host, format!("veth{count}"), number)?,
        };
        Ok(Pod {
            server: host.serve(Pod::PORT)?,
            host,
            node_name: self.name().to_owned(),
            veth,
        })
    }

    fn wire(&self, host: &Host, veth: String, number: u8) -> Result<String> {
        let (outer, inner) = (self.namespace.device(&veth), host.namespace.device(UPLINK));
        link::veth(outer, inner)?;
        if self.pod_network == PodNetwork::Vxlan {
            let mtu = format!("mtu {}", link::VXLAN_MTU);
            outer.set(&mtu)?;
            inner.set(&mtu)?;
        }

        let gateway = self.pod_subnet.host(ROUTER);
        if self.pod_network == PodNetwork::Bridged {
            outer.set(&format!("master {POD_BRIDGE}"))?;
            outer.set("type bridge_slave hairpin on")?;
            inner.add_addresses(self.pod_subnet.host_cidrs(number))?;
        } else {
            for (device, own, peer) in [
                (outer, gateway, host.addresses),
                (inner, host.addresses, gateway),
            ] {
                device.add_addresses(own.both().map(|address| address.to_string()))?;
                let routes = peer
                    .both()
                    .map(|peer| format!("route add {peer} dev {}", device.name));
                device.namespace.ip(&routes.join("\n"))?;
            }
        }
        host.namespace.default_route(gateway)?;
        Ok(veth)
    }

    /// The node itself as a hostNetwork endpoint.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint::new(self.addresses, self.name())
    }
}

impl Pod {
    pub const PORT: u16 = 8080;

    pub fn endpoint(&self) -> Endpoint {
        Endpoint::new(self.addresses, &self.node_name).of_pod(self.name())
    }
}

impl Host {
    pub fn name(&self) -> &str {
        self.namespace.name()
    }

    /// Answers under this host's name on one more port.
    pub fn serve(&self, port: u16) -> Result<Server> {
        Server::start(&self.namespace, self.addresses, port)
    }
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}
