//! Sets of port numbers, as flags write them.

use std::{fmt, ops::RangeInclusive, str::FromStr};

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

fn parse_range(text: &str) -> Result<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (parse_port(first)?, parse_port(last)?);
    ensure!(first <= last, "the range {text:?} runs backwards");
    Ok(first..=last)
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
