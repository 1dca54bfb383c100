//! What else real hosts have.

use std::time::Instant;

use anyhow::{Result, ensure};
use nodeport_lab::{
    Cni, Feed, LabOptions, Mode, PodNetwork, Protocol, Run, Service, Subnet, eventually, link,
    network::{BALANCED, OUTSIDE, UPLINK},
    rig::{Path, Rig},
};

use crate::firewalls::rig;

#[test]
fn an_address_that_only_a_local_route_gives_is_served() -> Result<()> {
    for mode in [Mode::Tc, Mode::Xdp] {
        let rig = rig(mode)?;
        rig.agent.start(&[])?;
        rig.announce()?;
        for ip in BALANCED.host(7).both() {
            rig.node()
                .namespace
                .ip(&format!("route add local {ip} dev {UPLINK} proto 66"))?;
        }
        rig.each(&Protocol::ALL, |path| {
            let path = path.at(BALANCED.host(7));
            path.wait().and_then(|()| path.carry(100_000))
        })?;
    }
    Ok(())
}

#[test]
fn a_client_on_the_node_may_bind_to_a_device() -> Result<()> {
    let rig = rig(Mode::Xdp)?;
    rig.agent.start(&[])?;
    rig.each(&Protocol::ALL, |path| {
        let path = path.by(rig.node());
        let mut connection = path.establish(
            path.dial()
                .connect_with(|socket| Ok(socket.bind_device(Some(UPLINK.as_bytes()))?)),
        )?;
        if path.protocol == Protocol::Tcp {
            connection
                .download(300_000)
                .and_then(|_| connection.upload(300_000))?;
        }
        Ok(())
    })
}

#[test]
fn a_backend_with_a_second_way_to_the_client_works_with_the_annotation() -> Result<()> {
    const SECOND: Subnet = Subnet::new([198, 18, 8], [0x2001, 0xdb8, 0x108]);
    let rig = rig(Mode::Tc)?;
    let pod = &rig.node().pods[0];
    let (inner, outer) = (pod.namespace.device("net1"), rig.fabric.device("second"));
    link::veth(inner, outer)?;
    inner.add_addresses(SECOND.host_cidrs(2))?;
    outer.add_addresses(SECOND.host_cidrs(1))?;
    pod.namespace.route(OUTSIDE.cidrs(), SECOND.host(1))?;
    rig.agent.start(&[])?;
    let service = Service::new("annotated", rig.fresh_node_port()).pods([pod]);
    rig.publish(&service.clone().annotation("nodeport/masquerade", "always"))?;
    for path in rig
        .paths(&Protocol::ALL)
        .into_iter()
        .filter(|path| path.is_local)
    {
        ensure!(
            path.dial().briefly().ask()?.pod().is_none(),
            "{path} needs no annotation"
        );
        path.port(service.node_port).carry(100_000)?;
    }
    rig.cluster()
        .apply(&service.annotation("nodeport/masquerade", "alway"))?;
    eventually("status names the mistake", || {
        ensure!(rig.agent.findings("annotation")?.concat().contains("alway"));
        Ok(())
    })
}

#[test]
fn a_pods_bandwidth_limit_holds_and_its_ifb_takes_no_hook() -> Result<()> {
    const TRANSFER: usize = 12 << 20;
    let options = LabOptions {
        feed: Feed::Manifests,
        pods: PodNetwork::Real(Cni::Flannel),
        ..LabOptions::default()
    };
    let rig = Rig::new(Mode::Xdp, options)?;
    rig.agent.start(&[])?;
    let (pod, port) = (&rig.node().add_pod()?, rig.fresh_node_port());
    rig.publish(&Service::new("limited", port).pods([pod]))?;
    // Less the burst that the limit allows.
    let shortest = (TRANSFER as f64 * 8.0 / Cni::BANDWIDTH_LIMIT as f64) * 0.8;
    rig.each(&[Protocol::Tcp], |path| {
        let started = Instant::now();
        match path.is_local {
            true => Path {
                pod,
                ..path.port(port)
            }
            .open()?
            .download(TRANSFER)?,
            false => path.by(pod).open()?.upload(TRANSFER)?,
        };
        ensure!(
            started.elapsed().as_secs_f64() > shortest,
            "it took {:?}",
            started.elapsed()
        );
        Ok(())
    })?;
    let (status, devices) = (
        rig.agent.status()?,
        rig.node().namespace.run("ip link show type ifb")?,
    );
    ensure!(
        devices.contains("bwp") && !status["interfaces"].to_string().contains("bwp"),
        "{devices} {status}"
    );
    let log = rig.agent.log()?;
    ensure!(
        !log.contains("ERROR") && !log.contains("WARN"),
        "adding a pod is not silent: {log}"
    );
    Ok(())
}

#[test]
fn a_realtime_kernel_is_refused_in_one_line() -> Result<()> {
    let rig = rig(Mode::Tc)?;
    let version = rig
        .sandbox
        .write("version", "#1 SMP PREEMPT_RT Debian 6.1.0\n")?;
    rig.node().namespace.run(&format!(
        "mount --bind {} /proc/sys/kernel/version",
        version.display()
    ))?;
    let run = Run::of(&mut rig.agent.run_command(&[])?, "")?;
    run.expect(2, &["PREEMPT_RT"])?;
    ensure!(run.stderr.lines().count() == 1, "{run:?}");
    Ok(())
}
