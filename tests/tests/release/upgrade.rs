//! From the release to this version and back, under traffic on each of the release's routes.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use nodeport_lab::{
    network::BALANCED,
    rig::{Path, Rig},
    *,
};
use serde_json::Value;

/// With four pods, a client that is not held to one would stay by chance once in a million.
const STICKY_FLOWS: usize = 10;

#[test]
fn no_flow_of_the_release_is_lost_by_tc() -> Result<()> {
    no_flow_of_the_release_is_lost(Mode::Tc)
}

#[test]
fn no_flow_of_the_release_is_lost_by_xdp() -> Result<()> {
    no_flow_of_the_release_is_lost(Mode::Xdp)
}

fn no_flow_of_the_release_is_lost(mode: Mode) -> Result<()> {
    let options = LabOptions {
        feed: Feed::Manifests,
        ..LabOptions::default()
    };
    let rig = Rig::new(mode, options)?;
    let sticky_port = rig.fresh_node_port();
    let sticky = Service::new("sticky", sticky_port).pods(rig.pods());
    rig.cluster()
        .apply(&sticky.spec("sessionAffinity", "ClientIP"))?;
    let (released, current) = (tools::released_nodeport()?, tools::nodeport()?);
    let agent = rig.agent_for(rig.node(), mode).of_binary(&released);
    agent.start(&[])?;

    let callers: [&Host; 4] = [
        &rig.client,
        &rig.node().pods[0],
        &rig.node().pods[1],
        rig.node(),
    ];

    let paths: Vec<_> = (rig.paths(&Protocol::ALL).into_iter())
        .flat_map(|path| callers.map(|caller| path.by(caller)))
        .collect();
    let mut idle = Vec::new();
    for &path in &paths {
        let mut connection = path.open()?;
        idle.push((path.ask(&mut connection)?, path, connection));
    }
    ensure!(routes(&agent)? == ["direct", "loopback", "stack"].map(String::from).into());
    let sticky_pods = || -> Result<Vec<_>> {
        let sticky_paths = paths.iter().filter(|path| path.is_local);
        sticky_paths
            .map(|path| its_one_pod(path.port(sticky_port)))
            .collect()
    };
    let chosen = sticky_pods()?;
    let mut nothing_has_moved = || {
        for (answer, path, connection) in &mut idle {
            ensure!(path.ask(connection)? == *answer, "{path} has moved");
        }
        ensure!(sticky_pods()? == chosen, "a sticky client has moved");
        Ok(())
    };

    Load::on(paths.clone()).only_held_flows().survives(|_| {
        Load::on(paths.clone()).only_new_flows().survives(|_| {
            agent.stand_by(&current, &[])?.succeed(&agent)?;
            nothing_has_moved()
        })?;
        // The release must also work on what this version has made of its pins.
        let connections = paths.iter().filter(|path| path.protocol == Protocol::Tcp);
        Load::on(connections.copied()).survives(|_| {
            agent.stand_by(&released, &[])?.succeed(&agent)?;
            nothing_has_moved()
        })
    })
}

/// The release knows nothing of the slots and bits that ports at addresses hold, and reuses them.
#[test]
fn addresses_come_back_after_a_roll_back() -> Result<()> {
    let rig = Setup::tc().prepare()?;
    rig.announce()?;
    let (released, current) = (tools::released_nodeport()?, tools::nodeport()?);
    let agent = rig.agent_for(rig.node(), rig.mode);
    let [kept, deleted] = [1, 2].map(|number| {
        Service::new(&format!("balanced-{number}"), rig.fresh_node_port())
            .load_balancer(BALANCED.host(number))
    });
    let at_address = |number| {
        let paths = rig.paths(&Protocol::ALL).into_iter();
        paths.map(move |path| path.at(BALANCED.host(number)).port(80))
    };
    for service in [&kept, &deleted] {
        rig.cluster()
            .apply(&service.clone().pods([rig.remote_pod()]))?;
    }
    agent.start(&[Agent::SERVE_ALL])?;
    (at_address(1).filter(|path| !path.is_local)).try_for_each(Path::wait)?;

    agent.stand_by(&released, &[])?.succeed(&agent)?;
    rig.cluster().delete(&deleted)?;
    rig.cluster().apply(&kept.pods([rig.local_pod()]))?;
    let newer_port = rig.fresh_node_port();
    rig.cluster()
        .apply(&Service::new("newer", newer_port).pods([rig.remote_pod()]))?;
    let node_ports_work = || {
        rig.each(&Protocol::ALL, |path| match path.is_local {
            true => path.wait(),
            false => path.wait().and(path.port(newer_port).wait()),
        })
    };
    node_ports_work()?;

    agent
        .stand_by(&current, &[Agent::SERVE_ALL])?
        .succeed(&agent)?;
    (at_address(1).filter(|path| path.is_local)).try_for_each(Path::wait)?;
    node_ports_work()?;
    eventually("only the address that is left is served", || {
        let addresses = agent.list()?.into_iter().filter_map(|row| row.address);
        let ips: BTreeSet<_> = addresses.map(|address| address.ip()).collect();
        ensure!(ips == BALANCED.host(1).both().into(), "{ips:?}");
        Ok(())
    })
}

fn routes(agent: &Agent) -> Result<BTreeSet<String>> {
    let printed = agent.command(&["flows", "-o", "json"])?.read()?;
    let flows: Vec<Value> = serde_json::from_str(&printed)?;
    let routes = flows.iter().filter_map(|flow| flow["route"].as_str());
    Ok(routes.map(String::from).collect())
}

fn its_one_pod(path: Path) -> Result<BTreeSet<String>> {
    let pods = (0..STICKY_FLOWS).map(|_| Ok(path.dial().ask()?.answer()?.pod));
    let pods: BTreeSet<_> = pods.collect::<Result<_>>()?;
    ensure!(pods.len() == 1, "{path} went to {pods:?}");
    Ok(pods)
}
