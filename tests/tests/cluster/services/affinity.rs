//! `sessionAffinity: ClientIP`.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nodeport_lab::{Family, Service, cases, network, wait::PATIENCE};
use serde_json::json;

use crate::harness::{Case, over_both};

cases!([tc, xdp, #[ignore = "cargo xtask test --long"] iptables, nftables] by over_both:
    a_client_sticks_only_to_an_endpoint_that_is_still_selected,
    affinity_is_renewed_by_each_flow_and_then_expires,
);

fn sticky(case: &Case) -> Service {
    let service = case.service().spec("sessionAffinity", "ClientIP");
    service.pods(case.lab.pods())
}

fn a_client_sticks_only_to_an_endpoint_that_is_still_selected(case: &Case) -> Result<()> {
    let first = case.remote[0];
    case.apply(&sticky(case).pods([first]))?;
    case.route().answer()?;
    case.apply(&sticky(case))?;
    case.route().reaches(&[first])?;

    let others = case.local.map(|pod| pod.endpoint());
    case.apply(
        &sticky(case).endpoints(others.into_iter().chain([first.endpoint().terminating()])),
    )?;
    let moved_to = case.route().answer()?.pod;
    let second = case.local.into_iter().find(|pod| pod.name() == moved_to);
    ensure!(second.is_some(), "the client stayed with {moved_to}");
    case.route().reaches(second.map(|pod| &**pod).as_slice())
}

fn affinity_is_renewed_by_each_flow_and_then_expires(case: &Case) -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(3);
    /// Covers the dataplanes' coarse clocks.
    const MARGIN: Duration = Duration::from_secs(1);
    let config = json!({"clientIP": {"timeoutSeconds": TIMEOUT.as_secs()}});
    case.apply(&sticky(case).spec("sessionAffinityConfig", config))?;

    // Sixteen fresh choices among four pods all repeat once in four billion times.
    let clients: Vec<_> = (100..116)
        .map(|number| network::OUTSIDE.host(number).of(case.family))
        .collect();
    // Usable at once, and never the source of another test's flows.
    let flags = if case.family == Family::V6 {
        "nodad preferred_lft 0"
    } else {
        ""
    };
    let add = |address| {
        format!(
            "address replace {address} dev {} {flags}\n",
            network::UPLINK
        )
    };
    case.lab
        .client
        .namespace
        .ip(&clients.iter().map(add).collect::<String>())?;
    let ask = |&client: &IpAddr| {
        Ok(case
            .route()
            .dial()
            .source_address(client)
            .ask()?
            .answer()?
            .pod)
    };
    let choices = || clients.iter().map(ask).collect::<Result<Vec<_>>>();

    let mut last_round = Instant::now();
    let mut chosen = choices()?;
    ensure!(
        chosen.iter().collect::<BTreeSet<_>>().len() > 1,
        "every client got {}",
        chosen[0]
    );
    let mut renewed_since = Instant::now();
    let give_up = renewed_since + PATIENCE;
    while renewed_since.elapsed() < TIMEOUT + MARGIN {
        ensure!(
            Instant::now() < give_up,
            "the machine is too slow to renew in time"
        );
        thread::sleep(TIMEOUT / 8);
        let this_round = Instant::now();
        let again = choices()?;
        if last_round.elapsed() < TIMEOUT - MARGIN {
            ensure_eq!(again, chosen);
        } else {
            // The test itself stalled for long enough to lose the affinity.
            (chosen, renewed_since) = (again, Instant::now());
        }
        last_round = this_round;
    }

    thread::sleep(TIMEOUT + MARGIN);
    ensure!(
        choices()? != chosen,
        "every client kept its pod past the timeout"
    );
    Ok(())
}
