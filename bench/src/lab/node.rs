//! A node for one contender, with a device towards each side.

use std::{
    path::PathBuf,
    process,
    sync::atomic::{AtomicU8, Ordering},
};

use anyhow::{Context, Result};
use nodeport_lab::{Addresses, Namespace, link};

use super::{
    cluster::Cluster,
    contender::{Contender, Forwarder},
    frame::Mac,
    topology::{GATEWAY, NODE, NODE_MAC, REMOTE_POD_CIDRS, Side, WIRE_MAC},
    wire::Equipment,
};

pub struct Node {
    pub contender: Contender,
    pub namespace: Namespace,
    /// In the order of [`Side::ALL`].
    pub devices: [String; 3],
    /// The names of the devices' far ends.
    pub ports: [String; 3],
    kubeconfig: PathBuf,
}

impl Node {
    /// It has no device towards a side until [`Self::plug_in`].
    pub fn new(cluster: &Cluster, contender: Contender) -> Result<Self> {
        static MADE: AtomicU8 = AtomicU8::new(0);
        let number = MADE
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| n.checked_add(1))
            .ok()
            .context("one run can make 255 nodes; ask for fewer --rounds")?;
        let namespace = cluster.new_node(number)?;
        namespace.enable_forwarding()?;
        // Unique on the machine, and short enough to stand whole in a thread's name.
        let name = |letter: char| format!("{letter}{number:02x}{:x}", process::id());
        Ok(Self {
            contender,
            namespace,
            devices: ['c', 'n', 'p'].map(name),
            ports: ['x', 'y', 'z'].map(name),
            kubeconfig: cluster.kubeconfig().into(),
        })
    }

    /// Links the node to `far`, and returns the link's end there.
    pub fn plug_in<'a>(&'a self, side: Side, far: &'a Namespace) -> Result<link::Device<'a>> {
        let device = self.namespace.device(&self.devices[side as usize]);
        let port = far.device(&self.ports[side as usize]);
        let spell = |mac: Mac| mac.map(|byte| format!("{byte:02x}")).join(":");
        link::veth(device, port)?;
        device.set(&format!("address {}", spell(NODE_MAC)))?;
        port.set(&format!("address {}", spell(WIRE_MAC)))?;
        device.add_addresses(side.subnet().host_cidrs(NODE))?;
        // GRO gives a veth NAPI, without which it cannot receive a redirected frame.
        device.offload("gro on")?;

        let (mac, name) = (spell(WIRE_MAC), device.name);
        let neighbours = side.neighbours().into_iter().flat_map(Addresses::both);
        let script: Vec<_> = neighbours
            .map(|address| {
                format!("neighbour replace {address} lladdr {mac} dev {name} nud permanent")
            })
            .collect();
        self.namespace.ip(&script.join("\n"))?;
        let gateway = side.subnet().host(GATEWAY);
        match side {
            Side::Clients => self.namespace.default_route(gateway)?,
            Side::OtherNodes => self
                .namespace
                .route(REMOTE_POD_CIDRS.map(String::from), gateway)?,
            Side::LocalPods => {}
        }
        Ok(port)
    }

    /// Returns once the contender says that it is ready.
    pub fn start(&self, equipment: &Equipment) -> Result<Forwarder> {
        let uplinks = [Side::Clients, Side::OtherNodes].map(|side| &*self.devices[side as usize]);
        self.contender
            .start(&self.namespace, uplinks, &self.kubeconfig, equipment)
            .with_context(|| format!("cannot start {}", self.contender.name()))
    }
}
