//! The kinds of node that a case runs on, and [`cases!`](crate::cases), which makes a test for each.

use std::{ops::Deref, sync::Mutex};

use anyhow::Result;

use crate::{
    Addresses, Cni, Feed, KubeProxy, LabOptions, Mode, PodNetwork, Protocol, ProxyMode,
    network::LAN, rig::Rig,
};

pub const TCP: &[Protocol] = &[Protocol::Tcp];
pub const UDP: &[Protocol] = &[Protocol::Udp];
pub const BOTH: &[Protocol] = &Protocol::ALL;

/// A further address for node-a.
pub const FLOATING: Addresses = LAN.host(100);

/// Makes the test `CASE::SETUP` for each case and each [`Setup`].
///
/// ```text
/// cases!([tc, xdp]: one_case, another_case);
/// cases!([tc, #[ignore = "slow"] xdp, on_aws = Setup::tc().on_real(Cni::Aws)]: one_case);
/// cases!([tc, nftables] by in_both_families: one_case);
/// ```
///
/// A case takes the `Setup`, or what it converts into, such as its [`Mode`]. A function named after
/// `by` takes the `Setup` and the case, and calls the case as it likes.
#[macro_export]
macro_rules! cases {
    ($setups:tt: $($case:ident),+ $(,)?) => {
        $($crate::cases!(@module $case $setups ($crate::setup::run));)+
    };
    ($setups:tt by $runner:ident: $($case:ident),+ $(,)?) => {
        $($crate::cases!(@module $case $setups ($runner));)+
    };
    (@module $case:ident [$($(#[$attribute:meta])* $name:ident $(= $setup:expr)?),+ $(,)?] $runner:tt) => {
        mod $case {
            use super::*;
            $(
                #[test]
                $(#[$attribute])*
                fn $name() -> impl ::std::process::Termination {
                    $runner($crate::cases!(@setup $name $($setup)?), $case)
                }
            )+
        }
    };
    (@setup $name:ident) => { $crate::Setup::$name() };
    (@setup $name:ident $setup:expr) => { $setup };
}

/// How [`cases!`](crate::cases) calls a case unless it is told otherwise.
pub fn run<Taken: From<Setup>, Outcome>(setup: Setup, case: fn(Taken) -> Outcome) -> Outcome {
    case(setup.into())
}

/// Drops what connection tracking calls invalid, and what fails a strict reverse path check.
const STRICT_FIREWALL: &str = "table inet strict {
    chain arriving {
        type filter hook prerouting priority 0
        icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept
        ct state invalid drop
        meta nfproto ipv6 fib saddr . iif oif missing drop
    }
    chain leaving {
        type filter hook postrouting priority 0
        ct state invalid drop
    }
}";

#[derive(Clone, Copy, PartialEq)]
pub struct Setup {
    pub mode: Mode,
    pub pods: PodNetwork,
    pub flags: &'static [&'static str],
    pub is_strict: bool,
    /// Runs kube-proxy on each node.
    pub kube_proxy: Option<ProxyMode>,
}

impl From<Setup> for Mode {
    fn from(setup: Setup) -> Self {
        setup.mode
    }
}

impl From<Mode> for Setup {
    fn from(mode: Mode) -> Self {
        Self { mode, ..Self::tc() }
    }
}

impl Setup {
    pub fn tc() -> Self {
        Self {
            mode: Mode::Tc,
            pods: PodNetwork::Routed,
            flags: &[],
            is_strict: false,
            kube_proxy: None,
        }
    }

    pub fn xdp() -> Self {
        Mode::Xdp.into()
    }

    pub fn iptables() -> Self {
        Self {
            kube_proxy: Some(ProxyMode::Iptables),
            ..Self::tc()
        }
    }

    pub fn nftables() -> Self {
        Self {
            kube_proxy: Some(ProxyMode::Nftables),
            ..Self::tc()
        }
    }

    /// XDP, on a host that tracks connections, and so reassembles fragments, and checks reverse paths.
    pub fn strict() -> Self {
        Self {
            is_strict: true,
            ..Self::xdp()
        }
    }

    /// TC, with every flow going through that firewall.
    pub fn stack() -> Self {
        Self {
            flags: &["--forward", "stack"],
            mode: Mode::Tc,
            ..Self::strict()
        }
    }

    pub fn on(self, pods: PodNetwork) -> Self {
        Self { pods, ..self }
    }

    pub fn on_real(self, cni: Cni) -> Self {
        self.on(PodNetwork::Real(cni))
    }

    /// With the quickest feed that will do, and no agent.
    pub fn options(self) -> LabOptions<'static> {
        LabOptions {
            feed: self.kube_proxy.map_or(Feed::Manifests, |_| Feed::Api),
            pods: self.pods,
            kube_proxy: self.kube_proxy,
            kube_proxy_flags: &[KubeProxy::PROMPT],
            ..LabOptions::default()
        }
    }

    /// A rig whose agent has not started.
    pub fn prepare(self) -> Result<Rig> {
        let rig = Rig::new(self.mode, self.options())?;
        if self.is_strict {
            let node = &rig.node().namespace;
            node.sysctl("ipv4/conf/all/rp_filter", "1")?;
            node.nft(STRICT_FIREWALL)?;
        }
        Ok(rig)
    }

    pub fn start(self) -> Result<Rig> {
        let rig = self.prepare()?;
        rig.agent.start(self.flags)?;
        Ok(rig)
    }

    /// A running rig, for a case that leaves nothing in the next one's way.
    pub fn share(self) -> Result<Lease> {
        let mut idle = IDLE.lock().expect("nothing panics with the lock");
        let found = idle.extract_if(.., |(setup, _)| *setup == self).next();
        drop(idle);
        Ok(Lease(Some(match found {
            Some(entry) => entry,
            None => (self, self.start()?),
        })))
    }
}

/// Each holds its maps, and its agent goes on looking round. A guest has little memory or time for that.
const MOST_IDLE: usize = 4;

static IDLE: Mutex<Vec<(Setup, Rig)>> = Mutex::new(Vec::new());

/// The sole use of a shared rig.
pub struct Lease(Option<(Setup, Rig)>);

impl Deref for Lease {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.0.as_ref().expect("held until dropped").1
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Ok(mut idle) = IDLE.lock() else { return };
        idle.extend(self.0.take());
        let longest_idle = (idle.len() > MOST_IDLE).then(|| idle.remove(0));
        // Ending a rig takes a while, which others need not wait for.
        drop(idle);
        drop(longest_idle);
    }
}
