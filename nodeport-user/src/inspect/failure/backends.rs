//! Failures of flows that did get a backend.

use std::collections::BTreeMap;

use super::{
    Failure, MORE_PORTS, Nature,
    evidence::{HostEvidence, PortEvidence},
    for_kubectl,
};
use crate::{
    host::path::Path,
    report::health::{BackendHealth, Trouble},
    text::{counted, some_of},
};

const NAMED: usize = 4;

/// The more specific ones first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    NoRoute,
    NoNeighbour(std::net::IpAddr),
    DroppedHere,
    RejectedHere,
    Closed,
    Rejected,
    Unreachable,
    Dropped,
}

pub(super) fn failure(port: &PortEvidence, host: &HostEvidence) -> Option<Failure> {
    let backends = &port.health.backend_outcomes;
    let has_healthy = backends.iter().any(|backend| backend.trouble.is_none());
    let is_covered = |backend: &BackendHealth| {
        let is_avoided = backend.passed_over
            || (backend.trouble == Some(Trouble::Silent) && port.moves_connections);
        has_healthy && backend.is_stood_in_for && is_avoided
    };
    let mut faults = BTreeMap::<_, Vec<_>>::new();
    for backend in backends.iter().filter(|backend| !is_covered(backend)) {
        if let Some(fault) = fault_of(port, backend) {
            faults.entry(fault).or_default().push(backend);
        }
    }
    let seen = (faults.iter()).map(|(&fault, backends)| observation(fault, backends));
    let mut seen: Vec<_> = seen.collect();
    let (&fault, culprits) = faults.first_key_value()?;
    if fault == Fault::DroppedHere
        && let Some(shortage) = port.conntrack_shortage.as_ref()
    {
        seen.push(shortage.clone());
        let next =
            format!("Raise net.netfilter.nf_conntrack_max if that is full; if not, {MORE_PORTS}.");
        return Some(Failure {
            nature: Nature::Shortage,
            ..Failure::new(
                seen,
                "conntrack has run out of room or of source ports",
                next,
            )
        });
    }
    let (cause, next) = inference(fault, port, host, culprits);
    Some(Failure::new(seen, cause, next))
}

fn fault_of(port: &PortEvidence, backend: &BackendHealth) -> Option<Fault> {
    let (trouble, probe) = (backend.trouble?, port.probe_of(backend.socket()));
    Some(match (trouble, probe.map(|probe| &probe.path)) {
        (_, Some(Path::NoRoute)) => Fault::NoRoute,
        (_, Some(&Path::NoNeighbour(hop))) => Fault::NoNeighbour(hop),
        (Trouble::Refused, _) | (Trouble::RefusedHere, Some(Path::Own)) => Fault::Closed,
        (Trouble::RefusedHere, _) => Fault::RejectedHere,
        (Trouble::Prohibited, _) => Fault::Rejected,
        (Trouble::Unreachable, _) => Fault::Unreachable,
        (Trouble::Silent, _) if probe.is_some_and(|probe| probe.was_dropped_here) => {
            Fault::DroppedHere
        }
        (Trouble::Silent, _) => Fault::Dropped,
    })
}

fn observation(fault: Fault, backends: &[&BackendHealth]) -> String {
    let names = some_of(backends.iter().map(|backend| backend.name()), NAMED);
    let flows = |count: fn(&BackendHealth) -> u64| {
        let total: u64 = backends.iter().map(|&backend| count(backend)).sum();
        // The first may not count as unanswered yet.
        counted(total.max(1) as usize, "flow")
    };
    let (refused, unanswered) = (
        flows(|backend| backend.outcomes.refused),
        flows(|backend| backend.outcomes.unanswered),
    );
    match fault {
        Fault::NoRoute => format!("the kernel has no route to {names}"),
        Fault::NoNeighbour(hop) => {
            format!("the neighbour {hop} is unresolved, on the way to {names}")
        }
        Fault::DroppedHere => format!(
            "{unanswered} to {names} got no answer, and the last never got past netfilter here"
        ),
        Fault::RejectedHere => format!("this node itself refused {refused} to {names}"),
        Fault::Closed => format!("{names} refused {refused}"),
        Fault::Rejected => format!("{refused} to {names} got an ICMP prohibition"),
        Fault::Unreachable => format!("{refused} to {names} got an ICMP unreachable"),
        Fault::Dropped => format!("{unanswered} went out to {names} and got no answer"),
    }
}

/// The likely cause, and the next step.
fn inference(
    fault: Fault,
    port: &PortEvidence,
    host: &HostEvidence,
    culprits: &[&BackendHealth],
) -> (String, String) {
    let ((scope, name), first) = (for_kubectl(&port.service), culprits[0]);
    let look_at_pod = match &first.pod {
        Some(pod) => format!("kubectl {scope} describe pod {pod}"),
        None => format!("kubectl {scope} get pods -o wide"),
    };
    let policies = format!("kubectl {scope} get networkpolicies");
    let host_rule = |deed: &str| {
        let rules = match host.rules.is_empty() {
            true => String::new(),
            false => format!(" ({})", some_of(&host.rules, NAMED)),
        };
        (
            format!(
                "a firewall rule of this host {deed} the flows{rules}; a NetworkPolicy can be such a rule"
            ),
            format!(
                "Find the rule in `nft list ruleset` or `iptables-save`, and see `{policies}`."
            ),
        )
    };
    let has_ever_answered = port
        .health
        .backend_outcomes
        .iter()
        .any(|backend| backend.outcomes.answered > 0);
    match fault {
        Fault::NoRoute => (
            "this node has no route to the pod's network".to_owned(),
            format!("Look at the network plugin here: ip route get {}", first.address),
        ),
        Fault::NoNeighbour(hop) => (
            "the next hop does not answer ARP or neighbour discovery: the pod or its node is gone, or cut off".to_owned(),
            format!("Look at `ip neighbour show {hop}`, and at `{look_at_pod}`."),
        ),
        Fault::DroppedHere => host_rule("drops"),
        Fault::RejectedHere => host_rule("rejects"),
        Fault::Closed if has_ever_answered => (
            format!("nothing listens on port {} there now: the process has stopped, or that pod has another targetPort", first.port),
            format!("Look at its restarts and its ports: {look_at_pod}"),
        ),
        Fault::Closed => (
            format!("nothing listens on port {} there: the targetPort is wrong, or the process binds only to localhost", first.port),
            format!("Set the targetPort to the port that the pods listen on: kubectl {scope} edit service {name}"),
        ),
        Fault::Rejected => (
            "a firewall or a NetworkPolicy on the way rejects the flows".to_owned(),
            format!("Look at the nodes' firewalls, and at `{policies}`."),
        ),
        Fault::Unreachable => (
            "a node on the way has no route or no neighbour for the pod, which may be gone".to_owned(),
            format!("Look at the pod and its node: {look_at_pod}"),
        ),
        Fault::Dropped => (
            "the pod, a NetworkPolicy or the network between the nodes drops the flows or their answers".to_owned(),
            format!("Look at `{policies}`, and at `{look_at_pod}`."),
        ),
    }
}
