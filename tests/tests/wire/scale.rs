//! Many connections through one node to one backend.
//!
//! The open ones need no descriptors: a packet socket plays their clients, and they wait in the
//! queue of a real listener.

use std::{
    collections::HashSet,
    env,
    io::Read,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    ops::Range,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nodeport_lab::{
    Family, Protocol, Service,
    rig::Rig,
    setup::Setup,
    wait::PATIENCE,
    wire::{ACK, Header, Packet, SYN, Segment, Tap},
};
use socket2::{Domain, SockRef, Socket, Type};

const OPEN: u32 = 50_000;
/// Few enough for the shortest queue on the way.
const BATCH: u32 = 100;
const TARGET_PORT: u16 = 9000;
/// Routed to the client, which does not own them and so ignores their packets.
const CLIENT_CIDRS: [&str; 2] = ["198.19.0.0/16", "2001:db8:19::/64"];

#[test]
fn none_fails_over_ipv4_by_xdp() -> Result<()> {
    none_fails(Setup::xdp(), Family::V4)
}

#[test]
#[ignore = "cargo xtask test --long"]
fn none_fails_over_ipv6_by_tc() -> Result<()> {
    none_fails(Setup::tc(), Family::V6)
}

fn none_fails(setup: Setup, family: Family) -> Result<()> {
    let rig = setup.start()?;
    let (pod, port) = (&rig.nodes[1].pods[0], rig.fresh_node_port());
    rig.publish(
        &Service::new("busy", port)
            .pods([pod])
            .target_port(TARGET_PORT),
    )?;
    rig.fabric
        .route(CLIENT_CIDRS.map(String::from), rig.client.addresses)?;
    pod.namespace
        .sysctl("core/somaxconn", &(2 * OPEN).to_string())?;
    let listen = |address: SocketAddr| {
        pod.namespace.enter(|| {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            socket.set_reuse_port(true)?;
            socket.set_read_timeout(Some(PATIENCE))?;
            socket.bind(&address.into())?;
            socket.listen((2 * OPEN).try_into()?)?;
            Ok(TcpListener::from(socket))
        })
    };
    let target = rig.node().addresses.socket(family, port);
    let anywhere: IpAddr = match family {
        Family::V4 => Ipv4Addr::UNSPECIFIED.into(),
        Family::V6 => Ipv6Addr::UNSPECIFIED.into(),
    };

    let holder = listen((anywhere, TARGET_PORT).into())?;
    let crowd = Crowd::connect(&rig, target).context("opening")?;
    // The listener on the exact address takes all later connections.
    churn(
        &rig,
        target,
        &listen(pod.addresses.socket(family, TARGET_PORT))?,
    )?;
    crowd.send_numbers(&rig).context("after the churn")?;

    let mut numbers = HashSet::new();
    for _ in 0..OPEN {
        let (mut stream, mut number) = (holder.accept()?.0, [0; 4]);
        stream.read_exact(&mut number)?;
        numbers.insert(number);
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
    }
    ensure!(numbers.len() == OPEN as usize, "connections were crossed");
    Ok(())
}

/// Real connections, one after another, which end by turns in a reset and in a FIN from each side.
fn churn(rig: &Rig, target: SocketAddr, listener: &TcpListener) -> Result<()> {
    let connections = env::var("CHURN_CONNECTIONS").map_or(Ok(10 * OPEN), |text| text.parse())?;
    let client = &rig.client.namespace;
    client.sysctl("ipv4/tcp_max_tw_buckets", "0")?;
    client.enter(|| {
        (0..connections).try_for_each(|number| {
            let converse = || -> Result<()> {
                let near = Socket::new(Domain::for_address(target), Type::STREAM, None)?;
                near.set_write_timeout(Some(PATIENCE))?;
                near.connect(&target.into())?;
                let (mut far, _) = listener.accept()?;
                if number % 2 == 0 {
                    return Ok(near.set_linger(Some(Duration::ZERO)).map(|()| drop(near))?);
                }
                drop(near);
                ensure!(far.read(&mut [0])? == 0);
                Ok(())
            };
            converse().with_context(|| format!("connection {number} of the churn"))
        })
    })
}

struct Crowd {
    target: SocketAddr,
    /// The backend's next sequence number, for each client.
    expected: Vec<u32>,
}

impl Crowd {
    /// Clients have addresses of their own but few ports, so most need another port at the node.
    const PORTS: u32 = 1000;
    const FIRST_PORT: u16 = 40_000;

    fn connect(rig: &Rig, target: SocketAddr) -> Result<Self> {
        let tap = Tap::on_client(rig)?;
        let mut crowd = Self {
            target,
            expected: vec![0; OPEN as usize],
        };
        for batch in batches() {
            for number in batch.clone() {
                tap.send(&Packet::new(Protocol::Tcp, crowd.address(number), target))?;
            }
            for (number, answer) in crowd.answers(&tap, batch, 1)? {
                ensure!(answer.has(SYN), "client {number} got {answer:?}");
                crowd.expected[number as usize] = answer.sequence.wrapping_add(1);
                tap.send(&crowd.data(number, &[]))?;
            }
        }
        Ok(crowd)
    }

    fn send_numbers(&self, rig: &Rig) -> Result<()> {
        let tap = Tap::on_client(rig)?;
        for batch in batches() {
            for number in batch.clone() {
                tap.send(&self.data(number, &number.to_be_bytes()))?;
            }
            self.answers(&tap, batch, 5)?;
        }
        Ok(())
    }

    fn address(&self, number: u32) -> SocketAddr {
        let host = (number / Self::PORTS + 1) as u8;
        let ip: IpAddr = match self.target {
            SocketAddr::V4(_) => [198, 19, 0, host].into(),
            SocketAddr::V6(_) => [0x2001, 0xdb8, 0x19, 0, 0, 0, 0, host.into()].into(),
        };
        (ip, Self::FIRST_PORT + (number % Self::PORTS) as u16).into()
    }

    fn data(&self, number: u32, payload: &[u8]) -> Packet {
        let header = Header::tcp(ACK, 1, self.expected[number as usize]);
        Packet::with_header(header, self.address(number), self.target).carrying(payload)
    }

    /// One segment for each client of the batch, which acknowledges up to `sequence`. Nothing is sent twice.
    fn answers(&self, tap: &Tap, batch: Range<u32>, sequence: u32) -> Result<Vec<(u32, Segment)>> {
        let mut waiting: Vec<_> = batch.map(|number| (number, self.address(number))).collect();
        let mut answers = Vec::new();
        while let Some(&(_, first)) = waiting.first() {
            answers.push(tap.find(&format!("the answer to {first}"), |frame| {
                let packet = Packet::parse(frame).filter(|packet| packet.source == self.target)?;
                let segment = packet
                    .segment()
                    .filter(|segment| segment.has(ACK) && segment.acknowledgement == sequence)?;
                let position = waiting
                    .iter()
                    .position(|(_, client)| *client == packet.destination)?;
                Some((waiting.remove(position).0, segment))
            })?);
        }
        Ok(answers)
    }
}

fn batches() -> impl Iterator<Item = Range<u32>> {
    (0..OPEN)
        .step_by(BATCH as usize)
        .map(|start| start..start + BATCH)
}
