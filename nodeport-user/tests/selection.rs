//! Endpoint selection, from EndpointSlices as the API writes them to the backends of a port.

use nodeport::services::{
    objects::{Port, Slice},
    selection::{Backend, select},
};
use nodeport_common::{Family, Protocol, TrafficPolicy};
use serde_json::{Value, json};

/// An endpoint from a line such as `1 here !ready terminating zone=a`. The number ends its address.
fn endpoint(line: &str) -> Value {
    let mut words = line.split(' ');
    let mut endpoint = json!({"addresses": [format!("10.0.0.{}", words.next().unwrap()), "10.9.9.9"], "nodeName": "other"});
    for word in words {
        match word.split_once('=') {
            Some(("zone", zone)) => endpoint["hints"]["forZones"] = json!([{"name": zone}]),
            Some((_, node)) => endpoint["hints"]["forNodes"] = json!([{"name": node}]),
            None if word == "here" => endpoint["nodeName"] = "me".into(),
            None => {
                endpoint["conditions"][word.trim_start_matches('!')] =
                    (!word.starts_with('!')).into()
            }
        }
    }
    endpoint
}

fn slice(address_type: &str, ports: Value, endpoints: &[&str]) -> Option<Slice> {
    let object = json!({
        "metadata": {"name": "web-1", "labels": {"kubernetes.io/service-name": "web"}},
        "addressType": address_type,
        "ports": ports,
        "endpoints": endpoints.iter().copied().map(endpoint).collect::<Vec<_>>(),
    });
    Slice::new(serde_json::from_value(object).unwrap(), "me")
}

fn http(endpoints: &[&str]) -> Option<Slice> {
    slice("IPv4", json!([{"name": "http", "port": 80}]), endpoints)
}

/// The cluster, local and draining runs, each backend as the end of its address and its port.
fn runs(slices: &[Option<Slice>], policy: TrafficPolicy) -> [String; 3] {
    let port = Port {
        name: "http".into(),
        protocol: Protocol::TCP,
        number: 30080,
    };
    let selection = select(
        slices.iter().flatten(),
        &port,
        Family::IPv4,
        policy,
        Some("a"),
    );
    let short = |backend: &Backend| {
        backend
            .socket
            .to_string()
            .replace("10.0.0.", "")
            .replace(":80", "")
    };
    [selection.cluster, selection.local, selection.draining]
        .map(|run| run.iter().map(short).collect::<Vec<_>>().join(" "))
}

#[test]
fn conditions_and_hints_decide_cluster_and_local_separately() {
    const DYING: &str = "!ready terminating";
    let dying = |start: &str| format!("{start} {DYING}");
    let table: &[(&str, &[&str], [&str; 3])] = &[
        (
            "nil conditions are ready",
            &["1", "2 here"],
            ["1 2", "2", ""],
        ),
        (
            "unready is not used",
            &["1", "2 here !ready !serving"],
            ["1", "", ""],
        ),
        (
            "unready and not terminating is no fallback",
            &["1 !ready"],
            ["", "", ""],
        ),
        (
            "terminating drains beside ready",
            &["1", &dying("2")],
            ["1", "", "2"],
        ),
        (
            "terminating serves without ready",
            &[&dying("1"), &dying("2 !serving")],
            ["1", "", ""],
        ),
        (
            "Local falls back by itself",
            &["1", &dying("2 here")],
            ["1", "2", ""],
        ),
        (
            "Local prefers ready",
            &["1 here", &dying("2 here")],
            ["1", "1", "2"],
        ),
        ("zone hints", &["1 zone=a", "2 zone=b"], ["1", "", "2"]),
        (
            "hints leave Local alone",
            &["1 zone=a", "2 zone=b here"],
            ["1", "2", ""],
        ),
        (
            "one endpoint lacks a hint",
            &["1 zone=a", "2 zone=b", "3"],
            ["1 2 3", "", ""],
        ),
        (
            "an unready one may lack it",
            &["1 zone=a", "2 zone=b", "3 !ready !serving"],
            ["1", "", "2"],
        ),
        (
            "no hint for this zone",
            &["1 zone=b", "2 zone=c"],
            ["1 2", "", ""],
        ),
        (
            "node hints come first",
            &["1 zone=a node=x", "2 zone=b node=me"],
            ["2", "", "1"],
        ),
        (
            "no hint for this node",
            &["1 zone=a node=x", "2 zone=b node=y"],
            ["1", "", "2"],
        ),
        (
            "hints do not narrow the fallback",
            &[&dying("1 zone=a"), &dying("2 zone=b")],
            ["1 2", "", ""],
        ),
    ];
    for (description, endpoints, expected) in table {
        assert_eq!(
            runs(&[http(endpoints)], TrafficPolicy::Local),
            *expected,
            "{description}"
        );
    }
}

#[test]
fn the_cluster_policy_has_no_local_run() {
    assert_eq!(
        runs(
            &[http(&["1", "2 here !ready terminating"])],
            TrafficPolicy::Cluster
        ),
        ["1", "", "2"]
    );
}

#[test]
fn slices_are_merged_by_port_name_and_protocol() {
    let on = |ports: Value| slice("IPv4", ports, &["2"]);
    let table = [
        ("another slice adds", http(&["2"]), "1 2"),
        ("a duplicate counts once", http(&["1"]), "1"),
        (
            "the copy that is not terminating wins",
            http(&["1 !ready terminating", "2"]),
            "1 2",
        ),
        (
            "another target port is another backend",
            slice("IPv4", json!([{"name": "http", "port": 81}]), &["1"]),
            "1 1:81",
        ),
        (
            "another name",
            on(json!([{"name": "admin", "port": 80}])),
            "1",
        ),
        (
            "another protocol",
            on(json!([{"name": "http", "protocol": "UDP", "port": 80}])),
            "1",
        ),
        ("a nil port", on(json!([{"name": "http"}])), "1"),
        (
            "names instead of addresses",
            slice("FQDN", json!([{"name": "http", "port": 80}]), &["2"]),
            "1",
        ),
        (
            "the other family",
            slice("IPv6", json!([{"name": "http", "port": 80}]), &["2"]),
            "1",
        ),
    ];
    for (description, other, expected) in table {
        for slices in [[http(&["1"]), other.clone()], [other, http(&["1"])]] {
            assert_eq!(
                runs(&slices, TrafficPolicy::Cluster)[0],
                expected,
                "{description}"
            );
        }
    }
}
