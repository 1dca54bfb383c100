//! Writes source ranges. Whatever fails, a guard admits no client that its Service does not.
//!
//! Ways in that have the same ranges share one set. A set is filled before a guard names it, and
//! deleted once none does.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result};
use ipnet::IpNet;
use nodeport_common::{interest::Bit, *};

use super::interest::Interest;
use crate::{
    cluster::services::exposure::Ranges,
    dataplane::{frontends::PortKey, maps::Maps},
    host::plan::prefix_key,
};

struct Set {
    ranges: Ranges,
    /// So many of them are in the map.
    written: usize,
    users: usize,
}

pub(super) struct Guards {
    maps: Arc<Maps>,
    installed: HashMap<PortKey, u32>,
    sets: HashMap<u32, Set>,
    ids: HashMap<Ranges, u32>,
    last_id: u32,
}

fn bits(key: PortKey) -> impl Iterator<Item = Bit> {
    let of_guard = [key.port(), 0].map(|port| Bit::of_guard(WirePort::new(port)));
    key.bits().into_iter().chain(of_guard)
}

/// The set and the range that a key of the trie stands for.
fn decode(key: &PrefixKey) -> Option<(u32, IpNet)> {
    let address = key.data.address.ip();
    let length = key
        .length
        .checked_sub(u32::BITS + if address.is_ipv4() { 96 } else { 0 })?;
    Some((key.scope(), IpNet::new(address, length as u8).ok()?))
}

impl Guards {
    /// Takes over an earlier agent's, and removes the sets that a kill left behind.
    pub(super) fn adopt(maps: Arc<Maps>, interest: &mut Interest) -> Result<Self> {
        let mut guards = Self {
            maps: maps.clone(),
            installed: HashMap::new(),
            sets: HashMap::new(),
            ids: HashMap::new(),
            last_id: 0,
        };
        let Some(stored) = &maps.at_addresses else {
            return Ok(guards);
        };
        let mut found = HashMap::<_, Vec<_>>::new();
        for (id, range) in stored.source_ranges.keys()?.iter().filter_map(decode) {
            found.entry(id).or_default().push(range);
        }
        for (key, guard) in stored.guards.entries()? {
            found.entry(guard.set).or_default();
            guards.installed.insert(key.into(), guard.set);
            // The first release clears the bits that it does not know.
            for bit in bits(key.into()) {
                interest.set(&maps.interest, bit)?;
                interest.hold(bit);
            }
        }
        for (id, mut ranges) in found {
            ranges.sort();
            let (written, ranges) = (ranges.len(), Ranges::from(ranges));
            guards.ids.insert(ranges.clone(), id);
            guards.sets.insert(
                id,
                Set {
                    ranges,
                    written,
                    users: 0,
                },
            );
            guards.last_id = guards.last_id.max(id);
        }
        for id in guards.installed.values() {
            guards.sets.entry(*id).and_modify(|set| set.users += 1);
        }
        Vec::from_iter(guards.sets.keys().copied())
            .into_iter()
            .try_for_each(|id| guards.drop_if_unused(id))?;
        Ok(guards)
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = PortKey> {
        self.installed.keys().copied()
    }

    pub(super) fn set_of(&self, key: PortKey) -> Option<u32> {
        self.installed.get(&key).copied()
    }

    /// The key's set, if that is one of these ranges and not an older one.
    pub(super) fn guards_with(&self, key: PortKey, ranges: &Ranges) -> Option<u32> {
        self.set_of(key)
            .filter(|id| self.ids.get(ranges) == Some(id))
    }

    /// Ranges that find no room are left out, and a later call adds them.
    pub(super) fn write(
        &mut self,
        key: PortKey,
        ranges: &Ranges,
        interest: &mut Interest,
    ) -> Result<()> {
        let id = *self.ids.entry(ranges.clone()).or_insert_with(|| {
            self.last_id += 1;
            self.last_id
        });
        self.sets.entry(id).or_insert_with(|| Set {
            ranges: ranges.clone(),
            written: 0,
            users: 0,
        });
        // The old set may be what is in the way, so the last word comes once it has gone.
        let _ = self.fill(id);
        if self.set_of(key) != Some(id) {
            let switched = self.switch(key, id, interest);
            self.drop_if_unused(id)?;
            switched?;
        }
        self.fill(id)
            .context("some of its source ranges admit nobody yet")
    }

    fn switch(&mut self, key: PortKey, id: u32, interest: &mut Interest) -> Result<()> {
        let guard = Guard {
            set: id,
            last_dropped_at: Tick(0),
            last_dropped: ANY_NODE_ADDRESS,
        };
        self.maps
            .frontend_maps()?
            .guards
            .insert(&key.stored(), &guard)?;
        self.sets.entry(id).and_modify(|set| set.users += 1);
        match self.installed.insert(key, id) {
            Some(old) => self.leave(old),
            None => bits(key).try_for_each(|bit| {
                let outcome = interest.set(&self.maps.interest, bit);
                interest.hold(bit);
                outcome
            }),
        }
    }

    pub(super) fn remove(&mut self, key: PortKey, interest: &mut Interest) -> Result<()> {
        let Some(id) = self.set_of(key) else {
            return Ok(());
        };
        self.maps.frontend_maps()?.guards.remove(&key.stored())?;
        self.installed.remove(&key);
        bits(key).for_each(|bit| interest.release(bit));
        self.leave(id)
    }

    fn fill(&mut self, id: u32) -> Result<()> {
        let (table, set) = (
            &self.maps.frontend_maps()?.source_ranges,
            self.sets.get_mut(&id).context("no such set")?,
        );
        while let Some(&range) = set.ranges.get(set.written) {
            table.insert(&prefix_key(id, range), &1)?;
            set.written += 1;
        }
        Ok(())
    }

    fn leave(&mut self, id: u32) -> Result<()> {
        self.sets.entry(id).and_modify(|set| set.users -= 1);
        self.drop_if_unused(id)
    }

    fn drop_if_unused(&mut self, id: u32) -> Result<()> {
        let Some(set) = self.sets.get(&id).filter(|set| set.users == 0) else {
            return Ok(());
        };
        let table = &self.maps.frontend_maps()?.source_ranges;
        (set.ranges[..set.written].iter())
            .try_for_each(|&range| table.remove(&prefix_key(id, range)))?;
        if self.ids.get(&set.ranges) == Some(&id) {
            self.ids.remove(&set.ranges);
        }
        self.sets.remove(&id);
        Ok(())
    }
}
