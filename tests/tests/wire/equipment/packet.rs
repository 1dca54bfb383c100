//! TCP and UDP packets and ICMP errors, built and checked by an independent library.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use etherparse::{
    IpHeaders, IpNumber, Ipv4Header, Ipv6Header, NetSlice, PacketBuilder, SlicedPacket, TcpHeader,
    TransportSlice,
};
use nodeport_lab::{Connection, Protocol, rig::Path};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub hops: u8,
    /// `None` for UDP.
    pub segment: Option<Segment>,
    pub payload: Vec<u8>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    pub syn: bool,
    pub reset: bool,
    pub sequence: u32,
    pub acknowledgement: Option<u32>,
}

impl Packet {
    /// A datagram, or a SYN.
    pub fn new(protocol: Protocol, source: SocketAddr, destination: SocketAddr) -> Self {
        let syn = Segment {
            syn: true,
            ..Segment::default()
        };
        Self {
            source,
            destination,
            hops: 64,
            segment: (protocol == Protocol::Tcp).then_some(syn),
            payload: Vec::new(),
        }
    }

    /// The first packet of a flow along the path.
    pub fn opening(path: Path, source_port: u16) -> Self {
        let source = path.caller.addresses.socket(path.family, source_port);
        Self::new(path.protocol, source, path.target)
    }

    /// A later packet of an open flow. For TCP it is outside the window, so its receiver ignores it.
    pub fn within(path: Path, connection: &Connection) -> Result<Self> {
        Ok(Self::opening(path, connection.local_address()?.port()).later())
    }

    pub fn later(mut self) -> Self {
        self.segment = self.segment.map(|_| Segment {
            acknowledgement: Some(0),
            ..Segment::default()
        });
        self
    }

    pub fn carrying(mut self, payload: &[u8]) -> Self {
        self.payload = payload.into();
        self
    }

    /// From the IP header on. IPv4 has "don't fragment" set.
    pub fn bytes(&self) -> Result<Vec<u8>> {
        let header = match (self.source.ip(), self.destination.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => IpHeaders::Ipv4(
                Ipv4Header::new(0, self.hops, IpNumber::UDP, from.octets(), to.octets())?,
                Default::default(),
            ),
            (IpAddr::V6(from), IpAddr::V6(to)) => IpHeaders::Ipv6(
                Ipv6Header {
                    hop_limit: self.hops,
                    source: from.octets(),
                    destination: to.octets(),
                    ..Ipv6Header::default()
                },
                Default::default(),
            ),
            _ => anyhow::bail!("{self:?} mixes families"),
        };
        let (builder, mut bytes) = (PacketBuilder::ip(header), Vec::new());
        let (from, to) = (self.source.port(), self.destination.port());
        match self.segment {
            None => builder.udp(from, to).write(&mut bytes, &self.payload)?,
            Some(segment) => {
                let mut tcp = TcpHeader::new(from, to, segment.sequence, u16::MAX);
                tcp.syn = segment.syn;
                tcp.rst = segment.reset;
                tcp.ack = segment.acknowledgement.is_some();
                tcp.acknowledgment_number = segment.acknowledgement.unwrap_or(0);
                builder.tcp_header(tcp).write(&mut bytes, &self.payload)?;
            }
        }
        Ok(bytes)
    }

    pub fn parse(frame: &[u8]) -> Option<Self> {
        let (source, destination, hops, transport) = layers(frame)?;
        let (ports, segment, payload) = match &transport {
            TransportSlice::Udp(udp) => (
                [udp.source_port(), udp.destination_port()],
                None,
                udp.payload(),
            ),
            TransportSlice::Tcp(tcp) => {
                let segment = Segment {
                    syn: tcp.syn(),
                    reset: tcp.rst(),
                    sequence: tcp.sequence_number(),
                    acknowledgement: tcp.ack().then(|| tcp.acknowledgment_number()),
                };
                (
                    [tcp.source_port(), tcp.destination_port()],
                    Some(segment),
                    tcp.payload(),
                )
            }
            _ => return None,
        };
        Some(Self {
            source: (source, ports[0]).into(),
            destination: (destination, ports[1]).into(),
            hops,
            segment,
            payload: payload.into(),
        })
    }
}

fn layers(frame: &[u8]) -> Option<(IpAddr, IpAddr, u8, TransportSlice<'_>)> {
    let sliced = SlicedPacket::from_ethernet(frame).ok()?;
    let transport = sliced.transport?;
    match sliced.net? {
        NetSlice::Ipv4(ip) => {
            let ip = ip.header();
            Some((
                ip.source().into(),
                ip.destination().into(),
                ip.ttl(),
                transport,
            ))
        }
        NetSlice::Ipv6(ip) => {
            let ip = ip.header();
            Some((
                ip.source().into(),
                ip.destination().into(),
                ip.hop_limit(),
                transport,
            ))
        }
        NetSlice::Arp(_) => None,
    }
}

#[derive(Debug)]
pub struct IcmpError {
    pub reporter: IpAddr,
    /// The type and the code.
    pub kind: [u8; 2],
    pub mtu: u16,
    quote: Vec<u8>,
}

impl IcmpError {
    /// `None` also if its checksum is wrong.
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let (reporter, recipient, _, transport) = layers(frame)?;
        let message = match (transport, reporter, recipient) {
            (TransportSlice::Icmpv4(icmp), ..) => {
                let is_intact = icmp.icmp_type().calc_checksum(icmp.payload()) == icmp.checksum();
                (is_intact && matches!(icmp.type_u8(), 3 | 11)).then(|| icmp.slice())?
            }
            (TransportSlice::Icmpv6(icmp), IpAddr::V6(from), IpAddr::V6(to)) => {
                let is_intact = icmp.is_checksum_valid(from.octets(), to.octets());
                (is_intact && icmp.type_u8() < 128).then(|| icmp.slice())?
            }
            _ => return None,
        };
        Some(Self {
            reporter,
            kind: [message[0], message[1]],
            mtu: u16::from_be_bytes([message[6], message[7]]),
            quote: message[8..].into(),
        })
    }

    /// Whether it quotes the packet byte for byte, checksums included, but for the hops taken.
    pub fn quotes(&self, sent: &Packet) -> Result<bool> {
        let hops = self.quote[if sent.source.is_ipv4() { 8 } else { 7 }];
        let expected = Packet {
            hops,
            ..sent.clone()
        }
        .bytes()?;
        Ok(expected.starts_with(&self.quote))
    }
}
