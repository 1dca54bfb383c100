//! `healthCheckNodePort`.

use std::{
    io::{Read, Write},
    net::{Ipv6Addr, TcpListener},
};

use anyhow::{Context, Result};
use nodeport_lab::{Host, Mode, Protocol, Service, cases, eventually};
use serde_json::{Value, json};

use crate::harness::{Case, Dataplane, over_tcp};

cases!([tc, xdp, #[ignore = "cargo xtask test --long"] iptables, nftables] by over_tcp:
    the_health_check_counts_ready_local_endpoints,
);
cases!([tc, xdp]: a_health_check_port_that_is_held_is_retried);

#[derive(Debug, PartialEq)]
struct Health {
    status: u16,
    weight: usize,
    body: Value,
}

fn balanced(case: &Case, health_port: u16) -> Service {
    let service = case.service().local_policy().spec("type", "LoadBalancer");
    service.spec("healthCheckNodePort", health_port)
}

fn probe(case: &Case, node: &Host, port: u16, path: &str) -> Result<Health> {
    let connection = case.route_to(node).port(port).dial().connect()?;
    let mut socket = connection.socket();
    socket.write_all(
        format!("GET {path} HTTP/1.1\r\nHost: node\r\nConnection: close\r\n\r\n").as_bytes(),
    )?;
    let mut reply = String::new();
    socket.read_to_string(&mut reply)?;
    let parse = || {
        let (head, body) = reply.split_once("\r\n\r\n")?;
        let head = head.to_lowercase();
        let weight = |line: &str| {
            line.strip_prefix("x-load-balancing-endpoint-weight: ")?
                .parse()
                .ok()
        };
        Some(Health {
            status: head.split(' ').nth(1)?.parse().ok()?,
            weight: head.lines().find_map(weight)?,
            body: serde_json::from_str(body).ok()?,
        })
    };
    parse().with_context(|| format!("an odd reply: {reply}"))
}

fn wait_for_count(case: &Case, node: &Host, port: u16, endpoints: usize) -> Result<()> {
    let wanted = Health {
        status: if endpoints == 0 { 503 } else { 200 },
        weight: endpoints,
        body: json!({
            "service": {"namespace": "default", "name": case.service().name},
            "localEndpoints": endpoints,
            "serviceProxyHealthy": true,
        }),
    };
    eventually("the health check is right", || {
        for path in ["/healthz", "/any/path?at=all"] {
            ensure_eq!(probe(case, node, port, path)?, wanted);
        }
        Ok(())
    })
}

fn the_health_check_counts_ready_local_endpoints(case: &Case) -> Result<()> {
    let port = case.lab.fresh_node_port();
    let ([first, second], [remote, _]) = (case.local, case.remote);
    let service = balanced(case, port).pods(case.local);
    case.apply(&service)?;
    wait_for_count(case, case.node, port, 2)?;
    wait_for_count(case, case.other_node, port, 0)?;

    let leaving = [
        first.endpoint().terminating(),
        second.endpoint().unready(),
        remote.endpoint(),
    ];
    case.apply(&service.clone().endpoints(leaving))?;
    wait_for_count(case, case.node, port, 0)?;
    wait_for_count(case, case.other_node, port, 1)?;

    case.delete(&service)?;
    case.route().port(port).wait_for_refusal()
}

fn a_health_check_port_that_is_held_is_retried(mode: Mode) {
    Dataplane::Ours(mode).in_shared_lab(|lab| {
        Case::run_all(lab, &[Protocol::Tcp], |case| {
            let (port, pod) = (lab.fresh_node_port(), case.local[0]);
            // kube-proxy binds the wildcard address too.
            let hold = || Ok(TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))?);
            let holder = case.node.namespace.enter(hold)?;
            case.apply(&balanced(case, port).pods([pod]))?;
            case.route().reaches(&[pod])?;

            let caller = case.route().port(port).dial().connect()?;
            holder.set_nonblocking(true)?;
            let (_, peer) = eventually("the holder is called", || Ok(holder.accept()?))?;
            ensure_eq!(peer.port(), caller.local_address()?.port());

            drop(holder);
            wait_for_count(case, case.node, port, 1)
        })
    });
}
