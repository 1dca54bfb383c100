//! Why a port has no backend for outside clients on this node.

use std::collections::BTreeSet;

use nodeport_common::{Family, TrafficPolicy};
use serde::{Deserialize, Serialize};

use super::{
    objects::{Port, Service, Slice},
    selection::Selection,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Lack {
    OutsideSelector,
    /// With its selector, if it has one.
    NoEndpoints(Option<String>),
    /// Its endpoints are all of the other family.
    OtherFamily,
    PortName {
        wanted: String,
        present: BTreeSet<String>,
    },
    /// So many endpoints, and none is ready.
    NoneReady(usize),
    /// The policy is Local, and the ready endpoints are on these nodes.
    OnlyElsewhere(BTreeSet<String>),
}

impl Lack {
    /// `slices` are the Service's, of both families.
    pub(super) fn of<'a>(
        service: &Service,
        port: &Port,
        family: Family,
        slices: impl Iterator<Item = &'a Slice>,
        selection: &Selection,
    ) -> Option<Self> {
        let chosen = match service.policy {
            TrafficPolicy::Cluster => &selection.cluster,
            TrafficPolicy::Local => &selection.local,
        };
        if !chosen.is_empty() {
            return None;
        }
        let (own, others): (Vec<_>, Vec<_>) = slices
            .filter(|slice| !slice.endpoints.is_empty())
            .partition(|slice| slice.family == family);
        let is_target =
            |target: &Port| target.name == port.name && target.protocol == port.protocol;
        let with_port = own.iter().filter(|slice| slice.ports.iter().any(is_target));
        let endpoints: usize = with_port.map(|slice| slice.endpoints.len()).sum();
        let name = |port: &Port| format!("{:?} ({})", port.name, port.protocol.name());
        Some(if !selection.cluster.is_empty() {
            let ready: BTreeSet<_> = (selection.cluster.iter())
                .map(|backend| backend.socket.ip())
                .collect();
            let pods = own.iter().flat_map(|slice| slice.pods.iter());
            let pods = pods.filter(|pod| ready.contains(&pod.address));
            Self::OnlyElsewhere(
                pods.filter_map(|pod| Some(pod.node.as_deref()?.into()))
                    .collect(),
            )
        } else if endpoints > 0 {
            Self::NoneReady(endpoints)
        } else if !own.is_empty() {
            Self::PortName {
                wanted: name(port),
                present: own
                    .iter()
                    .flat_map(|slice| &slice.ports)
                    .map(name)
                    .collect(),
            }
        } else if !others.is_empty() {
            Self::OtherFamily
        } else {
            Self::NoEndpoints(service.pod_selector.as_deref().map(Into::into))
        })
    }
}
