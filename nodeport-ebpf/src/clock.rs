//! The time, as cheaply as the kernel can tell it.

use aya_ebpf::helpers::{bpf_jiffies64, bpf_ktime_get_ns};
use nodeport_common::Tick;

use crate::work::Work;

/// Brings `work.now` up to date. The verifier turns the first helper into one load, so the clock
/// itself is read only once in each of the kernel's ticks.
#[inline(always)]
pub fn update(mut work: Work) {
    // SAFETY: the helper takes no arguments.
    let jiffies = unsafe { bpf_jiffies64() };
    if jiffies != work.jiffies {
        work.jiffies = jiffies;
        work.now = Tick::from_nanos(precise_nanos());
    }
}

#[inline(always)]
pub fn precise_nanos() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}
