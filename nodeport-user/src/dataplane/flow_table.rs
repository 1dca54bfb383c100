//! Puts the table of established flows in place, and replaces it with one of another size while
//! the programs use it.

use std::{fs, os::fd::AsRawFd};

use anyhow::{Context, Result};
use nodeport_common::{CURRENT_TABLE, PREVIOUS_TABLE};

use super::{
    maps::{FlowTable, Maps},
    pins::Pins,
    programs::Programs,
};

pub const FLOWS: &str = "flows";
/// The pin of the new table during a resize. An agent that finds it finishes the job.
pub const NEXT_FLOWS: &str = "flows_next";
pub const ENTRIES_PER_FLOW: u32 = 2;

fn install(maps: &Maps, index: u32, table: &FlowTable) -> Result<()> {
    if maps.flow_tables.get(&index)? == Some(table.id()) {
        return Ok(());
    }
    maps.flow_tables
        .insert(&index, &(table.fd().as_raw_fd() as u32))
}

/// For the first start; later ones find a table in place.
pub fn ensure_in_place(maps: &Maps) -> Result<()> {
    match maps.flow_tables.get(&CURRENT_TABLE)? {
        Some(_) => Ok(()),
        None => install(maps, CURRENT_TABLE, &maps.flows),
    }
}

/// The tables that hold established flows: two during a resize.
pub fn open_all(pins: &Pins) -> Result<Vec<FlowTable>> {
    let next = FlowTable::open(&pins.path(NEXT_FLOWS)).ok();
    let current = FlowTable::open(&pins.path(FLOWS))?;
    let next = next.filter(|next| next.id() != current.id());
    Ok([current].into_iter().chain(next).collect())
}

/// Moves towards a table of `entries`, and tells whether it is there. No flow is lost: a table that
/// is too small for the live ones has to wait until enough of them have ended.
pub fn resize(pins: &Pins, maps: &Maps, entries: u32) -> Result<bool> {
    let old = FlowTable::open(&pins.path(FLOWS))?;
    if !pins.path(NEXT_FLOWS).exists() {
        if old.capacity() == entries {
            return Ok(true);
        }
        if old.count()? > entries as usize {
            return Ok(false);
        }
        Programs::open(pins, NEXT_FLOWS, entries, false)?;
    }
    let new = FlowTable::open(&pins.path(NEXT_FLOWS))?;
    // Each of these updates returns only when no program is still running with the old value.
    install(maps, PREVIOUS_TABLE, &old)?;
    install(maps, CURRENT_TABLE, &new)?;

    for (key, flow) in old.entries()? {
        if new.insert_if_absent(&key, &flow).is_err() {
            return Ok(false);
        }
    }
    maps.flow_tables.remove(&PREVIOUS_TABLE)?;
    fs::rename(pins.path(NEXT_FLOWS), pins.path(FLOWS))
        .context("cannot pin the resized flow table")?;
    Ok(new.capacity() == entries)
}
