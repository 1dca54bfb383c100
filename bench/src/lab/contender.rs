//! The ways in which a node can forward.

use std::path::Path;

use anyhow::{Result, bail};
use nodeport_lab::{Agent, KubeProxy, Mode, Namespace, ProxyMode, Source};

use super::{
    daemon::Daemon,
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

/// What must be kept for a contender to run.
pub enum Forwarder {
    Kernel,
    Redirect { _programs: Box<[Programs; 2]> },
    KubeProxy(KubeProxy),
    Nodeport(Agent),
}

impl Contender {
    pub const TC: Self = Self::Nodeport(Mode::Tc);
    pub const XDP: Self = Self::Nodeport(Mode::Xdp);
    pub const ALL: [Self; 6] = [
        Self::BareRedirect,
        Self::Routing,
        Self::KubeProxy(ProxyMode::Iptables),
        Self::KubeProxy(ProxyMode::Nftables),
        Self::TC,
        Self::XDP,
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

    /// Takes the names of the two uplinks.
    pub fn start(
        self,
        node: &Namespace,
        [a, b]: [&str; 2],
        kubeconfig: &Path,
        equipment: &Equipment,
    ) -> Result<Forwarder> {
        Ok(match self {
            Self::BareRedirect => Forwarder::Redirect {
                _programs: Box::new([
                    Programs::redirect(equipment, node.device(a), b)?,
                    Programs::redirect(equipment, node.device(b), a)?,
                ]),
            },
            Self::Routing => Forwarder::Kernel,
            Self::KubeProxy(mode) => {
                Forwarder::KubeProxy(KubeProxy::start(node, kubeconfig, mode)?)
            }
            Self::Nodeport(mode) => {
                let agent = Agent::new(node, Source::Kubeconfig(kubeconfig.into()), mode);
                agent.start(&["--uplinks", &format!("{a},{b}")])?;
                Forwarder::Nodeport(agent)
            }
        })
    }

    /// The bare redirect joins the two uplinks and nothing else.
    pub fn reaches(self, target: Target) -> bool {
        (self, target) != (Self::BareRedirect, Target::LocalBackends)
    }

    pub fn is_kube_proxy(self) -> bool {
        matches!(self, Self::KubeProxy(_))
    }

    pub fn is_nodeport(self) -> bool {
        matches!(self, Self::Nodeport(_))
    }

    pub fn serves_node_ports(self) -> bool {
        self.is_kube_proxy() || self.is_nodeport()
    }
}

impl Forwarder {
    pub fn agent(&self) -> Result<&Agent> {
        match self {
            Self::Nodeport(agent) => Ok(agent),
            _ => bail!("this contender is not nodeport"),
        }
    }

    pub fn log(&self) -> Result<String> {
        match self {
            Self::KubeProxy(proxy) => proxy.process.log(),
            _ => self.agent()?.log(),
        }
    }

    pub fn daemon(&self) -> Result<Daemon> {
        Daemon::new(match self {
            Self::KubeProxy(proxy) => proxy.process.id(),
            _ => self.agent()?.process_id()?,
        })
    }
}
