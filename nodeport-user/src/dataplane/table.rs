//! A pinned map with typed keys and values.

use std::{
    collections::HashMap,
    hash::Hash,
    io,
    marker::PhantomData,
    os::fd::BorrowedFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use aya_obj::generated::{BPF_ANY, BPF_EXIST, BPF_NOEXIST};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use super::sys::{self, RawMap};

pub trait Stored: IntoBytes + TryFromBytes + Immutable + Copy {}
impl<T: IntoBytes + TryFromBytes + Immutable + Copy> Stored for T {}

pub struct Table<K, V> {
    map: RawMap,
    path: PathBuf,
    types: PhantomData<fn(K) -> V>,
}

impl<K: Stored, V: Stored> Table<K, V> {
    pub fn open(path: &Path) -> Result<Self> {
        let map = sys::open_pin(path).and_then(RawMap::new);
        let map = map.with_context(|| format!("cannot open the map {}", path.display()))?;
        let found = (map.info.key_size as usize, map.info.value_size as usize);
        ensure!(
            found == (size_of::<K>(), size_of::<V>()),
            "{} is not the map that its name and layout version promise; `nodeport uninstall` removes it",
            path.display()
        );
        Ok(Self {
            map,
            path: path.to_owned(),
            types: PhantomData,
        })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.map.fd()
    }

    pub fn id(&self) -> u32 {
        self.map.info.id
    }

    pub fn capacity(&self) -> u32 {
        self.map.info.max_entries
    }

    fn failure(&self, action: &str, error: io::Error) -> anyhow::Error {
        let name = self.path.file_name().unwrap_or_default().display();
        match error.raw_os_error() {
            Some(libc::E2BIG | libc::ENOSPC) => {
                anyhow!("the {name} map is full ({} entries)", self.capacity())
            }
            _ => anyhow!(error).context(format!("cannot {action} the {name} map")),
        }
    }

    /// One value for each CPU from a per-CPU map, otherwise one; none if the key is absent.
    pub fn get_all(&self, key: &K) -> Result<Vec<V>> {
        let mut bytes = vec![0; self.map.value_size];
        match self.map.lookup(key.as_bytes(), &mut bytes) {
            Ok(()) => Ok(bytes.chunks(size_of::<V>()).filter_map(decode).collect()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            Err(error) => Err(self.failure("read", error)),
        }
    }

    pub fn get(&self, key: &K) -> Result<Option<V>> {
        Ok(self.get_all(key)?.pop())
    }

    /// In a per-CPU map, sets every CPU's value.
    pub fn insert(&self, key: &K, value: &V) -> Result<()> {
        let bytes = value
            .as_bytes()
            .repeat(self.map.value_size / size_of::<V>());
        let result = self.map.update(key.as_bytes(), &bytes, BPF_ANY);
        result.map_err(|error| self.failure("write", error))
    }

    /// Leaves an existing entry as it is.
    pub fn insert_if_absent(&self, key: &K, value: &V) -> Result<()> {
        match self
            .map
            .update(key.as_bytes(), value.as_bytes(), BPF_NOEXIST)
        {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                Err(self.failure("write", error))
            }
            _ => Ok(()),
        }
    }

    /// Leaves an absent entry absent.
    pub(crate) fn replace(&self, key: &K, value: &V) -> Result<()> {
        match self.map.update(key.as_bytes(), value.as_bytes(), BPF_EXIST) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(self.failure("write", error))
            }
            _ => Ok(()),
        }
    }

    /// An absent key is not an error.
    pub fn remove(&self, key: &K) -> Result<()> {
        match self.map.delete(key.as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(self.failure("write", error))
            }
            _ => Ok(()),
        }
    }

    /// Entries that are not valid values of their types, which only a stranger can write, are skipped.
    pub fn for_each(&self, mut visit: impl FnMut(K, V)) -> Result<()> {
        let result = self.map.for_each(|key, value| {
            if let (Some(key), Some(value)) = (decode(key), decode(value)) {
                visit(key, value);
            }
        });
        result.map_err(|error| self.failure("read", error))
    }

    /// After a failure it visits no more.
    pub(crate) fn try_for_each(&self, mut visit: impl FnMut(K, V) -> Result<()>) -> Result<()> {
        let mut outcome = Ok(());
        self.for_each(|key, value| {
            if outcome.is_ok() {
                outcome = visit(key, value);
            }
        })?;
        outcome
    }

    pub fn entries(&self) -> Result<Vec<(K, V)>> {
        let mut entries = Vec::new();
        self.for_each(|key, value| entries.push((key, value)))?;
        Ok(entries)
    }

    pub fn count(&self) -> Result<usize> {
        let mut count = 0;
        let result = self.map.for_each(|_, _| count += 1);
        result.map_err(|error| self.failure("read", error))?;
        Ok(count)
    }

    /// Makes the map hold exactly `wanted`. For small maps that only the caller writes.
    pub fn mirror(&self, wanted: &HashMap<K, V>) -> Result<()>
    where
        K: Eq + Hash,
    {
        for (key, value) in wanted {
            self.insert(key, value)?;
        }
        let mut keys = self.keys()?;
        keys.retain(|key| !wanted.contains_key(key));
        keys.iter().try_for_each(|key| self.remove(key))
    }

    /// One by one: prefix tries cannot be read in batches on every kernel.
    pub(crate) fn keys(&self) -> Result<Vec<K>> {
        let mut keys: Vec<Vec<u8>> = Vec::new();
        loop {
            match self.map.next_key(keys.last().map(Vec::as_slice)) {
                Ok(key) => keys.push(key),
                Err(error) if error.kind() == io::ErrorKind::NotFound => break,
                Err(error) => return Err(self.failure("read", error)),
            }
        }
        Ok(keys.iter().filter_map(|key| decode(key)).collect())
    }
}

/// An array, mostly of one value.
impl<V: Stored> Table<u32, V> {
    pub fn value(&self) -> Result<V> {
        let value = self.get(&0)?;
        value.with_context(|| format!("{} holds no valid value", self.path.display()))
    }

    /// All of an array of any length.
    pub(crate) fn values(&self) -> Result<Vec<V>> {
        let mut values = Vec::with_capacity(self.capacity() as usize);
        self.for_each(|_, value| values.push(value))?;
        Ok(values)
    }

    pub fn set_value(&self, value: &V) -> Result<()> {
        self.insert(&0, value)
    }
}

fn decode<T: Stored>(bytes: &[u8]) -> Option<T> {
    T::try_read_from_bytes(bytes).ok()
}
