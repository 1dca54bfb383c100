//! An explanation as labelled lines.

use std::{fmt, time::Duration};

use super::{Explanation, verdict::Verdict};
use crate::{
    cluster::allocation::{HostPort, Origin, Owner, Probe},
    inspect::{
        failure::evidence::Evidence,
        survey::{
            listeners::SocketsView,
            node::{Entry, MapsView},
            nodes::NodeReport,
        },
        view::View,
    },
    report::finding::Finding,
    text::{age, counted, printable, size, some_of},
};

const LABEL_WIDTH: usize = 11;
const BACKENDS_SHOWN: usize = 4;

impl fmt::Display for Explanation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        section(f, "Port", &[self.position()])?;
        view(
            f,
            "Services",
            self.services.map(|owners| self.services(owners)),
        )?;
        section(f, "Allocator", &[self.allocator()])?;
        view(
            f,
            "hostPorts",
            self.host_ports
                .map(|all| all.iter().copied().map(host_port).collect()),
        )?;
        conclusion(f, self.nodes, &self.findings, &self.verdict)
    }
}

/// What each node shows, and what comes of it.
pub(super) fn conclusion(
    f: &mut fmt::Formatter<'_>,
    nodes: &[NodeReport],
    findings: &[Finding],
    verdict: &Verdict,
) -> fmt::Result {
    for node in nodes {
        writeln!(f, "\nOn {}", printable(&node.place()))?;
        view(f, "Maps", node.view.maps.map(maps))?;
        if node
            .view
            .traffic
            .known()
            .map_or(!node.view.entries().is_empty(), |traffic| {
                traffic.ports.iter().any(|port| port.is_served)
            })
        {
            view(f, "Flows", node.view.traffic.map(flows))?;
        }
        view(f, "Sockets", node.view.sockets.map(sockets))?;
        if let (View::Known(_), View::Unknown(reason)) = (&node.view.maps, &node.view.agent) {
            section(f, "Agent", std::slice::from_ref(reason))?;
        }
        if let (View::Known(_), View::Unknown(reason)) = (&node.view.maps, &node.drift) {
            section(f, "Drift", &[format!("unknown: {reason}")])?;
        }
    }
    writeln!(f)?;
    for (index, finding) in findings.iter().enumerate() {
        if verdict.repeated_finding != Some(index) {
            writeln!(f, "{finding}")?;
        }
    }
    section(
        f,
        "Verdict",
        std::slice::from_ref(verdict.headline.as_ref().unwrap_or(&verdict.message)),
    )?;
    if let Some(failure) = &verdict.failure {
        section(f, "Seen", &failure.seen)?;
        section(f, "Inferred", std::slice::from_ref(&failure.cause))?;
    }
    section(f, "Next", std::slice::from_ref(&verdict.next))
}

fn view(f: &mut fmt::Formatter<'_>, label: &str, lines: View<Vec<String>>) -> fmt::Result {
    match lines {
        View::Known(lines) if lines.is_empty() => section(f, label, &["none".to_owned()]),
        View::Known(lines) => section(f, label, &lines),
        View::Unknown(reason) => section(f, label, &[format!("unknown: {reason}")]),
    }
}

pub(super) fn section(
    f: &mut fmt::Formatter<'_>,
    mut label: &str,
    lines: &[String],
) -> fmt::Result {
    lines.iter().try_for_each(|line| {
        writeln!(
            f,
            "{:LABEL_WIDTH$}{}",
            std::mem::take(&mut label),
            printable(line)
        )
    })
}

impl Explanation<'_> {
    fn position(&self) -> String {
        let range = self.range.range;
        let position = if range
            .static_band()
            .is_some_and(|band| band.contains(self.port))
        {
            "in the static band of"
        } else if range.contains(self.port) {
            "in the automatic band of"
        } else {
            "outside"
        };
        format!(
            "{}, {position} the node port range {}",
            self.port, self.range
        )
    }

    fn services(&self, owners: &[Owner]) -> Vec<String> {
        let describe = |owner: &Owner| {
            let origin = match owner.origin {
                Origin::HardCoded => ", hard-coded",
                Origin::Allocated => ", chosen by Kubernetes",
                Origin::Unknown => "",
            };
            let since = owner.terminating_since.as_ref();
            let deletion = since
                .map(|time| format!(", terminating since {}", time.0))
                .unwrap_or_default();
            format!(
                "{} ({}){origin}{deletion}, UID {}",
                owner.service,
                owner.usage(),
                owner.uid
            )
        };
        let elsewhere = self.services_only_in.as_ref().filter(|_| owners.is_empty());
        let elsewhere = elsewhere.map(|name| {
            format!("none in {name}; unknown in other namespaces, where you may not list them")
        });
        owners.iter().map(describe).chain(elsewhere).collect()
    }

    fn allocator(&self) -> String {
        let has_owner = self
            .services
            .known()
            .is_some_and(|owners| !owners.is_empty());
        match self.allocator {
            None => "does not hand out this port".to_owned(),
            Some(Probe::Taken) => "allocated".to_owned(),
            Some(Probe::Free) if has_owner && self.range.range.contains(self.port) => {
                "this API server lags: it has not yet seen the allocation".to_owned()
            }
            Some(Probe::Free) => "not allocated".to_owned(),
            Some(Probe::Refused(reason) | Probe::Unanswered(reason)) => {
                format!("unknown: {reason}")
            }
        }
    }
}

