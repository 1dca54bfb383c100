//! promtool shows each alert firing and clearing.

use std::{collections::BTreeSet, fs, process::Command};

use anyhow::{Context, Result};
use nodeport_lab::{Run, tools};
use serde_json::{Value, json};

use crate::helm::{Rendering, items};

/// An alert, the minute of the trouble in which it first fires, and series that are well for ten
/// minutes, in trouble for seventy, and then well again.
type Case = (&'static str, u32, &'static [(&'static str, &'static str)]);

const TROUBLE_STARTS: u32 = 10;
const TROUBLE_ENDS: u32 = 80;
/// The window of a rate.
const AFTERMATH: u32 = 5;

const RISES: &str = "0x9 1x69 0x9";
const FALLS: &str = "1x9 0x69 1x9";
const COUNTS: &str = "0x9 60+60x69 4200x9";

#[rustfmt::skip]
const CASES: &[Case] = &[
    ("NodeportAgentDown", 3, &[(r#"up{job="nodeport"}"#, FALLS)]),
    ("NodeportAgentsAbsent", 10, &[(r#"up{job="nodeport"}"#, "1x9 stale _x69 1x9")]),
    ("NodeportAgentNotReady", 3, &[("nodeport_ready", FALLS)]),
    ("NodeportSourceFailing", 5, &[("nodeport_source_failing", RISES)]),
    ("NodeportHostFailing", 5, &[("nodeport_host_failing", RISES)]),
    ("NodeportWritesFailing", 2, &[("nodeport_write_failures", RISES)]),
    ("NodeportHookMissing", 2, &[("nodeport_missing_hooks", RISES)]),
    ("NodeportHostRouteFailing", 2, &[("nodeport_host_route_failing", RISES)]),
    ("NodeportTableNearlyFull", 10, &[
        (r#"nodeport_table_used{table="flows"}"#, "80x9 81x69 80x9"),
        (r#"nodeport_table_capacity{table="flows"}"#, "100x90"),
        (r#"nodeport_table_used{table="pending"}"#, "100x90"),
        (r#"nodeport_table_capacity{table="pending"}"#, "100x90"),
    ]),
    ("NodeportClientsTurnedAway", 0, &[
        (r#"nodeport_exceptions_total{reason="table_full"}"#, COUNTS),
        (r#"nodeport_exceptions_total{reason="no_backend"}"#, "0+60x90"),
    ]),
    ("NodeportPortCollision", 10, &[("nodeport_collisions", RISES)]),
    ("NodeportPortNotServed", 10, &[("nodeport_unserved_claims", RISES)]),
    ("NodeportBypassLeftOn", 60, &[("nodeport_bypass", RISES)]),
    ("NodeportBackendsFailing", 5, &[
        (r#"nodeport_flows_total{protocol="TCP"}"#, "0+60x90"),
        (r#"nodeport_flows_refused_total{protocol="TCP"}"#, "0+3x90"),
        (r#"nodeport_flows_unanswered_total{protocol="TCP"}"#, COUNTS),
        (r#"nodeport_flows_refused_total{protocol="UDP"}"#, "0x90"),
        (r#"nodeport_flows_unanswered_total{protocol="UDP"}"#, "0+600x90"),
    ]),
    ("NodeportBackendsPassedOver", 10, &[("nodeport_backends_passed_over", RISES)]),
];

fn test_of(&(alert, delay, series): &Case) -> Value {
    let firing =
        format!(r#"count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)"#);
    let at = |(minute, count): (u32, u32)| {
        let samples = json!([{"labels": "{}", "value": count}]);
        json!({"expr": firing, "eval_time": format!("{minute}m"), "exp_samples": samples})
    };
    let first = TROUBLE_STARTS + delay;
    let expected = [
        (first - 1, 0),
        (first, 1),
        (TROUBLE_ENDS - 1, 1),
        (TROUBLE_ENDS + AFTERMATH, 0),
    ];
    let series =
        (series.iter()).map(|(series, values)| json!({"series": series, "values": values}));
    json!({
        "name": alert,
        "interval": "1m",
        "input_series": series.collect::<Value>(),
        "promql_expr_test": expected.map(at),
    })
}

#[test]
fn each_alert_fires_after_its_delay_and_clears() -> Result<()> {
    let rendering = Rendering::of("prometheusRule: {enabled: true}")?;
    let rules = &rendering.first("PrometheusRule")?["spec"];
    let shipped = items(&rules["groups"][0]["rules"]).map(|rule| rule["alert"].as_str());
    let shipped: Option<BTreeSet<_>> = shipped.collect();
    assert_eq!(
        shipped.context("a rule with no name")?,
        CASES.iter().map(|case| case.0).collect()
    );

    let folder = tempfile::tempdir()?;
    let tests =
        json!({"rule_files": ["rules"], "tests": CASES.iter().map(test_of).collect::<Value>()});
    fs::write(folder.path().join("rules"), rules.to_string())?;
    fs::write(folder.path().join("tests"), tests.to_string())?;
    let mut promtool = Command::new(tools::require("promtool")?);
    promtool.current_dir(&folder);
    Run::line(promtool, "test rules tests")?.expect(0, &["SUCCESS"])
}
