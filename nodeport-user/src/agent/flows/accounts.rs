//! Tells the programs which slots are one Service's, and corrects their counts of its flows.
//!
//! The counts drift when a slot changes hands, or when two CPUs end a flow at once.

use std::collections::HashMap;

use anyhow::Result;
use nodeport_common::{Direction, Flow, FlowAccount, TABLE_CELL};

use crate::dataplane::{
    flow_table::{self, ENTRIES_PER_FLOW},
    maps::Maps,
    pins::Pins,
    room::RoomMaps,
};

/// During a resize, flows go to the new table.
pub(crate) fn write_limit(pins: &Pins, room: &RoomMaps) -> Result<()> {
    let newest = flow_table::open_all(pins)?.pop();
    let entries = newest.map_or(0, |table| table.capacity());
    room.flow_limit.set_value(&(entries / ENTRIES_PER_FLOW))
}

/// One sweep's count of the flow table.
pub(crate) struct Census {
    counted_before: Vec<i64>,
    found: Vec<i64>,
}

impl Census {
    pub(crate) fn begin(room: &RoomMaps) -> Result<Self> {
        let counted_before = room.flow_counts.values()?;
        Ok(Self {
            found: vec![0; counted_before.len()],
            counted_before,
        })
    }

    pub(crate) fn note(&mut self, flow: &Flow) {
        if flow.direction == Direction::Request {
            self.found[TABLE_CELL as usize] += 1;
            if flow.slot < TABLE_CELL {
                self.found[flow.slot as usize] += 1;
            }
        }
    }

    pub(crate) fn commit(mut self, maps: &Maps, room: &RoomMaps) -> Result<()> {
        let counted_after = room.flow_counts.values()?;
        let distances = distances(maps)?;
        for (&slot, &distance) in &distances {
            let flows = std::mem::take(&mut self.found[slot as usize]);
            self.found[(slot - distance) as usize] += flows;
        }
        for (cell, old) in (0..).zip(room.flow_accounts.values()?) {
            let of_cell = |counts: &[i64]| counts[cell as usize];
            let counted = [of_cell(&self.counted_before), of_cell(&counted_after)];
            let new = FlowAccount {
                distance: distances.get(&cell).copied().unwrap_or(0),
                correction: corrected(old.correction, of_cell(&self.found), counted),
            };
            if new != old {
                room.flow_accounts.insert(&cell, &new)?;
            }
        }
        Ok(())
    }
}

/// From each slot in use to its Service's lowest.
fn distances(maps: &Maps) -> Result<HashMap<u32, u32>> {
    let mut slots: HashMap<_, Vec<_>> = HashMap::new();
    for (_, entry) in maps.ports()? {
        let name = crate::dataplane::text::from_field(&entry.service.owner.service);
        slots
            .entry(name)
            .or_default()
            .push(entry.service.frontend.slot);
    }
    let of_service = |slots: Vec<u32>| {
        let lowest = slots.iter().copied().min().unwrap_or(0);
        slots.into_iter().map(move |slot| (slot, slot - lowest))
    };
    Ok(slots.into_values().flat_map(of_service).collect())
}

/// Flows come and go during a sweep, so it proves a count wrong only if it found more or fewer than
/// were counted at either end.
fn corrected(correction: i32, found: i64, [before, after]: [i64; 2]) -> i32 {
    i64::from(correction).clamp(found - before.max(after), found - before.min(after)) as i32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_is_corrected_only_by_what_churn_cannot_explain() {
        assert_eq!(corrected(0, 150, [100, 200]), 0);
        assert_eq!(corrected(0, 230, [200, 100]), 30);
        assert_eq!(corrected(30, 0, [-7, -7]), 7);
    }
}
