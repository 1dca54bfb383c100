//! Whether conntrack has run short of room or of source ports, and on whose account.

use std::collections::{HashMap, hash_map::Entry};

use anyhow::Result;

use super::is_nearly_full;
use crate::{
    dataplane::{frontends::PortKey, maps::Maps, text::from_field},
    host::conntrack::{Conntrack, Progress},
    inspect::failure::MORE_PORTS,
    report::finding::{Finding, Kind},
};

/// With nine tenths of the ports taken, netfilter starts to miss the free ones.
const MOST_PORTS: u64 = 58_000;

pub(crate) struct Shortage {
    /// `None` where every port on the host route suffers.
    pub only_of: Option<PortKey>,
    pub finding: Finding,
}

/// Netfilter drops what it has no room or port for, and tells nobody whose it was.
pub(crate) fn shortages(maps: &Maps) -> Result<Vec<Shortage>> {
    let setting = |name| {
        let text = std::fs::read_to_string(format!("/proc/sys/net/netfilter/nf_conntrack_{name}"));
        text.ok()?.trim().parse::<u64>().ok()
    };
    let Some((count, most)) = setting("count").zip(setting("max")) else {
        return Ok(Vec::new());
    };
    let is_full = most != 0 && is_nearly_full(count, most);
    if !is_full && count < MOST_PORTS {
        return Ok(Vec::new());
    }
    let (mut by_port, mut by_backend) = (HashMap::new(), HashMap::new());
    let mut keys = HashMap::new();
    Conntrack::open()?.try_for_each(|entry| {
        let (original, reply) = (entry.original, entry.reply);
        if entry.is_on_host_route {
            let key = match keys.entry(PortKey::of_request(&original)) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(place) => *place.insert(maps.key_of(&original)?),
            };
            *by_port.entry(key).or_insert(0_u64) += 1;
            if reply.destination != original.source && entry.progress != Progress::Closed {
                let backend = (reply.source_socket(), reply.protocol);
                by_backend.entry(backend).or_insert((0, key)).0 += 1;
            }
        }
        Ok(())
    })?;

    let mut findings = Vec::new();
    let largest = by_port.into_iter().max_by_key(|&(_, flows)| flows);
    if let Some((key, flows)) = largest.filter(|_| is_full) {
        let finding = Finding::error(
            Kind::TableFull,
            format!(
                "conntrack holds {count} of {most} flows, {flows} of them to {}; raise net.netfilter.nf_conntrack_max",
                describe(maps, key)?
            ),
        );
        findings.push(Shortage {
            only_of: None,
            finding,
        });
    }
    by_backend.retain(|_, (flows, _)| *flows >= MOST_PORTS);
    for ((backend, _), (flows, key)) in by_backend {
        let finding = Finding::error(
            Kind::NoSourcePort,
            format!(
                "{} has {flows} of the source ports to {backend}, and netfilter drops new flows once they run out; {MORE_PORTS}",
                describe(maps, key)?
            ),
        );
        findings.push(Shortage {
            only_of: Some(key),
            finding,
        });
    }
    Ok(findings)
}

fn describe(maps: &Maps, key: PortKey) -> Result<String> {
    let owner = maps
        .port(key)?
        .map(|entry| from_field(&entry.service.owner.service));
    Ok(format!(
        "{key} of {}",
        owner.as_deref().unwrap_or("a deleted Service")
    ))
}
