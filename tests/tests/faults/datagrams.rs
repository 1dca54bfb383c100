//! Very many short UDP exchanges.

use std::{
    collections::VecDeque,
    net::{SocketAddr, UdpSocket},
};

use anyhow::{Result, ensure};
use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use nodeport_common::Reason;
use nodeport_lab::{
    rig::Rig,
    traffic::{Deliveries, Sinks},
    wire::{Packet, Tap},
    *,
};

use crate::{
    crowd::{Crowd, batches},
    setup::*,
};

const TARGET_PORT: u16 = 9000;
const BURST: u32 = 140_000;

cases!([#[ignore = "cargo xtask test --long"] tc, xdp]:
    no_answer_reaches_another_client_on_the_direct_route,
    slow_answers_and_quiet_senders_outlast_the_flood_of_another_service,
    clients_that_ask_twice_are_no_streams,
);

/// A backend that answers when it is told to.
struct SlowBackend {
    socket: UdpSocket,
    waiting: VecDeque<(Vec<u8>, SocketAddr)>,
}

impl SlowBackend {
    fn behind(rig: &Rig, node_port: u16) -> Result<Self> {
        let pod = &rig.nodes[1].pods[1];
        rig.publish(
            &Service::new("slow", node_port)
                .target_port(TARGET_PORT)
                .pods([pod]),
        )?;
        let address = (pod.addresses.v4, TARGET_PORT);
        let socket = pod.namespace.enter(|| Ok(UdpSocket::bind(address)?))?;
        setsockopt(&socket, RcvBufForce, &(8 << 20))?;
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            waiting: VecDeque::new(),
        })
    }

    fn listen(&mut self) {
        let mut payload = [0; 64];
        while let Ok((length, peer)) = self.socket.recv_from(&mut payload) {
            self.waiting.push_back((payload[..length].into(), peer));
        }
    }

    /// The oldest first.
    fn answer(&mut self, count: usize) -> Result<()> {
        for (payload, peer) in self.waiting.drain(..count.min(self.waiting.len())) {
            self.socket.send_to(&payload, peer)?;
        }
        Ok(())
    }
}

/// Clients that exist only as packets, and that name themselves in them.
struct Askers {
    tap: Tap,
    target: SocketAddr,
    answered: u64,
}

impl Askers {
    fn new(rig: &Rig, node_port: u16) -> Result<Self> {
        let cidrs = ["198.20.0.0/16", "2001:db8:20::/64"];
        rig.fabric
            .route(cidrs.map(String::from), rig.client.addresses)?;
        Ok(Self {
            tap: Tap::on_client(rig)?,
            target: (rig.node().addresses.v4, node_port).into(),
            answered: 0,
        })
    }

    fn ask(&self, number: u32) -> Result<()> {
        let client = SocketAddr::from((
            [198, 20, 0, 1 + (number % 250) as u8],
            40_000 + (number / 250) as u16,
        ));
        let packet = Packet::new(Protocol::Udp, client, self.target);
        self.tap
            .send(&packet.carrying(client.to_string().as_bytes()))
    }

    fn hear(&mut self) -> Result<()> {
        let packets = self.tap.drain()?.into_iter();
        for answer in packets.filter(|packet| packet.source == self.target) {
            let (asker, hearer) = (answer.payload.escape_ascii(), answer.destination);
            ensure!(
                asker.to_string() == hearer.to_string(),
                "{hearer} got the answer to {asker}"
            );
            self.answered += 1;
        }
        Ok(())
    }
}

/// 100,000 clients ask one backend, and 400 more have asked before each is answered. Returns how many were.
fn ask_past_the_last_port(rig: &Rig) -> Result<u64> {
    const LAG: usize = 400;
    let port = rig.fresh_node_port();
    let (mut backend, mut askers) = (SlowBackend::behind(rig, port)?, Askers::new(rig, port)?);
    let mut marker = rig.paths(&[Protocol::Udp])[2].open()?;
    let mut keep_up = |backend: &mut SlowBackend, askers: &mut Askers, lag| {
        backend.listen();
        backend.answer(backend.waiting.len().saturating_sub(lag).min(100))?;
        // It follows the batch through the same queues.
        marker.ask()?.answer()?;
        askers.hear()
    };
    for mut batch in batches(0..100_000) {
        batch.try_for_each(|number| askers.ask(number))?;
        keep_up(&mut backend, &mut askers, LAG)?;
    }
    while !backend.waiting.is_empty() {
        keep_up(&mut backend, &mut askers, 0)?;
    }
    let opened: u64 = rig
        .agent
        .list_port(port)?
        .iter()
        .map(|row| row.counters.flows)
        .sum();
    println!("{} of {opened} flows were answered", askers.answered);
    ensure!(askers.answered > 60_000);
    wait_for_finding(
        &rig.agent,
        "no-source-port",
        &format!("to {}", backend.socket.local_addr()?),
    )?;
    if rig.count(Reason::NoSourcePort)? > 0 {
        eventually("every flow that was opened is answered", || {
            keep_up(&mut backend, &mut askers, 0)?;
            ensure!(askers.answered == opened, "{} are", askers.answered);
            Ok(())
        })?;
    }
    Ok(askers.answered)
}

