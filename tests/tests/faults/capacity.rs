//! Established flows up to the limits, and past them.

use std::os::unix::process::CommandExt as _;

use anyhow::{Result, ensure};
use nix::sys::resource::{Resource, setrlimit};
use nodeport_common::Reason;
use nodeport_lab::{rig::Rig, *};

use crate::{
    crowd::{Crowd, batches},
    setup::*,
    wide,
};

const DEFAULT_FLOWS: u32 = 262_144;
const SOURCE_PORTS: u32 = 65_536 - 1024;
const NO_EXPIRY: [&str; 2] = ["--udp-timeout=1h", "--udp-stream-timeout=1h"];

fn established(rig: &Rig) -> Result<(u64, u64)> {
    table(&rig.agent.status()?, "flows")
}

cases!([#[ignore = "cargo xtask test --long"] tc, #[ignore = "cargo xtask test --long"] xdp]:
    the_default_table_holds_its_flows_refuses_more_and_can_grow_while_full,
);
cases!([tc, xdp]:
    flows_past_the_last_source_port_are_refused_and_evict_none,
    one_service_leaves_room_for_the_others,
);

fn the_default_table_holds_its_flows_refuses_more_and_can_grow_while_full(
    mode: Mode,
) -> Result<()> {
    let rig = start(mode, &NO_EXPIRY)?;
    Crowd::prepare(&rig)?;
    let [requests, replies] = Crowd::conversing(&rig, DEFAULT_FLOWS + 1_000)?;
    let full = u64::from(DEFAULT_FLOWS);
    let roll = |flows: &str| {
        let flags = [NO_EXPIRY, ["--max-flows", flows]].concat();
        rig.agent
            .stand_by(&tools::nodeport()?, &flags)?
            .succeed(&rig.agent)
    };

    Load::on(every_route(&rig)).only_held_flows().survives(|_| {
        for batch in batches(0..DEFAULT_FLOWS + 1_000) {
            for crowd in [&requests, &replies, &requests] {
                crowd.send(batch.clone())?;
            }
        }
        let status = rig.agent.status()?;
        let (used, capacity) = table(&status, "flows")?;
        ensure!(capacity == full && used > full * 99 / 100, "{status}");
        let refusal = "of default/crowd-6 refused a flow";
        let found = findings(&status, "table-full");
        ensure!(
            found[0].contains("--max-flows") && found[1].contains(refusal),
            "{found:?}"
        );
        println!(
            "full, the table takes {} bytes",
            show(&rig, "map", "flows")?["bytes_memlock"]
        );
        let crowded = rig.paths(&[Protocol::Udp])[2].port(Crowd::FIRST_NODE_PORT + 6);
        rig.counting(Reason::TableFull, 1, || {
            let outcome = crowded.dial().ask()?;
            ensure!(outcome == Outcome::Refused, "{outcome:?}");
            Ok(())
        })?;
        ensure!(flows_listed_in_little_memory(&rig)? > used);

        roll("1000")?;
        rig.agent.wait_for_log("too low for the live flows")?;
        roll("300000")?;
        wait_for_table_size(&rig, 300_000)?;
        let moved = established(&rig)?;
        ensure!(moved == (used, 300_000), "{moved:?}");
        rig.each(&Protocol::ALL, |path| path.open().map(drop))
    })
}

fn flows_listed_in_little_memory(rig: &Rig) -> Result<u64> {
    const MEMORY: u64 = 48 << 20;
    let mut flows = rig.agent.command(&["flows", "-o", "json"])?;
    // SAFETY: it makes one system call.
    unsafe { flows.pre_exec(|| Ok(setrlimit(Resource::RLIMIT_DATA, MEMORY, MEMORY)?)) };
    let listed: Vec<serde::de::IgnoredAny> = serde_json::from_str(&flows.read()?)?;
    Ok(listed.len() as u64)
}

fn one_service_leaves_room_for_the_others(mode: Mode) -> Result<()> {
    const TABLE: u32 = 20_000;
    let rig = start(mode, &[NO_EXPIRY, ["--max-flows", "20000"]].concat())?;
    Crowd::prepare(&rig)?;
    let pod = &rig.nodes[1].pods[0];
    Crowd::shield(pod)?;
    let (ports, greedy) = (31_000..31_010, Service::new("greedy", 0).pods([pod]));
    wide::write(&rig, "greedy", &wide::objects(&greedy, ports.clone()))?;
    eventually("its ports share one account", || {
        let accounts = rig.agent.dump("flow_accounts")?;
        let joined = accounts
            .iter()
            .filter(|account| account["value"]["distance"] != 0);
        ensure!(joined.count() == 4 * ports.len() - 1 + 2 * 3);
        Ok(())
    })?;
    rig.counting(Reason::TableFull, (TABLE / 2).into(), || {
        let mut crowds = ports.map(|port| Crowd::calling(&rig, Protocol::Udp, port));
        crowds.try_for_each(|crowd| crowd?.send(0..TABLE / 5))
    })?;
    wait_for_finding(&rig.agent, "table-full", "of default/greedy refused a flow")?;
    let other = rig.paths(&[Protocol::Tcp])[2];
    let open: Vec<_> = (0..500).map(|_| other.open()).collect::<Result<_>>()?;
    ensure!(established(&rig)?.0 > u64::from(TABLE) * 96 / 100 + open.len() as u64);
    Ok(())
}

fn flows_past_the_last_source_port_are_refused_and_evict_none(mode: Mode) -> Result<()> {
    let rig = start(mode, &NO_EXPIRY)?;
    Crowd::prepare(&rig)?;
    let crowd = Crowd::calling(&rig, Protocol::Udp, Rig::REMOTE_PORT)?;
    let paths = rig.paths(&[Protocol::Udp]).into_iter();
    let (crowded, others): (Vec<_>, Vec<_>) =
        paths.partition(|path| !path.is_local && path.family == Family::V4);
    let mut first = crowded[0].open()?;
    let peer = crowded[0].ask(&mut first)?.peer;

    for batch in batches(0..SOURCE_PORTS + 500) {
        for _ in 0..2 {
            crowd.send(batch.clone())?;
            // The server answers in order, so it has then answered the batch.
            ensure!(crowded[0].ask(&mut first)?.peer == peer);
        }
    }
    let (flows, _) = established(&rig)?;
    println!("{flows} flows to one backend");
    ensure!(flows > u64::from(SOURCE_PORTS) * 99 / 100 && flows <= u64::from(SOURCE_PORTS));

    rig.counting(Reason::NoSourcePort, 1, || crowd.send(100_000..100_100))?;
    // A few ports are still free, and the host limits its ICMP errors.
    eventually("a client is refused", || {
        let outcome = crowded[0].dial().ask()?;
        ensure!(outcome == Outcome::Refused, "{outcome:?}");
        Ok(())
    })?;
    ensure!(established(&rig)?.0 >= flows, "a flow was evicted");
    let backend = crowded[0].directly().target;
    wait_for_finding(
        &rig.agent,
        "no-source-port",
        &format!("to {backend} was in use"),
    )?;
    eventually("explain names the shortage", || {
        crowd.send(100_100..100_200)?;
        let explained = rig.ask(&format!("explain {}", Rig::REMOTE_PORT))?;
        explained.expect(1, &["is failing", "source port", &backend.to_string()])
    })?;
    ensure!(crowded[0].ask(&mut first)?.peer == peer);
    others.iter().try_for_each(|path| path.open().map(drop))
}

#[test]
fn a_connection_that_found_no_room_moves_in_once_there_is_some() -> Result<()> {
    let rig = start(Mode::Xdp, &["--max-flows", "20"])?;
    let tcp = rig.paths(&[Protocol::Tcp])[2];
    let (before, capacity) = established(&rig)?;
    let port = fresh_source_port();
    let gate = format!(
        "table ip gate {{ chain out {{ type filter hook output priority 0; tcp sport {port} tcp flags ack drop; }}; }}"
    );
    rig.client.namespace.nft(&gate)?;
    let late = &mut tcp.dial().source_port(port).connect()?;
    let crowd: Vec<_> = (before..capacity)
        .map(|_| tcp.open())
        .collect::<Result<_>>()?;
    rig.client.namespace.nft("delete table ip gate")?;
    tcp.ask(late)?;
    ensure!(established(&rig)?.0 == capacity);

    drop(crowd);
    eventually("only the late connection is new in the table", || {
        tcp.ask(late)?;
        let (flows, _) = established(&rig)?;
        ensure!(flows == before + 1, "{flows} flows");
        Ok(())
    })
}
