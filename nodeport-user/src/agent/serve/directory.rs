//! Keeps what the commands' directory is made of. The main loop writes it, and never waits for a reader.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use crate::{
    cluster::services::{
        catalog::Change,
        lack::Lack,
        objects::{Name, Pod, Slice},
    },
    dataplane::frontends::PortKey,
    report::directory::Listing,
};

#[derive(Default)]
pub(crate) struct Directory(Mutex<Entries>);

#[derive(Clone, Default)]
struct Entries {
    /// By slice, with its Service.
    pods: HashMap<Name, (Name, Arc<[Pod]>)>,
    lacks: HashMap<PortKey, (Name, Lack)>,
}

impl Directory {
    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn follow(&self, change: &Change) {
        let entry = |(name, slice): (&Name, &Slice)| {
            (name.clone(), (slice.service.clone(), slice.pods.clone()))
        };
        match change {
            Change::Slice(name, Some(slice)) => self.lock().pods.extend([entry((name, slice))]),
            Change::Slice(name, None) => drop(self.lock().pods.remove(name)),
            Change::AllSlices(slices) => self.lock().pods = slices.iter().map(entry).collect(),
            Change::Service(..) | Change::AllServices(_) | Change::Node(_) => {}
        }
    }

    pub(crate) fn set_lack(&self, key: PortKey, lack: Option<(Name, Lack)>) {
        match lack {
            Some(lack) => self.lock().lacks.insert(key, lack),
            None => self.lock().lacks.remove(&key),
        };
    }

    pub(crate) fn listing(&self, is_wanted: impl Fn(&str) -> bool) -> Listing {
        let Entries { pods, lacks } = self.lock().clone();
        Listing {
            pods: (pods.into_values())
                .filter(|(service, _)| is_wanted(service.as_str()))
                .map(|(service, pods)| (service.to_string(), pods.to_vec()))
                .collect(),
            lacks: (lacks.into_iter())
                .map(|(key, (service, lack))| (key.to_string(), (service.to_string(), lack)))
                .collect(),
        }
    }
}
