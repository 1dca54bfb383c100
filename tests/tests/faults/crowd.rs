//! Numbered clients that exist only as packets, from addresses whose replies the lab's router drops.

use std::{net::SocketAddr, ops::Range};

use anyhow::Result;
use nodeport_lab::{Protocol, rig::Rig};

use crate::equipment::{Packet, Tap};

const PORTS: u32 = 50_000;
const FIRST_PORT: u32 = 10_000;
/// Where the transport header starts in a frame.
const TRANSPORT: usize = 14 + 20;

pub struct Crowd {
    tap: Tap,
    protocol: Protocol,
    /// The other end of every flow.
    peer: SocketAddr,
    is_addressed: bool,
}

impl Crowd {
    /// Once for each rig.
    pub fn prepare(rig: &Rig) -> Result<()> {
        rig.fabric.ip("route add blackhole 198.19.0.0/16")
    }

    /// Keeps the crowd's datagrams from a pod's server, whose socket would overflow.
    pub fn shield(pod: &nodeport_lab::Pod) -> Result<()> {
        pod.namespace.nft(
            "table ip shield {
                chain arriving { type filter hook input priority 0; udp length 10 drop; }
            }",
        )
    }

    /// Sends SYNs or datagrams to node-a.
    pub fn calling(rig: &Rig, protocol: Protocol, port: u16) -> Result<Self> {
        Ok(Self {
            tap: Tap::facing(rig, rig.node())?,
            protocol,
            peer: (rig.node().addresses.v4, port).into(),
            is_addressed: false,
        })
    }

    /// Sends datagrams to the crowd, as node-a's first pod.
    pub fn answered(rig: &Rig) -> Result<Self> {
        let pod = &rig.node().pods[0];
        Ok(Self {
            tap: Tap::on_pod(rig, pod)?,
            protocol: Protocol::Udp,
            peer: (pod.addresses.v4, nodeport_lab::Pod::PORT).into(),
            is_addressed: true,
        })
    }

    /// One packet for each client.
    pub fn send(&self, clients: Range<u32>) -> Result<()> {
        // Building each frame would take longer than forwarding it. A word of payload or sequence
        // number is the port's complement, so that the checksum holds for every port.
        let port_at = TRANSPORT + if self.is_addressed { 2 } else { 0 };
        let complement_at = TRANSPORT + if self.protocol == Protocol::Udp { 8 } else { 4 };
        let mut frame = Vec::new();
        for number in clients {
            if frame.is_empty() || number % PORTS == 0 {
                frame = self.frame((1 + number / PORTS).try_into()?)?;
            }
            let port = (FIRST_PORT + number % PORTS) as u16;
            frame[port_at..][..2].copy_from_slice(&port.to_be_bytes());
            frame[complement_at..][..2].copy_from_slice(&(!port).to_be_bytes());
            self.tap.send_frame(&frame)?;
        }
        Ok(())
    }

    fn frame(&self, host: u8) -> Result<Vec<u8>> {
        let client = ([198, 19, 0, host], 0).into();
        let mut packet = match self.is_addressed {
            true => Packet::new(self.protocol, self.peer, client),
            false => Packet::new(self.protocol, client, self.peer),
        };
        if self.protocol == Protocol::Udp {
            packet = packet.carrying(&[0; 2]);
        }
        Ok(self.tap.frame(&packet.bytes()?))
    }
}

/// Few enough for the shortest queue on the way.
pub fn batches(clients: Range<u32>) -> impl Iterator<Item = Range<u32>> {
    const BATCH: u32 = 100;
    let end = clients.end;
    let starts = clients.step_by(BATCH as usize);
    starts.map(move |start| start..end.min(start + BATCH))
}
