//! Load balancers' addresses and external IPs. kube-proxy alone must pass the same cases.

use anyhow::{Result, ensure};
use nodeport_lab::{
    blockage::Blockage,
    network::{BALANCED, LAN, OUTSIDE},
    rig::Rig,
    *,
};
use serde_json::json;

use crate::support::*;

cases!([tc, xdp, stack, bridged = Setup::xdp().on(PodNetwork::Bridged), #[ignore = "cargo xtask test --long"] iptables, nftables]: as_under_kube_proxy);
cases!([tc, xdp, stack]: flows_outlast_the_agent_and_the_flag, only_connections_outlast_their_address, a_dead_backend_is_passed_over);

/// One story, since a control plane takes seconds to start.
fn as_under_kube_proxy(setup: Setup) -> Result<()> {
    let rig = match setup.kube_proxy {
        Some(_) => prepare(setup)?,
        None => serving_all(setup)?,
    };
    every_caller_reaches_every_backend(&rig, setup.is_strict)?;
    let cases = [
        services_share_a_port_number,
        the_local_policy_holds_for_outside_clients,
        an_address_without_endpoints_refuses,
        an_address_is_taken_only_while_the_status_routes_it,
        a_load_balancers_ranges_hold_at_its_address_only,
        affinity_holds,
    ];
    let failures: Vec<_> = cases
        .iter()
        .filter_map(|case| Some(format!("{:#}", case(&rig).err()?)))
        .collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn every_caller_reaches_every_backend(rig: &Rig, is_strict: bool) -> Result<()> {
    const HOST_NETWORK_PORT: u16 = 9090;
    let (node, [routed, owned]) = (rig.node(), [1, 2].map(|number| BALANCED.host(number)));
    give(node, owned)?;
    let _server = node.serve(HOST_NETWORK_PORT)?;
    for address in [routed, owned] {
        let balanced = || {
            fresh(rig)
                .load_balancer(address)
                .spec("allocateLoadBalancerNodePorts", false)
        };
        let external = fresh(rig).external_ips(address).spec("type", "ClusterIP");
        let services: [(Service, &Host); 3] = [
            (balanced().pods([rig.local_pod()]), rig.local_pod()),
            (external.pods([rig.remote_pod()]), rig.remote_pod()),
            (
                balanced()
                    .endpoints([node.endpoint()])
                    .target_port(HOST_NETWORK_PORT),
                node,
            ),
        ];
        services
            .iter()
            .try_for_each(|(service, _)| rig.cluster().apply(service))?;
        for (service, backend) in services {
            for caller in [&rig.client, node, &node.pods[1], rig.local_pod()] {
                let call = Call::at(rig, address, service.own_port).by(caller);
                // A limit that docs/compatibility.md lists.
                if is_strict && [caller.name(), backend.name()] == [node.name(); 2] {
                    continue;
                }
                call.reaches(backend)?;
                call.open()?;
            }
        }
    }
    Ok(())
}

fn services_share_a_port_number(rig: &Rig) -> Result<()> {
    let sites = [
        (BALANCED.host(3), rig.local_pod()),
        (BALANCED.host(4), rig.remote_pod()),
    ];
    // It is also a node port, of the Service that leads to the local pod.
    let port = Rig::LOCAL_PORT;
    for (address, pod) in sites {
        rig.cluster()
            .apply(&fresh(rig).own_port(port).load_balancer(address).pods([pod]))?;
    }
    for (address, pod) in sites {
        Call::at(rig, address, port).reaches(pod)?;
    }
    Call::at(rig, rig.node().addresses, port)
        .reaches(rig.local_pod())
        .map(drop)
}

fn the_local_policy_holds_for_outside_clients(rig: &Rig) -> Result<()> {
    let (address, service) = (BALANCED.host(5), fresh(rig).local_policy());
    let service = service
        .load_balancer(address)
        .spec("healthCheckNodePort", rig.fresh_node_port());
    let call = Call::at(rig, address, service.own_port);
    rig.cluster()
        .apply(&service.clone().pods([rig.remote_pod()]))?;
    call.by(rig.node()).reaches(rig.remote_pod())?;
    call.by(rig.local_pod()).reaches(rig.remote_pod())?;
    call.is_dropped()?;
    rig.cluster()
        .apply(&service.pods([rig.local_pod(), rig.remote_pod()]))?;
    let answers = call.reaches(rig.local_pod())?;
    let is_client = |answer: &Answer| rig.client.addresses.both().contains(&answer.peer.ip());
    ensure!(answers.iter().all(is_client), "{answers:?}");
    Ok(())
}

fn an_address_without_endpoints_refuses(rig: &Rig) -> Result<()> {
    let service = fresh(rig).load_balancer(BALANCED.host(6));
    rig.cluster().apply(&service)?;
    let call = Call::at(rig, BALANCED.host(6), service.own_port);
    call.comes_to_be_refused()?;
    call.by(rig.local_pod()).comes_to_be_refused()?;
    // In iptables mode kube-proxy leaves the node's own call unanswered.
    if rig.kube_proxies.is_empty() {
        call.by(rig.node()).comes_to_be_refused()?;
    }
    let closed = fresh(rig)
        .load_balancer(BALANCED.host(6))
        .endpoints([rig.node().endpoint()])
        .target_port(9);
    rig.cluster().apply(&closed)?;
    Call::at(rig, BALANCED.host(6), closed.own_port)
        .by(rig.node())
        .comes_to_be_refused()
}

fn an_address_is_taken_only_while_the_status_routes_it(rig: &Rig) -> Result<()> {
    let (proxy, next) = (rig.add_lan_host("proxy", 30)?, BALANCED.host(7));
    let service = fresh(rig).pods([rig.remote_pod()]);
    let _server = proxy.serve(service.own_port)?;
    let reaches = |host: &Host| {
        let call = Call::at(rig, proxy.addresses, service.own_port);
        call.by(rig.node())
            .reaches(host)
            .and(call.by(rig.local_pod()).reaches(host))
            .map(drop)
    };
    let taking = service.clone().load_balancer(proxy.addresses);
    rig.cluster().apply(&taking)?;
    reaches(rig.remote_pod())?;
    let [v4, v6] = proxy
        .addresses
        .both()
        .map(|ip| json!({"ip": ip, "ipMode": "Proxy"}));
    rig.cluster().apply(
        &service
            .clone()
            .ingress(json!([v4, v6, {"hostname": "lb.example.com"}])),
    )?;
    reaches(&proxy)?;

    rig.cluster().apply(&taking)?;
    reaches(rig.remote_pod())?;
    rig.cluster().apply(&service.clone().load_balancer(next))?;
    Call::at(rig, next, service.own_port).reaches(rig.remote_pod())?;
    reaches(&proxy)
}

fn a_load_balancers_ranges_hold_at_its_address_only(rig: &Rig) -> Result<()> {
    let [balanced, external] = [8, 9].map(|number| BALANCED.host(number));
    let (pod, service) = (
        rig.remote_pod(),
        fresh(rig).load_balancer(balanced).external_ips(external),
    );
    let limited_to = |subnet: Subnet| {
        service
            .clone()
            .pods([pod])
            .spec("loadBalancerSourceRanges", json!(subnet.cidrs()))
    };
    let call = Call::at(rig, balanced, service.own_port);
    rig.cluster().apply(&limited_to(OUTSIDE))?;
    call.reaches(pod)?;
    call.by(rig.local_pod()).is_dropped()?;

    rig.cluster().apply(&limited_to(LAN))?;
    call.comes_to_be_dropped()?;
    call.by(rig.node()).reaches(pod)?;
    Call::at(rig, external, service.own_port).reaches(pod)?;
    Call::node_port(rig, &service).reaches(pod).map(drop)
}

fn affinity_holds(rig: &Rig) -> Result<()> {
    let service = fresh(rig)
        .load_balancer(BALANCED.host(10))
        .spec("sessionAffinity", "ClientIP");
    rig.cluster().apply(&service.clone().pods(rig.pods()))?;
    for family in Family::ALL {
        let dial = Call::at(rig, BALANCED.host(10), service.own_port).dial(Protocol::Tcp, family);
        let first = eventually("it is served", || dial.briefly().ask()?.answer())?;
        for _ in 0..12 {
            ensure!(
                dial.ask()?.pod() == Some(&first.pod),
                "{} lost its client",
                first.pod
            );
        }
    }
    Ok(())
}

fn flows_outlast_the_agent_and_the_flag(setup: Setup) -> Result<()> {
    let (rig, address) = (serving_all(setup)?, BALANCED.host(1));
    let service = fresh(&rig).load_balancer(address);
    let call = Call::at(&rig, address, service.own_port);
    rig.cluster()
        .apply(&service.clone().pods([rig.local_pod()]))?;
    call.reaches(rig.local_pod())?;
    let mut datagrams = call.open()?.split_off(2);
    rig.cluster().apply(&service.pods([rig.remote_pod()]))?;
    for flow in &mut datagrams {
        eventually("a UDP flow follows its Service", || {
            ensure!(flow.ask_briefly()?.pod() == Some(rig.remote_pod().name()));
            Ok(())
        })?;
    }
    let mut open = [call.open()?, call.by(rig.node()).open()?];

    rig.agent.kill();
    call.open()?;
    rig.agent
        .start(&[setup.flags, &[Agent::SERVE_ALL]].concat())?;
    open.iter_mut().try_for_each(|flows| all_answer(flows))?;
    rig.agent.restart(setup.flags)?;
    ensure!(rig.agent.list()?.iter().all(|row| row.address.is_none()));
    open.iter_mut()
        .try_for_each(|flows| all_answer(&mut flows[..2]))
}

fn only_connections_outlast_their_address(setup: Setup) -> Result<()> {
    let (rig, address) = (serving_all(setup)?, BALANCED.host(1));
    let service = fresh(&rig).pods([rig.remote_pod()]);
    let call = Call::at(&rig, address, service.own_port);
    rig.cluster()
        .apply(&service.clone().load_balancer(address))?;
    call.reaches(rig.remote_pod())?;
    let mut connections = call.open()?;
    rig.cluster().apply(&service)?;
    for mut flow in connections.split_off(2) {
        eventually("a UDP flow ends", || {
            ensure!(flow.ask_briefly()?.pod().is_none());
            Ok(())
        })?;
    }
    all_answer(&mut connections)
}

#[test]
fn each_kind_is_served_only_when_it_is_listed() -> Result<()> {
    let (rig, [balanced, external]) = (
        prepare(Setup::tc())?,
        [1, 2].map(|number| BALANCED.host(number)),
    );
    let (node, pod) = (rig.node(), rig.remote_pod());
    let service = fresh(&rig).load_balancer(balanced).external_ips(external);
    rig.cluster().apply(&service.clone().pods([pod]))?;
    give(node, balanced).and(give(node, external))?;
    let calls = [
        ("load-balancers", Call::at(&rig, balanced, service.own_port)),
        ("external-ips", Call::at(&rig, external, service.own_port)),
        ("node-ports", Call::node_port(&rig, &service)),
    ];
    for (served, call) in calls {
        rig.agent.start(&["--serve", served])?;
        call.reaches(pod)?;
        for (_, other) in calls.iter().filter(|(kind, _)| *kind != served) {
            other.comes_to_be_refused()?;
        }
        rig.agent.stop()?;
    }
    Ok(())
}

fn a_dead_backend_is_passed_over(setup: Setup) -> Result<()> {
    let (rig, address) = (serving_all(setup)?, BALANCED.host(1));
    let (live, dead) = (rig.local_pod(), rig.remote_pod());
    let service = fresh(&rig).load_balancer(address).pods([live, dead]);
    let call = Call::at(&rig, address, service.own_port);
    rig.cluster().apply(&service)?;
    call.reaches(dead)?;
    let _blockage = Blockage::black_hole(dead, Pod::PORT)?;
    eventually("status tells of it", || {
        for caller in [&rig.client, rig.node()] {
            let outcome = call.by(caller).dial(Protocol::Tcp, Family::V4).ask()?;
            assert_eq!(outcome.pod(), Some(live.name()));
        }
        let found = rig.agent.findings("passed-over")?.concat();
        ensure!(
            found.contains(&call.target(Family::V4).to_string()),
            "{found}"
        );
        Ok(())
    })
}
