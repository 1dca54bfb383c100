//! Topology hints, as `trafficDistribution` writes them.

use anyhow::Result;
use nodeport_lab::{Endpoint, Service, cases};

use crate::harness::{Case, over_both};

cases!([tc, xdp, #[ignore = "cargo xtask test --long"] iptables, nftables] by over_both:
    zone_hints_choose_for_each_node,
    node_hints_come_before_zone_hints,
    hints_apply_only_when_complete_and_matching,
    the_local_policy_ignores_hints,
);

fn hinted(case: &Case, endpoints: impl IntoIterator<Item = Endpoint>) -> Service {
    let service = case.service().spec("trafficDistribution", "PreferClose");
    service.endpoints(endpoints)
}

fn zone_hints_choose_for_each_node(case: &Case) -> Result<()> {
    // Crossed over, so that following the hint differs from preferring local pods.
    let ([for_there, unready], [for_here, _]) = (case.local, case.remote);
    case.apply(&hinted(
        case,
        [
            for_here.endpoint().for_zone(&case.node.zone),
            for_there.endpoint().for_zone(&case.other_node.zone),
            unready.endpoint().unready(),
        ],
    ))?;
    case.route().reaches(&[for_here])?;
    case.route_to(case.other_node).reaches(&[for_there])
}

fn node_hints_come_before_zone_hints(case: &Case) -> Result<()> {
    let ([by_zone, _], [by_node, by_other_zone]) = (case.local, case.remote);
    case.apply(&hinted(
        case,
        [
            by_node
                .endpoint()
                .for_node(case.node.name())
                .for_zone("zone-9"),
            by_zone
                .endpoint()
                .for_node("node-z")
                .for_zone(&case.node.zone),
            by_other_zone
                .endpoint()
                .for_node("node-z")
                .for_zone(&case.other_node.zone),
        ],
    ))?;
    case.route().reaches(&[by_node])?;
    case.route_to(case.other_node).reaches(&[by_other_zone])
}

fn hints_apply_only_when_complete_and_matching(case: &Case) -> Result<()> {
    let (first, second) = (case.local[0], case.remote[0]);
    let (node, zone) = (case.node.name(), &case.node.zone);
    for endpoints in [
        [
            first.endpoint().for_node(node).for_zone(zone),
            second.endpoint(),
        ],
        [
            first.endpoint().for_zone("zone-8"),
            second.endpoint().for_zone("zone-9"),
        ],
    ] {
        case.apply(&hinted(case, endpoints))?;
        case.route().reaches(&[first, second])?;
    }
    Ok(())
}

fn the_local_policy_ignores_hints(case: &Case) -> Result<()> {
    let [for_here, for_there] = case.local;
    let endpoints = [
        for_here.endpoint().for_zone(&case.node.zone),
        for_there.endpoint().for_zone(&case.other_node.zone),
        case.remote[0].endpoint().for_zone(&case.node.zone),
    ];
    case.apply(&hinted(case, endpoints).local_policy())?;
    case.route().reaches(&[for_here, for_there])
}
