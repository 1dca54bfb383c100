//! Connections that kube-proxy opened, to the backend that ours go to.

use std::{
    cell::Cell,
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::Mutex,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nodeport_common::Reason;
use nodeport_lab::{rig::Rig, wait::PATIENCE, *};
use socket2::{Domain, SockRef, Socket, Type};

const TARGET_PORT: u16 = 9000;

#[test]
fn none_is_harmed_by_tc_beside_iptables() -> Result<()> {
    none_is_harmed(Mode::Tc, ProxyMode::Iptables, "auto")
}

#[test]
#[ignore = "cargo xtask test --long"]
fn none_is_harmed_by_xdp_beside_nftables() -> Result<()> {
    none_is_harmed(Mode::Xdp, ProxyMode::Nftables, "auto")
}

#[test]
fn none_is_harmed_by_the_host_route() -> Result<()> {
    none_is_harmed(Mode::Tc, ProxyMode::Nftables, "stack")
}

fn none_is_harmed(mode: Mode, proxy: ProxyMode, forward: &str) -> Result<()> {
    // Each holds 8,000 descriptors.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let options = LabOptions {
        kube_proxy: Some(proxy),
        ..LabOptions::default()
    };
    let rig = Rig::new(mode, options)?;
    let line = Line::new(&rig)?;
    let is_direct = forward == "auto";
    let run = |words: &[&str]| rig.agent.command(words)?.read().map(drop);
    let our_flows = || -> Result<u64> {
        let rows = rig.agent.list_port(line.target.port())?;
        Ok(rows.iter().map(|row| row.counters.flows).sum())
    };

    let mut older = line.hold(1_000)?;
    rig.agent.start(&["--forward", forward])?;
    line.pass(20_000).context("after the install")?;
    ensure!(our_flows()? >= 20_000);
    ensure!(
        rig.count(Reason::SourcePortTaken)? == 0,
        "conntrack's entries were not read"
    );
    ensure_alive(&mut older).context("those older than the install")?;

    // Nothing reads conntrack meanwhile, and the short ones push out the records of the idle ones.
    rig.agent.stop()?;
    run(&["bypass", "on"])?;
    older.extend(line.hold(500)?);
    line.pass(if is_direct { 70_000 } else { 7_000 })
        .context("under bypass")?;
    run(&["bypass", "off"])?;
    line.pass(5_000).context("after the bypass")?;
    ensure!(our_flows()? >= 25_000);
    ensure_alive(&mut older).context("those from the bypass")?;

    let mut ours = line.hold(2_000)?;
    run(&["bypass", "on"])?;
    older.extend(line.hold(500)?);
    let flows = rig.agent.flows()?;
    let moved = flows
        .iter()
        .filter(|flow| flow["route"] == "masquerade")
        .count() as u64;
    println!("{moved} of kube-proxy's met one of ours");
    ensure!(moved == rig.count(Reason::SourcePortChanged)? && moved < 50);
    ensure!((moved > 0) == is_direct);
    run(&["uninstall", "--drain", "0s"])?;
    ensure_alive(&mut older).context("kube-proxy's, after the removal")?;
    ensure_alive(&mut ours).context("ours, after the removal")
}

/// Both ends of a connection.
type Ends = [TcpStream; 2];

/// Real connections from many addresses, one after another, to one remote backend.
struct Line<'a> {
    rig: &'a Rig,
    target: SocketAddr,
    listener: TcpListener,
    made: Cell<u32>,
}

impl<'a> Line<'a> {
    fn new(rig: &'a Rig) -> Result<Self> {
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let (pod, port) = (&rig.nodes[1].pods[0], rig.fresh_node_port());
        rig.cluster().apply(
            &Service::new("busy", port)
                .pods([pod])
                .target_port(TARGET_PORT),
        )?;
        let cidrs = ["198.19.0.0/16", "2001:db8:19::/64"];
        rig.fabric
            .route(cidrs.map(String::from), rig.client.addresses)?;
        rig.client
            .namespace
            .ip(&format!("route add local {} dev lo", cidrs[0]))?;
        rig.client
            .namespace
            .sysctl("ipv4/tcp_max_tw_buckets", "0")?;
        let address = (pod.addresses.v4, TARGET_PORT);
        let listener = pod.namespace.enter(|| Ok(TcpListener::bind(address)?))?;
        SockRef::from(&listener).set_read_timeout(Some(PATIENCE))?;
        let line = Self {
            rig,
            target: (rig.node().addresses.v4, port).into(),
            listener,
            made: Cell::new(0),
        };
        eventually("kube-proxy serves the port", || line.pass(1))?;
        Ok(line)
    }

    fn each(&self, count: u32, mut keep: impl FnMut(u32, Ends) -> Result<()> + Send) -> Result<()> {
        let (first, target, listener) = (
            self.made.replace(self.made.get() + count),
            self.target,
            &self.listener,
        );
        let connect = |number: u32| -> Result<Ends> {
            let near = Socket::new(Domain::IPV4, Type::STREAM, None)?;
            let [.., high, low] = (number % 60_000).to_be_bytes();
            near.bind(&SocketAddr::from(([198, 19, 1 + high, low], 0)).into())?;
            near.set_write_timeout(Some(PATIENCE))?;
            near.connect(&target.into())?;
            Ok([near.into(), listener.accept()?.0])
        };
        self.rig.client.namespace.enter(|| {
            (first..first + count).try_for_each(|number| {
                let ends =
                    connect(number).with_context(|| format!("connection {}", number - first));
                keep(number, ends?)
            })
        })
    }

    fn hold(&self, count: u32) -> Result<Vec<Ends>> {
        let mut held = Vec::new();
        self.each(count, |_, ends| {
            held.push(ends);
            Ok(())
        })?;
        Ok(held)
    }

    /// They end by turns in a reset and in a FIN from each side.
    fn pass(&self, count: u32) -> Result<()> {
        self.each(count, |number, [near, mut far]| {
            if number % 2 == 0 {
                SockRef::from(&near).set_linger(Some(Duration::ZERO))?;
            }
            drop(near);
            ensure!(far.read(&mut [0]).unwrap_or(0) == 0);
            Ok(())
        })
    }
}

fn ensure_alive(held: &mut [Ends]) -> Result<()> {
    let converse = |number: usize, ends: &mut Ends| {
        for _ in 0..2 {
            let mut heard = [0; size_of::<usize>()];
            ends[0].write_all(&number.to_be_bytes())?;
            ends[1].set_read_timeout(Some(PATIENCE))?;
            ends[1].read_exact(&mut heard)?;
            ensure!(heard == number.to_be_bytes(), "it carried another's bytes");
            ends.reverse();
        }
        Ok(())
    };
    let mut numbered = held.iter_mut().enumerate();
    numbered.try_for_each(|(number, ends)| {
        converse(number, ends).with_context(|| format!("connection {number} broke"))
    })
}
