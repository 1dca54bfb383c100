//! The ways in which a node can forward.

use nodeport_lab::{Mode, ProxyMode};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contender {
    /// Hands each frame to the other device unread: the least that XDP can cost.
    BareRedirect,
    /// The kernel's forwarding, with no NAT and no netfilter.
    Routing,
    KubeProxy(ProxyMode),
    Nodeport(Mode),
}

impl Contender {
    pub const ALL: [Self; 6] = [
        Self::BareRedirect,
        Self::Routing,
        Self::KubeProxy(ProxyMode::Iptables),
        Self::KubeProxy(ProxyMode::Nftables),
        Self::Nodeport(Mode::Tc),
        Self::Nodeport(Mode::Xdp),
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::BareRedirect => "bare-xdp-redirect",
            Self::Routing => "plain-routing",
            Self::KubeProxy(ProxyMode::Iptables) => "kube-proxy-iptables",
            Self::KubeProxy(ProxyMode::Nftables) => "kube-proxy-nftables",
            Self::Nodeport(Mode::Tc) => "nodeport-tc",
            Self::Nodeport(Mode::Xdp) => "nodeport-xdp",
        }
    }

    pub fn serves_node_ports(self) -> bool {
        matches!(self, Self::KubeProxy(_) | Self::Nodeport(_))
    }
}
