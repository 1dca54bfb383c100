//! Where flow entries are kept, and how they move between the tables.
//!
//! An entry that moves is written to its new table before it leaves the old one, and is looked for
//! in the order that it moves in, so that a concurrent packet finds it in one or the other.

use nodeport_common::{CURRENT_TABLE, Flow, PREVIOUS_TABLE, Side, Tuple};

use crate::{
    maps::{Entries, FLOW_TABLES, FLOWS_FULL, PENDING, Values},
    shortcut,
    work::Work,
};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Table {
    None,
    Pending,
    /// The established table that a resize is emptying.
    Previous,
    Established,
}

#[inline(always)]
pub fn established<'run>(key: &Tuple) -> Option<&'run mut Flow> {
    FLOW_TABLES.get(CURRENT_TABLE)?.find(key)
}

#[inline(always)]
fn previous<'run>(key: &Tuple) -> Option<&'run mut Flow> {
    FLOW_TABLES.get(PREVIOUS_TABLE)?.find(key)
}

/// For writing: the newest copy, or else an entry that a resize has yet to move. It can miss one
/// that is moving, which [`is_established`] cannot.
#[inline(always)]
pub fn any_established<'run>(key: &Tuple) -> Option<&'run mut Flow> {
    established(key).or_else(|| previous(key))
}

#[inline(always)]
pub fn is_established(key: &Tuple) -> bool {
    previous(key).is_some() || established(key).is_some()
}

#[inline(never)]
fn load(key: &Tuple, into: &mut Flow) -> Table {
    let (flow, table) = if let Some(flow) = PENDING.find(key) {
        (flow, Table::Pending)
    } else if let Some(flow) = previous(key) {
        (flow, Table::Previous)
    } else if let Some(flow) = established(key) {
        (flow, Table::Established)
    } else {
        return Table::None;
    };
    *into = *flow;
    table
}

#[inline(always)]
pub fn load_flow(mut work: Work) {
    let scratch = &mut *work;
    scratch.table = load(&scratch.packet.tuple, &mut scratch.flow);
}

/// Loads the entry under `twin_key`.
#[inline(always)]
pub fn load_twin(mut work: Work) {
    let scratch = &mut *work;
    scratch.twin_table = load(&scratch.twin_key, &mut scratch.twin);
}

/// The same, for the other direction of `work.flow`, which is nearly always in the same table.
#[inline(always)]
pub fn load_own_twin(mut work: Work) {
    if work.table == Table::Established
        && let Some(twin) = established(&work.twin_key)
    {
        work.twin = *twin;
        work.twin_table = Table::Established;
    } else {
        load_twin(work);
    }
}

#[inline(always)]
pub fn is_awaited_at_egress(mut work: Work) -> bool {
    work.twin_key = work.packet.tuple;
    work.twin_key.side = Side::Egress;
    established(&work.twin_key).is_some()
}

/// The packet's own entry in place.
#[inline(always)]
pub fn stored_flow<'run>(work: Work) -> Option<&'run mut Flow> {
    match work.table {
        Table::Pending => PENDING.find(&work.packet.tuple),
        Table::Previous => previous(&work.packet.tuple),
        _ => established(&work.packet.tuple),
    }
}

#[inline(never)]
fn delete_established(key: &Tuple) {
    shortcut::forget(key);
    if let Some(table) = FLOW_TABLES.get(PREVIOUS_TABLE) {
        table.delete(key);
    }
    if let Some(table) = FLOW_TABLES.get(CURRENT_TABLE) {
        table.delete(key);
    }
}

#[inline(always)]
pub fn delete(key: &Tuple, table: Table) {
    match table {
        Table::Pending => drop(PENDING.delete(key)),
        _ => delete_established(key),
    }
}

/// Moves both directions to the established table. Without room they stay where they are.
#[inline(always)]
pub fn promote(work: Work) -> bool {
    let Some(table) = FLOW_TABLES.get(CURRENT_TABLE) else {
        return false;
    };
    let (key, twin_key) = (&work.packet.tuple, &work.twin_key);
    if !(table.put(twin_key, &work.twin) && table.put(key, &work.flow)) {
        if work.twin_table == Table::Pending {
            table.delete(twin_key);
        }
        set_full(true);
        return false;
    }
    PENDING.delete(key);
    PENDING.delete(twin_key);
    // As a resize begins, the previous table is still the current one too.
    if let Some(previous) = FLOW_TABLES.get(PREVIOUS_TABLE)
        && !core::ptr::eq(previous, table)
    {
        previous.delete(key);
        previous.delete(twin_key);
    }
    true
}

/// Moves both directions to the pending table, which frees their room with no help from the agent.
#[inline(always)]
pub fn demote(work: Work) {
    PENDING.put(&work.twin_key, &work.twin);
    PENDING.put(&work.packet.tuple, &work.flow);
    if work.table != Table::Pending || work.twin_table != Table::Pending {
        delete_established(&work.twin_key);
        delete_established(&work.packet.tuple);
    }
}

#[inline(always)]
fn set_full(is_full: bool) {
    if let Some(flag) = FLOWS_FULL.find(&0) {
        *flag = is_full.into();
    }
}

/// A hash map does not tell how full it is, so after a failure this tries an entry that no packet matches.
#[inline(always)]
pub fn has_room(mut work: Work) -> bool {
    if FLOWS_FULL.find(&0).is_none_or(|flag| *flag == 0) {
        return true;
    }
    work.twin_key = work.packet.tuple;
    work.twin_key.reserved = 1;
    let table = FLOW_TABLES.get(CURRENT_TABLE);
    let has_room = table
        .is_some_and(|table| table.put(&work.twin_key, &work.flow) && table.delete(&work.twin_key));
    if has_room {
        set_full(false);
    }
    has_room
}
