//! `externalTrafficPolicy`, whose address a backend sees, and hostNetwork backends.

use anyhow::{Result, ensure};
use nodeport_lab::{LabOptions, Mode, Protocol, cases};

use crate::harness::{Case, in_own_lab, over_both, without_api_server};

cases!([tc, xdp, #[ignore = "cargo xtask test --long"] iptables, nftables] by over_both:
    the_cluster_policy_hides_the_client_from_remote_backends,
    only_we_show_the_client_to_local_backends_under_the_cluster_policy,
    the_local_policy_keeps_the_client_address_and_never_leaves_the_node,
    policy_edits_apply,
    host_network_backends_answer,
    host_network_backends_answer_on_the_node_port_itself,
);
cases!([tc, xdp]: masquerade_always_hides_the_client_as_kube_proxy_does);

fn backend_sees_client(case: &Case) -> Result<bool> {
    Ok(case.route().answer()?.peer.ip() == case.lab.client.addresses.of(case.family))
}

fn the_cluster_policy_hides_the_client_from_remote_backends(case: &Case) -> Result<()> {
    case.apply(&case.service().pods(case.remote))?;
    ensure_eq!(
        case.route().answer()?.peer.ip(),
        case.node.addresses.of(case.family)
    );
    Ok(())
}

fn only_we_show_the_client_to_local_backends_under_the_cluster_policy(case: &Case) -> Result<()> {
    case.apply(&case.service().pods(case.local))?;
    ensure_eq!(backend_sees_client(case)?, case.is_ours());
    Ok(())
}

fn masquerade_always_hides_the_client_as_kube_proxy_does(mode: Mode) {
    let options = LabOptions {
        agent_flags: &["--masquerade", "always"],
        ..without_api_server(mode)
    };
    in_own_lab(options, |lab| {
        Case::run_all(lab, &Protocol::ALL, |case| {
            let service = case.service().pods(case.local);
            case.apply(&service)?;
            ensure!(
                !backend_sees_client(case)?,
                "the client shows under Cluster"
            );
            case.apply(&service.local_policy())?;
            ensure!(
                backend_sees_client(case)?,
                "the client is hidden under Local"
            );
            Ok(())
        })
    });
}

fn the_local_policy_keeps_the_client_address_and_never_leaves_the_node(case: &Case) -> Result<()> {
    let [first, second] = case.local;
    case.apply(&case.service().local_policy().pods(case.local))?;
    case.route_to(case.other_node).is_dropped()?;
    ensure_eq!(case.arrivals(first) + case.arrivals(second), 0);

    case.route().reaches(&[first, second])?;
    let (connection, answer) = case.route().establish()?;
    ensure_eq!(answer.peer, connection.local_address()?);
    Ok(())
}

fn policy_edits_apply(case: &Case) -> Result<()> {
    let (local, remote) = (case.local[0], case.remote[0]);
    let service = case.service().pods([local, remote]);
    case.apply(&service)?;
    case.route().reaches(&[local, remote])?;
    case.apply(&service.clone().local_policy())?;
    case.route().reaches(&[local])?;
    case.apply(&service)?;
    case.route().reaches(&[local, remote])
}

fn host_network_backends_answer(case: &Case) -> Result<()> {
    both_nodes_answer_on(case, case.target_port)
}

fn host_network_backends_answer_on_the_node_port_itself(case: &Case) -> Result<()> {
    both_nodes_answer_on(case, case.node_port)
}

fn both_nodes_answer_on(case: &Case, port: u16) -> Result<()> {
    let (here, there) = (case.node, case.other_node);
    let _servers = [here.serve(port)?, there.serve(port)?];
    let service = case.service().target_port(port);

    case.apply(&service.clone().endpoints([there.endpoint()]))?;
    case.route().reaches(&[there])?;
    case.route_to(there).reaches(&[there])?;

    case.apply(&service.endpoints([here.endpoint(), there.endpoint()]))?;
    if case.is_ours() && port == case.node_port {
        // What is already addressed to an endpoint stays there, so two nodes cannot bounce it.
        case.route().reaches(&[here])
    } else if port == case.node_port {
        case.route().answer().map(drop)
    } else {
        case.route().reaches(&[here, there])
    }
}
