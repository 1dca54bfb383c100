//! The time, as cheaply as the kernel can tell it.

use aya_ebpf::{
    Global,
    helpers::{bpf_ktime_get_coarse_ns, bpf_ktime_get_ns},
};
use nodeport_common::Tick;

/// Cleared by the loader before Linux 5.11. The verifier never visits the branch not taken.
#[unsafe(no_mangle)]
static HAS_COARSE_CLOCK: Global<u8> = Global::new(1);

#[inline(always)]
pub fn now() -> Tick {
    if HAS_COARSE_CLOCK.load() == 0 {
        return Tick::from_nanos(precise_nanos());
    }
    // SAFETY: the helper takes no arguments.
    Tick::from_nanos(unsafe { bpf_ktime_get_coarse_ns() })
}

#[inline(always)]
pub fn precise_nanos() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}
