//! Reads the host route's flows back: conntrack has their translations, and the programs their times.

use std::collections::HashSet;

use anyhow::{Context, Result};
use nodeport_common::*;

use super::{FlowState, TrackedFlow, route_name};
use crate::{
    dataplane::{clock, frontends::kind_name, host_route::HostMaps, offloads::OffloadMaps},
    host::conntrack::{Conntrack, Entry, Progress},
};

pub(super) fn for_each(
    maps: &HostMaps,
    offloads: Option<&OffloadMaps>,
    timeouts: &Timeouts,
    node_port: Option<u16>,
    visit: &mut dyn FnMut(TrackedFlow) -> Result<()>,
) -> Result<()> {
    let is_wanted =
        |key: &Tuple| node_port.is_none_or(|port| port == key.destination_port.number());
    // Conntrack keeps nothing of a flow that was refused, or that a rule dropped.
    let is_unanswered = |record: &HostFlow| record.is_refused() || !record.is_answered();
    let mut listed = HashSet::new();
    if maps.has_table()? {
        let mut conntrack = Conntrack::open().context("cannot ask conntrack")?;
        conntrack.try_for_each(|entry| {
            if !entry.is_on_host_route || !is_wanted(&entry.original) {
                return Ok(());
            }
            let record = maps.host_flows.get(&entry.original)?;
            listed.extend(record.filter(is_unanswered).map(|_| entry.original));
            let offloaded =
                offloads.map_or(Ok(false), |maps| maps.is_offloaded(&entry.original))?;
            visit(TrackedFlow {
                offloaded,
                ..of_entry(&entry, record)
            })
        })?;
    }
    maps.host_flows.try_for_each(|key, record| {
        let is_due = is_wanted(&key)
            && is_unanswered(&record)
            && !listed.contains(&key)
            && !record.is_expired(&key, timeouts, clock::now());
        match is_due {
            true => visit(of_record(&key, Some(record))),
            false => Ok(()),
        }
    })
}

/// A record that was pushed out leaves no times.
fn of_record(key: &Tuple, record: Option<HostFlow>) -> TrackedFlow {
    let seconds_since = |time: fn(HostFlow) -> Tick| {
        record.map_or(0, |record| clock::elapsed(time(record)).as_secs())
    };
    let backend = record
        .filter(|record| !record.is_refused())
        .map(|record| record.backend);
    TrackedFlow {
        node_port: key.destination_port.number(),
        protocol: key.protocol.name(),
        family: key.family.name(),
        client: key.source_socket(),
        node_address: key.destination_socket(),
        backend: backend.map(|backend| (backend.address.ip(), backend.port.number()).into()),
        translated_source: None,
        route: route_name(Route::Stack),
        state: match record {
            Some(record) if record.is_refused() => FlowState::Refused,
            Some(record) if record.reply_arrival == ONLY_REFUSALS => FlowState::Refused,
            Some(record) if record.is_closed() => FlowState::Closed,
            Some(record) => FlowState::of_silence(key.protocol, record.created),
            None => FlowState::Opening,
        },
        age_seconds: seconds_since(|record| record.created),
        idle_seconds: seconds_since(|record| record.seen),
        offloaded: false,
        frontend: kind_name(None),
    }
}

fn of_entry(entry: &Entry, record: Option<HostFlow>) -> TrackedFlow {
    let source = entry.reply.destination_socket();
    let recorded = of_record(&entry.original, record);
    TrackedFlow {
        backend: Some(entry.reply.source_socket()),
        translated_source: (source != entry.original.source_socket()).then_some(source),
        state: match entry.progress {
            Progress::Opening => recorded.state,
            Progress::Answered => FlowState::Answered,
            Progress::Established => FlowState::Established,
            Progress::HalfClosed => FlowState::HalfClosed,
            Progress::Closed => FlowState::Closed,
        },
        ..recorded
    }
}
