//! How full the tables are, and how often each reason has been counted.

use anyhow::Result;
use nodeport_common::{Effect, Reason};
use serde::Serialize;

use super::{
    flow_table::{self, ENTRIES_PER_FLOW},
    maps::Maps,
    pins::Pins,
};

#[derive(Debug, Serialize)]
pub struct TableUse {
    pub table: &'static str,
    pub used: u64,
    pub capacity: u64,
}

/// Counting these reads every flow.
#[derive(Clone, Copy, Debug, Default)]
pub struct FlowEntries {
    pub established: usize,
    pub pending: usize,
}

#[derive(Debug, Serialize)]
pub struct ReasonCount {
    pub reason: &'static str,
    pub effect: &'static str,
    pub packets: u64,
    pub meaning: &'static str,
}

impl FlowEntries {
    pub fn count(pins: &Pins, maps: &Maps) -> Result<Self> {
        let tables = flow_table::open_all(pins)?;
        Ok(Self {
            established: tables
                .iter()
                .map(|table| table.count())
                .sum::<Result<_>>()?,
            pending: maps.pending.count()?,
        })
    }
}

pub fn tables(pins: &Pins, maps: &Maps, flows: FlowEntries) -> Result<Vec<TableUse>> {
    let (ports, mut backends, mut at_addresses) = (maps.ports()?, 0, 0);
    for (key, entry) in &ports {
        let count = if key.address.is_some() {
            &mut at_addresses
        } else {
            &mut backends
        };
        *count += entry.service.frontend.set_size() as usize;
    }
    let newest_flow_table = flow_table::open_all(pins)?.pop();
    let flow_capacity = newest_flow_table.map_or(0, |table| table.capacity());
    let table = |table, entries: usize, capacity: u32, entries_each: u32| TableUse {
        table,
        used: (entries as u64).div_ceil(entries_each.into()),
        capacity: (capacity / entries_each).into(),
    };
    let mut tables = vec![
        table("services", ports.len(), maps.services.capacity(), 1),
        table("backends", backends, maps.backends.capacity(), 1),
        table("flows", flows.established, flow_capacity, ENTRIES_PER_FLOW),
        table(
            "pending",
            flows.pending,
            maps.pending.capacity(),
            ENTRIES_PER_FLOW,
        ),
    ];
    if let Some(maps) = maps.at_addresses.as_ref().filter(|_| at_addresses > 0) {
        tables.push(table(
            "frontend_backends",
            at_addresses,
            maps.frontend_backends.capacity(),
            1,
        ));
    }
    Ok(tables)
}

pub fn reasons(maps: &Maps) -> Result<Vec<ReasonCount>> {
    let count = |&reason: &Reason| {
        Ok(ReasonCount {
            reason: reason.name(),
            effect: match reason.effect() {
                Effect::Dropped => "dropped",
                Effect::Refused => "refused",
                Effect::Passed => "passed",
                Effect::Forwarded => "forwarded",
            },
            packets: maps.count_of(reason)?,
            meaning: reason.meaning(),
        })
    };
    Reason::ALL.iter().map(count).collect()
}
