//! What the host's firewall means for node ports. It is only ever read, which needs `CAP_NET_ADMIN`.

mod expressions;
mod indifference;
mod legacy;
mod matches;
mod nftables;
mod ruleset;
mod single_packets;
mod walk;
mod watch;

use std::{fmt, ops::RangeInclusive, sync::Arc};

use anyhow::{Context, Result};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use self::ruleset::{Action, Hook, Step};
use super::{kube_proxy, nft, raw_netlink::Channel, sockets};

pub(crate) use self::{
    indifference::{Concerns, MAY_DROP},
    ruleset::Ruleset,
    walk::Traffic,
    watch::Watch,
};

pub(crate) type Ports = RangeInclusive<u16>;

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
                "{name} lets no new flow through, so only flows on the direct route reach a pod; a rule must \
                 accept traffic to and from the pod ranges, or with `ct status dnat`"
            ),
            Path::Input => format!(
                "{name} drops what it does not accept, which matters only to backends on this node's own addresses"
            ),
        }
    }
}

/// The host's rules, or why they could not be read.
pub(crate) type Rules = Result<Arc<Ruleset>, String>;

/// Keeps its socket from one reading to the next.
#[derive(Default)]
pub(crate) struct Reader(Option<Channel>);

impl Reader {
    pub(crate) fn read(&mut self) -> Result<Ruleset> {
        let mut ruleset = self.read_nftables().context("cannot read nftables")?;
        ruleset
            .tables
            .extend(legacy::read().context("cannot read legacy iptables")?);
        Ok(ruleset)
    }

    fn read_nftables(&mut self) -> std::io::Result<Ruleset> {
        let mut channel = match self
            .0
            .take()
            .map_or_else(|| Channel::open(NETLINK_NETFILTER), Ok)
        {
            Err(error) if nft::is_absent(&error) => return Ok(Ruleset::default()),
            channel => channel?,
        };
        let ruleset = nftables::read(&mut channel);
        self.0 = Some(channel);
        ruleset
    }
}

pub(crate) fn read_once() -> Rules {
    Reader::default()
        .read()
        .map(Arc::new)
        .map_err(|error| format!("{error:#}"))
}

pub fn closed_chains() -> Result<Vec<ClosedChain>> {
    let mut closed = Vec::new();
    for table in Reader::default().read()?.tables {
        for base in table.bases.iter().filter(|base| !base.is_nat) {
            let path = match base.hook {
                Hook::Input => Path::Input,
                Hook::Forward => Path::Forward,
                _ => continue,
            };
            let mut rules = table.chains.get(&base.name).into_iter().flatten();
            let for_all = rules.find_map(|rule| match rule.steps.last()? {
                Step::Act(action @ (Action::Accept | Action::Drop))
                    if rule.tests().next().is_none() =>
                {
                    Some(action)
                }
                _ => None,
            });
            if for_all.map_or(base.has_drop_policy, |action| *action == Action::Drop) {
                closed.push(ClosedChain {
                    path,
                    name: format!("{} {}", table.title, base.name),
                });
            }
        }
    }
    Ok(closed)
}

/// Other than kube-proxy's own.
pub fn port_rules() -> Result<Vec<PortRule>> {
    let mut found = Vec::new();
    let tables = Reader::default().read()?.tables;
    for table in tables
        .iter()
        .filter(|table| table.bases.iter().any(|base| !base.is_nat))
    {
        for (name, rules) in &table.chains {
            let named = rules
                .iter()
                .flat_map(|rule| rule.tests())
                .flat_map(|test| test.ports());
            found.extend(named.map(|ports| PortRule {
                chain: format!("{} {name}", table.title),
                ports,
            }));
        }
    }
    Ok(found)
}

/// Whether kube-proxy listens on this node or has left rules in nftables. What cannot be read counts as no.
pub fn has_kube_proxy() -> bool {
    let listeners = sockets::listeners().unwrap_or_default();
    let mut tcp = listeners
        .iter()
        .filter(|socket| socket.protocol == nodeport_common::Protocol::TCP);
    tcp.any(|socket| kube_proxy::OWN_PORTS.contains(&socket.address.port()))
        || Channel::open(NETLINK_NETFILTER)
            .is_ok_and(|mut channel| nftables::has_kube_proxy(&mut channel))
}
