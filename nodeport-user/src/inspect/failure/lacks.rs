//! Failures for want of a backend.

use super::{
    Failure, Nature,
    evidence::{HostEvidence, PortEvidence},
    for_kubectl,
};
use crate::{
    cluster::services::lack::Lack,
    text::{counted, some_of},
};

const NAMED: usize = 4;

/// The programs do not see such a port's clients, but with no other proxy every one of them fails.
pub(super) fn of_unserved(port: &PortEvidence, host: &HostEvidence) -> Option<Failure> {
    (!host.has_kube_proxy).then(|| {
        explain(
            port,
            vec!["the maps do not have the port, and no kube-proxy runs on the node".to_owned()],
        )
    })
}

pub(super) fn explain(port: &PortEvidence, mut seen: Vec<String>) -> Failure {
    let (service, (scope, name)) = (&port.service, for_kubectl(&port.service));
    let slices = format!("kubectl {scope} get endpointslices -l kubernetes.io/service-name={name}");
    let (fact, cause, next) = match &port.lack {
        None => (
            format!("{service} has no backend for this node"),
            "it has no ready endpoint that this node may use; only a running agent can tell why".to_owned(),
            format!("Look at its selector and its pods' readiness: kubectl {scope} describe service {name}"),
        ),
        Some(Lack::OutsideSelector) => (
            format!("the labels of {service} do not match the agent's --service-selector"),
            "the Service is outside --service-selector, so nothing on this node serves it".to_owned(),
            "Give the Service the labels that `nodeport status` shows, or widen --service-selector.".to_owned(),
        ),
        Some(Lack::NoEndpoints(Some(selector))) => (
            format!("{service} has no endpoints"),
            format!("its selector {selector} matches no running pod"),
            format!("Compare the selector with the pods' labels: kubectl {scope} get pods --show-labels"),
        ),
        Some(Lack::NoEndpoints(None)) => (
            format!("{service} has no endpoints"),
            "it has no selector, and nobody has written its EndpointSlices".to_owned(),
            format!("Give it a selector, or look at its slices: {slices}"),
        ),
        Some(Lack::OtherFamily) => (
            format!("every endpoint of {service} is of the other IP family"),
            "its pods have no address in this family".to_owned(),
            format!("Make its ipFamilies match its pods: kubectl {scope} edit service {name}"),
        ),
        Some(Lack::PortName { wanted, present }) => (
            format!(
                "the Service's port name is {wanted}, and its EndpointSlices have {}",
                Some(some_of(present, NAMED)).filter(|names| !names.is_empty()).unwrap_or("no port".to_owned())
            ),
            "the slices lack the port name, as when a named targetPort is no containerPort of the pods".to_owned(),
            format!("Make the names agree: {slices} -o yaml"),
        ),
        Some(Lack::NoneReady(count)) => (
            format!("{service} has {}, and none is ready", counted(*count, "endpoint")),
            "it has no ready endpoint: its pods are starting, or fail their readiness probes".to_owned(),
            format!("Look at its pods: kubectl {scope} get pods -o wide"),
        ),
        Some(Lack::OnlyElsewhere(nodes)) => (
            match nodes.is_empty() {
                true => format!("no endpoint of {service} names this node"),
                false => format!("the ready endpoints of {service} are on {}", some_of(nodes, NAMED)),
            },
            "its externalTrafficPolicy is Local, and this node has none of its pods".to_owned(),
            "Send clients only to nodes with a pod, as its healthCheckNodePort tells, or use the Cluster policy.".to_owned(),
        ),
    };
    seen.push(fact);
    Failure {
        nature: Nature::Lack,
        ..Failure::new(seen, cause, next)
    }
}
