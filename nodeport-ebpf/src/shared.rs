//! Map values in place.
//!
//! The kernel keeps a value's memory valid while the program runs, but another CPU may write it, and
//! may recycle it for another key once it is deleted. So there is never a reference to one: a program
//! copies what it reads, and writes field by field.

use core::ptr::{self, NonNull};

use aya_ebpf::{
    bindings::{BPF_ANY, BPF_NOEXIST},
    btf_maps::{Array, HashMap, LruHashMap, PerCpuArray},
};

pub struct Shared<V>(NonNull<V>);

impl<V> Clone for Shared<V> {
    #[inline(always)]
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for Shared<V> {}

impl<V> Shared<V> {
    /// # Safety
    /// `value` must point into a map value, whose every writer stores only valid fields.
    #[inline(always)]
    pub unsafe fn new(value: *mut V) -> Self {
        // SAFETY: a pointer into a map value is not null.
        Self(unsafe { NonNull::new_unchecked(value) })
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *mut V {
        self.0.as_ptr()
    }
}

impl<V: Copy> Shared<V> {
    /// Each field is valid, but two of them may come from different writes.
    #[inline(always)]
    pub fn get(self) -> V {
        // SAFETY: see `new`.
        unsafe { self.0.read() }
    }

    /// As [`Self::get`], with no stop on the stack.
    #[inline(always)]
    pub fn copy_to(self, place: &mut V) {
        // SAFETY: see `new`. Nothing has a reference to shared memory, so `place` is elsewhere.
        unsafe { ptr::copy_nonoverlapping(self.as_ptr(), place, 1) }
    }

    #[inline(always)]
    pub fn copy_from(self, value: &V) {
        // SAFETY: as for `copy_to`.
        unsafe { ptr::copy_nonoverlapping(value, self.as_ptr(), 1) }
    }

    #[inline(always)]
    pub fn set(self, value: V) {
        // SAFETY: see `new`.
        unsafe { self.0.write(value) }
    }
}

impl Shared<u64> {
    /// For per-CPU counters.
    #[inline(always)]
    pub fn add(self, amount: u64) {
        self.set(self.get() + amount);
    }

    /// One load, which the compiler cannot repeat or split.
    #[inline(always)]
    pub fn get_once(self) -> u64 {
        // SAFETY: see `new`.
        unsafe { self.0.read_volatile() }
    }
}

impl Shared<i64> {
    /// The compiler's own atomic addition also fetches, which needs Linux 5.12.
    #[inline(always)]
    pub fn add_atomically(self, amount: i64) {
        // SAFETY: see `new`.
        unsafe {
            core::arch::asm!("lock *(u64 *)({} + 0) += {}", in(reg) self.as_ptr(), in(reg) amount);
        }
    }
}

impl Shared<i32> {
    #[inline(always)]
    pub fn add_atomically(self, amount: i32) {
        // SAFETY: see `new`.
        unsafe {
            core::arch::asm!("lock *(u32 *)({} + 0) += {}", in(reg) self.as_ptr(), in(wreg) amount);
        }
    }
}

/// A part of a [`Shared`] value, as in `field!(flow.hop)`.
macro_rules! field {
    ($value:ident . $($part:tt)+) => {{
        let whole = $crate::shared::Shared::as_ptr($value);
        // SAFETY: a part of a map value is in the map value too.
        unsafe { $crate::shared::Shared::new(&raw mut (*whole).$($part)+) }
    }};
}
pub(crate) use field;

pub trait Values<K, V> {
    fn find(&self, key: &K) -> Option<Shared<V>>;

    #[inline(always)]
    fn has(&self, key: &K) -> bool {
        self.find(key).is_some()
    }

    #[inline(always)]
    fn read(&self, key: &K) -> Option<V>
    where
        V: Copy,
    {
        self.find(key).map(Shared::get)
    }
}

/// Each method tells whether it succeeded.
pub trait Entries<K, V> {
    fn put(&self, key: &K, value: &V) -> bool;
    fn put_new(&self, key: &K, value: &V) -> bool;
    fn delete(&self, key: &K) -> bool;
}

macro_rules! hash_map_access {
    ($($map:ident),*) => {$(
        impl<K, V, const N: usize, const FLAGS: usize> Values<K, V> for $map<K, V, N, FLAGS> {
            #[inline(always)]
            fn find(&self, key: &K) -> Option<Shared<V>> {
                // SAFETY: the pointer is to a map value.
                self.get_ptr_mut(key).map(|value| unsafe { Shared::new(value) })
            }
        }

        impl<K, V, const N: usize, const FLAGS: usize> Entries<K, V> for $map<K, V, N, FLAGS> {
            #[inline(always)]
            fn put(&self, key: &K, value: &V) -> bool {
                self.insert(key, value, BPF_ANY.into()).is_ok()
            }

            #[inline(always)]
            fn put_new(&self, key: &K, value: &V) -> bool {
                self.insert(key, value, BPF_NOEXIST.into()).is_ok()
            }

            #[inline(always)]
            fn delete(&self, key: &K) -> bool {
                self.remove(key).is_ok()
            }
        }
    )*};
}

macro_rules! array_access {
    ($($map:ident),*) => {$(
        impl<V, const N: usize, const FLAGS: usize> Values<u32, V> for $map<V, N, FLAGS> {
            #[inline(always)]
            fn find(&self, index: &u32) -> Option<Shared<V>> {
                // SAFETY: the pointer is to a map value.
                self.get_ptr_mut(*index).map(|value| unsafe { Shared::new(value) })
            }
        }
    )*};
}

hash_map_access!(HashMap, LruHashMap);
array_access!(Array, PerCpuArray);
