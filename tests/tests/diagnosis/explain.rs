//! `explain`: what the cluster says about a port, and what a node remembers of it.

use anyhow::Result;
use nodeport_lab::{Cluster, Dial, Protocol, Run, Service, eventually};
use serde_json::json;

use crate::{
    fixture::{Fixture, LEAKED_BEYOND_DEFAULT_RANGE, service, with_health_check},
    policy::{add_quota, add_webhook, grant},
};

#[test]
fn a_port_is_followed_from_free_through_served_to_draining() -> Result<()> {
    let lab = Fixture::shared();
    lab.on_node("explain 30053")?
        .expect(0, &["Port 30053 is free", "not allocated"])?;

    let pod = &lab.node().pods[0];
    let web = Service::new("web-53", 30053).pods([pod]);
    lab.serve(&web)?;
    let target = (lab.node().addresses.v4, 30053).into();
    let mut connection =
        Dial::new(&lab.network.client.namespace, Protocol::Tcp, target).connect()?;
    connection.ask()?.answer()?;
    let forwarding = format!("TCP/IPv4 for default/web-53 -> {}:8080", pod.addresses.v4);
    let held = [
        "belongs to Service default/web-53 (TCP, UDP)",
        &forwarding,
        "so far 1 flow,",
        "1 flow open, 0 of them draining",
    ];
    lab.on_node("explain 30053")?.expect(0, &held)?;

    lab.api().delete(&web)?;
    lab.on_node("wait 30053 --for removed")?.expect(0, &[])?;
    let released = [
        "Port 30053 is free",
        "released by default/web-53",
        "1 flow open, 1 of them draining",
    ];
    lab.on_node("explain 30053")?.expect(0, &released)
}

#[test]
fn an_owner_is_found_in_any_namespace_protocol_and_field_from_off_the_nodes() -> Result<()> {
    let lab = Fixture::shared();
    lab.add_namespace("distant")?;
    let mut owner = with_health_check(service("distant/dns", &[30054]), 30055);
    owner["spec"]["ports"][0]["protocol"] = "UDP".into();
    lab.api().apply_object(&owner)?;

    let expected = [
        "distant/dns (UDP), hard-coded",
        "Maps       unknown: nodeport is not installed",
        "kubectl edit -n distant service dns",
    ];
    Run::line(lab.nodeport()?, "explain 30054")?.expect(0, &expected)?;
    let report = Run::line(lab.nodeport()?, "explain 30055 -o json")?.json();
    assert_eq!(report["verdict"]["state"], "held");
    assert_eq!(
        report["services"]["known"][0]["role"],
        "healthCheckNodePort"
    );
    assert!(
        report["nodes"][0]["maps"]["unknown"].is_string(),
        "{report}"
    );
    Ok(())
}

#[test]
fn an_owner_is_found_beyond_the_first_page_of_services() -> Result<()> {
    let lab = Fixture::shared();
    // Late in the order of keys, so that the others' Services stay on the first page.
    lab.add_namespace("zz")?;
    for index in 0..500 {
        let mut alias = service(&format!("zz/alias-{index}"), &[]);
        alias["spec"] = json!({"type": "ExternalName", "externalName": "example.com"});
        lab.api()
            .call("POST", "/api/v1/namespaces/zz/services", Some(&alias))?;
    }
    lab.api().apply_object(&service("zz/last", &[30056]))?;
    Run::line(lab.nodeport()?, "explain 30056")?.expect(0, &["belongs to Service zz/last"])
}

#[test]
fn a_service_stuck_on_a_finalizer_keeps_its_port_until_that_goes() -> Result<()> {
    let lab = Fixture::shared();
    let mut stuck = lab.strand(service("stuck-57", &[30057]))?;
    let cause = "kept by default/stuck-57, which is being deleted and waits for its finalizers (example.com/hold)";
    lab.on_node("explain 30057")?
        .expect(1, &[cause, "terminating since 20"])?;
    lab.on_node("wait 30057 --for free --timeout 200ms")?
        .expect(1, &["Timed out", cause])?;

    stuck["metadata"]["finalizers"] = json!([]);
    lab.api().apply_object(&stuck)?;
    lab.on_node("wait 30057 --for free")?
        .expect(0, &["can be allocated"])?;
    lab.api()
        .apply_object(&service("heir-57", &[30057]))
        .map(drop)
}

#[test]
fn a_leaked_port_is_named_with_its_last_owner_and_when_to_expect_it_back() -> Result<()> {
    let lab = Fixture::shared();
    lab.serve(&Service::new("lost-58", 30058))?;
    lab.leak("default", "lost-58")?;
    lab.on_node("wait 30058 --for removed")?.expect(0, &[])?;

    let expected = [
        "probably leaked",
        "released by default/lost-58",
        "should free it within ",
        "wait 30058 --for free",
        "nodeport reclaim 30058",
    ];
    lab.on_node("explain 30058")?.expect(1, &expected)?;
    let run = lab.on_node("explain 30058 -o json")?;
    assert_eq!(run.verdict(), "1: 30058 leaked");
    assert_eq!(
        lab.on_node("explain 30058")?
            .stdout
            .matches("probably leaked")
            .count(),
        1
    );
    Run::line(lab.nodeport()?, "explain 30058")?
        .expect(1, &["probably leaked", "6 to 9 minutes"])?;
    lab.on_node("wait 30058 --for free --timeout 0s")?
        .expect(1, &["probably leaked"])?;
    let services = lab
        .api()
        .call("GET", "/api/v1/namespaces/default/services", None)?;
    assert!(!services.to_string().contains("probe"));
    Ok(())
}

