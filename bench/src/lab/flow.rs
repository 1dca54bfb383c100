//! Plays the clients and the backends of many flows, and judges what the node delivers.

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    sync::atomic::Ordering,
    time::Duration,
};

use anyhow::{Result, ensure};
use nodeport_lab::{Addresses, Family, Pod, Protocol, wire::Link};

use super::{
    envelope::Envelope,
    frame::{Ends, Frame, Step},
    rig::{LOSS_DELAY, Load, Rig},
    topology::{Clients, Frontend, Side, Target, WIRE_MAC, spaced},
};

#[derive(Clone, Copy)]
pub struct Kind {
    pub protocol: Protocol,
    pub family: Family,
    pub target: Target,
    pub is_answered: bool,
}

impl Kind {
    pub const TCP4: Self = Self::new(Protocol::Tcp, Family::V4);
    pub const TCP6: Self = Self::new(Protocol::Tcp, Family::V6);
    pub const UDP4: Self = Self::new(Protocol::Udp, Family::V4);
    pub const UDP6: Self = Self::new(Protocol::Udp, Family::V6);

    const fn new(protocol: Protocol, family: Family) -> Self {
        Self {
            protocol,
            family,
            target: Target::RemoteBackends,
            is_answered: true,
        }
    }

    pub const fn one_way(self) -> Self {
        Self {
            is_answered: false,
            ..self
        }
    }

    pub const fn towards(self, target: Target) -> Self {
        Self { target, ..self }
    }
}

/// Flows with consecutive numbers through one rig.
pub struct Flows<'a> {
    pub rig: &'a Rig,
    kind: Kind,
    first_number: u32,
    flows: Vec<Flow>,
}

struct Flow {
    /// It has no node port if the flow is addressed straight to a backend.
    frontend: Frontend,
    /// A request as the client sends it.
    outer: Ends,
    /// A request as the backend receives it, once one has.
    inner: Option<Ends>,
    /// The tunnel that it came through.
    envelope: Option<Envelope>,
}

pub struct Exchange {
    pub sent: Vec<Vec<u8>>,
    /// The frames that arrived correct, as they arrived.
    pub delivered: Vec<Vec<u8>>,
    pub node_time: Duration,
}

impl<'a> Flows<'a> {
    /// Flows that the rig's node has not seen yet.
    pub fn new(rig: &'a Rig, kind: Kind, count: usize) -> Self {
        Self::to_each(rig, kind, &vec![rig.layout.frontend(kind.target); count])
    }

    pub fn to_each(rig: &'a Rig, kind: Kind, frontends: &[Frontend]) -> Self {
        let first_number = rig
            .flows_made
            .fetch_add(frontends.len() as u32, Ordering::Relaxed);
        let flow = |(&(mut frontend), number): (&Frontend, u32)| {
            frontend
                .node_port
                .take_if(|_| !rig.contender().translates());
            let to = match frontend.node_port {
                Some(port) => (frontend.addresses)
                    .unwrap_or(rig.layout.ends[Side::Clients as usize].addresses)
                    .socket(kind.family, port),
                None => frontend.pod(number).socket(kind.family, Pod::PORT),
            };
            let (addresses, port) = client(number, rig.layout.clients);
            let from = addresses.socket(kind.family, port);
            Flow {
                frontend,
                outer: Ends { from, to },
                inner: None,
                envelope: None,
            }
        };
        Self {
            rig,
            kind,
            first_number,
            flows: frontends.iter().zip(first_number..).map(flow).collect(),
        }
    }

    /// Completes the handshakes, and then exchanges `step`.
    pub fn establish(&mut self, step: Step) -> Result<Exchange> {
        let is_answered = self.kind.is_answered;
        let mut exchange = |step| {
            let exchange = self.exchange(step)?;
            let contender = self.rig.contender().name();
            ensure!(
                !exchange.delivered.is_empty(),
                "{contender} delivered no {step:?} packet correctly"
            );
            Ok(exchange)
        };
        for step in [Step::Open, Step::Accept, Step::Request] {
            if is_answered || step.is_from_client() {
                exchange(step)?;
            }
        }
        exchange(step)
    }

