//! Every case on every network: under kube-proxy alone, with us beside it, and with its node ports taken.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nodeport_lab::{
    Agent, Cni, Dial, Family, KubeProxy, Lab, Mode, Pod, PodNetwork, Protocol, Service, Setup,
    cases, eventually, rig::Path,
};

use crate::cases::{Backend, Caller, Case, NO_FRAGMENTS, Seen, Source, Stage};

/// For an answer that is not expected.
const BRIEF: Duration = Duration::from_millis(400);
const PATIENT: Duration = Duration::from_secs(5);

cases!([
    flannel_iptables = Setup::iptables().on_real(Cni::Flannel),
    firewalld_nftables = Setup::nftables().on_real(Cni::Firewalld),
    aws_iptables = Setup::iptables().on_real(Cni::Aws),
    calico_prednat_nftables = Setup::nftables().on_real(Cni::CalicoPreDnat),
    #[ignore = "cargo xtask test --networks"] flannel_nftables = Setup::nftables().on_real(Cni::Flannel),
    #[ignore = "cargo xtask test --networks"] firewalld_iptables = Setup::iptables().on_real(Cni::Firewalld),
    #[ignore = "cargo xtask test --networks"] aws_nftables = Setup::nftables().on_real(Cni::Aws),
    #[ignore = "cargo xtask test --networks"] calico_prednat_iptables = Setup::iptables().on_real(Cni::CalicoPreDnat),
    #[ignore = "cargo xtask test --networks"] calico_iptables = Setup::iptables().on_real(Cni::Calico),
    #[ignore = "cargo xtask test --networks"] calico_nftables = Setup::nftables().on_real(Cni::Calico),
    #[ignore = "cargo xtask test --networks"] calico_vxlan_iptables = Setup::iptables().on_real(Cni::CalicoVxlan),
    #[ignore = "cargo xtask test --networks"] calico_vxlan_nftables = Setup::nftables().on_real(Cni::CalicoVxlan),
    #[ignore = "cargo xtask test --networks"] kindnet_iptables = Setup::iptables().on_real(Cni::Kindnet),
    #[ignore = "cargo xtask test --networks"] kindnet_nftables = Setup::nftables().on_real(Cni::Kindnet),
]: as_under_kube_proxy);

/// The differences that docs/compatibility.md lists.
fn is_listed(cni: Cni, case: &Case, has_node_ports: bool, oracle: &Seen, ours: &Seen) -> bool {
    match (oracle, ours) {
        // A backend on the dialled node sees the address that the node saw.
        (Seen::Answered(theirs, Source::Node(node)), Seen::Answered(own, source)) => {
            let is_client =
                *source == Source::Client || (case.dialled, source) == (1, &Source::Node(0));
            is_client
                && theirs == own
                && *node == case.dialled
                && case.backend.node() == Some(case.dialled)
                && !case.is_local_policy
        }
        // A Service with no endpoints refuses at once.
        (Seen::Silence | Seen::Broken(_), Seen::Refused) => case.backend == Backend::None,
        // A pod is known for one also where kube-proxy's --cluster-cidr does not hold it.
        (Seen::Silence, Seen::Answered(_, Source::Client)) => {
            cni == Cni::Aws
                && case.is_local_policy
                && (case.caller, case.dialled) == (Caller::Pod, 0)
        }
        // On the loopback route, which kube-proxy's rules keep the node off, nothing fragments a datagram.
        (Seen::Answered(..), Seen::Broken(fault)) => {
            !has_node_ports
                && (case.caller, case.dialled) == (Caller::Node, 0)
                && fault == NO_FRAGMENTS
        }
        _ => false,
    }
}

fn as_under_kube_proxy(setup: Setup) -> Result<()> {
    let (PodNetwork::Real(cni), Some(proxy)) = (setup.pods, setup.kube_proxy) else {
        bail!("the table needs a real network and kube-proxy");
    };
    let route = match cni {
        Cni::Flannel | Cni::Kindnet => "direct",
        _ => "host",
    };
    let is_thorough = std::env::args().any(|argument| argument == "--include-ignored");
    let mut lab = Lab::start(setup.options())?;
    let mut kube_proxies = std::mem::take(&mut lab.kube_proxies);
    let (stage, cases) = (
        Stage::set(&lab, if is_thorough { 4 << 20 } else { 100_000 })?,
        Case::all(),
    );
    wait_for_kube_proxy(&lab)?;
    let oracle = consult(&stage, &cases);
    let answered = oracle
        .iter()
        .filter(|seen| matches!(seen, Seen::Answered(..)))
        .count();
    ensure!(
        answered * 3 > cases.len(),
        "kube-proxy answers only {answered} cases: {oracle:?}"
    );

    let mut differences = Vec::new();
    for has_node_ports in [true, false] {
        if !has_node_ports {
            kube_proxies.clear();
            for node in &lab.nodes {
                let (kubeconfig, flags) = (
                    &lab.control_plane()?.server.kubeconfig,
                    [KubeProxy::PROMPT, KubeProxy::NO_NODE_PORTS],
                );
                kube_proxies.push(KubeProxy::start_with(
                    &node.namespace,
                    kubeconfig,
                    proxy,
                    &flags,
                )?);
            }
        }
        // The short form has each mode once.
        let modes = [(Mode::Tc, true), (Mode::Xdp, false)].into_iter();
        for (mode, _) in modes.filter(|&(_, is_beside)| is_thorough || is_beside == has_node_ports)
        {
            if mode == Mode::Xdp {
                lab.fit_for_xdp()?;
            }
            let agents = lab.nodes.each_ref().map(|node| lab.agent_for(node, mode));
            agents
                .iter()
                .try_for_each(|agent| agent.start(&[Agent::SERVE_ALL]))?;
            agents[0].wait_for_route(route)?;
            let is_silent = |position: usize| oracle[position] == Seen::Silence;
            let ours = stage.play(
                &cases,
                |position| if is_silent(position) { BRIEF } else { PATIENT },
            );
            for ((case, oracle), ours) in cases.iter().zip(&oracle).zip(&ours) {
                if ours != oracle && !is_listed(cni, case, has_node_ports, oracle, ours) {
                    differences.push(format!("{mode:?}, kube-proxy has node ports: {has_node_ports}; {case}: {ours:?}, not {oracle:?}"));
                }
            }
            we_chose_the_backends(&agents, &cases, &ours)?;
            lasting_flows_skip_the_stack(&lab, &agents[0])?;
            for agent in &agents {
                only_what_fails_anyway_is_found(agent, &cases, &oracle)?;
                agent.stop()?;
                nodeport_lab::CommandExt::read(&mut agent.command(&[
                    "uninstall",
                    "--drain",
                    "0s",
                ])?)?;
            }
        }
    }
    ensure!(
        differences.is_empty(),
        "{} differences:\n{}",
        differences.len(),
        differences.join("\n")
    );
    Ok(())
}

