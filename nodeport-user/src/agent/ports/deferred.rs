//! The ports of large Services that wait for their turn to be written.
//!
//! Each turn is followed by a rest as long, in which events are read. So a large Service's events
//! merge, and another Service waits for one turn at most.

use std::{
    collections::{HashSet, VecDeque},
    time::{Duration, Instant},
};

use crate::dataplane::frontends::PortKey;

/// A turn writes at least one port, and starts none after this.
pub(crate) const TURN: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(crate) struct Deferred {
    /// Each with the time of its oldest change.
    queue: VecDeque<(PortKey, Instant)>,
    queued: HashSet<PortKey>,
    rests_until: Option<Instant>,
}

impl Deferred {
    pub(crate) fn push(&mut self, key: PortKey) {
        if self.queued.insert(key) {
            self.queue.push_back((key, Instant::now()));
        }
    }

    pub(crate) fn pop(&mut self) -> Option<(PortKey, Instant)> {
        let (key, since) = self.queue.pop_front()?;
        self.queued.remove(&key);
        Some((key, since))
    }

    pub(crate) fn end_turn(&mut self, started: Instant) {
        self.rests_until = Some(Instant::now() + started.elapsed());
    }

    pub(crate) async fn next_turn(&self) {
        match self.rests_until {
            _ if self.queue.is_empty() => std::future::pending().await,
            Some(end) => tokio::time::sleep_until(end.into()).await,
            None => {}
        }
    }
}
