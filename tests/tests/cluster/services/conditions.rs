//! Ready, serving and terminating.

use anyhow::Result;
use nodeport_lab::cases;
use serde_json::json;

use crate::harness::{Case, over_both};

cases!([tc, xdp, #[ignore = "cargo xtask test --long"] iptables, nftables] by over_both:
    nil_conditions_mean_ready_serving_and_not_terminating,
    terminating_endpoints_serve_only_when_none_is_ready,
    each_policy_falls_back_by_itself,
);

fn nil_conditions_mean_ready_serving_and_not_terminating(case: &Case) -> Result<()> {
    let ([ready, blank], [nil_serving, nil_terminating]) = (case.local, case.remote);
    let fallbacks = [
        nil_serving
            .endpoint()
            .conditions(json!({"ready": false, "terminating": true})),
        nil_terminating
            .endpoint()
            .conditions(json!({"ready": false, "serving": true})),
    ];
    let preferred = [ready.endpoint(), blank.endpoint().conditions(json!({}))];
    case.apply(
        &case
            .service()
            .endpoints(preferred.into_iter().chain(fallbacks.clone())),
    )?;
    case.route().reaches(&[ready, blank])?;

    case.apply(&case.service().endpoints(fallbacks))?;
    case.route().reaches(&[nil_serving])
}

fn terminating_endpoints_serve_only_when_none_is_ready(case: &Case) -> Result<()> {
    let ([leaving, stopped], [last, also_leaving]) = (case.local, case.remote);
    let with = |last| {
        let not_serving = json!({"ready": false, "serving": false, "terminating": true});
        case.service().endpoints([
            leaving.endpoint().terminating(),
            also_leaving.endpoint().terminating(),
            stopped.endpoint().conditions(not_serving),
            last,
        ])
    };
    case.apply(&with(last.endpoint()))?;
    case.route().reaches(&[last])?;
    case.apply(&with(last.endpoint().unready()))?;
    case.route().reaches(&[leaving, also_leaving])
}

fn each_policy_falls_back_by_itself(case: &Case) -> Result<()> {
    let ([leaving, caller], [ready, also_leaving]) = (case.local, case.remote);
    case.apply(&case.service().local_policy().endpoints([
        leaving.endpoint().terminating(),
        ready.endpoint(),
        also_leaving.endpoint().terminating(),
    ]))?;
    case.route().reaches(&[leaving])?;
    case.route_to(case.other_node).reaches(&[ready])?;
    case.route().by(caller).reaches(&[ready])
}