fn no_answer_reaches_another_client_on_the_direct_route(mode: Mode) -> Result<()> {
    let rig = start(mode, &["--udp-timeout", "1h"])?;
    let answered = ask_past_the_last_port(&rig)?;
    let refused = rig.count(Reason::NoSourcePort)?;
    ensure!(answered + refused == 100_000, "{refused} were refused");
    Ok(())
}

#[test]
fn no_answer_reaches_another_client_on_the_host_route() -> Result<()> {
    let rig = start(Mode::Tc, &["--forward", "stack"])?;
    (rig.node().namespace).sysctl("netfilter/nf_conntrack_udp_timeout", "3600")?;
    ask_past_the_last_port(&rig).map(drop)
}

fn slow_answers_and_quiet_senders_outlast_the_flood_of_another_service(mode: Mode) -> Result<()> {
    const CLIENTS: u32 = 100;
    let rig = start(mode, &["--udp-timeout", "1h"])?;
    Crowd::prepare(&rig)?;
    let [direct_flood, _] = Crowd::conversing(&rig, BURST)?;
    let host_flood = Crowd::calling(&rig, Protocol::Udp, Rig::LOCAL_PORT)?;
    Crowd::shield(&rig.node().pods[0])?;
    let [slow_port, sink_port] = [(); 2].map(|()| rig.fresh_node_port());
    let (mut backend, mut askers) = (
        SlowBackend::behind(&rig, slow_port)?,
        Askers::new(&rig, slow_port)?,
    );
    (rig.node().namespace).sysctl("netfilter/nf_conntrack_udp_timeout", "3600")?;
    let sinks = Sinks::open(rig.pods(), TARGET_PORT + 1)?;
    rig.publish(
        &Service::new("sink", sink_port)
            .target_port(TARGET_PORT + 1)
            .pods(rig.pods()),
    )?;
    let to_sink = rig.paths(&[Protocol::Udp])[0].port(sink_port).dial();
    let senders: Vec<_> = (0..CLIENTS)
        .map(|_| to_sink.connect())
        .collect::<Result<_>>()?;
    let mut deliveries = Deliveries::new();
    let mut each_sends = |round: u64| {
        for sender in &senders {
            sender
                .socket()
                .send(sender.local_address()?.to_string().as_bytes())?;
        }
        eventually("every sender's datagram has come", || {
            sinks.collect(&mut deliveries);
            let rounds = deliveries.values().filter(|(count, _)| *count == round);
            ensure!(rounds.count() == senders.len());
            Ok(())
        })
    };

    each_sends(1)?;
    (0..CLIENTS).try_for_each(|number| askers.ask(number))?;
    direct_flood.send(0..BURST)?;
    host_flood.send(0..BURST)?;
    each_sends(2)?;
    let moved = deliveries
        .values()
        .filter(|(_, pods)| pods.len() > 1)
        .count();
    ensure!(moved == 0, "{moved} senders changed backend");
    eventually("every slow answer has come", || {
        backend.listen();
        backend.answer(usize::MAX)?;
        askers.hear()?;
        ensure!(
            askers.answered == u64::from(CLIENTS),
            "{} have",
            askers.answered
        );
        Ok(())
    })
}

/// Both bursts would not fit in the table together.
fn clients_that_ask_twice_are_no_streams(mode: Mode) -> Result<()> {
    let rig = start(mode, &["--udp-timeout", "2s", "--udp-stream-timeout", "1h"])?;
    Crowd::prepare(&rig)?;
    let [requests, replies] = Crowd::conversing(&rig, 2 * BURST)?;
    let local = Crowd::calling(&rig, Protocol::Udp, Rig::LOCAL_PORT)?;
    Crowd::shield(&rig.node().pods[0])?;
    for burst in [0..BURST, BURST..2 * BURST] {
        eventually("the last burst has expired", || {
            // A busy machine can make a stream of a batch.
            let (flows, _) = table(&rig.agent.status()?, "flows")?;
            ensure!(flows < u64::from(BURST / 10), "{flows} flows are left");
            Ok(())
        })?;
        for batch in batches(burst) {
            for crowd in [&requests, &replies, &requests, &local] {
                crowd.send(batch.clone())?;
            }
        }
    }
    ensure!(rig.count(Reason::TableFull)? == 0);
    rig.each(&[Protocol::Tcp], |path| {
        (0..125).try_for_each(|_| path.open().map(drop))
    })
}
