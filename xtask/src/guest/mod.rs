//! Runs test executables on another kernel, in QEMU.

mod initramfs;
mod machine;
pub mod wire;

use std::{
    fs,
    io::{self, BufRead, BufReader},
    path::PathBuf,
    process::Stdio,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};

use self::machine::Threads;
use crate::{process::step, setup::kernel::Kernel};

/// These end a guest that hangs. Emulation on a busy machine is slow, so they are generous.
const TIME_LIMIT: Duration = Duration::from_mins(30);
const FURTHER_TIME_FOR_EACH_WIRE_TEST: Duration = Duration::from_mins(2);
const TIMED_OUT: i32 = 124;

pub struct Suite {
    pub nodeport: PathBuf,
    pub tests: Vec<PathBuf>,
    pub selection: Selection,
}

pub enum Selection {
    /// The guests' own tests whose names contain this.
    Own(String),
    /// The wire tests of these names.
    Wire(Vec<String>),
}

/// All at once, since a guest's own tests keep only one core busy.
pub fn run_all(guests: &[(Suite, Kernel)]) -> Result<()> {
    thread::scope(|scope| {
        let running: Vec<_> = (guests.iter())
            .map(|(suite, kernel)| scope.spawn(|| run(kernel, suite)))
            .collect();
        let mut running = running.into_iter();
        running.try_for_each(|guest| guest.join().expect("it reports its errors"))
    })
}

fn run(kernel: &Kernel, suite: &Suite) -> Result<()> {
    step(format!("Testing on Linux {} in QEMU", kernel.release));
    let scratch = tempfile::tempdir()?;
    let archive = initramfs::build(kernel, suite, scratch.path())?;
    let (limit, threads) = match &suite.selection {
        Selection::Own(_) => (TIME_LIMIT, Threads::One),
        // On one thread an API server does not start in time.
        Selection::Wire(names) => (
            TIME_LIMIT + FURTHER_TIME_FOR_EACH_WIRE_TEST * names.len() as u32,
            Threads::OneForEachCpu,
        ),
    };
    let mut qemu = machine::command(kernel, &archive, limit, threads)?
        .current_dir(&scratch)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start QEMU")?;
    let output = BufReader::new(qemu.stdout.take().context("QEMU has no pipe")?);
    for line in output.split(b'\n').map_while(io::Result::ok) {
        println!("[{}] {}", kernel.release, String::from_utf8_lossy(&line));
    }
    let status = qemu.wait()?;

    let recorded = |port| {
        let bytes = fs::read(scratch.path().join(port)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).trim().to_owned()
    };
    let problem = match recorded("verdict").as_str() {
        "passed" => return Ok(()),
        "failed" => "tests failed".to_owned(),
        _ if status.code() == Some(TIMED_OUT) => format!("the guest ran for over {limit:?}"),
        _ => format!("the guest stopped before its tests ended (QEMU's {status})"),
    };
    eprintln!("The guest's console:\n{}", recorded("console"));
    bail!("{problem} on Linux {}", kernel.release)
}