#[test]
fn a_refusal_by_a_quota_or_a_webhook_is_unknown() -> Result<()> {
    let lab = Fixture::shared();
    add_quota("full", "0")?;
    add_webhook("watched")?;
    for (namespace, cause) in [("full", "exceeded quota"), ("watched", "guard.example.com")] {
        eventually("it refuses", || {
            let run = lab.on_node(&format!("explain 30061 -n {namespace}"))?;
            run.expect(
                2,
                &[
                    "Allocator  unknown",
                    cause,
                    "Services   none",
                    "not forwarded",
                ],
            )
        })?;
        lab.on_node(&format!(
            "wait 30061 --for free --timeout 100ms -n {namespace}"
        ))?
        .expect(2, &["unknown", cause])?;
    }
    Ok(())
}

#[test]
fn missing_rights_are_unknown_and_never_a_leak() -> Result<()> {
    let lab = Fixture::shared();
    lab.add_namespace("crew")?;
    grant("deployer", "crew")?;
    lab.api().apply_object(&service("foreign-62", &[30062]))?;
    let deployer = |line| Run::line(lab.nodeport_as("deployer", "crew")?, line);
    eventually("the rights apply", || {
        deployer("explain 30062")?.expect(
            0,
            &["none in crew; unknown in other", "that could not be listed"],
        )
    })?;
    assert_eq!(
        deployer("explain 30062 -o json")?.json()["verdict"]["state"],
        "allocated"
    );
    deployer("explain 30061")?.expect(0, &["can be allocated", "hostPorts  unknown"])?;
    deployer("wait 30061 --for free")?.expect(0, &[])?;
    lab.api().apply_object(&service("crew/web", &[30042]))?;
    deployer("audit")?.expect(2, &["only in crew", "incomplete"])?;
    // In this range, 30042 is in the automatic band.
    deployer("audit --node-port-range 30026-30042")?
        .expect(2, &["Move it to the static band, 30026-30041."])?;

    let outsider = |line| Run::line(lab.nodeport_as("outsider", "crew")?, line);
    outsider("explain 30062")?.expect(
        2,
        &[
            "Services   unknown",
            "Allocator  unknown",
            "forbidden",
            "Sockets    none",
        ],
    )?;
    outsider("wait 30062 --for free --timeout 1h")?.expect(2, &["forbidden"])
}

#[test]
fn without_a_kubeconfig_the_nodes_own_views_still_answer() -> Result<()> {
    let lab = Fixture::shared();
    lab.serve(&Service::new("web-63", 30063))?;
    lab.on_node("explain 30063")?
        .expect(0, &["has no TCP/IPv4 backends"])?;
    lab.on_node_alone("explain 30063")?.expect(
        0,
        &[
            "Services   unknown",
            "--kubeconfig",
            "Drift      unknown",
            "is forwarded for Service default/web-63",
        ],
    )?;
    lab.on_node_alone("explain 30061")?.expect(
        2,
        &["not forwarded", "whether port 30061 is free is unknown"],
    )?;
    lab.on_node_alone("wait 30063 --for programmed")?
        .expect(0, &[])?;
    lab.on_node_alone("wait 30063 --for programmed --service web-63")?
        .expect(2, &["cannot learn the current UID"])?;
    lab.on_node_alone("wait 30061 --for free")?
        .expect(2, &["--kubeconfig"])
}

#[test]
fn a_port_beyond_an_assumed_range_is_still_probed() -> Result<()> {
    let lab = Fixture::shared();
    // Without the right to list pods, the range stays assumed.
    lab.kubectl(
        "create clusterrole guesser --verb=list,create --resource=services",
        "",
    )?;
    lab.kubectl(
        "create clusterrolebinding guesser --clusterrole=guesser --user=guesser",
        "",
    )?;
    let guesser = |line: &str| Run::line(lab.nodeport_as("guesser", "default")?, line);
    let port = LEAKED_BEYOND_DEFAULT_RANGE;
    eventually("the rights apply", || {
        guesser(&format!("explain {port}"))?.expect(1, &["(assumed", "probably leaked"])
    })?;
    guesser(&format!("wait {port} --for free --timeout 0s"))?.expect(1, &["probably leaked"])?;
    guesser("wait 8080 --for free")?.expect(0, &["not allocated, but may be out of range"])
}

#[test]
fn a_node_without_a_pod_is_healthy_under_the_local_policy() -> Result<()> {
    let lab = Fixture::shared();
    let elsewhere = &lab.network.nodes[1].pods;
    lab.api()
        .apply(&Service::new("web-37", 30037).pods(elsewhere).local_policy())?;
    lab.on_node("wait 30037 --for programmed --service web-37")?
        .expect(0, &[])?;
    let report = lab.on_node("explain 30037 -o json")?.json();
    let entry = &report["nodes"][0]["maps"]["known"]["entries"][0];
    assert_eq!(
        (&entry["nodePort"], &entry["backends"]),
        (&json!(30037), &json!([]))
    );
    assert_eq!(
        report["verdict"]["message"],
        "Port 30037 belongs to Service default/web-37 (TCP, UDP); nothing has arrived for it on node node-a."
    );
    Ok(())
}
