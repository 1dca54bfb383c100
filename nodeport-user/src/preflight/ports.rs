//! Who else has a say over node ports on this host: its firewall, its listeners and kube-proxy.

use std::ops::RangeInclusive;

use anyhow::Result;

use super::{Grade, Preflight, enumerate};
use crate::{
    agent::heartbeat::STALE_AFTER_BESIDE_KUBE_PROXY,
    allocation::PortRange,
    firewall::{self, ClosedChain},
    sockets,
};

impl Preflight {
    pub fn check_ports(&mut self, range: PortRange) {
        let ports = range.ports();
        self.warn(
            "firewall",
            firewall_concerns(&ports),
            "no rule names a node port, and no chain drops by default",
        );
        self.warn(
            "listeners",
            listeners_in(&ports),
            "none in the node port range",
        );
        let kube_proxy = match firewall::has_kube_proxy() {
            true => format!(
                "found; it keeps ClusterIPs, and gets new flows after {} without an agent",
                humantime::format_duration(STALE_AFTER_BESIDE_KUBE_PROXY)
            ),
            false => "not found; nodeport serves no ClusterIPs, and with no agent forwards by the last state".to_owned(),
        };
        self.add("kube-proxy", Grade::Ok, kube_proxy);
    }
}

fn firewall_concerns(range: &RangeInclusive<u16>) -> Result<Vec<String>> {
    let mut rules = firewall::port_rules()?;
    rules.retain(|rule| rule.ports.start() <= range.end() && range.start() <= rule.ports.end());
    let bypassed = enumerate(rules).map(|rules| {
        format!("rules on node ports would not apply, since nodeport translates before netfilter: {rules}")
    });
    let closed = firewall::closed_chains()?;
    Ok(bypassed
        .into_iter()
        .chain(closed.iter().map(ClosedChain::consequence))
        .collect())
}

fn listeners_in(range: &RangeInclusive<u16>) -> Result<Vec<String>> {
    let mut listeners = sockets::listeners()?;
    listeners.retain(|socket| {
        range.contains(&socket.address.port()) && !socket.address.ip().to_canonical().is_loopback()
    });
    let holders = sockets::holders(listeners).into_iter();
    let named = holders.map(|holder| {
        format!(
            "{holder} on {} {}",
            holder.socket.protocol.name(),
            holder.socket.address
        )
    });
    let concern = enumerate(named)
        .map(|named| format!("a Service that gets one of these ports takes its traffic: {named}"));
    Ok(concern.into_iter().collect())
}
