//! Sets of port numbers, as flags write them.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    str::FromStr,
};

use anyhow::{Context, Error, Result, ensure};

pub const DEFAULT_LISTEN_PORT: u16 = 10286;
/// SSH, etcd, the API server and the kubelet: a Service must never cut a node off from these.
pub const DEFAULT_RESERVED_PORTS: &str = "22,2379,2380,6443,10250";

/// Ports and ranges, such as `22,2379-2380`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortSet(Vec<RangeInclusive<u16>>);

impl PortSet {
    pub fn contains(&self, port: u16) -> bool {
        self.0.iter().any(|range| range.contains(&port))
    }

    pub(crate) fn and(mut self, port: u16) -> Self {
        self.insert(port);
        self
    }

    pub(crate) fn with(mut self, others: Option<&Self>) -> Self {
        self.0
            .extend(others.iter().flat_map(|others| others.0.clone()));
        self
    }

    pub fn insert(&mut self, port: u16) {
        if !self.contains(port) {
            self.0.push(port..=port);
        }
    }
}

impl FromStr for PortSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let items = text.split(',').map(str::trim);
        let ranges = items.filter(|item| !item.is_empty()).map(parse_range);
        ranges.collect::<Result<_>>().map(Self)
    }
}

impl fmt::Display for PortSet {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let items = self
            .0
            .iter()
            .map(|range| match (range.start(), range.end()) {
                (first, last) if first == last => first.to_string(),
                (first, last) => format!("{first}-{last}"),
            });
        formatter.write_str(&items.collect::<Vec<_>>().join(","))
    }
}

/// The `--reserved-ports` flag of the commands that judge ports.
#[derive(Clone, Debug, clap::Args)]
pub struct ReservedFlag {
    /// Ports that the agent never captures
    #[arg(long, value_name = "LIST", env = "NODEPORT_RESERVED_PORTS", default_value_t = agents_default())]
    pub reserved_ports: PortSet,

    /// Further such ports, beside those of --reserved-ports
    #[arg(long, value_name = "LIST", env = "NODEPORT_EXTRA_RESERVED_PORTS")]
    pub(crate) extra_reserved_ports: Option<PortSet>,
}

impl ReservedFlag {
    /// What an agent would reserve if it had this flag: its own port too.
    pub(crate) fn ports(&self) -> PortSet {
        (self.reserved_ports.clone())
            .with(self.extra_reserved_ports.as_ref())
            .and(DEFAULT_LISTEN_PORT)
    }
}

fn agents_default() -> PortSet {
    let ports: PortSet = DEFAULT_RESERVED_PORTS
        .parse()
        .expect("the default is a valid list");
    ports.and(DEFAULT_LISTEN_PORT)
}

fn parse_range(text: &str) -> Result<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (parse_port(first)?, parse_port(last)?);
    ensure!(first <= last, "the range {text:?} runs backwards");
    Ok(first..=last)
}

/// A port number, or a port at one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Dialled {
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl Dialled {
    /// From a report, which has one or the other.
    pub(crate) fn of(node_port: u16, address: Option<SocketAddr>) -> Self {
        Self {
            address: address.map(|socket| socket.ip()),
            port: address.map_or(node_port, |socket| socket.port()),
        }
    }
}

impl FromStr for Dialled {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if !text.contains(':') {
            return parse_port(text).map(|port| Self {
                address: None,
                port,
            });
        }
        let socket = text
            .parse::<SocketAddr>()
            .ok()
            .filter(|socket| socket.port() != 0);
        let socket = socket.with_context(|| {
            format!(
                "{text:?} is not an address with a port, such as 203.0.113.5:80 or [2001:db8::5]:80"
            )
        })?;
        Ok(Self {
            address: Some(socket.ip().to_canonical()),
            port: socket.port(),
        })
    }
}

impl fmt::Display for Dialled {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.address {
            Some(address) => SocketAddr::new(address, self.port).fmt(out),
            None => self.port.fmt(out),
        }
    }
}

pub fn parse_port(text: &str) -> Result<u16> {
    let port = text.trim().parse().ok().filter(|&port| port != 0);
    port.with_context(|| format!("{text:?} is not a port between 1 and 65535"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_ports_and_ranges() {
        let set: PortSet = "22, 2379-2380,".parse().unwrap();
        assert!(set.contains(22) && set.contains(2380) && !set.contains(23));
        assert_eq!(set.to_string(), "22,2379-2380");
    }

    #[test]
    fn names_the_bad_item() {
        for (text, cause) in [
            ("22,ssh", "\"ssh\""),
            ("9-1", "backwards"),
            ("70000", "65535"),
        ] {
            let error = text.parse::<PortSet>().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
