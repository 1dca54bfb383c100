//! A Node.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;

use crate::host::node::Node;

const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

impl Node {
    pub fn new(node: core::Node) -> Self {
        let mut labels: BTreeMap<_, _> = node.metadata.labels.unwrap_or_default();
        let spec = node.spec.unwrap_or_default();
        let pod_cidrs = spec
            .pod_cidrs
            .unwrap_or_else(|| spec.pod_cidr.into_iter().collect());
        let listed = node
            .status
            .and_then(|status| status.addresses)
            .unwrap_or_default();
        let of_type = |kind| listed.iter().filter(move |address| address.type_ == kind);
        let addresses = of_type("InternalIP").chain(of_type("ExternalIP"));
        let mut taints = spec.taints.iter().flatten();
        Self {
            is_leaving: node.metadata.deletion_timestamp.is_some()
                || taints.any(|taint| taint.key == AUTOSCALER_TAINT),
            zone: labels.remove(ZONE_LABEL),
            addresses: addresses
                .filter_map(|address| address.address.parse().ok())
                .collect(),
            pod_cidrs: pod_cidrs
                .iter()
                .filter_map(|cidr| cidr.parse().ok())
                .collect(),
        }
    }
}
