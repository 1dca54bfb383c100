//! What happens to open flows when their endpoint, Service or port's owner changes.

use anyhow::{Result, ensure};
use nodeport_lab::{Answer, Connection, Outcome, Pod, Protocol, cases, eventually};

use crate::harness::{Case, over_both, over_tcp, over_udp};

cases!([tc, xdp, #[ignore = "cargo xtask test --long"] iptables, nftables] by over_tcp:
    connections_outlive_their_endpoint_and_their_service,
);
cases!([tc, xdp, #[ignore = "cargo xtask test --long"] iptables, nftables] by over_udp:
    a_flow_moves_once_its_backend_stops_serving,
    a_flow_follows_its_target_port,
    only_we_stop_the_flows_of_a_deleted_service,
);
cases!([tc, xdp, #[ignore = "cargo xtask test --long"] iptables, nftables] by over_both:
    a_reused_port_never_reaches_the_old_owner,
);

/// Each pair is an old backend and a new one, and each kind of path is in both places.
fn moves<'a>(case: &Case<'a>) -> [(&'a Pod, &'a Pod); 2] {
    [
        (case.local[0], case.remote[0]),
        (case.remote[1], case.local[1]),
    ]
}

/// We move a flow with its next packet; kube-proxy does once it has cleaned up conntrack.
fn moved(case: &Case, flow: &mut Connection, is_new: impl Fn(&Answer) -> bool) -> Result<()> {
    let judge = |outcome: Outcome| {
        let answer = outcome.answer()?;
        ensure!(is_new(&answer), "the flow is still at {answer}");
        Ok(())
    };
    if case.is_ours() {
        judge(flow.ask()?)
    } else {
        eventually("the flow moves", || judge(flow.ask_briefly()?))
    }
}

fn connections_outlive_their_endpoint_and_their_service(case: &Case) -> Result<()> {
    for (old, new) in moves(case) {
        case.apply(&case.service().pods([old]))?;
        let (mut connection, answer) = case.route().establish()?;

        case.apply(&case.service().pods([new]))?;
        case.route().reaches(&[new])?;
        ensure_eq!(connection.ask()?.answer()?, answer);

        case.delete(&case.service())?;
        case.route().is_refused()?;
        ensure_eq!(connection.download(200_000)?, answer);
    }
    Ok(())
}

fn a_flow_moves_once_its_backend_stops_serving(case: &Case) -> Result<()> {
    for (old, new) in moves(case) {
        case.apply(&case.service().pods([old]))?;
        let (mut flow, answer) = case.route().establish()?;

        case.apply(
            &case
                .service()
                .endpoints([old.endpoint().terminating(), new.endpoint()]),
        )?;
        case.route().reaches(&[new])?;
        ensure_eq!(flow.ask()?.answer()?, answer);

        case.apply(
            &case
                .service()
                .endpoints([old.endpoint().unready(), new.endpoint()]),
        )?;
        moved(case, &mut flow, |answer| answer.pod == new.name())?;

        case.apply(&case.service().pods([old]))?;
        moved(case, &mut flow, |answer| answer.pod == old.name())?;
    }
    Ok(())
}

fn a_flow_follows_its_target_port(case: &Case) -> Result<()> {
    for (pod, _) in moves(case) {
        let service = case.service().pods([pod]);
        case.apply(&service)?;
        let (mut flow, _) = case.route().establish()?;
        case.apply(&service.target_port(Pod::PORT))?;
        moved(case, &mut flow, |answer| answer.port == Pod::PORT)?;
    }
    Ok(())
}

fn only_we_stop_the_flows_of_a_deleted_service(case: &Case) -> Result<()> {
    for (pod, _) in moves(case) {
        let service = case.service().pods([pod]);
        case.apply(&service)?;
        let (mut flow, answer) = case.route().establish()?;
        case.delete(&service)?;
        // A second sync, so that kube-proxy's conntrack clean-up from the first is over.
        case.settle()?;

        let arrivals = case.arrivals(pod);
        if case.is_ours() {
            ensure_eq!(flow.ask()?, Outcome::Refused);
            ensure_eq!(case.arrivals(pod), arrivals);
        } else {
            ensure_eq!(flow.ask()?, Outcome::Answered(answer));
        }
    }
    Ok(())
}

fn a_reused_port_never_reaches_the_old_owner(case: &Case) -> Result<()> {
    for (old, new) in moves(case) {
        let first = case.service().pods([old]);
        let mut second = case.service().pods([new]);
        second.name.push_str("-next");
        case.apply(&first)?;
        let (mut flow, _) = case.route().establish()?;
        let arrivals = case.arrivals(old);

        case.lab.cluster().delete(&first)?;
        case.apply(&second)?;
        case.route().reaches(&[new])?;
        if case.protocol == Protocol::Tcp {
            let same_tuple = case
                .route()
                .dial()
                .source_port(flow.local_address()?.port());
            flow.abort()?;
            flow = eventually("the tuple is free", || same_tuple.connect())?;
        } else {
            // kube-proxy needs its conntrack clean-up to be over.
            case.settle()?;
        }
        ensure_eq!(flow.ask()?.pod(), Some(new.name()));
        ensure_eq!(case.arrivals(old), arrivals);
        case.lab.cluster().delete(&second)?;
    }
    Ok(())
}
