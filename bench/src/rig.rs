//! A node for one contender, with a wire on each side.

use std::{
    any::Any,
    process, thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use nodeport_lab::{Addresses, Namespace, link};

use crate::{
    cluster::Cluster,
    contender::Contender,
    frame::Mac,
    napi::Receivers,
    topology::{GATEWAY, NODE, NODE_MAC, REMOTE_PODS, Side, WIRE_MAC},
    wire::{Equipment, Wire},
};

/// Fits the 256 slots of a veth's queue.
const BURST: usize = 200;
const POLL: Duration = Duration::from_micros(100);
/// After this, a frame that nothing is working on has been dropped.
const LOSS_DELAY: Duration = Duration::from_millis(50);

pub struct Rig {
    pub contender: Contender,
    /// How many flows have been made up for it.
    pub flows_made: u32,
    /// In the order of [`Side::ALL`].
    wires: Vec<Wire>,
    node_receivers: Vec<Receivers>,
    _forwarder: Box<dyn Any>,
    _namespaces: [Namespace; 2],
}

/// What came of sending some frames through the node.
pub struct Passage {
    pub node_time: Duration,
    /// How many of the frames that the far wire expects arrived.
    pub counted: u64,
    /// The other frames that arrived.
    pub captured: Vec<Vec<u8>>,
}

impl Rig {
    pub fn build(cluster: &Cluster, contender: Contender, equipment: &Equipment) -> Result<Self> {
        let number = Contender::ALL
            .iter()
            .take_while(|&&c| c != contender)
            .count() as u8;
        let node = cluster.new_node(number)?;
        node.enable_forwarding()?;
        let outside = node.sandbox().namespace("wires")?;
        outside.sysctl("ipv6/conf/default/disable_ipv6", "1")?;

        // Unique on the machine, and short enough to stand whole in a thread's name.
        let name = |letter: char| format!("{letter}{number}{:x}", process::id());
        let (devices, ports) = (['c', 'n', 'p'].map(name), ['x', 'y', 'z'].map(name));
        let mut wires = Vec::new();
        for side in Side::ALL {
            let port = outside.device(&ports[side as usize]);
            plug_in(side, node.device(&devices[side as usize]), port)?;
            wires.push(Wire::behind(port, equipment)?);
        }
        node.default_route(Side::Clients.subnet().host(GATEWAY))?;
        node.route(REMOTE_PODS.cidrs(), Side::OtherNodes.subnet().host(GATEWAY))?;

        let uplinks = [Side::Clients, Side::OtherNodes].map(|side| &*devices[side as usize]);
        let forwarder = contender.start(&node, uplinks, cluster.kubeconfig(), equipment)?;
        let receivers = |name: &String| Receivers::start(node.device(name));
        Ok(Self {
            contender,
            flows_made: 0,
            wires,
            node_receivers: devices.iter().map(receivers).collect::<Result<_>>()?,
            _forwarder: forwarder,
            _namespaces: [node, outside],
        })
    }

    /// The MAC address to send to, for a frame to leave the node addressed to the far wire.
    pub fn next_hop(&self) -> Mac {
        match self.contender {
            Contender::BareRedirect => WIRE_MAC,
            _ => NODE_MAC,
        }
    }

    pub fn wire(&mut self, side: Side) -> &mut Wire {
        &mut self.wires[side as usize]
    }

    /// Sends `total` frames, going round `frames`. Each burst waits for the last to come out.
    pub fn pass(
        &mut self,
        [from, to]: [Side; 2],
        frames: &[Vec<u8>],
        total: usize,
    ) -> Result<Passage> {
        while self.wire(to).captured()?.is_some() {}
        let (time_before, counted_before) = (self.node_time()?, self.wire(to).counted()?);
        let mut captured = Vec::new();
        let mut queue = frames.iter().cycle();
        for done in (0..total).step_by(BURST) {
            let burst = BURST.min(total - done);
            let due = self.arrivals(to, &mut captured)? + burst as u64;
            for frame in queue.by_ref().take(burst) {
                self.wire(from).send(frame)?;
            }
            let sent = Instant::now();
            loop {
                thread::sleep(POLL);
                let given_up = sent.elapsed() > LOSS_DELAY && self.is_idle();
                if self.arrivals(to, &mut captured)? >= due || given_up {
                    break;
                }
            }
        }
        Ok(Passage {
            node_time: self.node_time()? - time_before,
            counted: self.wire(to).counted()? - counted_before,
            captured,
        })
    }

    fn arrivals(&mut self, side: Side, captured: &mut Vec<Vec<u8>>) -> Result<u64> {
        let wire = self.wire(side);
        while let Some(frame) = wire.captured()? {
            captured.push(frame);
        }
        Ok(wire.counted()? + captured.len() as u64)
    }

    fn node_time(&self) -> Result<Duration> {
        self.node_receivers.iter().map(Receivers::cpu_time).sum()
    }

    fn is_idle(&self) -> bool {
        let wires = self.wires.iter().map(|wire| &wire.receivers);
        let mut all = self.node_receivers.iter().chain(wires);
        all.all(Receivers::are_idle)
    }
}

fn plug_in(side: Side, device: link::Device, port: link::Device) -> Result<()> {
    let spell = |mac: Mac| mac.map(|byte| format!("{byte:02x}")).join(":");
    link::veth(device, port)?;
    device.set(&format!("address {}", spell(NODE_MAC)))?;
    port.set(&format!("address {}", spell(WIRE_MAC)))?;
    device.add_addresses(side.subnet().host_cidrs(NODE))?;
    // GRO gives a veth NAPI, without which it cannot receive a redirected frame.
    device.offload("gro on")?;
    let neighbours = side
        .neighbours()
        .into_iter()
        .flat_map(Addresses::both)
        .map(|neighbour| {
            let (mac, name) = (spell(WIRE_MAC), device.name);
            format!("neighbour replace {neighbour} lladdr {mac} dev {name} nud permanent")
        });
    device
        .namespace
        .ip(&neighbours.collect::<Vec<_>>().join("\n"))
}
