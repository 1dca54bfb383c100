//! A contender on the first node of one of the lab's real networks.

use std::sync::atomic::AtomicU32;

use anyhow::{Context, Result};
use nodeport_lab::{
    Addresses, Cluster as _, Cni, Endpoint, Network, NetworkOptions, PodNetwork, Sandbox, Service,
    network::{LAN, OUTSIDE, UPLINK},
};
use serde_json::Value;

use super::{
    cluster::Cluster,
    contender::{Contender, Forwarder},
    napi::Receivers,
    rig::Rig,
    topology::{Clients, Frontend, Layout, NodeEnd, WIRE_MAC, spell},
    wire::{Equipment, Wire},
};

pub const WEB_PORT: u16 = 30_082;
/// Where the second node's first pod serves [`WEB_PORT`].
pub const WEB_TARGET_PORT: u16 = 80;

pub struct RealNode {
    pub contender: Contender,
    pub network: Network,
    forwarder: Forwarder,
}

impl RealNode {
    pub fn start(
        cluster: &Cluster,
        cni: Cni,
        contender: Contender,
        equipment: &Equipment,
    ) -> Result<Self> {
        let options = NetworkOptions {
            pods: PodNetwork::Real(cni),
            xdp: true,
        };
        let network = Network::build(&Sandbox::new()?, options)
            .with_context(|| format!("cannot build the network {cni}"))?;
        let [node, other] = &network.nodes;
        for (frontend, host) in frontends(&network).into_iter().zip([other, node]) {
            let port = frontend.node_port.context("a Service has a node port")?;
            let endpoints = frontend.pods().map(|pod| Endpoint::new(pod, host.name()));
            cluster
                .api()
                .apply(&Service::new(&format!("on-{port}"), port).endpoints(endpoints))?;
        }
        let web = Service::new("web", WEB_PORT).target_port(WEB_TARGET_PORT);
        cluster.api().apply(&web.pods([&other.pods[0]]))?;
        cluster.connect(&node.namespace)?;
        let forwarder = contender.start(
            &node.namespace,
            [UPLINK; 2],
            cluster.kubeconfig(),
            equipment,
        )?;
        cni.add_rules(node)?;
        Ok(Self {
            contender,
            network,
            forwarder,
        })
    }

    /// Replaces all that is beyond the node's uplink, and its first pod, with wires.
    pub fn into_rig(self, equipment: &Equipment) -> Result<Rig> {
        let Self {
            contender,
            network,
            forwarder,
        } = self;
        let [node, other] = &network.nodes;
        let ([remote, local], pod) = (frontends(&network), &node.pods[0]);
        let near = [UPLINK, &pod.veth].map(|name| node.namespace.device(name));
        let far = [
            network.fabric.device(node.name()),
            pod.namespace.device(UPLINK),
        ];
        far[0].set("nomaster")?;
        for (near, far) in near.into_iter().zip(far) {
            // The wire's programs take frames of one page.
            [near, far]
                .into_iter()
                .try_for_each(|device| device.set("mtu 1500"))?;
            near.offload("gro on")?;
        }
        let way_to = |to: Addresses| -> Result<(String, NodeEnd)> {
            let found: Value = serde_json::from_str(
                &node
                    .namespace
                    .run(&format!("ip -json route get {}", to.v4))?,
            )?;
            let field = |name| found[0][name].as_str().context("a route lacks a field");
            let device = field("dev")?.to_owned();
            let is_tunnel = device != UPLINK && to != pod.addresses;
            let end = NodeEnd {
                mac: node
                    .namespace
                    .device(if is_tunnel { UPLINK } else { &device })
                    .mac()?,
                addresses: Addresses {
                    v4: field("prefsrc")?.parse()?,
                    ..node.addresses
                },
            };
            Ok((device, end))
        };
        let [clients, other_nodes, local_pods] =
            [network.client.addresses, remote.pod(0), pod.addresses].map(way_to);
        let (pod_device, local_pods) = local_pods?;
        let on_uplink = [LAN.host(1), other.addresses]
            .into_iter()
            .chain(remote.pods());
        let neighbours = on_uplink
            .map(|addresses| (addresses, UPLINK))
            .chain([(pod.addresses, &*pod_device)]);
        let pin = |(addresses, device): (Addresses, _)| {
            format!(
                "neighbour replace {} lladdr {} dev {device} nud permanent\n",
                addresses.v4,
                spell(WIRE_MAC)
            )
        };
        node.namespace
            .ip(&neighbours.map(pin).collect::<String>())?;

        Ok(Rig {
            forwarder,
            node: None,
            contender,
            layout: Layout {
                ends: [clients?.1, other_nodes?.1, local_pods],
                remote,
                local,
                clients: Clients::In(OUTSIDE),
            },
            flows_made: AtomicU32::new(0),
            wire_of_side: [0, 0, 1],
            wires: far
                .into_iter()
                .map(|port| Wire::behind(port, equipment))
                .collect::<Result<_>>()?,
            node_receivers: near
                .into_iter()
                .map(Receivers::start)
                .collect::<Result<_>>()?,
            wire_receivers: far
                .into_iter()
                .map(Receivers::start)
                .collect::<Result<_>>()?,
            outside: network.fabric.clone(),
            _network: Some(network),
        })
    }
}

/// Of the remote backends, and of the local one.
fn frontends(network: &Network) -> [Frontend; 2] {
    let [local, remote] = network.nodes.each_ref().map(|node| node.pods[0].addresses);
    [
        Frontend::remote(remote),
        Frontend::local(local).of_one_pod(),
    ]
}
