//! A line on a terminal's standard error that shows that a long wait goes on.

use std::{
    io::{self, IsTerminal, Write},
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use crate::text::age;

const PERIOD: Duration = Duration::from_secs(1);
const ERASE_LINE: &str = "\r\x1b[K";

static IS_SHOWN: AtomicBool = AtomicBool::new(false);

pub(super) async fn during<T>(activity: &str, work: impl Future<Output = T>) -> T {
    let started = Instant::now();
    let show = async {
        loop {
            tokio::time::sleep(PERIOD).await;
            IS_SHOWN.store(true, Ordering::Relaxed);
            let _ = write!(
                io::stderr(),
                "{ERASE_LINE}{activity}: {}",
                age(started.elapsed())
            );
        }
    };
    let can_erase = io::stderr().is_terminal() && !super::terminal::is_dumb();
    let outcome = tokio::select! {
        outcome = work => outcome,
        never = show, if can_erase => never,
    };
    erase();
    outcome
}

/// Before anything else is printed.
pub(super) fn erase() {
    if IS_SHOWN.swap(false, Ordering::Relaxed) {
        let _ = write!(io::stderr(), "{ERASE_LINE}");
    }
}
