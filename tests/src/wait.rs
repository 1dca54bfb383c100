//! Waiting on conditions.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

/// How long anything that should happen may take on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(30);

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Retries until `attempt` succeeds; after [`PATIENCE`], returns its last error.
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    within(PATIENCE, what, attempt)
}

pub fn within<T>(limit: Duration, what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if start.elapsed() > limit => {
                return Err(error.context(format!("waited {limit:?} until {what}")));
            }
            // A short wait is noticed promptly, and a long one costs little CPU.
            Err(_) => thread::sleep((start.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)),
        }
    }
}

/// Returns the first line of a growing log that has this text.
pub fn wait_for_line(log: impl Fn() -> Result<String>, text: &str) -> Result<String> {
    eventually(&format!("a line has {text:?}"), || {
        let log = log()?;
        let line = log.lines().find(|line| line.contains(text));
        line.map(str::to_owned).with_context(|| log.clone())
    })
}
