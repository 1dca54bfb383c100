//! The node itself, and its pods, as clients.

use anyhow::Result;
use nodeport_lab::cases;

use crate::harness::{Case, over_a_bridge, over_both};

cases!([tc, xdp, #[ignore = "cargo xtask test --long"] iptables, nftables] by over_both:
    the_node_and_its_pods_reach_every_backend,
    the_node_and_its_pods_are_exempt_from_the_local_policy,
);
cases!([tc, xdp, #[ignore = "cargo xtask test --long"] iptables, nftables] by over_a_bridge:
    a_bridge_changes_nothing_for_any_caller,
);

fn the_node_and_its_pods_reach_every_backend(case: &Case) -> Result<()> {
    let ([caller, neighbour], [remote, _]) = (case.local, case.remote);
    case.apply(&case.service().pods([caller, neighbour, remote]))?;
    for route in [case.route(), case.route_to(case.other_node)] {
        route.by(case.node).reaches(&[caller, neighbour, remote])?;
        route.by(caller).reaches(&[caller, neighbour, remote])?;
    }
    Ok(())
}

fn the_node_and_its_pods_are_exempt_from_the_local_policy(case: &Case) -> Result<()> {
    let ([caller, neighbour], [remote, _]) = (case.local, case.remote);
    let service = case.service().local_policy();
    case.apply(&service.clone().pods([remote]))?;
    case.route().is_dropped()?;
    case.route().by(case.node).reaches(&[remote])?;
    case.route().by(caller).reaches(&[remote])?;

    case.apply(&service.pods([caller, neighbour, remote]))?;
    case.route().reaches(&[caller, neighbour])?;
    case.route()
        .by(case.node)
        .reaches(&[caller, neighbour, remote])?;
    case.route()
        .by(caller)
        .reaches(&[caller, neighbour, remote])
}

fn a_bridge_changes_nothing_for_any_caller(case: &Case) -> Result<()> {
    the_node_and_its_pods_reach_every_backend(case)?;
    let ([first, second], [remote, _]) = (case.local, case.remote);
    case.route().reaches(&[first, second, remote])?;
    the_node_and_its_pods_are_exempt_from_the_local_policy(case)
}
