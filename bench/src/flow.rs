//! Plays the clients and the backends of many flows, and judges what the node delivers.

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use anyhow::Result;
use nodeport_lab::{Addresses, Family, Pod, Protocol};

use crate::{
    frame::{Ends, Packet, Step},
    rig::Rig,
    topology::{Side, Target, WIRE_MAC},
};

/// Flows with consecutive numbers.
pub struct Flows {
    family: Family,
    protocol: Protocol,
    target: Target,
    /// Whether they are addressed to the node port, or else straight to a backend.
    translated: bool,
    first_number: u32,
    flows: Vec<Flow>,
}

struct Flow {
    /// A request as the client sends it.
    outer: Ends,
    /// A request as the backend receives it, once one has.
    inner: Option<Ends>,
}

pub struct Exchange {
    pub sent: Vec<Vec<u8>>,
    /// The frames that arrived correct, as they arrived.
    pub delivered: Vec<Vec<u8>>,
    pub node_time: Duration,
}

impl Flows {
    /// Flows that the rig's node has not seen yet.
    pub fn new(
        rig: &mut Rig,
        count: u32,
        family: Family,
        protocol: Protocol,
        target: Target,
    ) -> Self {
        let first_number = rig.flows_made;
        rig.flows_made += count;
        let node_port = target
            .node_port()
            .filter(|_| rig.contender.serves_node_ports());
        let pods = target.pods();
        let flow = |number: u32| {
            let to = match node_port {
                Some(port) => Side::Clients.node_addresses().socket(family, port),
                None => pods[number as usize % pods.len()].socket(family, Pod::PORT),
            };
            let (addresses, port) = client(number);
            let from = addresses.socket(family, port);
            let outer = Ends { from, to };
            Flow { outer, inner: None }
        };
        Self {
            family,
            protocol,
            target,
            translated: node_port.is_some(),
            first_number,
            flows: (first_number..rig.flows_made).map(flow).collect(),
        }
    }

    /// Sends one packet on each flow.
    pub fn exchange(&mut self, rig: &mut Rig, step: Step) -> Result<Exchange> {
        let frame = |(flow, number): (&Flow, u32)| {
            let packet = Packet {
                source_mac: WIRE_MAC,
                destination_mac: rig.next_hop(),
                hop_limit: 64,
                ends: match step {
                    Step::Open | Step::Request => flow.outer,
                    Step::Accept | Step::Reply => flow.inner?.reversed(),
                },
                protocol: self.protocol,
                step,
                flow: number,
            };
            Some(packet.frame())
        };
        let numbered = self.flows.iter().zip(self.first_number..);
        let sent: Vec<_> = numbered.filter_map(frame).collect();
        let passage = rig.pass(self.target.path(step), &sent, sent.len())?;
        let mut delivered = passage.captured;
        delivered.retain(|frame| Packet::parse(frame, step).is_some_and(|p| self.accept(&p)));
        Ok(Exchange {
            sent,
            delivered,
            node_time: passage.node_time,
        })
    }

    /// Whether a packet was translated as its flow requires. The first one fixes the translation.
    fn accept(&mut self, packet: &Packet) -> bool {
        let index = packet.flow.wrapping_sub(self.first_number) as usize;
        let Some(flow) = self.flows.get_mut(index) else {
            return false;
        };
        if packet.destination_mac != WIRE_MAC || packet.protocol != self.protocol {
            return false;
        }
        let Ends { from, to } = packet.ends;
        match packet.step {
            Step::Open => {
                let is_backend = |pod: &Addresses| pod.socket(self.family, Pod::PORT) == to;
                let is_right = if self.translated {
                    let masqueraded =
                        from.ip() == self.target.side().node_addresses().of(self.family);
                    // A local backend's replies pass the node whatever the source.
                    let kept = self.target == Target::LocalBackends && from == flow.outer.from;
                    (masqueraded || kept) && self.target.pods().iter().any(is_backend)
                } else {
                    packet.ends == flow.outer
                };
                flow.inner = is_right.then_some(packet.ends);
                is_right
            }
            Step::Request => flow.inner == Some(packet.ends),
            Step::Accept | Step::Reply => flow.outer == packet.ends.reversed(),
        }
    }
}

/// Addresses cycle through 198.18.0.0/16 and ports through a prime count, so no pair repeats.
fn client(number: u32) -> (Addresses, u16) {
    const PORTS: u64 = 28_229;
    const FIRST_PORT: u16 = 32_768;
    let host = number as u16;
    let [high, low] = host.to_be_bytes();
    let addresses = Addresses {
        v4: Ipv4Addr::new(198, 18, high, low),
        v6: Ipv6Addr::new(0x2001, 0xdb8, 0xc, 0, 0, 0, 1, host),
    };
    let scattered = u64::from(number) * 7919 % PORTS;
    (addresses, FIRST_PORT + scattered as u16)
}
