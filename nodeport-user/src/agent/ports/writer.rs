//! Writes ports into the maps.
//!
//! The steps are ordered so that the programs never see half a change, and so that a kill between
//! any two leaves nothing that the next writer does not mend.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nodeport_common::*;

use super::{
    encoding::{Installed, encode, encode_owner},
    guards::Guards,
    interest::{Bits, Interest},
};
use crate::{
    cluster::services::{catalog::Wanted, exposure::Ranges, objects::Name},
    dataplane::{
        clock,
        frontends::{AddressTraits, PortEntry, PortKey},
        maps::Maps,
        outcomes::OutcomeMaps,
        ports,
        text::to_field,
    },
};

/// How long `explain` can tell who last had a port: longer than the allocator takes to repair a leak.
const RELEASE_HISTORY: Duration = Duration::from_secs(15 * 60);

pub struct Writer {
    maps: Arc<Maps>,
    installed: HashMap<PortKey, Installed>,
    /// An earlier agent's ports, until their backends have been read.
    unread: HashSet<PortKey>,
    /// The longest free first, so that draining flows are not counted for a new owner.
    free_slots: VecDeque<u32>,
    last_revision: u32,
    losses: u64,
    interest: Interest,
    guards: Guards,
    outcomes: Option<OutcomeMaps>,
}

impl Writer {
    /// Takes over whatever an earlier agent left in the maps. It reads no backends, so that it can
    /// write soon; [`Self::finish_adoption`] must follow.
    pub fn adopt(maps: Arc<Maps>) -> Result<Self> {
        let services = maps.ports()?;
        let mut slots = maps.revisions.entries()?;
        let last_revision = slots
            .iter()
            .map(|&(_, revision)| revision)
            .max()
            .unwrap_or(0);
        let mut is_used = vec![false; slots.len()];
        for (_, entry) in &services {
            let Frontend { slot, revision, .. } = entry.service.frontend;
            if slots.get(slot as usize) != Some(&(slot, revision)) {
                maps.revisions.insert(&slot, &revision)?;
            }
            is_used[slot as usize] = true;
        }
        slots.retain(|&(slot, _)| !is_used[slot as usize]);
        slots.sort_by_key(|&(_, revision)| revision);
        let mut interest = Interest::adopt(&maps.interest)?;
        Ok(Self {
            guards: Guards::adopt(maps.clone(), &mut interest)?,
            installed: HashMap::with_capacity(services.len()),
            unread: services.iter().map(|&(key, _)| key).collect(),
            free_slots: slots.into_iter().map(|(slot, _)| slot).collect(),
            last_revision,
            losses: 0,
            interest,
            outcomes: None,
            maps,
        })
    }

    /// Has it start a new port's outcomes from zero, and forget those of a backend that leaves.
    pub(crate) fn keeping(self, outcomes: OutcomeMaps) -> Self {
        Self {
            outcomes: Some(outcomes),
            ..self
        }
    }

    /// Reads the ports that have not been written since, and removes what a kill left behind.
    pub fn finish_adoption(&mut self) -> Result<()> {
        for key in self.unread.clone() {
            self.read_if_unread(key)?;
        }
        self.interest.release_unheld();
        let sizes: HashMap<_, _> = (self.installed.iter())
            .map(|(key, port)| (key, port.service.frontend))
            .map(|(key, frontend)| {
                (
                    (key.address.is_some(), key.service, frontend.revision),
                    frontend.set_size(),
                )
            })
            .collect();
        for (table, is_at_address) in self.maps.backend_tables().zip([false, true]) {
            let mut orphans = Vec::new();
            table.for_each(|key, _| {
                // An unfinished set may have the revision of one that was written since, and be longer.
                let size = sizes.get(&(is_at_address, key.service, key.revision));
                orphans.extend(size.is_none_or(|&size| key.index >= size).then_some(key));
            })?;
            orphans.iter().try_for_each(|key| table.remove(key))?;
        }
        Ok(())
    }

    fn read_if_unread(&mut self, key: PortKey) -> Result<()> {
        if self.unread.contains(&key) {
            if let Some((PortEntry { service, traits }, set)) = ports::read_whole(&self.maps, key)?
            {
                let (backends, guard) = (set.into(), self.guards.set_of(key));
                let port = Installed {
                    service,
                    traits,
                    backends,
                    guard,
                };
                port.bits(key).for_each(|bit| self.interest.hold(bit));
                self.installed.insert(key, port);
            }
            self.unread.remove(&key);
        }
        Ok(())
    }

    /// Of the node ports.
    pub fn installed_keys(&self) -> impl Iterator<Item = ServiceKey> {
        self.served_keys()
            .filter(|key| key.address.is_none())
            .map(|key| key.service)
    }

