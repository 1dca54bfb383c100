//! How EndpointSlices become backends.

use anyhow::{Result, ensure};
use nodeport_lab::{Pod, Protocol, Service, cases};
use serde_json::json;

use crate::harness::{Case, over_both};

cases!([tc, xdp, #[ignore = "cargo xtask test --long"] iptables, nftables] by over_both:
    slices_are_merged,
    ports_match_by_name_and_protocol,
    only_the_first_address_counts,
    duplicates_count_once,
    only_we_prefer_the_duplicate_that_is_not_terminating,
    fqdn_slices_and_nil_ports_are_skipped,
    slices_may_come_before_their_service,
);

fn slices_are_merged(case: &Case) -> Result<()> {
    let ([first, _], [second, third]) = (case.local, case.remote);
    case.lab.cluster().apply(&case.service().pods([first]))?;
    let extra = case.slice("extra", &[second.endpoint(), third.endpoint()]);
    case.apply_objects(std::slice::from_ref(&extra))?;
    case.route().reaches(&[first, second, third])?;

    case.lab.cluster().delete_object(&extra)?;
    case.settle()?;
    case.route().reaches(&[first])
}

fn ports_match_by_name_and_protocol(case: &Case) -> Result<()> {
    let ([right, misnamed], [other_protocol, _]) = (case.local, case.remote);
    let second_node_port = case.lab.fresh_node_port();
    let mut service = case.service().object();
    let first = service["spec"]["ports"][0].clone();
    let second = json!({"name": "second", "protocol": case.protocol, "port": Service::PORT + 1, "nodePort": second_node_port});
    service["spec"]["ports"] = json!([first, second]);

    let mut both = case.slice("both", &[right.endpoint()]);
    let second = json!({"name": "second", "protocol": case.protocol, "port": Pod::PORT});
    both["ports"] = json!([second, both["ports"][0]]);
    let mut by_name = case.slice("name", &[misnamed.endpoint()]);
    by_name["ports"][0]["name"] = json!("unknown");
    let mut by_protocol = case.slice("protocol", &[other_protocol.endpoint()]);
    by_protocol["ports"][0]["protocol"] =
        json!(Protocol::ALL.iter().find(|&&other| other != case.protocol));
    case.apply_objects(&[service, both, by_name, by_protocol])?;

    for (node_port, target_port) in [
        (case.node_port, case.target_port),
        (second_node_port, Pod::PORT),
    ] {
        let route = case.route().port(node_port);
        route.reaches(&[right])?;
        ensure_eq!(route.answer()?.port, target_port);
    }
    Ok(())
}

fn only_the_first_address_counts(case: &Case) -> Result<()> {
    let [second, first] = case.remote;
    let mut slice = case.slice("main", &[first.endpoint()]);
    slice["endpoints"][0]["addresses"] =
        json!([first, second].map(|pod| pod.addresses.of(case.family)));
    case.apply_objects(&[case.service().object(), slice])?;
    case.route().reaches(&[first])
}

fn duplicates_count_once(case: &Case) -> Result<()> {
    const FLOWS: u64 = 200;
    let [repeated, single] = case.remote;
    case.lab
        .cluster()
        .apply(&case.service().pods(case.remote))?;
    let copies = ["one", "two"].map(|suffix| case.slice(suffix, &vec![repeated.endpoint(); 4]));
    case.apply_objects(&copies)?;

    for _ in 0..FLOWS {
        case.route().answer()?;
    }
    // A half is expected, and a tenth if copies counted; these bounds are over five sigma out.
    let share = case.arrivals(single);
    ensure!(
        (60..=140).contains(&share),
        "one of two endpoints got {share} of {FLOWS} flows"
    );
    Ok(())
}

fn only_we_prefer_the_duplicate_that_is_not_terminating(case: &Case) -> Result<()> {
    let ([steady, _], [early, late]) = (case.local, case.remote);
    let first_copies = [early.endpoint(), late.endpoint().terminating()];
    let second_copies = [early.endpoint().terminating(), late.endpoint()];
    let all = [&[steady.endpoint()][..], &first_copies, &second_copies].concat();
    case.apply(&case.service().endpoints(all))?;
    if !case.is_ours() {
        // kube-proxy keeps the first copy that it meets, and meets slices in no fixed order.
        return case.route().reaches(&[steady, early]);
    }
    case.route().reaches(&[steady, early, late])?;

    case.lab.cluster().apply(&case.service().pods([steady]))?;
    case.apply_objects(&[
        case.slice("one", &first_copies),
        case.slice("two", &second_copies),
    ])?;
    case.route().reaches(&[steady, early, late])
}

fn fqdn_slices_and_nil_ports_are_skipped(case: &Case) -> Result<()> {
    let [usable, portless] = case.remote;
    case.lab.cluster().apply(&case.service().pods([usable]))?;
    let mut named = case.slice("fqdn", &[portless.endpoint()]);
    named["addressType"] = json!("FQDN");
    named["endpoints"][0]["addresses"] = json!(["backend.example.com"]);
    let mut nil = case.slice("nil", &[portless.endpoint()]);
    nil["ports"] = json!([{"name": nil["ports"][0]["name"], "protocol": case.protocol}]);
    case.apply_objects(&[named, nil])?;
    case.route().reaches(&[usable])
}

fn slices_may_come_before_their_service(case: &Case) -> Result<()> {
    let pod = case.remote[0];
    let service = case.service().pods([pod]);
    case.apply_objects(&service.slices())?;
    case.route().is_refused()?;
    case.apply_objects(&[service.object()])?;
    case.route().reaches(&[pod])
}
