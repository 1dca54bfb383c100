//! Each port's series. Its backends are summed, so that pods which come and go add none.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError},
};

use anyhow::Result;
use nodeport_common::Counters;
use prometheus_client::registry::Registry;

use super::readings::{Labels, Readings, counter, gauge, time_counter};
use crate::{
    agent::{options::MetricsPorts, shared_state::SharedState},
    dataplane::{
        clock,
        frontends::{PortEntry, PortKey, kind_name},
        maps::Maps,
        outcomes::OutcomeMaps,
        pins::Pins,
        text::from_field,
    },
    report::health::Outcomes,
};

/// A late answer lowers the maps' count, which Prometheus would take for a restart. So only its rises
/// are added up. By slot: the last count, and the sum.
#[derive(Default)]
pub(super) struct Unanswered(Mutex<HashMap<u32, (u64, u64)>>);

impl Unanswered {
    fn total(&self, slot: u32, count: u64) -> u64 {
        let mut slots = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (last, total) = slots.entry(slot).or_default();
        *total += count.saturating_sub(std::mem::replace(last, count));
        *total
    }
}

pub(super) fn register(
    registry: &mut Registry,
    shared: &SharedState,
    pins: &Pins,
    maps: &Maps,
    shown: MetricsPorts,
) -> Result<()> {
    let outcome_maps = OutcomeMaps::open(pins)?;
    let (mut resting, mut turned_away) = (HashMap::<_, u64>::new(), HashMap::<_, u64>::new());
    outcome_maps.suspects.for_each(|backend, suspect| {
        *resting.entry(backend.slot).or_default() += u64::from(suspect.is_resting(clock::now()));
    })?;
    outcome_maps.rejections.for_each(|key, rejection| {
        *turned_away.entry(key.slot).or_default() += rejection.packets as u64;
    })?;
    let (mut traffic, mut outcomes) = (Vec::new(), Vec::new());
    for (key, entry) in maps.ports()? {
        let service = entry.service;
        let slot = service.frontend.slot;
        let Counters {
            packets,
            bytes,
            flows,
            xdp_packets,
        } = maps.counters_of(slot)?;
        if shown == MetricsPorts::All || packets > 0 {
            traffic.push((labels(key, &entry), [packets, xdp_packets, bytes, flows]));
        }
        if flows == 0 && !turned_away.contains_key(&slot) {
            continue;
        }
        let tally = outcome_maps
            .port_outcomes
            .get(&slot)?
            .map(|port| port.flows);
        let (tally, count_in) = (tally.unwrap_or_default(), |counts: &HashMap<_, _>| {
            counts.get(&slot).copied().unwrap_or(0)
        });
        let Outcomes {
            answered,
            refused,
            unanswered,
            failovers,
            ..
        } = Outcomes::of(&tally);
        let has_others = count_in(&resting) < service.frontend.cluster_backends.into();
        let values = [
            answered,
            refused,
            shared.instruments.unanswered.total(slot, unanswered),
            failovers,
            tally.first_answer_micros as u64,
            count_in(&turned_away),
            if has_others { count_in(&resting) } else { 0 },
        ];
        outcomes.push((labels(key, &entry), values));
    }
    registry.register_collector(Box::new(Readings {
        metrics: [
            counter("packets", "Packets forwarded, in both directions."),
            counter("xdp_packets", "Those of the packets that XDP forwarded."),
            counter("bytes", "Bytes forwarded, in both directions."),
            counter("flows", "Flows opened."),
        ],
        rows: traffic,
    }));
    registry.register_collector(Box::new(Readings {
        metrics: [
            counter("flows_answered", "Flows that their backend answered."),
            counter(
                "flows_refused",
                "Flows that got a reset or an ICMP error first.",
            ),
            counter(
                "flows_unanswered",
                "Flows that had nothing back within two seconds.",
            ),
            counter(
                "failovers",
                "Connections that were moved to another backend.",
            ),
            time_counter(
                "first_answer_seconds",
                "The answered flows' waits, added up.",
            ),
            counter(
                "turned_away",
                "First packets that this node refused or dropped.",
            ),
            gauge(
                "backends_passed_over",
                "Backends that get no new flows for now.",
            ),
        ],
        rows: outcomes,
    }));
    Ok(())
}

fn labels(key: PortKey, entry: &PortEntry) -> Labels {
    let owner = from_field(&entry.service.owner.service);
    let (namespace, name) = owner.split_once('/').unwrap_or_default();
    let mut labels = vec![
        ("service_namespace", namespace.to_owned()),
        ("service_name", name.to_owned()),
    ];
    match key.socket() {
        Some(socket) => labels.extend([
            ("frontend", kind_name(entry.traits).to_owned()),
            ("address", socket.to_string()),
        ]),
        None => labels.push(("node_port", key.port().to_string())),
    }
    labels.push(("protocol", key.service.protocol.name().to_owned()));
    labels.push(("family", key.service.family.name().to_owned()));
    labels
}
