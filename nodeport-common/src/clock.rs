//! The coarse time that fits in a flow entry.

const NANOS_PER_TICK_LOG2: u32 = 24;

stored! {
    /// `CLOCK_MONOTONIC` in units of about 17 ms. It wraps, so only differences have meaning.
    #[repr(transparent)]
    pub struct Tick(pub u32);

    /// A length of time, in the unit of [`Tick`].
    #[repr(transparent)]
    pub struct Ticks(pub u32);
}

impl Tick {
    pub const fn from_nanos(monotonic: u64) -> Self {
        Self((monotonic >> NANOS_PER_TICK_LOG2) as u32)
    }

    /// Zero when `earlier` is in fact later, as when another CPU has just written it.
    pub const fn since(self, earlier: Self) -> Ticks {
        let elapsed = self.0.wrapping_sub(earlier.0) as i32;
        Ticks(if elapsed < 0 { 0 } else { elapsed as u32 })
    }

    pub const fn is_within(self, span: Ticks, of: Self) -> bool {
        (self.0.wrapping_sub(of.0) as i32) < span.0 as i32
    }
}

impl Ticks {
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos.div_ceil(1 << NANOS_PER_TICK_LOG2) as u32)
    }

    pub const fn from_secs(seconds: u32) -> Self {
        Self::from_nanos(seconds as u64 * 1_000_000_000)
    }

    pub const fn as_nanos(self) -> u64 {
        (self.0 as u64) << NANOS_PER_TICK_LOG2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn differences_survive_the_wrap() {
        let (before, after) = (Tick(u32::MAX - 1), Tick(3));
        assert_eq!(after.since(before).0, 5);
        assert_eq!(before.since(after).0, 0);
        assert!(after.is_within(Ticks(6), before));
        assert!(!after.is_within(Ticks(5), before));
    }
}