fn host_port(declared: &HostPort) -> String {
    let address = declared
        .host_ip
        .as_ref()
        .map(|ip| format!(" at {ip}"))
        .unwrap_or_default();
    let network = if declared.host_network {
        ", host network"
    } else {
        ""
    };
    let place = declared
        .node
        .as_ref()
        .map_or("not scheduled".to_owned(), |node| format!("on node {node}"));
    format!(
        "pod {} ({}{address}{network}), {place}",
        declared.pod, declared.protocol
    )
}

fn maps(maps: &MapsView) -> Vec<String> {
    let mut lines: Vec<_> = maps
        .entries
        .iter()
        .chain(&maps.at_addresses)
        .flat_map(entry)
        .collect();
    if lines.is_empty() {
        lines.push("not forwarded".to_owned());
    }
    lines.extend(maps.releases.iter().map(|release| {
        let verb = if release.was_deleted {
            "released"
        } else {
            "left to the host"
        };
        let when = age(Duration::from_secs(release.seconds_ago));
        let time = humantime::format_rfc3339_seconds(
            std::time::UNIX_EPOCH + Duration::from_secs(release.unix_time.into()),
        );
        format!(
            "{verb} by {} {when} ago ({time}), UID {}",
            release.service, release.uid
        )
    }));
    if let Some(flows) = maps.flows.as_ref().filter(|flows| flows.open > 0) {
        lines.push(format!(
            "{} open, {} of them draining",
            counted(flows.open, "flow"),
            flows.draining
        ));
    }
    if maps.bypass {
        lines.push("bypass is on: new flows are left to the host".to_owned());
    }
    lines
}

fn entry(entry: &Entry) -> [String; 2] {
    let place = entry
        .address
        .map(|address| format!(" at {address}"))
        .unwrap_or_default();
    let backends = match entry.backends.is_empty() {
        true => "no backends".to_owned(),
        false => some_of(&entry.backends, BACKENDS_SHOWN),
    };
    [
        format!(
            "{}{place} for {} -> {backends}",
            entry.label(),
            entry.service
        ),
        format!(
            "  policy {}; so far {}, {}, {}",
            entry.external_traffic_policy,
            counted(entry.flows as usize, "flow"),
            counted(entry.packets as usize, "packet"),
            size(entry.bytes),
        ),
    ]
}

/// Each backend that has had a flow, those in trouble first.
fn flows(evidence: &Evidence) -> Vec<String> {
    let mut lines = Vec::new();
    for port in &evidence.ports {
        let backends = port.health.backend_outcomes.iter();
        let mut used: Vec<_> = backends
            .filter(|backend| backend.outcomes.opened > 0)
            .collect();
        used.sort_by_key(|backend| backend.trouble.is_none() && !backend.passed_over);
        for backend in used.iter().take(BACKENDS_SHOWN) {
            let [name, outcomes] = backend.lines();
            lines.extend([format!("{} -> {name}", port.label), outcomes]);
        }
        if used.len() > BACKENDS_SHOWN {
            lines.push(format!(
                "and {} more, which `list --port` shows",
                used.len() - BACKENDS_SHOWN
            ));
        }
        lines.extend(port.health.turned_away.iter().map(|turned| {
            let packets = counted(turned.packets as usize, "first packet");
            format!("{}: {packets} turned away as {}", port.label, turned.reason)
        }));
    }
    lines
}

fn sockets(sockets: &SocketsView) -> Vec<String> {
    let listeners = sockets.listeners.iter();
    let mut lines: Vec<_> = listeners
        .map(|listener| {
            format!(
                "{} {} {}: {}",
                listener.protocol, listener.address, listener.state, listener.holder
            )
        })
        .collect();
    if sockets.connections > 0 {
        lines.push(format!(
            "{} with this local port",
            counted(sockets.connections, "connection")
        ));
    }
    if sockets.time_wait > 0 {
        lines.push(format!(
            "{} in TIME_WAIT, held by no process",
            counted(sockets.time_wait, "leftover")
        ));
    }
    lines
}