fn only_what_fails_anyway_is_found(agent: &Agent, cases: &[Case], oracle: &[Seen]) -> Result<()> {
    let status = agent.status()?;
    for finding in status["findings"].as_array().context("no findings")? {
        let is_its_case = |(case, seen): (&Case, &Seen)| {
            !matches!(seen, Seen::Answered(..))
                && finding["message"]
                    .to_string()
                    .contains(&case.service_name())
        };
        ensure!(
            finding["kind"] == "failing" && cases.iter().zip(oracle).any(is_its_case),
            "{finding}"
        );
    }
    Ok(())
}

/// A pod with a bandwidth limit is the exception.
fn lasting_flows_skip_the_stack(lab: &Lab, agent: &Agent) -> Result<()> {
    let [node, other] = &lab.nodes;
    let is_limited = |pod: &Pod| {
        node.namespace
            .run(&format!("tc qdisc show dev {}", pod.veth))
            .is_ok_and(|qdiscs| qdiscs.contains("tbf"))
    };
    for pod in node
        .pods
        .iter()
        .filter(|pod| !is_limited(pod))
        .chain(&other.pods[..1])
    {
        let service =
            Service::new(&format!("lasting-{}", pod.name()), lab.fresh_node_port()).pods([pod]);
        lab.cluster().apply(&service)?;
        eventually("the Service is ours", || {
            let rows = agent.list_port(service.node_port)?;
            ensure!(rows.len() == 4 && rows.iter().all(|row| !row.backends.is_empty()));
            Ok(())
        })?;
        for (protocol, family) in Protocol::ALL.into_iter().zip(Family::ALL) {
            let path = Path {
                caller: &lab.client,
                protocol,
                family,
                target: node.addresses.socket(family, service.node_port),
                pod,
                is_local: pod.node_name == node.name(),
            };
            path.wait()?;
            let mut connection = path.open()?;
            path.wait_for_lanes(agent, &mut connection, &["xdp", "tc"])?;
            if protocol == Protocol::Tcp {
                connection.download(1 << 20)?;
            }
        }
        lab.cluster().delete(&service)?;
    }
    Ok(())
}

/// Watches deliver in order, so it has every Service once a later one answers.
fn wait_for_kube_proxy(lab: &Lab) -> Result<()> {
    let port = lab.fresh_node_port();
    lab.cluster()
        .apply(&Service::new("marker", port).pods([&lab.nodes[0].pods[0]]))?;
    for (node, family) in lab
        .nodes
        .iter()
        .flat_map(|node| Family::ALL.map(|family| (node, family)))
    {
        let dial = Dial::new(
            &lab.client.namespace,
            Protocol::Tcp,
            node.addresses.socket(family, port),
        );
        eventually("kube-proxy has the Services", || {
            dial.briefly().ask()?.answer()
        })?;
    }
    Ok(())
}

/// A busy machine can look like silence, so that is asked for again, with the machine idle.
fn consult(stage: &Stage, cases: &[Case]) -> Vec<Seen> {
    let mut oracle = stage.play(cases, |_| Duration::from_millis(1200));
    let doubtful: Vec<_> = (0..cases.len())
        .filter(|&position| matches!(oracle[position], Seen::Silence | Seen::Broken(_)))
        .collect();
    let again: Vec<_> = doubtful.iter().map(|&position| cases[position]).collect();
    for (position, seen) in doubtful
        .into_iter()
        .zip(stage.play(&again, |_| Duration::from_millis(1200)))
    {
        oracle[position] = seen;
    }
    oracle
}

/// kube-proxy's rules see the node's own flows first, and take them wherever they lead to its own address.
fn we_chose_the_backends(agents: &[Agent; 2], cases: &[Case], seen: &[Seen]) -> Result<()> {
    for (dialled, agent) in agents.iter().enumerate() {
        for row in agent.list()? {
            let is_due = |(case, seen): &(&Case, &Seen)| {
                (
                    case.dialled,
                    case.node_port(),
                    case.address(),
                    case.protocol,
                    case.family,
                ) == (
                    dialled,
                    row.node_port,
                    row.address,
                    row.protocol,
                    row.family,
                ) && (case.caller, dialled) != (Caller::Node, 0)
                    && matches!(seen, Seen::Answered(..))
            };
            let due = cases.iter().zip(seen).filter(is_due).count();
            ensure!(
                row.counters.flows >= due as u64,
                "of {due} flows, some went past us: {row:?}"
            );
        }
    }
    Ok(())
}
