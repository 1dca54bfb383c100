//! The stated limits on ports and backends, and what happens past them.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, TcpListener},
    ops::Range,
    time::Instant,
};

use anyhow::{Result, bail, ensure};
use nodeport_common::MAX_FRONTENDS;
use nodeport_lab::{rig::Rig, wire::Program, *};

use crate::{setup::*, wide};

const NODE_PORTS: u16 = 20_000;
const BACKENDS: u64 = 250_000;
const BACKENDS_OF_ONE: u16 = 5_000;

const FIRST_PORT: u16 = 35_000;
const PORTS_EACH: u16 = 50;
/// In each family.
const ENDPOINTS_EACH: u16 = 7;
const TARGET_PORT: u16 = 9000;

#[test]
#[ignore = "cargo xtask test --long"]
fn the_stated_ports_and_backends_fit_and_a_full_services_map_is_reported() -> Result<()> {
    let rig = start(Mode::Tc, &[])?;
    let listener = answer_for_every_backend(&rig)?;
    let backend_of = |port| -> Result<u16> {
        let target = rig.node().addresses.socket(Family::V4, port);
        let _connection = Dial::new(&rig.client.namespace, Protocol::Tcp, target).connect()?;
        match listener.accept()?.0.local_addr()?.ip() {
            IpAddr::V4(address) => Ok(address.to_bits() as u16),
            other => bail!("{other} answered"),
        }
    };
    let is_served = |number: u16| {
        let backend = backend_of(ports_of(number).end - 1)?;
        ensure!(
            endpoints_of(number).contains(&backend),
            "{backend} answered"
        );
        Ok(())
    };

    let (count, started) = (NODE_PORTS / PORTS_EACH, Instant::now());
    let large = tcp_service("large", 50_000..50_000 + BACKENDS_OF_ONE).families(&[Family::V4]);
    wide::write(&rig, "large", &wide::objects(&large, 31_000..31_001))?;
    write_numbered(&rig, "most", 0..count)?;
    let entries = 2 * u64::from(NODE_PORTS) + 8 + 1;
    let status = wait::within(LONG_PATIENCE, "every port is written", || {
        ensure!(rig.agent.list_port(ports_of(count - 1).end - 1)?.len() == 2);
        rig.agent.status()
    })?;
    let (services, backends) = (table(&status, "services")?, table(&status, "backends")?);
    let took = started.elapsed();
    println!("{services:?} services and {backends:?} backends in {took:.1?}");
    ensure!(services.0 == entries && backends.0 >= BACKENDS);
    (0..count).try_for_each(is_served)?;
    ensure!(rig.agent.list_port(31_000)?[0].backends.len() == usize::from(BACKENDS_OF_ONE));
    let chosen = (0..200).map(|_| backend_of(31_000));
    let chosen: BTreeSet<_> = chosen.collect::<Result<_>>()?;
    let is_spread = chosen.first() < Some(&51_000) && chosen.last() > Some(&54_000);
    ensure!(is_spread && chosen.first() >= Some(&50_000), "{chosen:?}");

    let fitting = (u64::from(MAX_FRONTENDS) - entries) / u64::from(2 * PORTS_EACH);
    let last = count + u16::try_from(fitting)?;
    Load::on(rig.paths(&Protocol::ALL)).survives(|_| {
        write_numbered(&rig, "spare", count..count + 1)?;
        write_numbered(&rig, "rest", count + 1..last + 1)?;
        wait::within(LONG_PATIENCE, "the map is full", || {
            ensure!(rig.agent.list_port(ports_of(last).start)?.len() == 2);
            Ok(())
        })?;
        wait_for_finding(&rig.agent, "write-failure", "the services map is full")?;
        ensure!(rig.agent.metric("write_failures")? > 0.0);
        rig.manifests()?.remove("spare.yaml")?;
        eventually("the failed ports are retried", || is_served(last))
    })
}

fn ports_of(number: u16) -> Range<u16> {
    let first = FIRST_PORT + number * PORTS_EACH;
    first..first + PORTS_EACH
}

fn endpoints_of(number: u16) -> Range<u16> {
    let first = 1 + number * ENDPOINTS_EACH;
    first..first + ENDPOINTS_EACH
}

fn tcp_service(name: &str, endpoints: Range<u16>) -> Service {
    Service::new(name, 0)
        .protocols(&[Protocol::Tcp])
        .target_port(TARGET_PORT)
        .endpoints(wide::endpoints(endpoints))
}

fn write_numbered(rig: &Rig, file: &str, numbers: Range<u16>) -> Result<()> {
    let objects = numbers.flat_map(|number| {
        let service = tcp_service(&format!("s{number}"), endpoints_of(number));
        wide::objects(&service, ports_of(number))
    });
    wide::write(rig, file, &objects.collect::<Vec<_>>())
}

