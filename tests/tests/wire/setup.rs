//! The kinds of node that a scenario runs on.

use std::{ops::Deref, sync::Mutex};

use anyhow::Result;
use nodeport_lab::{
    Addresses, Feed, LabOptions, Mode, PodNetwork, Protocol, network::LAN, rig::Rig,
};

pub const TCP: &[Protocol] = &[Protocol::Tcp];
pub const UDP: &[Protocol] = &[Protocol::Udp];
pub const BOTH: &[Protocol] = &Protocol::ALL;

/// A further address for node-a.
pub const FLOATING: Addresses = LAN.host(100);

/// A test for each of the named [`Setup`]s, from functions that take one.
macro_rules! scenarios {
    ($setups:tt: $($scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            scenarios!(@tests $scenario $setups);
        }
    )+};
    (@tests $scenario:ident [$($setup:ident),+]) => {$(
        #[test]
        fn $setup() -> anyhow::Result<()> {
            super::$scenario(crate::setup::Setup::$setup())
        }
    )+};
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
}

impl Setup {
    pub fn tc() -> Self {
        Self {
            mode: Mode::Tc,
            pods: PodNetwork::Routed,
            flags: &[],
            is_strict: false,
        }
    }

    pub fn xdp() -> Self {
        Self {
            mode: Mode::Xdp,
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

    /// A rig whose agent has not started.
    pub fn prepare(self) -> Result<Rig> {
        let options = LabOptions {
            feed: Feed::Manifests,
            pods: self.pods,
            ..LabOptions::default()
        };
        let rig = Rig::new(self.mode, options)?;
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

    /// A running rig, for a scenario that leaves nothing in the next one's way.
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
        if let Ok(mut idle) = IDLE.lock() {
            idle.extend(self.0.take());
        }
    }
}
