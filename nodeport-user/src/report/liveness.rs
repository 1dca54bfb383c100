//! How long an agent may be silent.

use std::{path::Path, time::Duration};

use anyhow::Result;
use nodeport_common::Settings;

use super::state;
use crate::{
    dataplane::{clock, maps::Maps},
    text::age,
};

/// Longer than the largest first sync keeps the main loop busy.
pub const LONGEST_TURN: Duration = Duration::from_secs(10);
pub const STALE_AFTER_BESIDE_KUBE_PROXY: Duration = Duration::from_secs(5 * 60);

/// The limit in force, or `None` for never.
pub fn stale_after_seconds(settings: &Settings) -> Option<u64> {
    (settings.stale_after.0 != 0).then(|| clock::duration(settings.stale_after).as_secs())
}

/// A running agent beats at least twice in this time.
const TWO_BEATS: Duration = Duration::from_millis(600);

/// Why the maps may be behind the cluster.
pub(crate) enum Doubt {
    /// Nobody is writing them, or not yet.
    Unattended(String),
    /// The agent cannot read its source.
    Blind(String),
}

impl Doubt {
    pub(crate) fn about(maps: &Maps, run_dir: &Path) -> Result<Option<Self>> {
        let last_beat = maps.settings.value()?.heartbeat;
        let silence = clock::elapsed(last_beat);
        let unattended = |why: String| Ok(Some(Self::Unattended(why)));
        match state::query(run_dir) {
            Ok(Some(agent)) if !agent.synced => {
                unattended("the agent has not synced yet".to_owned())
            }
            Ok(Some(agent)) if silence < LONGEST_TURN => Ok(agent.source_problem.map(Self::Blind)),
            _ => {
                // The socket may only be out of this command's reach.
                std::thread::sleep(TWO_BEATS.saturating_sub(silence));
                match maps.settings.value()?.heartbeat == last_beat {
                    true => unattended(format!(
                        "no agent has run for {}",
                        age(clock::elapsed(last_beat))
                    )),
                    false => Ok(None),
                }
            }
        }
    }
}

impl std::fmt::Display for Doubt {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (Self::Unattended(why) | Self::Blind(why)) = self;
        write!(out, "the maps may be out of date: {why}")
    }
}