    /// Where those flows lead that have not reached a backend.
    pub fn unreached(&self) -> Vec<Frontend> {
        let unreached = self.flows.iter().filter(|flow| flow.inner.is_none());
        unreached.map(|flow| flow.frontend).collect()
    }

    /// Sends one packet on each flow.
    pub fn exchange(&mut self, step: Step) -> Result<Exchange> {
        self.exchange_within(step, LOSS_DELAY)
    }

    pub fn exchange_within(&mut self, step: Step, patience: Duration) -> Result<Exchange> {
        let frame = |(flow, number): (&Flow, u32)| {
            let packet = Frame {
                link: Link {
                    from: WIRE_MAC,
                    to: self.rig.next_hop(self.kind.target.path(step)[0]),
                },
                hop_limit: 64,
                ends: match step.is_from_client() {
                    true => flow.outer,
                    false => flow.inner?.reversed(),
                },
                protocol: self.kind.protocol,
                step,
                flow: number,
            };
            Some(
                match flow.envelope.as_ref().filter(|_| !step.is_from_client()) {
                    Some(envelope) => envelope.answer(&packet.bytes(), number),
                    None => packet.bytes(),
                },
            )
        };
        let numbered = self.flows.iter().zip(self.first_number..);
        let sent: Vec<_> = numbered.filter_map(frame).collect();
        let passage = self.rig.pass(&Load {
            path: self.kind.target.path(step),
            frames: &sent,
            total: sent.len(),
            patience,
        })?;
        let mut delivered = passage.captured;
        delivered.retain(|frame| {
            let (envelope, inner) = Envelope::open(frame).unzip();
            let packet = Frame::parse(inner.as_ref().unwrap_or(frame), step);
            packet.is_some_and(|packet| self.accept(&packet, envelope))
        });
        Ok(Exchange {
            sent,
            delivered,
            node_time: passage.node_time,
        })
    }

    /// Whether a packet was translated as its flow requires. The first one fixes the translation.
    fn accept(&mut self, packet: &Frame, envelope: Option<Envelope>) -> bool {
        let index = packet.flow.wrapping_sub(self.first_number) as usize;
        let Some(flow) = self.flows.get_mut(index) else {
            return false;
        };
        let Kind {
            protocol,
            family,
            target,
            ..
        } = self.kind;
        if packet.link.to != WIRE_MAC || packet.protocol != protocol {
            return false;
        }
        let Ends { from, to } = packet.ends;
        match packet.step {
            Step::Open => {
                let is_backend = |pod: Addresses| pod.socket(family, Pod::PORT) == to;
                let is_right = if flow.frontend.node_port.is_some() {
                    let masqueraded = from.ip()
                        == self.rig.layout.ends[target.side() as usize]
                            .addresses
                            .of(family);
                    // A local backend's replies pass the node whatever the source.
                    let kept = target == Target::LocalBackends && from == flow.outer.from;
                    (masqueraded || kept) && flow.frontend.pods().any(is_backend)
                } else {
                    packet.ends == flow.outer
                };
                (flow.inner, flow.envelope) = (is_right.then_some(packet.ends), envelope);
                is_right
            }
            step if step.is_from_client() => {
                flow.inner == Some(packet.ends) && flow.envelope == envelope
            }
            _ => flow.outer == packet.ends.reversed() && envelope.is_none(),
        }
    }
}

/// Addresses cycle through 198.18.0.0/16, unless the layout has others, and ports through a prime count, so no pair repeats.
fn client(number: u32, clients: Clients) -> (Addresses, u16) {
    const PORTS: u64 = 28_229;
    const FIRST_PORT: u16 = 32_768;
    let host = number as u16;
    let [high, low] = host.to_be_bytes();
    let addresses = Addresses {
        v4: Ipv4Addr::new(198, 18, high, low),
        v6: Ipv6Addr::new(0x2001, 0xdb8, 0xc, 0, 0, 0, 1, host),
    };
    let addresses = match clients {
        Clients::Anywhere => addresses,
        Clients::In(subnet) => subnet.host(128 | low),
        Clients::Spaced(first) => Addresses {
            v4: spaced(first, number),
            ..addresses
        },
    };
    let scattered = u64::from(number) * 7919 % PORTS;
    (addresses, FIRST_PORT + scattered as u16)
}
