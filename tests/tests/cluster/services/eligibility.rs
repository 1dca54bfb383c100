//! Which Services are served.

use anyhow::Result;
use nodeport_lab::{Family, Protocol, cases};

use crate::harness::{Case, Route, over_both};

cases!([tc, xdp, #[ignore = "cargo xtask test --long"] iptables, nftables] by over_both:
    only_its_own_family_and_protocol_are_served,
    another_proxys_service_is_left_alone,
    type_edits_apply,
    port_edits_apply,
);

fn only_its_own_family_and_protocol_are_served(case: &Case) -> Result<()> {
    let pod = case.remote[0];
    let _listener = case.node.serve(case.node_port)?;
    let service = case.service().pods([pod]);
    case.lab.cluster().apply(&service)?;
    let strays = Family::ALL.map(|family| service.slice("stray", family, &service.endpoints));
    case.apply_objects(&strays)?;

    for protocol in Protocol::ALL {
        for family in Family::ALL {
            let route = Route::new(
                &case.lab.client,
                protocol,
                family,
                case.node,
                case.node_port,
            );
            let is_served = (protocol, family) == (case.protocol, case.family);
            route.reaches(&[if is_served { pod } else { case.node }])?;
        }
    }
    Ok(())
}

fn another_proxys_service_is_left_alone(case: &Case) -> Result<()> {
    let pod = case.remote[0];
    let _listener = case.node.serve(case.node_port)?;
    let ordinary = case.service().pods([pod]);
    let foreign = ordinary
        .clone()
        .label("service.kubernetes.io/service-proxy-name", "other");

    case.apply(&foreign)?;
    case.route().reaches(&[case.node])?;
    case.apply(&ordinary)?;
    case.route().reaches(&[pod])?;
    case.apply(&foreign)?;
    case.route().reaches(&[case.node])
}

fn type_edits_apply(case: &Case) -> Result<()> {
    let pod = case.remote[0];
    for kind in ["LoadBalancer", "ClusterIP", "NodePort"] {
        case.apply(&case.service().pods([pod]).spec("type", kind))?;
        match kind {
            "ClusterIP" => case.route().is_refused()?,
            _ => case.route().reaches(&[pod])?,
        }
    }
    Ok(())
}

fn port_edits_apply(case: &Case) -> Result<()> {
    let pod = case.remote[0];
    let mut service = case.service().pods([pod]);
    case.apply(&service)?;
    case.route().reaches(&[pod])?;

    service.node_port = case.lab.fresh_node_port();
    case.apply(&service)?;
    case.route().is_refused()?;
    case.route().port(service.node_port).reaches(&[pod])
}
