//! Whether a port's clients fail on a node, and why. `evidence` looks, and the rest is pure.

mod backends;
pub(crate) mod evidence;
mod lacks;

use serde::Serialize;

use self::evidence::{HostEvidence, PortEvidence};
use crate::{
    report::health::RECENT,
    text::{age, counted},
};

/// A shortage lets some flows in, so one that is this fresh lasts whatever has come since.
const FRESH_SECONDS: u64 = 2;
pub(crate) const MORE_PORTS: &str =
    "give the Service more endpoints, or use externalTrafficPolicy: Local";

#[derive(Clone, PartialEq, Eq, Serialize)]
pub(crate) struct Failure {
    /// What the programs, the agent and the kernel have shown.
    pub seen: Vec<String>,
    /// What follows from that, most likely.
    pub cause: String,
    #[serde(skip)]
    pub next: String,
    #[serde(skip)]
    pub nature: Nature,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Nature {
    Fault,
    /// Of room or of source ports.
    Shortage,
    /// The Service has no backend for this node, which its owner may have meant.
    Lack,
}

impl Failure {
    fn new(seen: Vec<String>, cause: impl Into<String>, next: impl Into<String>) -> Self {
        Self {
            seen,
            cause: cause.into(),
            next: next.into(),
            nature: Nature::Fault,
        }
    }

    /// `None` for a port that is healthy or idle, or whose other backends stand in for the failing ones.
    pub(crate) fn of(port: &PortEvidence, host: &HostEvidence) -> Option<Self> {
        if !port.is_served {
            return lacks::of_unserved(port, host);
        }
        if host.is_abstaining {
            return None;
        }
        Self::of_turning_away(port, host).or_else(|| backends::failure(port, host))
    }

    /// Why a port that no client has failed on would fail one.
    pub(crate) fn foreseen(port: &PortEvidence) -> Option<Self> {
        (port.is_served && !port.has_backends).then(|| lacks::explain(port, Vec::new()))
    }

    fn of_turning_away(port: &PortEvidence, host: &HostEvidence) -> Option<Self> {
        let recent = port.health.turned_away.iter();
        let mut recent = recent.filter(|turned| turned.seconds_ago < RECENT.as_secs());
        recent.find_map(|turned| {
            let seen = vec![format!(
                "this node has turned away {} as {}, the last {} ago",
                counted(turned.packets as usize, "first packet"),
                turned.reason,
                age(std::time::Duration::from_secs(turned.seconds_ago))
            )];
            let backend = port.name_of(turned.last_backend);
            let shortage = |seen, cause: String, next: String| Self {
                nature: Nature::Shortage,
                ..Self::new(seen, cause, next)
            };
            Some(match &*turned.reason {
                "no_backend" | "no_local_backend" if !port.has_backends => lacks::explain(port, seen),
                _ if !turned.is_latest && turned.seconds_ago >= FRESH_SECONDS => return None,
                "table_full" => shortage(
                    seen,
                    format!("the Service has used up its share of the flow table, so no flow opens to {backend}"),
                    "Raise --max-flows, or see who holds the flows: nodeport top".to_owned(),
                ),
                "no_source_port" => shortage(
                    seen,
                    format!("every source port to {backend} is in use"),
                    format!("To have more ports, {MORE_PORTS}."),
                ),
                "no_source_address" | "no_route" => Self::new(
                    seen,
                    format!("this node has no route to {backend}, or no address to reach it from"),
                    format!("Look at the network plugin here: ip route get {}", turned.last_backend.ip()),
                ),
                "untranslatable" | "no_host_route" if turned.reason == "untranslatable" || !host.has_kube_proxy => Self::new(
                    seen,
                    format!("the host route's nftables table cannot translate to {backend}"),
                    "See what keeps the agent from writing it: nodeport status",
                ),
                _ => return None,
            })
        })
    }

    /// All of it in one line, for programs and for `status`.
    pub(crate) fn summary(&self) -> String {
        format!("{}. Likely cause: {}", self.seen.join("; "), self.cause)
    }
}

/// `-n NAMESPACE`, and the name.
fn for_kubectl(service: &str) -> (String, &str) {
    let (namespace, name) = service.split_once('/').unwrap_or_default();
    (format!("-n {namespace}"), name)
}
