//! A node for one contender, with a wire to the clients and a wire to the backends.

use std::{
    any::Any,
    net::Ipv4Addr,
    process, thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use nodeport_lab::{
    Addresses, Agent, Cluster as _, ControlPlane, Endpoint, KubeProxy, Namespace, Pod, Sandbox,
    Service, Source, Subnet, link,
};

use crate::{
    contender::Contender,
    frame::Mac,
    napi::Receivers,
    wire::{Programs, Wire},
};

pub const NODE_PORT: u16 = 30080;
pub const BACKEND_PORT: u16 = Pod::PORT;
pub const WIRE_MAC: Mac = [2, 0, 0, 0, 0, 2];
const NODE_MAC: Mac = [2, 0, 0, 0, 0, 1];
const API_ADDRESS: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
const REMOTE_PODS: Subnet = Subnet::new([10, 244, 200], [0xfd00, 0x244, 200]);
const NODE: u8 = 1;
const GATEWAY: u8 = 2;

/// Fits the 256 slots of a veth's queue.
const BURST: usize = 200;
const POLL: Duration = Duration::from_micros(100);
/// After this, a frame that nothing is working on has been dropped.
const LOSS_DELAY: Duration = Duration::from_millis(50);

pub fn backends() -> [Addresses; 10] {
    std::array::from_fn(|index| REMOTE_PODS.host(10 + index as u8))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Clients,
    Backends,
}

impl Side {
    const BOTH: [Self; 2] = [Self::Clients, Self::Backends];

    pub fn other(self) -> Self {
        match self {
            Self::Clients => Self::Backends,
            Self::Backends => Self::Clients,
        }
    }

    pub fn node_addresses(self) -> Addresses {
        self.subnet().host(NODE)
    }

    fn subnet(self) -> Subnet {
        match self {
            Self::Clients => Subnet::new([192, 0, 2], [0x2001, 0xdb8, 0]),
            Self::Backends => Subnet::new([198, 51, 100], [0x2001, 0xdb8, 1]),
        }
    }
}

/// The API server that every contender watches, with the one Service.
pub struct Cluster {
    namespace: Namespace,
    control_plane: ControlPlane,
}

impl Cluster {
    pub fn start() -> Result<Self> {
        let namespace = Sandbox::new()?.namespace("control")?;
        namespace.ip(&format!("address add {API_ADDRESS} dev lo"))?;
        let control_plane = ControlPlane::start(&namespace, API_ADDRESS)?;
        let endpoints = backends().map(|addresses| Endpoint::new(addresses, "elsewhere"));
        let service = Service::new("bench", NODE_PORT).endpoints(endpoints);
        control_plane.server.api.apply(&service)?;
        Ok(Self {
            namespace,
            control_plane,
        })
    }

    /// Registers a node, and gives it a link of its own to the API server.
    fn admit(&self, node: &Namespace, number: u8) -> Result<()> {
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
        let pods = Subnet::new([10, 244, number], [0xfd00, 0x244, number.into()]);
        let addresses = Side::Clients.node_addresses();
        self.control_plane
            .register_node(node.name(), addresses, pods, "bench")
    }

    /// Returns what must be kept for the contender to go on forwarding.
    fn start_contender(
        &self,
        contender: Contender,
        node: &Namespace,
        [a, b]: &[String; 2],
        programs: &[u8],
    ) -> Result<Box<dyn Any>> {
        let kubeconfig = &self.control_plane.server.kubeconfig;
        Ok(match contender {
            Contender::BareRedirect => Box::new([
                Programs::redirect(programs, node.device(a), b)?,
                Programs::redirect(programs, node.device(b), a)?,
            ]),
            Contender::Routing => Box::new(()),
            Contender::KubeProxy(mode) => Box::new(KubeProxy::start(node, kubeconfig, mode)?),
            Contender::Nodeport(mode) => {
                let agent = Agent::new(node, Source::Kubeconfig(kubeconfig.clone()), mode);
                agent.start(&["--uplinks", &format!("{a},{b}")])?;
                Box::new(agent)
            }
        })
    }
}

pub struct Rig {
    pub contender: Contender,
    /// How many flows have been made up for it.
    pub flows_made: u32,
    wires: [Wire; 2],
    node_receivers: [Receivers; 2],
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
    pub fn build(cluster: &Cluster, contender: Contender, programs: &[u8]) -> Result<Self> {
        let number = Contender::ALL
            .iter()
            .take_while(|&&c| c != contender)
            .count() as u8;
        let sandbox = cluster.namespace.sandbox();
        let node = sandbox.namespace(contender.name())?;
        let outside = sandbox.namespace("wires")?;
        outside.sysctl("ipv6/conf/default/disable_ipv6", "1")?;
        node.enable_forwarding()?;
        cluster.admit(&node, number)?;

        // Unique on the machine, and short enough to stand whole in a thread's name.
        let names = |letters: [char; 2]| {
            letters.map(|letter| format!("{letter}{number}{:x}", process::id()))
        };
        let (uplinks, ports) = (names(['m', 'n']), names(['v', 'w']));
        for side in Side::BOTH {
            let uplink = node.device(&uplinks[side as usize]);
            plug_in(side, uplink, outside.device(&ports[side as usize]))?;
        }
        node.default_route(Side::Clients.subnet().host(GATEWAY))?;
        node.route(REMOTE_PODS.cidrs(), Side::Backends.subnet().host(GATEWAY))?;
        let wire = |index: usize| Wire::behind(outside.device(&ports[index]), programs);
        let wires = [wire(0)?, wire(1)?];

        let forwarder = cluster.start_contender(contender, &node, &uplinks, programs)?;
        let receivers = |index: usize| Receivers::start(node.device(&uplinks[index]));
        Ok(Self {
            contender,
            flows_made: 0,
            wires,
            node_receivers: [receivers(0)?, receivers(1)?],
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

    /// Sends frames in bursts, each once the one before has come out on the other side.
    pub fn pass(&mut self, from: Side, frames: &[Vec<u8>]) -> Result<Passage> {
        let to = from.other();
        while self.wire(to).captured()?.is_some() {}
        let (time_before, counted_before) = (self.node_time()?, self.wire(to).counted()?);
        let mut captured = Vec::new();
        for burst in frames.chunks(BURST) {
            let due = self.arrivals(to, &mut captured)? + burst.len() as u64;
            for frame in burst {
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

fn plug_in(side: Side, uplink: link::Device, port: link::Device) -> Result<()> {
    let spell = |mac: Mac| mac.map(|byte| format!("{byte:02x}")).join(":");
    link::veth(uplink, port)?;
    uplink.set(&format!("address {}", spell(NODE_MAC)))?;
    port.set(&format!("address {}", spell(WIRE_MAC)))?;
    uplink.add_addresses(side.subnet().host_cidrs(NODE))?;
    // GRO gives a veth NAPI, without which it cannot receive a redirected frame.
    uplink.offload("gro on")?;
    let neighbours = side.subnet().host(GATEWAY).both().map(|gateway| {
        let (mac, name) = (spell(WIRE_MAC), uplink.name);
        format!("neighbour replace {gateway} lladdr {mac} dev {name} nud permanent")
    });
    uplink.namespace.ip(&neighbours.join("\n"))
}
