//! Services with no usable endpoint.

use std::net::UdpSocket;

use anyhow::{Context, Result, ensure};
use nodeport_lab::{Family, Mode, Protocol, cases};

use crate::harness::{Case, in_own_lab, over_both, without_api_server};

cases!([tc, xdp, #[ignore = "cargo xtask test --long"] iptables, nftables] by over_both:
    no_usable_endpoint_means_refused_even_with_a_host_listener,
);
cases!([tc, xdp]: icmp_refusals_are_rate_limited);

fn no_usable_endpoint_means_refused_even_with_a_host_listener(case: &Case) -> Result<()> {
    let listener = case.node.serve(case.node_port)?;
    let unready = [case.local[0], case.remote[0]].map(|pod| pod.endpoint().unready());
    let unready = case.service().endpoints(unready);
    for service in [case.service(), unready.clone(), unready.local_policy()] {
        case.apply(&service)?;
        case.route().is_refused()?;
        case.route().by(case.local[1]).is_refused()?;
    }
    ensure_eq!(listener.arrivals(), 0);
    Ok(())
}

fn icmp_refusals_are_rate_limited(mode: Mode) {
    const DEFAULT_RATE_MASK: &str = "6168";
    const DATAGRAMS: u64 = 2_000;
    in_own_lab(without_api_server(mode), |lab| {
        // The node's own limits govern our refusals, and the lab starts with none.
        let node = &lab.nodes[0].namespace;
        node.sysctl("ipv4/icmp_ratemask", DEFAULT_RATE_MASK)?;
        node.sysctl("ipv6/icmp/ratelimit", "1000")?;
        Case::run_all(lab, &[Protocol::Udp], |case| {
            case.apply(&case.service())?;
            let before = unreachables(case)?;
            let socket = lab.client.namespace.enter(|| {
                Ok(UdpSocket::bind(
                    lab.client.addresses.socket(case.family, 0),
                )?)
            })?;
            for _ in 0..DATAGRAMS {
                socket.send_to(b"anybody?", case.route().target)?;
            }
            let refusals = unreachables(case)? - before;
            ensure!(
                (1..DATAGRAMS / 10).contains(&refusals),
                "{refusals} of {DATAGRAMS} datagrams were refused"
            );
            case.route().wait_for_refusal()
        })
    });
}

fn unreachables(case: &Case) -> Result<u64> {
    let counter = match case.family {
        Family::V4 => "IcmpInDestUnreachs",
        Family::V6 => "Icmp6InDestUnreachs",
    };
    let printed = case
        .lab
        .client
        .namespace
        .run(&format!("nstat -asz {counter}"))?;
    let mut words = printed
        .split_whitespace()
        .skip_while(|&word| word != counter);
    Ok(words.nth(1).context("nstat lacks the counter")?.parse()?)
}
