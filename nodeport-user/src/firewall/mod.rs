//! What the host's firewall means for node ports. It is only ever read, which needs `CAP_NET_ADMIN`.

mod legacy;
mod matches;
mod nfnetlink;
mod nftables;

use std::{fmt, io, ops::RangeInclusive};

use anyhow::{Context, Result};

use crate::sockets;

/// kube-proxy's metrics and health endpoints.
const KUBE_PROXY_PORTS: [u16; 2] = [10249, 10256];

type Ports = RangeInclusive<u16>;

/// Numbered as netfilter numbers its hooks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Input = 1,
    Forward = 2,
}

/// A chain that drops or rejects whatever its rules do not accept.
#[derive(Clone, Debug)]
pub struct ClosedChain {
    pub path: Path,
    /// Such as `nftables ip filter FORWARD`.
    pub name: String,
}

/// A filtering rule that names destination ports.
#[derive(Clone, Debug)]
pub struct PortRule {
    pub chain: String,
    pub ports: Ports,
}

impl fmt::Display for PortRule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match (self.ports.start(), self.ports.end()) {
            (first, last) if first == last => write!(formatter, "{first} in {}", self.chain),
            (first, last) => write!(formatter, "{first}-{last} in {}", self.chain),
        }
    }
}

impl ClosedChain {
    pub fn consequence(&self) -> String {
        let name = &self.name;
        match self.path {
            Path::Forward => format!(
                "{name} drops what it does not accept, and sees the flows that cross the host's stack, such as \
                 those to this node's pods; they lack kube-proxy's mark and DNAT status, so a rule must accept \
                 traffic to and from the pod ranges"
            ),
            Path::Input => format!(
                "{name} drops what it does not accept; refusals come from the host's stack, so clients of a \
                 Service with no endpoints may time out instead, and node ports are served although it does not \
                 accept them"
            ),
        }
    }
}

fn from_both<T>(nftables: io::Result<Vec<T>>, legacy: io::Result<Vec<T>>) -> Result<Vec<T>> {
    let mut found = nftables.context("cannot read nftables")?;
    found.extend(legacy.context("cannot read legacy iptables")?);
    Ok(found)
}

pub fn closed_chains() -> Result<Vec<ClosedChain>> {
    from_both(nftables::closed_chains(), legacy::closed_chains())
}

/// Other than kube-proxy's own.
pub fn port_rules() -> Result<Vec<PortRule>> {
    from_both(nftables::port_rules(), legacy::port_rules())
}

/// Whether kube-proxy listens on this node or has left rules in nftables. What cannot be read counts as no.
pub fn has_kube_proxy() -> bool {
    let listeners = sockets::listeners().unwrap_or_default();
    let mut tcp = listeners
        .iter()
        .filter(|socket| socket.protocol == nodeport_common::Protocol::TCP);
    tcp.any(|socket| KUBE_PROXY_PORTS.contains(&socket.address.port()))
        || nftables::has_kube_proxy()
}

fn is_kubernetes_chain(name: &str) -> bool {
    name.starts_with("KUBE-")
}

fn c_string(bytes: &[u8]) -> String {
    let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).into_owned()
}