    pub(crate) fn served_keys(&self) -> impl Iterator<Item = PortKey> {
        self.installed.keys().chain(&self.unread).copied()
    }

    pub(crate) fn guarded_keys(&self) -> impl Iterator<Item = PortKey> {
        self.guards.keys()
    }

    pub(crate) fn has_ranges(&self, key: PortKey, ranges: Option<&Ranges>) -> bool {
        match ranges {
            Some(ranges) => self.guards.guards_with(key, ranges).is_some(),
            None => self.guards.set_of(key).is_none(),
        }
    }

    pub(crate) fn serves(&self, key: PortKey) -> bool {
        self.installed.contains_key(&key) || self.unread.contains(&key)
    }

    pub(crate) fn has_given(&self, key: PortKey, service: &Name, uid: &str) -> bool {
        let port = self.installed.get(&key);
        port.is_some_and(|port| port.service.owner == encode_owner(service, uid))
    }

    /// It changes with every write that changes anything.
    pub(crate) fn last_revision(&self) -> u32 {
        self.last_revision
    }

    /// How many writes have taken from a port a backend that its flows may have.
    pub(crate) fn losses(&self) -> u64 {
        self.losses
    }

    pub fn backend_count(&self) -> usize {
        self.installed
            .values()
            .map(|port| port.backends.len())
            .sum()
    }

    /// On failure the port keeps its last state, unless that was another Service's.
    pub fn write(&mut self, key: ServiceKey, wanted: &Wanted) -> Result<()> {
        self.write_at(key.into(), wanted, None, None)
    }

    /// The same for any way in. Its source ranges come first and go last, so it is never open to others.
    pub(crate) fn write_at(
        &mut self,
        key: PortKey,
        wanted: &Wanted,
        traits: Option<AddressTraits>,
        ranges: Option<&Ranges>,
    ) -> Result<()> {
        self.read_if_unread(key)?;
        let Some(ranges) = ranges else {
            self.write_port(key, wanted, traits, None)?;
            return self.guards.remove(key, &mut self.interest);
        };
        let guarded = self.guards.write(key, ranges, &mut self.interest);
        match (self.guards.guards_with(key, ranges), wanted) {
            // Removed, it would be kube-proxy's, and open to all.
            (None, Wanted::Served(frontend)) => {
                let mut refusing = frontend.clone();
                refusing.backends = Default::default();
                self.write_port(key, &Wanted::Served(refusing), traits, None)?;
            }
            (set, _) => self.write_port(key, wanted, traits, set)?,
        }
        guarded
    }

    fn write_port(
        &mut self,
        key: PortKey,
        wanted: &Wanted,
        traits: Option<AddressTraits>,
        guard: Option<u32>,
    ) -> Result<()> {
        match wanted {
            Wanted::Unclaimed => self.remove(key, ReleaseCause::Deleted),
            Wanted::LeftAlone { service, uid } => self.leave_to(key, encode_owner(service, uid)),
            Wanted::Served(frontend) => {
                let port = encode(key, frontend, traits, guard);
                let owner = port.service.owner;
                let result = self.install(key, port);
                if result.is_err()
                    && self
                        .installed
                        .get(&key)
                        .is_some_and(|old| old.service.owner != owner)
                {
                    self.remove(key, ReleaseCause::Deleted)?;
                }
                result
            }
        }
    }

    /// A port must not refuse, nor lead to its last owner's pods, once another Service has it.
    fn leave_to(&mut self, key: PortKey, claimant: Owner) -> Result<()> {
        let cause = |owner: Owner| match owner == claimant {
            true => ReleaseCause::HandedOver,
            false => ReleaseCause::Replaced,
        };
        if let Some(port) = self.installed.get(&key) {
            return self.remove(key, cause(port.service.owner));
        }
        match self
            .maps
            .released
            .get(&key.service)?
            .filter(|_| key.address.is_none())
        {
            Some(release) if release.cause != cause(release.owner) => {
                let cause = cause(release.owner);
                self.maps
                    .released
                    .insert(&key.service, &Release { cause, ..release })
            }
            _ => Ok(()),
        }
    }

    fn next_revision(&mut self) -> u32 {
        self.last_revision = self.last_revision.wrapping_add(1).max(1);
        self.last_revision
    }

