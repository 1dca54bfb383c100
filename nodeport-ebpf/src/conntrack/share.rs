//! Keeps one Service from filling the flow table.
//!
//! A Service may add a flow while it holds less than a multiple of the room that is free. So one
//! alone can have nearly all of the table, and always leaves some for the others.

use nodeport_common::*;

use crate::{
    maps::{FLOW_ACCOUNTS, FLOW_COUNTS, FLOW_LIMIT},
    shared::{Values, field},
};

/// The multiples. A handshake that was admitted should find room when it ends.
pub const TO_OPEN: i64 = 32;
pub const TO_ESTABLISH: i64 = 128;

#[inline(always)]
fn cell_of(slot: u32) -> u32 {
    let account = FLOW_ACCOUNTS.find(&slot);
    account.map_or(slot, |account| {
        slot.wrapping_sub(field!(account.distance).get())
    })
}

#[inline(always)]
fn held(cell: u32) -> i64 {
    let Some(account) = FLOW_ACCOUNTS.find(&cell) else {
        return 0;
    };
    FLOW_COUNTS.read(&cell).unwrap_or(0) + i64::from(field!(account.correction).get())
}

#[inline(never)]
pub fn allows(slot: u32, multiple: i64) -> bool {
    let free = i64::from(FLOW_LIMIT.read(&0).unwrap_or(0)) - held(TABLE_CELL);
    free > 0 && held(cell_of(slot)) < multiple * free
}

#[inline(never)]
pub fn count(slot: u32, change: i64) {
    if let Some(count) = FLOW_COUNTS.find(&TABLE_CELL) {
        count.add_atomically(change);
    }
    if let Some(count) = FLOW_COUNTS.find(&cell_of(slot)) {
        count.add_atomically(change);
    }
}
