//! Tells on standard error how far the run is: on one line of a terminal, or a line to a stage.

use std::{
    io::{IsTerminal, stderr},
    sync::{LazyLock, Mutex, PoisonError},
    time::Instant,
};

const BAR_WIDTH: usize = 20;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);
static STAGE: Mutex<String> = Mutex::new(String::new());

pub fn begin(name: &str, done: usize, total: usize) {
    let stage = format!("[{}/{total}] {name}", done + 1);
    if !stderr().is_terminal() {
        eprintln!("{} {stage}", clock());
    }
    *STAGE.lock().unwrap_or_else(PoisonError::into_inner) = stage;
}

pub fn show(status: &str) {
    let stage = STAGE.lock().unwrap_or_else(PoisonError::into_inner);
    replace_line(&format!("{} {stage}: {status}", clock()));
}

pub fn count(what: &str, done: usize, total: usize) {
    let bar = "=".repeat(BAR_WIDTH * done / total);
    show(&format!(
        "[{bar:BAR_WIDTH$}] {what} {} of {total}",
        done + 1
    ));
}

pub fn clear() {
    replace_line("");
}

fn replace_line(text: &str) {
    if stderr().is_terminal() {
        // With wrapping off, so that the next call can erase all of it.
        eprint!("\r\x1b[K\x1b[?7l{text}\x1b[?7h");
    }
}

fn clock() -> String {
    let seconds = START.elapsed().as_secs();
    format!("{}:{:02}", seconds / 60, seconds % 60)
}