    fn install(&mut self, key: PortKey, mut port: Installed) -> Result<()> {
        let size = port.backends.len();
        ensure!(
            size < 1 << MAX_SET_SIZE_LOG2,
            "{size} backends are more than one port can have"
        );
        let kept = self
            .installed
            .get(&key)
            .filter(|old| old.service.owner == port.service.owner);
        let keeps_slot = kept.is_some();
        if let Some(old) = kept {
            port.service.frontend.slot = old.service.frontend.slot;
            port.service.frontend.revision = old.service.frontend.revision;
            if *old == port {
                return Ok(());
            }
        } else {
            let slot = *self
                .free_slots
                .front()
                .with_context(|| format!("the services map is full ({MAX_FRONTENDS} entries)"))?;
            self.maps.counters.insert(&slot, &Counters::default())?;
            (self.outcomes.iter()).try_for_each(|maps| maps.reset(slot))?;
            port.service.frontend.slot = slot;
        }
        port.service.frontend.revision = self.next_revision();

        if let Err(error) = self.switch_to(key, &port) {
            self.remove_backends(key, &port)?;
            return Err(error);
        }
        if !keeps_slot {
            self.free_slots.pop_front();
        }
        port.bits(key).for_each(|bit| self.interest.hold(bit));
        match self.installed.insert(key, port) {
            Some(old) => self.discard(key, &old, !keeps_slot),
            None => Ok(()),
        }
    }

    /// Writes the new set beside the old, and then switches with one update.
    fn switch_to(&mut self, key: PortKey, port: &Installed) -> Result<()> {
        for bit in port.bits(key) {
            self.interest.set(&self.maps.interest, bit)?;
        }
        for (backend_key, &wire) in port.backend_keys(key).zip(&port.backends) {
            let endpoint =
                to_field(&SocketAddr::new(wire.address.ip(), wire.port.number()).to_string());
            (self.maps.backends_of(key)?).insert(&backend_key, &Backend { endpoint, wire })?;
        }
        let Frontend { slot, revision, .. } = port.service.frontend;
        if self
            .installed
            .get(&key)
            .is_some_and(|old| old.service.frontend.slot != slot)
        {
            self.retire(key, ReleaseCause::Deleted)?;
        }
        self.maps.revisions.insert(&slot, &revision)?;
        self.maps.put_port(key, &port.entry())
    }

    fn remove(&mut self, key: PortKey, cause: ReleaseCause) -> Result<()> {
        self.retire(key, cause)?;
        self.maps.remove_port(key)?;
        match self.installed.remove(&key) {
            Some(old) => self.discard(key, &old, true),
            None => Ok(()),
        }
    }

    /// Records that the owner is leaving, and makes its UDP flows ask about their backends.
    fn retire(&mut self, key: PortKey, cause: ReleaseCause) -> Result<()> {
        let Some(Service { owner, frontend }) = self.installed.get(&key).map(|old| old.service)
        else {
            return Ok(());
        };
        let release = Release {
            owner,
            unix_time: clock::unix_time(),
            at: clock::now(),
            cause,
        };
        // An address that a Service gives up may be a real host's next, so it must not refuse.
        if key.address.is_none()
            && let Err(error) = self.maps.released.insert(&key.service, &release)
        {
            tracing::warn!(
                port = key.port(),
                "removing the port without a record of its release: {error:#}"
            );
        }
        let revision = self.next_revision();
        self.maps.revisions.insert(&frontend.slot, &revision)
    }

    fn discard(&mut self, key: PortKey, old: &Installed, frees_slot: bool) -> Result<()> {
        old.bits(key).for_each(|bit| self.interest.release(bit));
        let (slot, policy) = (old.service.frontend.slot, old.service.frontend.policy);
        let new = self.installed.get(&key);
        let kept: HashSet<_> = new.iter().flat_map(|new| &new.backends).collect();
        let lost = || {
            old.backends
                .iter()
                .filter(|backend| !kept.contains(backend))
        };
        let has_new_policy = new.is_some_and(|new| new.service.frontend.policy != policy);
        self.losses +=
            u64::from(lost().next().is_some() || (has_new_policy && !old.backends.is_empty()));
        if let Some(maps) = &self.outcomes
            && maps
                .port_outcomes
                .get(&slot)?
                .is_some_and(|port| port.flows.opened > 0)
        {
            let dialled = WirePort::new(key.port());
            lost().try_for_each(|backend| maps.forget(&BackendId::new(slot, dialled, backend)))?;
        }
        if frees_slot {
            self.free_slots.push_back(slot);
            (self.outcomes.iter()).try_for_each(|maps| maps.forget_rejections(slot))?;
        }
        self.remove_backends(key, old)
    }

    fn remove_backends(&self, key: PortKey, port: &Installed) -> Result<()> {
        let table = self.maps.backends_of(key)?;
        port.backend_keys(key)
            .try_for_each(|key| table.remove(&key))
    }

    /// Forgets old releases, and the interest in what no Service or flow has any more.
    pub fn tidy(&mut self, needed_by_flows: &Bits) -> Result<()> {
        for (key, release) in self.maps.released.entries()? {
            if clock::elapsed(release.at) > RELEASE_HISTORY {
                self.maps.released.remove(&key)?;
            }
        }
        if !self.unread.is_empty() {
            return Ok(());
        }
        self.interest
            .clear_unneeded(&self.maps.interest, needed_by_flows)
    }
}
