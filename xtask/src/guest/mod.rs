//! Runs test executables on another kernel, in QEMU.

mod initramfs;

use std::{
    fs,
    io::{self, BufRead, BufReader},
    path::PathBuf,
    process::{Command, Stdio},
    thread,
};

use anyhow::{Context, Result, bail};

use crate::{
    process::step,
    setup::{kernel::Kernel, qemu},
};

/// Ends a guest that hangs. Emulation on a busy machine is slow, so it is generous.
const TIME_LIMIT: &str = "30m";
const TIMED_OUT: i32 = 124;
/// Two NICs on a hub that joins them to each other and to nothing else.
const NICS: [&str; 8] = [
    "-netdev",
    "hubport,id=near,hubid=0",
    "-device",
    "virtio-net-pci,netdev=near,romfile=",
    "-netdev",
    "hubport,id=far,hubid=0",
    "-device",
    "virtio-net-pci,netdev=far,romfile=",
];

pub struct Suite<'a> {
    pub nodeport: PathBuf,
    pub tests: Vec<PathBuf>,
    pub filter: Option<&'a str>,
}

/// All at once, since one guest keeps little more than one core busy.
pub fn run_on_all(kernels: &[Kernel], suite: &Suite) -> Result<()> {
    thread::scope(|scope| {
        let start = |kernel| scope.spawn(move || run(kernel, suite));
        let guests: Vec<_> = kernels.iter().map(start).collect();
        let mut guests = guests.into_iter();
        guests.try_for_each(|guest| guest.join().expect("it reports its errors"))
    })
}

fn run(kernel: &Kernel, suite: &Suite) -> Result<()> {
    step(format!("Testing on Linux {} in QEMU", kernel.release));
    let scratch = tempfile::tempdir()?;
    let archive = initramfs::build(kernel, suite, scratch.path())?;

    // Three serial ports: the kernel's log, the tests' output, and the verdict.
    let mut qemu = Command::new("timeout")
        .args(["--foreground", TIME_LIMIT])
        .arg(nodeport_lab::tools::require(qemu::PROGRAM)?)
        .args(["-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "2G"])
        .args(["-nodefaults", "-no-reboot", "-display", "none"])
        .args(NICS)
        .args(["-serial", "file:console", "-serial", "stdio"])
        .args(["-serial", "file:verdict"])
        .args([
            "-append",
            "console=ttyS0 quiet panic=-1 oops=panic mitigations=off",
        ])
        .arg("-kernel")
        .arg(std::path::absolute(kernel.image())?)
        .arg("-initrd")
        .arg(archive)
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
        _ if status.code() == Some(TIMED_OUT) => format!("the guest ran for over {TIME_LIMIT}"),
        _ => format!("the guest stopped before its tests ended (QEMU's {status})"),
    };
    eprintln!("The guest's console:\n{}", recorded("console"));
    bail!("{problem} on Linux {}", kernel.release)
}
