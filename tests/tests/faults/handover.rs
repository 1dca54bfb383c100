//! Two agents on one node.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use nodeport_lab::{rig::Rig, traffic::http, *};

use crate::{setup::*, versions};

/// Far above the 100 ms that an idle machine needs, and far below any wait for a port.
const SLOWEST_TAKEOVER: Duration = Duration::from_secs(10);

#[test]
fn a_standby_writes_nothing_until_it_takes_over_at_once() -> Result<()> {
    let rig = start(Mode::Xdp, &[])?;
    Load::on(every_route(&rig)).survives(|_| {
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            let standby = rig.agent.stand_by(&tools::nodeport()?, &[])?;
            let send = |signal| rig.agent.with_process(|process| process.signal(signal));
            send(Signal::SIGSTOP)?;
            // The standby's answer on the health check port shows that it knows the Service.
            let (service, health) = checked_service(&rig);
            rig.cluster().apply(&service)?;
            eventually("the standby has the Service", || check_health(&rig, health))?;
            let rows = rig.agent.list_port(service.node_port)?;
            ensure!(rows.is_empty(), "a second writer wrote {rows:?}");
            if signal == Signal::SIGTERM {
                send(Signal::SIGCONT)?;
                rig.publish(&service)?;
            }

            let start = Instant::now();
            send(signal)?;
            eventually("the standby writes", || standby.is_active())?;
            let took = start.elapsed();
            println!("took over {took:.1?} after {signal}");
            ensure!(took < SLOWEST_TAKEOVER, "the takeover took {took:?}");
            ensure!(rig.agent.list_port(service.node_port)?.len() == 4);
            rig.agent.adopt(standby.process);
            rig.agent.wait_until_ready()?;
            eventually("it has the --listen port", || rig.agent.metric("ready"))?;
            ensure!(!rig.agent.log()?.contains("WARN"), "{}", rig.agent.log()?);
        }
        Ok(())
    })
}

/// Asks as `nodeport probe` does, without the time that a process takes to start.
#[test]
fn health_checks_are_answered_throughout_rolls_that_succeed_fail_or_are_called_off() -> Result<()> {
    let rig = start(Mode::Tc, &[])?;
    let (this, broken) = (tools::nodeport()?, versions::unloadable(&rig.sandbox)?);
    let (service, health) = checked_service(&rig);
    rig.publish(&service)?;
    eventually("the port is open", || check_health(&rig, health))?;

    let (answered, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        let checker = scope.spawn(|| {
            while !is_over.load(Relaxed) {
                check_health(&rig, health)?;
                answered.fetch_add(1, Relaxed);
                thread::yield_now();
            }
            anyhow::Ok(())
        });
        let one_more_check = || {
            let goal = answered.load(Relaxed) + 2;
            eventually("another check has ended", || {
                ensure!(answered.load(Relaxed) >= goal || checker.is_finished());
                Ok(())
            })
        };
        let rolls = (0..2).try_for_each(|_| {
            ensure!(
                !rig.agent
                    .run_command_of(&broken, &[])?
                    .output()?
                    .status
                    .success()
            );
            rig.agent.stand_by(&this, &[])?.process.stop()?;
            let standby = rig.agent.stand_by(&this, &[])?;
            one_more_check()?;
            standby.succeed(&rig.agent)?;
            one_more_check()
        });
        is_over.store(true, Relaxed);
        checker.join().expect("it reports its errors").and(rolls)
    })?;
    println!("{} health checks were answered", answered.into_inner());
    Ok(())
}

/// A Service, and its health check port.
fn checked_service(rig: &Rig) -> (Service, u16) {
    let [port, health] = [(); 2].map(|()| rig.fresh_node_port());
    let service = Service::new(&format!("checked-{port}"), port)
        .pods(&rig.node().pods)
        .local_policy()
        .spec("type", "LoadBalancer")
        .spec("healthCheckNodePort", health);
    (service, health)
}

fn check_health(rig: &Rig, port: u16) -> Result<()> {
    let address = rig.node().addresses.socket(Family::V4, port);
    let (status, body) = http::get(&rig.client.namespace, address, "/healthz")?;
    ensure!(status == 200, "{status}: {body}");
    Ok(())
}
