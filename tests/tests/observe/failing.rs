//! Ports whose backends fail, with the real faults, on each route.

use std::thread;

use anyhow::{Result, ensure};
use nodeport_lab::{blockage::Blockage, *};
use serde_json::json;

use crate::support::*;

cases!([tc, xdp, stack]: outcomes_are_counted_and_faults_are_named);
cases!([tc, stack]: the_hosts_own_faults_are_named);

/// A Service of one pod, on a target port of its own where nothing listens yet.
fn publish(rig: &Rig, pod: &Pod) -> Result<Service> {
    let port = rig.fresh_node_port();
    let service = Service::new(&format!("s{port}"), port)
        .target_port(port - 21_000)
        .pods([pod]);
    rig.publish(&service)?;
    eventually("the host route knows the port", || {
        ensure!(
            rig.agent
                .dump("port_ids")?
                .iter()
                .any(|id| id["key"] == service.target_port)
        );
        Ok(())
    })?;
    Ok(service)
}

fn outcomes_are_counted_and_faults_are_named(setup: Setup) -> Result<()> {
    let rig = setup.start()?;
    let callers: [&Host; 2] = [&rig.client, rig.node()];
    let cases = [
        (0, rig.local_pod(), Family::V4),
        (0, rig.remote_pod(), Family::V6),
        (1, rig.remote_pod(), Family::V4),
    ];
    thread::scope(|scope| {
        let rig = &rig;
        let running = cases.map(|(caller, pod, family)| {
            scope.spawn(move || a_ports_life(rig, callers[caller], pod, family))
        });
        running
            .into_iter()
            .try_for_each(|case| case.join().expect("no panic"))
    })?;
    rig.wait_for_findings(&[]).map(drop)
}

fn a_ports_life(rig: &Rig, caller: &Host, pod: &Pod, family: Family) -> Result<()> {
    let service = publish(rig, pod)?;
    let (port, backend) = (
        service.node_port,
        pod.addresses.socket(family, service.target_port),
    );
    let dial = |protocol| {
        Dial::new(
            &caller.namespace,
            protocol,
            rig.node().addresses.socket(family, port),
        )
    };
    let named = format!("{backend} ({} on {})", pod.name(), pod.node_name);
    let flows_in = |state| {
        Ok::<_, anyhow::Error>(
            rig.ask(&format!("flows --port {port} --state {state} -o json"))?
                .json(),
        )
    };
    let idle = verdict(rig, port, "held")?;
    assert_has(&idle["message"], &["nothing has arrived"]);
    assert_has(&idle["next"], &["before the node"]);

    for protocol in Protocol::ALL {
        assert_eq!(dial(protocol).ask()?, Outcome::Refused);
    }
    let closed = verdict(rig, port, "failing")?;
    assert_has(&closed["message"], &[&named, "targetPort"]);
    assert_has(&closed["seen"], &[&named, "refused 1 flow"]);
    assert_has(&closed["cause"], &["nothing listens", "targetPort"]);
    assert_eq!(
        column(&flows_in("refused")?, "backend"),
        [backend.to_string(), backend.to_string()]
    );
    assert_has(
        json!(rig.agent.findings("failing")?),
        &[&service.name, &named],
    );

    let _server = pod.serve(service.target_port)?;
    for protocol in Protocol::ALL {
        let mut connection = dial(protocol).source_port(fresh_source_port()).connect()?;
        (0..20).try_for_each(|_| connection.ask()?.answer().map(drop))?;
    }
    assert_has(
        &verdict(rig, port, "held")?["message"],
        &["its last client came"],
    );

    let black_hole = Blockage::black_hole(pod, service.target_port)?;
    assert_eq!(dial(Protocol::Tcp).briefly().ask()?, Outcome::TimedOut);
    let silent = verdict(rig, port, "failing")?;
    assert_has(&silent["seen"], &[&named, "went out", "no answer"]);
    assert_has(&silent["cause"], &["the pod, a NetworkPolicy"]);
    assert_eq!(column(&flows_in("unanswered")?, "protocol"), ["TCP"]);
    drop(black_hole);
    dial(Protocol::Tcp).ask()?.answer()?;
    verdict(rig, port, "held")?;

    let labels = format!(
        r#"{{service_namespace="default",service_name="{}",node_port="{port}",protocol="TCP",family={}}}"#,
        service.name,
        json!(family)
    );
    for (outcome, count) in [("answered", 2.0), ("refused", 1.0), ("unanswered", 1.0)] {
        rig.wait_for_metric(&format!("flows_{outcome}_total{labels}"), |value| {
            value == count
        })?;
    }
    rig.wait_for_metric(&format!("first_answer_seconds_total{labels}"), |sum| {
        0.0 < sum && sum < 20.0
    })?;
    for (protocol, wanted) in [(Protocol::Tcp, [4, 2, 1, 1]), (Protocol::Udp, [2, 1, 1, 0])] {
        let row = rig.listed(port, protocol, family)?;
        for counts in [&row["outcomes"], &row["backendOutcomes"][0]] {
            let found =
                ["opened", "answered", "refused", "unanswered"].map(|name| counts[name].clone());
            assert_eq!(json!(found), json!(wanted), "{row}");
            assert!(counts["firstAnswerMicros"].as_u64() > Some(0), "{row}");
        }
    }
    let dumped = rig.agent.dump("outcomes")?;
    let own = dumped.iter().filter(|entry| {
        entry["key"]["dialled_port"] == port && entry["key"]["port"] == backend.port()
    });
    assert_eq!(
        own.filter_map(|entry| entry["value"]["flows"]["opened"].as_u64())
            .sum::<u64>(),
        6
    );
    Ok(())
}

