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
    /// A second kube-proxy in nftables mode, which shows how far equals differ.
    Control,
    Nodeport(Mode),
    /// TC under `--forward stack`, beside a kube-proxy that has left node ports to it.
    HostRoute(ProxyMode),
}

/// What must be kept for a contender to run.
pub enum Forwarder {
    Kernel,
    Redirect { _programs: Box<[Programs; 2]> },
    KubeProxy(KubeProxy),
    Nodeport(Agent),
    Beside(Agent, KubeProxy),
}

impl Contender {
    pub const TC: Self = Self::Nodeport(Mode::Tc);
    pub const XDP: Self = Self::Nodeport(Mode::Xdp);
    pub const ALL: [Self; 9] = [
        Self::BareRedirect,
        Self::Routing,
        Self::KubeProxy(ProxyMode::Iptables),
        Self::KubeProxy(ProxyMode::Nftables),
        Self::Control,
        Self::TC,
        Self::XDP,
        Self::HostRoute(ProxyMode::Iptables),
        Self::HostRoute(ProxyMode::Nftables),
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::BareRedirect => "bare-xdp-redirect",
            Self::Routing => "plain-routing",
            Self::KubeProxy(ProxyMode::Iptables) => "kube-proxy-iptables",
            Self::KubeProxy(ProxyMode::Nftables) => "kube-proxy-nftables",
            Self::Control => "control-nftables",
            Self::Nodeport(Mode::Tc) => "nodeport-tc",
            Self::Nodeport(Mode::Xdp) => "nodeport-xdp",
            Self::HostRoute(ProxyMode::Iptables) => "host-route-iptables",
            Self::HostRoute(ProxyMode::Nftables) => "host-route-nftables",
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
        let start_agent = |mode, forward| {
            let agent = Agent::new(node, Source::Kubeconfig(kubeconfig.into()), mode);
            let flags = ["--uplinks", &format!("{a},{b}"), "--forward", forward];
            agent
                .start(&[&flags, equipment.agent_flags].concat())
                .map(|()| agent)
        };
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
            Self::Control => {
                Forwarder::KubeProxy(KubeProxy::start(node, kubeconfig, ProxyMode::Nftables)?)
            }
            Self::Nodeport(mode) if equipment.has_kube_proxy => {
                let kube_proxy = KubeProxy::start(node, kubeconfig, ProxyMode::Nftables)?;
                Forwarder::Beside(start_agent(mode, "auto")?, kube_proxy)
            }
            Self::Nodeport(mode) => Forwarder::Nodeport(start_agent(mode, "auto")?),
            Self::HostRoute(mode) => {
                let kube_proxy =
                    KubeProxy::start_with(node, kubeconfig, mode, &[KubeProxy::NO_NODE_PORTS])?;
                Forwarder::Beside(start_agent(Mode::Tc, "stack")?, kube_proxy)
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

    pub fn is_on_host_route(self) -> bool {
        matches!(self, Self::HostRoute(_))
    }

    /// The floors only route, and so get packets that are addressed to the backends.
    pub fn translates(self) -> bool {
        !matches!(self, Self::BareRedirect | Self::Routing)
    }

    /// With no help from another contender.
    pub fn serves_node_ports(self) -> bool {
        self.is_kube_proxy() || self.is_nodeport()
    }
}

impl Forwarder {
    pub fn agent(&self) -> Result<&Agent> {
        match self {
            Self::Nodeport(agent) | Self::Beside(agent, _) => Ok(agent),
            _ => bail!("this contender is not nodeport"),
        }
    }

    pub fn kube_proxy(&self) -> Result<&KubeProxy> {
        match self {
            Self::KubeProxy(proxy) | Self::Beside(_, proxy) => Ok(proxy),
            _ => bail!("this contender has no kube-proxy"),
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
