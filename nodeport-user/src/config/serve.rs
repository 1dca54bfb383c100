//! The kinds of frontend that an agent serves.

use std::{collections::BTreeSet, fmt};

use clap::ValueEnum;
use nodeport_common::AddressKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub(crate) enum Serve {
    /// Node ports, at the node's addresses
    NodePorts,
    /// The Services' own ports, at the addresses in status.loadBalancer.ingress
    LoadBalancers,
    /// The same, at spec.externalIPs
    ExternalIps,
    /// Node ports at 127.0.0.1 and ::1, for the node itself
    Localhost,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Served(BTreeSet<Serve>);

impl Default for Served {
    fn default() -> Self {
        Self([Serve::NodePorts].into())
    }
}

impl Served {
    pub(crate) fn new(kinds: &[Serve]) -> Self {
        Self(kinds.iter().copied().collect())
    }

    /// As an agent tells it. One that does not serves node ports.
    pub(crate) fn parse(list: &str) -> Self {
        let kinds = list
            .split(',')
            .filter_map(|name| Serve::from_str(name, false).ok());
        Some(Self(kinds.collect()))
            .filter(|served| !served.0.is_empty())
            .unwrap_or_default()
    }

    pub(crate) fn has(&self, kind: Serve) -> bool {
        self.0.contains(&kind)
    }

    /// At some address or other.
    pub(crate) fn has_node_ports(&self) -> bool {
        self.has(Serve::NodePorts) || self.has(Serve::Localhost)
    }

    pub(crate) fn has_addresses(&self) -> bool {
        self.has(Serve::LoadBalancers) || self.has(Serve::ExternalIps)
    }

    pub(crate) fn has_addresses_of(&self, kind: AddressKind) -> bool {
        self.has(match kind {
            AddressKind::LoadBalancer => Serve::LoadBalancers,
            AddressKind::ExternalIp => Serve::ExternalIps,
        })
    }
}

impl fmt::Display for Served {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let values: Vec<_> = self.0.iter().filter_map(Serve::to_possible_value).collect();
        out.write_str(&Vec::from_iter(values.iter().map(|value| value.get_name())).join(","))
    }
}
