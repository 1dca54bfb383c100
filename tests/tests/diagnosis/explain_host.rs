//! `explain`: the processes and pods that hold a port.

use std::{
    io::Read,
    net::{TcpListener, TcpStream},
    process,
};

use anyhow::Result;
use nodeport_lab::{Cluster, Dial, Protocol, Run, Service, eventually, fresh_source_port};
use serde_json::json;

use crate::fixture::{Fixture, service};

pub fn listen(address: &str) -> Result<TcpListener> {
    let namespace = &Fixture::shared().node().namespace;
    namespace.enter(|| Ok(TcpListener::bind(address)?))
}

#[test]
fn a_listener_on_any_port_is_named_and_told_from_its_leftovers() -> Result<()> {
    let lab = Fixture::shared();
    let listener = listen("127.0.0.1:9099")?;
    // Another test's child shares this process's sockets between its fork and its exec.
    let report = eventually("only this process has the socket", || {
        let report = lab.on_node("explain 9099 -o json")?.json();
        anyhow::ensure!(
            report["nodes"][0]["sockets"]["known"]["listeners"][0]["pid"] == process::id(),
            "{report}"
        );
        Ok(report)
    })?;
    assert_eq!(report["verdict"]["state"], "host");
    lab.on_node("explain 9099")?.expect(
        0,
        &[
            "TCP 127.0.0.1:9099 listening: ",
            "is held by ",
            "outside the node port range",
        ],
    )?;

    // The kernel's own choice could be the port that the fixture has leaked.
    let dial = Dial::new(
        &lab.node().namespace,
        Protocol::Tcp,
        "127.0.0.1:9099".parse()?,
    );
    let dial = dial.source_port(fresh_source_port());
    let mut client = TcpStream::from(dial.connect()?.socket().try_clone()?);
    let source_port = client.local_addr()?.port();
    let report = lab
        .on_node(&format!("explain {source_port} -o json"))?
        .json();
    let message = report["verdict"]["message"].as_str().unwrap_or_default();
    assert_eq!(report["verdict"]["state"], "host");
    assert!(
        message.contains("of a TCP connection") && message.contains("(pid "),
        "{message}"
    );

    // The end that closes first is left in TIME_WAIT.
    drop(listener.accept()?);
    assert_eq!(client.read(&mut [0])?, 0);
    drop((client, listener));
    eventually("only the leftover remains", || {
        lab.on_node("explain 9099")?.expect(
            0,
            &[
                "1 leftover in TIME_WAIT",
                "Port 9099 is unused",
                "SO_REUSEADDR",
            ],
        )
    })
}

#[test]
fn a_listener_in_the_range_is_a_risk_and_then_a_collision() -> Result<()> {
    let lab = Fixture::shared();
    let _listener = listen("0.0.0.0:30064")?;
    lab.on_node("explain 30064")?
        .expect(1, &["[listener]", "Kubernetes may give this port"])?;

    lab.serve(&Service::new("web-64", 30064))?;
    let run = lab.on_node("explain 30064")?;
    run.expect(
        1,
        &[
            "at 0.0.0.0:30064; default/web-64 keeps the port",
            "Move the listener",
        ],
    )
}

#[test]
fn a_pod_that_declares_a_host_port_is_named_until_it_finishes() -> Result<()> {
    let lab = Fixture::shared();
    let ports = json!({"ports": [{"containerPort": 80, "hostPort": 30065}]});
    let mut pod = lab.add_pod("edge/ingress", json!({"nodeName": "elsewhere"}), ports)?;
    lab.on_node("explain 30065")?.expect(
        1,
        &[
            "pod edge/ingress (TCP), on node elsewhere",
            "inside the node port range",
        ],
    )?;

    lab.api().apply_object(&service("web-65", &[30065]))?;
    lab.on_node("explain 30065")?.expect(
        1,
        &["hostPort of pod edge/ingress, and a node port of default/web-65"],
    )?;

    pod["status"]["phase"] = "Succeeded".into();
    lab.api().call(
        "PUT",
        "/api/v1/namespaces/edge/pods/ingress/status",
        Some(&pod),
    )?;
    lab.on_node("explain 30065")?
        .expect(0, &["hostPorts  none"])
}

#[test]
fn a_host_network_pod_is_shown_what_took_its_port() -> Result<()> {
    let lab = Fixture::shared();
    let spec = json!({"nodeName": lab.node().name(), "hostNetwork": true});
    lab.add_pod(
        "metrics/exporter",
        spec,
        json!({"ports": [{"containerPort": 9100}]}),
    )?;
    lab.on_node("explain 9100")?
        .expect(0, &["Port 9100 is a hostPort of pod metrics/exporter"])?;

    let _listener = listen("127.0.0.1:9100")?;
    lab.on_node("explain 9100")?.expect(
        1,
        &[
            "hostPort of pod metrics/exporter, but ",
            "has it on that node",
        ],
    )
}

#[test]
fn a_services_own_host_network_pod_may_use_its_node_port() -> Result<()> {
    let lab = Fixture::shared();
    let ports = json!({"ports": [{"containerPort": 30068}]});
    lab.add_pod("gateway/proxy", json!({"hostNetwork": true}), ports)?;
    let mut own = service("gateway/proxy", &[30068]);
    own["spec"]["selector"] = json!({"app": "proxy"});
    lab.api().apply_object(&own)?;
    Run::line(lab.nodeport()?, "explain 30068")?
        .expect(1, &["and a node port of gateway/proxy"])?;
    lab.kubectl("-n gateway label pod proxy app=proxy", "")?;
    Run::line(lab.nodeport()?, "explain 30068")?.expect(0, &["belongs to Service gateway/proxy"])
}

#[test]
fn names_cannot_steer_the_terminal() -> Result<()> {
    let lab = Fixture::shared();
    // A node's name reaches the output unchecked, as a process's does.
    for format in ["table", "json"] {
        let mut nodeport = lab.nodeport()?;
        nodeport.env("NODEPORT_NODE_NAME", "a\u{1b}[2J\u{9b}b");
        let run = Run::line(nodeport, &format!("explain 2379 -o {format}"))?;
        run.expect(0, &["is held by etcd (pid ", "[2J"])?;
        assert!(!run.stdout.contains(['\u{1b}', '\u{9b}']), "{run:?}");
    }
    Ok(())
}

#[test]
fn without_nodeport_on_the_host_listeners_are_named_but_no_port_is_free() -> Result<()> {
    let lab = Fixture::shared();
    let explain = |port: u16| Run::line(lab.nodeport()?, &format!("explain {port}"));
    explain(9098)?.expect(2, &["Maps       unknown", "is free is unknown"])?;

    let bind = |address: &str| lab.host.enter(|| Ok(TcpListener::bind(address)?));
    lab.api().apply_object(&service("web-38", &[30038]))?;
    let _loopback = bind("127.0.0.1:30038")?;
    explain(30038)?.expect(0, &["127.0.0.1:30038 listening", "belongs to Service"])?;
    let _outward = bind("192.0.2.10:30038")?;
    explain(30038)?.expect(1, &["at 192.0.2.10:30038, and is a node port"])
}