fn the_hosts_own_faults_are_named(setup: Setup) -> Result<()> {
    let rig = setup.start()?;
    let (node, pod) = (&rig.node().namespace, rig.remote_pod());
    let service = publish(&rig, pod)?;
    let _server = pod.serve(service.target_port)?;
    let (port, address) = (service.node_port, pod.addresses.v4);
    let dial = rig.dial(Protocol::Tcp, port).briefly();
    let fails_for = |seen: &str, cause: &[&str]| -> Result<()> {
        eventually("a client fails", || {
            ensure!(!matches!(dial.ask(), Ok(Outcome::Answered(_))));
            Ok(())
        })?;
        let failing = verdict(&rig, port, "failing")?;
        assert_has(&failing["seen"], &[seen, &address.to_string()]);
        assert_has(&failing["cause"], cause);
        Ok(())
    };
    let recovers = || {
        eventually("a client is answered", || dial.ask()?.answer())?;
        verdict(&rig, port, "held").map(drop)
    };

    node.ip(&format!("route add blackhole {address}"))?;
    fails_for("no route", &["no route"])?;
    node.ip(&format!("route replace {address} via 192.0.2.99"))?;
    fails_for("192.0.2.99 is unresolved", &["does not answer ARP"])?;
    node.ip(&format!("route delete {address}"))?;
    recovers()?;

    for (deed, seen, cause) in [
        ("drop", "never got past netfilter", "drops"),
        ("reject with tcp reset", "itself refused", "rejects"),
    ] {
        let rule = Blockage::new(
            node,
            "forward",
            &format!("tcp dport {} {deed}", service.target_port),
        )?;
        rig.agent.wait_for_route("host")?;
        eventually("the agent has read the rule", || {
            ensure!(setup.is_strict || rig.agent.status()?.to_string().contains("blockage"));
            Ok(())
        })?;
        fails_for(seen, &["a firewall rule of this host", cause])?;
        if !setup.is_strict {
            assert_has(&verdict(&rig, port, "failing")?["cause"], &["blockage"]);
        }
        drop(rule);
        recovers()?;
    }
    Ok(())
}

#[test]
fn a_full_table_is_named() -> Result<()> {
    let rig = running(&["--max-flows", "4"])?;
    let port = rig.serve([rig.remote_pod()])?;
    let dial = rig.dial(Protocol::Tcp, port);
    let open = || {
        let mut connection = dial.connect()?;
        connection.ask()?.answer().map(|_| connection)
    };
    let held: Vec<_> = (0..20).map_while(|_| open().ok()).collect();
    assert!(held.len() < 20);
    let failing = verdict(&rig, port, "failing")?;
    assert_has(
        &failing["message"],
        &["table_full", "flow table", rig.remote_pod().name()],
    );
    assert_has(&failing["next"], &["--max-flows"]);
    drop(held);
    eventually("there is room again", || dial.ask()?.answer())?;
    verdict(&rig, port, "held").map(drop)
}

/// Both happen within one tick of the programs' clock, in most rounds.
#[test]
fn a_flow_just_after_a_refusal_ends_the_shortage() -> Result<()> {
    let rig = running(&["--max-flows", "4"])?;
    let port = rig.fresh_node_port();
    let service = Service::new("crowded", port).pods([rig.remote_pod()]);
    rig.publish(&service)?;
    let dial = rig.dial(Protocol::Tcp, port);
    let open = || {
        let mut connection = dial.connect()?;
        connection.ask()?.answer().map(|_| connection)
    };
    let is_latest = || -> Result<_> {
        let listed = rig.ask(&format!("list --port {port} -o json"))?.json();
        Ok(listed[0]["turnedAway"][0]["isLatest"].as_bool())
    };
    for _ in 0..5 {
        let held: Vec<_> = (0..20).map_while(|_| open().ok()).collect();
        assert_eq!(is_latest()?, Some(true));
        assert!(open().is_err());
        drop(held);
        eventually("there is room again", || dial.ask()?.answer())?;
        assert_eq!(is_latest()?, Some(false));
    }
    rig.cluster().delete(&service)?;
    eventually("the slot's next owner would start afresh", || {
        anyhow::ensure!(rig.agent.dump("rejections")?.is_empty());
        Ok(())
    })
}
