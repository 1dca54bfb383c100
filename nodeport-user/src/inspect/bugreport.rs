//! What a maintainer would ask for about a node. It never opens a kubeconfig, a token, the environment,
//! a process's command line or an IPsec key.

use std::{
    collections::BTreeMap,
    fmt::{Debug, Write},
    fs,
};

use anyhow::{Context, Result};
use nodeport_common::Settings;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use serde::Serialize;

use super::{listing, status::Status};
use crate::{
    config::{Common, invocation::VERSION},
    dataplane::{
        host_route::HostMaps,
        maps::Maps,
        outcomes::OutcomeMaps,
        pins::Pins,
        table::{Stored, Table},
    },
    host::{firewall, flows, netlink},
    report::directory::Directory,
};

/// Of each map, and of the flows.
const MOST_LINES: usize = 10_000;
const SETTINGS_OF_THE_HOST: [&str; 7] = [
    "net/ipv4/ip_forward",
    "net/ipv4/conf/all/rp_filter",
    "net/ipv4/ip_local_port_range",
    "net/ipv6/conf/all/forwarding",
    "net/bridge/bridge-nf-call-iptables",
    "net/netfilter/nf_conntrack_count",
    "net/netfilter/nf_conntrack_max",
];

/// Each file's text, by its name.
pub(crate) type Files = BTreeMap<String, String>;

/// What cannot be gathered is named in `errors.txt`, with the cause.
pub(crate) async fn gather(common: &Common) -> Files {
    let pins = Pins::new(&common.pin_dir);
    let snapshot = async { netlink::snapshot(&netlink::connect()?).await };
    let mut parts = vec![
        ("versions.txt", Ok(versions(&pins))),
        ("sysctls.txt", Ok(sysctls())),
        (
            "network.txt",
            snapshot
                .await
                .map(|host| format!("{:#?}\n{:#?}\n", host.devices, host.addresses)),
        ),
        ("routes.txt", dump(&Message::GetRoute(Default::default()))),
        (
            "routing-rules.txt",
            dump(&Message::GetRule(Default::default())),
        ),
        (
            "neighbours.txt",
            dump(&Message::GetNeighbour(Default::default())),
        ),
        (
            "firewall-rules.txt",
            firewall::Reader::default().read().map(|rules| rules.dump()),
        ),
    ];
    match Status::gather(common).await {
        Ok(status) => parts.extend([
            ("status.txt", Ok(format!("{status:#}"))),
            ("status.json", json(&status)),
        ]),
        Err(error) => parts.push(("status.txt", Err(error))),
    }
    match common.maps() {
        Ok(maps) => parts.extend(of_maps(common, &pins, &maps)),
        Err(error) => parts.push(("maps", Err(error))),
    }
    let (mut files, mut errors) = (Files::new(), String::new());
    for (name, part) in parts {
        match part {
            Ok(text) => drop(files.insert(name.to_owned(), text)),
            Err(error) => errors += &format!("{name}: {error:#}\n"),
        }
    }
    files.extend((!errors.is_empty()).then(|| ("errors.txt".to_owned(), errors)));
    files
}

fn of_maps(common: &Common, pins: &Pins, maps: &Maps) -> Vec<(&'static str, Result<String>)> {
    let listed = listing::read(common, maps, &Directory::ask(&common.run_dir), None);
    // With the secret, a pod could make its packets look translated.
    let settings = (maps.settings.value()).map(|settings| Settings {
        stamp_secret: 0,
        ..settings
    });
    let (host, outcomes) = (|| HostMaps::open(pins), || OutcomeMaps::open(pins));
    vec![
        ("list.json", listed.and_then(|ports| json(&ports))),
        ("flows.jsonl", some_flows(pins, maps)),
        (
            "maps/settings.txt",
            settings.map(|settings| format!("{settings:#?}\n")),
        ),
        (
            "maps/guards.txt",
            maps.frontend_maps().and_then(|maps| entries(&maps.guards)),
        ),
        (
            "maps/frontend_affinity.txt",
            maps.frontend_maps()
                .and_then(|maps| entries(&maps.frontend_affinity)),
        ),
        ("maps/network.txt", entries(&maps.network)),
        ("maps/interfaces.txt", entries(&maps.interfaces)),
        ("maps/addresses.txt", entries(&maps.addresses)),
        (
            "maps/port_ids.txt",
            host().and_then(|maps| entries(&maps.port_ids)),
        ),
        (
            "maps/outcomes.txt",
            outcomes().and_then(|maps| entries(&maps.outcomes)),
        ),
        (
            "maps/retries.txt",
            outcomes().and_then(|maps| entries(&maps.retries)),
        ),
        (
            "maps/suspects.txt",
            outcomes().and_then(|maps| entries(&maps.suspects)),
        ),
    ]
}

fn versions(pins: &Pins) -> String {
    let read = |path| fs::read_to_string(path).unwrap_or_else(|error| format!("{path}: {error}\n"));
    let (kernel, architecture) = (read("/proc/version"), std::env::consts::ARCH);
    format!(
        "nodeport {VERSION} for {architecture}\npin layout {:?}\n{kernel}",
        pins.layout().ok().flatten()
    )
}

fn sysctls() -> String {
    let line = |name| {
        let value = fs::read_to_string(format!("/proc/sys/{name}"));
        format!(
            "{name} = {}\n",
            value.unwrap_or_else(|error| error.to_string()).trim()
        )
    };
    SETTINGS_OF_THE_HOST.map(line).concat()
}

fn dump(question: &Message) -> Result<String> {
    let lines = netlink::dump(question, |answer| Some(format!("{answer:?}\n")));
    Ok(lines.context("the kernel did not list them")?.concat())
}

fn json(report: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(report)? + "\n")
}

fn entries<K: Stored + Debug, V: Stored + Debug>(table: &Table<K, V>) -> Result<String> {
    let (mut text, mut left) = (String::new(), 0..MOST_LINES);
    table.try_for_each(|key, value| {
        Ok(left
            .next()
            .map_or(Ok(()), |_| writeln!(text, "{key:?}: {value:?}"))?)
    })?;
    Ok(text)
}

fn some_flows(pins: &Pins, maps: &Maps) -> Result<String> {
    let (mut text, mut left) = (String::new(), 0..MOST_LINES);
    flows::for_each(pins, maps, None, &mut |flow| match left.next() {
        Some(_) => Ok(writeln!(text, "{}", serde_json::to_string(&flow)?)?),
        None => Ok(()),
    })?;
    Ok(text)
}
