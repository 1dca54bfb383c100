//! A small array of copies of busy flows' entries.
//!
//! A lookup in the flow table waits for two scattered reads, one after the other. A shortcut is one
//! read in a dense array, with no call. Each tuple has two neighbouring places there. Its flow takes
//! one that is free, and keeps it until the entry is due for its recheck or a packet is not routine.

use core::{mem::offset_of, ptr};

use nodeport_common::*;

use crate::{
    maps::{SHORTCUTS, SHORTCUTS_LOG2, Values},
    tables,
    work::Work,
};

const LAST_KEY_WORD: usize = TUPLE_WORDS - 1;

/// A tuple's place, which any CPU may write at any time.
#[derive(Clone, Copy)]
pub struct Place {
    shortcut: *mut Shortcut,
    key_hash: u64,
}

/// Reads each word of a shortcut once, so that what is used is what was checked.
macro_rules! read {
    ($place:expr, $($field:tt)+) => {
        // SAFETY: the pointer is to a map value, of which any bits are valid.
        unsafe { (&raw const (*$place.shortcut).$($field)+).read_volatile() }
    };
}

/// One term of the NH hash. Its constants differ with the word's position.
#[inline(always)]
fn mix(position: usize, word: u64) -> u64 {
    let salt = (position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let low = (word as u32).wrapping_add(salt as u32);
    let high = ((word >> 32) as u32).wrapping_add((salt >> 32) as u32);
    u64::from(low) * u64::from(high)
}

#[inline(always)]
fn fold(hash: u64) -> u32 {
    (hash >> 32) as u32 ^ hash as u32
}

#[inline(always)]
fn words(key: &Tuple) -> &[u64; TUPLE_WORDS] {
    // SAFETY: a tuple has this size and alignment, and no padding.
    unsafe { &*ptr::from_ref(key).cast() }
}

/// Only the generation check tells whether what is written here is a valid flow.
#[inline(always)]
fn flow_words<'run>(mut work: Work) -> &'run mut [u64; SHORTCUT_FLOW_WORDS] {
    // SAFETY: a flow starts with this many aligned words, with no padding.
    unsafe { &mut *ptr::from_mut(&mut work.flow).cast() }
}

/// Repeats a statement for each index. The compiler would leave a loop of volatile reads rolled.
macro_rules! unrolled {
    ($index:ident in [$($value:literal)*] of $count:expr => $body:block) => {
        const { assert!([$($value),*].len() == $count) };
        $({ let $index: usize = $value; $body })*
    };
}

impl Place {
    /// The place that holds the tuple, if one does, and otherwise the one to try for it.
    #[inline(always)]
    pub fn find(key: &Tuple, now: Tick) -> Option<(Self, bool)> {
        let mut key_hash = 0_u64;
        unrolled!(index in [0 1 2 3 4] of TUPLE_WORDS => {
            key_hash = key_hash.wrapping_add(mix(index, words(key)[index]));
        });
        let index = fold(key_hash).wrapping_mul(0x9e37_79b9) >> (u32::BITS - SHORTCUTS_LOG2);
        let at = |index| {
            Some(Self {
                shortcut: SHORTCUTS.pointer(&index)?,
                key_hash,
            })
        };
        let first = at(index)?;
        if first.holds(key) {
            return Some((first, true));
        }
        let second = at(index ^ 1)?;
        if second.holds(key) {
            return Some((second, true));
        }
        Some((if first.is_free(now) { first } else { second }, false))
    }

    #[inline(always)]
    fn holds(self, key: &Tuple) -> bool {
        let mut difference = 0;
        unrolled!(index in [0 1 2 3 4] of TUPLE_WORDS => {
            difference |= read!(self, key[index]) ^ words(key)[index];
        });
        difference == 0
    }

    /// Fills in `work.flow` as far as its generation.
    #[inline(always)]
    pub fn load(self, mut work: Work) {
        let mut hash = self.key_hash;
        unrolled!(index in [0 1 2 3 4 5 6 7 8 9] of SHORTCUT_FLOW_WORDS => {
            let word = read!(self, flow[index]);
            flow_words(work)[index] = word;
            hash = hash.wrapping_add(mix(TUPLE_WORDS + index, word));
        });
        work.flow.generation = read!(self, seal) ^ fold(hash);
    }

    #[inline(always)]
    pub fn acknowledge(self, acknowledged: u32) {
        // SAFETY: the pointer is to a map value.
        unsafe { (*self.shortcut).acknowledged = acknowledged };
    }

    #[inline(always)]
    pub fn is_free(self, now: Tick) -> bool {
        // SAFETY: the words start as a flow does, and this field is among them.
        let checked: Tick = unsafe {
            let flow = &raw const (*self.shortcut).flow;
            flow.byte_add(offset_of!(Flow, checked))
                .cast::<Tick>()
                .read_volatile()
        };
        read!(self, key[LAST_KEY_WORD]) == 0 || !now.is_within(RECHECK_PERIOD, checked)
    }

    /// Takes the place for the packet's tuple and `work.flow`.
    #[inline(always)]
    pub fn store(self, work: Work) {
        store(self.shortcut, self.key_hash, work);
    }

    #[inline(always)]
    pub fn vacate(self) {
        vacate(self.shortcut);
    }
}

#[inline(never)]
fn store(shortcut: *mut Shortcut, mut hash: u64, work: Work) {
    vacate(shortcut);
    // SAFETY: the pointer is to a map value.
    let shortcut = unsafe { &mut *shortcut };
    unrolled!(index in [0 1 2 3 4 5 6 7 8 9] of SHORTCUT_FLOW_WORDS => {
        let word = flow_words(work)[index];
        shortcut.flow[index] = word;
        hash = hash.wrapping_add(mix(TUPLE_WORDS + index, word));
    });
    shortcut.seal = work.flow.generation ^ fold(hash);
    shortcut.key = *words(&work.packet.tuple);
}

#[inline(never)]
fn vacate(shortcut: *mut Shortcut) {
    // SAFETY: the pointer is to a map value. The lookup only hashes and compares the key's bytes.
    let (shortcut, key) = unsafe { (&mut *shortcut, &*shortcut.cast::<Tuple>()) };
    let acknowledged = core::mem::take(&mut shortcut.acknowledged);
    if acknowledged != 0
        && let Some(flow) = tables::any_established(key)
    {
        flow.acknowledged = acknowledged;
    }
    shortcut.key[LAST_KEY_WORD] = 0;
}

/// Removes the shortcut of a tuple other than the packet's own.
#[inline(never)]
pub fn forget(key: &Tuple) {
    // Two CPUs may each have taken one of its places.
    for _ in 0..2 {
        let Some((place, true)) = Place::find(key, Tick(0)) else {
            return;
        };
        place.vacate();
    }
}
