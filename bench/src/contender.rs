//! The ways in which a node can forward.

use std::{any::Any, path::Path};

use anyhow::Result;
use nodeport_lab::{Agent, KubeProxy, Mode, Namespace, ProxyMode, Source};

use crate::{
    topology::Target,
    wire::{Equipment, Programs},
};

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

    /// Takes the names of the two uplinks, and returns what must be kept for it to run.
    pub fn start(
        self,
        node: &Namespace,
        [a, b]: [&str; 2],
        kubeconfig: &Path,
        equipment: &Equipment,
    ) -> Result<Box<dyn Any>> {
        Ok(match self {
            Self::BareRedirect => Box::new([
                Programs::redirect(equipment, node.device(a), b)?,
                Programs::redirect(equipment, node.device(b), a)?,
            ]),
            Self::Routing => Box::new(()),
            Self::KubeProxy(mode) => Box::new(KubeProxy::start(node, kubeconfig, mode)?),
            Self::Nodeport(mode) => {
                let agent = Agent::new(node, Source::Kubeconfig(kubeconfig.into()), mode);
                agent.start(&["--uplinks", &format!("{a},{b}")])?;
                Box::new(agent)
            }
        })
    }

    /// The bare redirect joins the two uplinks and nothing else.
    pub fn reaches(self, target: Target) -> bool {
        (self, target) != (Self::BareRedirect, Target::LocalBackends)
    }

    pub fn serves_node_ports(self) -> bool {
        matches!(self, Self::KubeProxy(_) | Self::Nodeport(_))
    }
}