/// Node-b takes all their addresses as its own.
fn answer_for_every_backend(rig: &Rig) -> Result<TcpListener> {
    let ([near, far], cidr) = (&rig.nodes, wide::BACKEND_CIDR);
    near.namespace
        .ip(&format!("route add {cidr} via {}", far.addresses.v4))?;
    far.namespace
        .ip(&format!("route add local {cidr} dev lo"))?;
    far.namespace
        .enter(|| Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, TARGET_PORT))?))
}

/// The real map takes a million writes to fill, so the agent is given a small one.
#[test]
fn a_full_backends_map_holds_up_only_the_ports_that_do_not_fit() -> Result<()> {
    let rig = start(Mode::Tc, &[])?;
    rig.agent.stop()?;
    let (real, pin) = (show(&rig, "map", "backends")?, rig.agent.pin_dir());
    std::fs::remove_file(rig.sandbox.outside(pin.join("backends")))?;
    create_like(&rig, &real, "backends", 100)?;
    rig.agent.start(&[])?;

    let service = |name, endpoints| Service::new(name, rig.fresh_node_port()).endpoints(endpoints);
    let (filler, late) = (
        service("filler", wide::endpoints(1..16)),
        service("late", wide::endpoints(1..16)),
    );
    Load::on(every_route(&rig)).survives(|_| {
        rig.publish(&filler)?;
        rig.cluster().apply(&late)?;
        wait_for_finding(&rig.agent, "write-failure", "the backends map is full")?;
        ensure!(rig.agent.metric("write_failures")? > 0.0);
        rig.agent
            .stand_by(&tools::nodeport()?, &[])?
            .succeed(&rig.agent)?;
        eventually("the next agent is ready all the same", || {
            ensure!(rig.agent.metric("write_failures")? > 0.0);
            ensure!(rig.agent.metric("ready")? == 1.0);
            Ok(())
        })?;
        let small = Service::new("small", rig.fresh_node_port()).pods(&rig.node().pods[..1]);
        rig.cluster().apply(&small)?;
        rig.cluster().delete(&filler)?;
        rig.publish(&small)?;
        eventually("the failed ports are retried", || {
            ensure!(rig.agent.metric("write_failures")? == 0.0);
            let rows = rig.agent.list_port(late.node_port)?;
            ensure!(rows.iter().filter(|row| row.backends.len() == 15).count() == 4);
            Ok(())
        })
    })?;
    ledger::Ledger::of_maps(&rig.agent)?.ensure_held_by(&rig.agent)
}

#[test]
fn a_port_with_more_backends_than_it_can_have_keeps_its_last_ones() -> Result<()> {
    let rig = start(Mode::Tc, &[])?;
    let path = rig.paths(&[Protocol::Tcp])[2].port(rig.fresh_node_port());
    let service = Service::new("vast", path.target.port()).protocols(&[Protocol::Tcp]);
    let service = service.families(&[Family::V4]);
    rig.publish(&service.clone().pods([path.pod]))?;
    let endpoints = wide::endpoints(0..u16::MAX).chain([path.pod.endpoint()]);
    rig.cluster().apply(&service.endpoints(endpoints))?;
    wait::within(LONG_PATIENCE, "status names the port", || {
        wait_for_finding(&rig.agent, "write-failure", "65536 backends are more")
    })?;
    path.open()?;
    rig.each(&Protocol::ALL, |path| path.open().map(drop))
}

#[test]
fn an_agent_that_lacks_a_hook_is_not_ready_until_it_has_it() -> Result<()> {
    let options = LabOptions {
        feed: Feed::Manifests,
        ..LabOptions::default()
    };
    let rig = Rig::new(Mode::Tc, options)?;
    let node = &rig.node().namespace;
    node.ip("link add crowded type bridge")?;
    // A hook takes only so many programs.
    let (device, mut programs) = (node.device("crowded"), 0);
    while Program::redirecting_to(device)?
        .attach_by_tcx(device, false)
        .is_ok()
    {
        programs += 1;
        ensure!(programs < 1_000, "the hook never fills");
    }
    let answers = |status: u16, text: &str| {
        eventually(&format!("/readyz answers {status}"), || {
            let address = (Ipv4Addr::LOCALHOST, Agent::LISTEN_PORT).into();
            let (found, body) = traffic::http::get(node, address, "/readyz")?;
            ensure!(found == status && body.contains(text), "{found}: {body}");
            Ok(())
        })
    };
    rig.agent.spawn(&[])?;
    answers(503, "hooks that could not be attached: 1")?;
    wait_for_finding(&rig.agent, "hook-missing", "ingress hook of crowded")?;
    node.ip("link delete crowded")?;
    answers(200, "")
}

#[test]
fn an_agent_that_cannot_expire_flows_exits() -> Result<()> {
    let rig = start(Mode::Tc, &["--udp-timeout", "1s"])?;
    std::fs::remove_file(rig.sandbox.outside(rig.agent.pin_dir().join("flows")))?;
    eventually("the agent has exited", || {
        ensure!(rig.agent.log()?.contains("nodeport: cannot expire flows"));
        ensure!(rig.agent.metric("ready").is_err());
        Ok(())
    })
}
