//! Finds when a node port starts or stops forwarding, by sending it the SYNs of new flows.

use std::{
    sync::OnceLock,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use crate::lab::{
    flow::{Flows, Kind},
    frame::Step,
    rig::Rig,
    topology::Frontend,
};

const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
/// The pause between probes is the time so far divided by this, which bounds the error.
const RESOLUTION: u32 = 100;
/// Tells a frame that is late from one that will never come.
const CONFIRMATION: Duration = Duration::from_millis(5);
const PATIENCE: Duration = Duration::from_secs(180);

/// Those that do not deliver a SYN to a backend of theirs, correctly translated.
pub fn unserved(rig: &Rig, frontends: &[Frontend], patience: Duration) -> Result<Vec<Frontend>> {
    let mut flows = Flows::to_each(rig, Kind::TCP4, frontends);
    flows.exchange_within(Step::Open, patience)?;
    Ok(flows.unreached())
}

/// Returns the time from `start`. `may_go_on` is asked between probes.
pub fn time_until(
    rig: &Rig,
    frontend: Frontend,
    served: bool,
    start: Instant,
    may_go_on: &dyn Fn() -> Result<()>,
) -> Result<Duration> {
    let is_served = |patience| unserved(rig, &[frontend], patience).map(|left| left.is_empty());
    loop {
        let has_changed = is_served(Duration::ZERO)? == served;
        let elapsed = start.elapsed();
        if has_changed && (served || !is_served(CONFIRMATION)?) {
            return Ok(elapsed);
        }
        let name = rig.contender().name();
        ensure!(
            elapsed < PATIENCE,
            "{name} did not apply a change within {PATIENCE:?}"
        );
        may_go_on()?;
        thread::sleep(SHORTEST_PAUSE.max(elapsed / RESOLUTION));
    }
}

/// Runs `cause` on another thread, and `watch` meanwhile. `watch` gets a check that fails once
/// `cause` has.
pub fn alongside<C: Send, W>(
    cause: impl FnOnce() -> Result<C> + Send,
    watch: impl FnOnce(&dyn Fn() -> Result<()>) -> Result<W>,
) -> Result<(C, W)> {
    let has_failed = OnceLock::new();
    thread::scope(|scope| {
        let cause = scope.spawn(|| cause().inspect_err(|_| *has_failed.get_or_init(|| ())));
        let watched = watch(&|| {
            ensure!(has_failed.get().is_none(), "the change was not made");
            Ok(())
        });
        Ok((crate::join(cause)?, watched?))
    })
}
