//! The emulated machine.

use std::{path::Path, process::Command, time::Duration};

use anyhow::Result;
use nodeport_lab::tools;

use crate::{
    arch::Arch,
    setup::{kernel::Kernel, qemu},
};

/// Two NICs on a hub that joins them to each other and to nothing else.
const NICS: &str = "-netdev hubport,id=near,hubid=0 -device virtio-net-pci,netdev=near,romfile=
    -netdev hubport,id=far,hubid=0 -device virtio-net-pci,netdev=far,romfile=";
const PORTS: &str =
    "-serial file:console -chardev stdio,id=output -chardev file,id=verdict,path=verdict";
const BOOT: &str = concat!(
    // A guest that is stuck shows where, and ends.
    "loglevel=5 panic=-1 oops=panic softlockup_panic=1",
    // Hardening guards nothing here, and is slow to emulate.
    " mitigations=off init_on_alloc=0 hardened_usercopy=off",
    // QEMU translates a program anew for each address that it is loaded at.
    " norandmaps",
    // On a busy machine the kernel would doubt this clock, and the others are slow to read.
    " tsc=reliable",
);

pub enum Threads {
    One,
    /// Quicker, but QEMU 7.2 may then lock up, rarely, on code that the kernel has patched.
    OneForEachCpu,
}

/// It prints the tests' output, and writes the files `console` and `verdict` in its working folder.
pub fn command(
    kernel: &Kernel,
    initramfs: &Path,
    limit: Duration,
    threads: Threads,
) -> Result<Command> {
    // The newest processors' features, such as five-level paging, only slow the emulation down.
    let (board, devices) = match kernel.arch {
        Arch::X86_64 => (
            "-cpu Nehalem -device isa-serial,chardev=output -device isa-serial,chardev=verdict",
            "console=ttyS0 OUTPUT=/dev/ttyS1 VERDICT=/dev/ttyS2",
        ),
        Arch::Aarch64 => (
            "-machine virt -cpu cortex-a72 -device pci-serial,chardev=output -device pci-serial,chardev=verdict",
            "console=ttyAMA0 OUTPUT=/dev/ttyS0 VERDICT=/dev/ttyS1",
        ),
    };
    let accelerator = match threads {
        Threads::One => "-accel tcg,thread=single",
        Threads::OneForEachCpu => "-accel tcg,thread=multi",
    };
    let common = "-smp 2 -m 6G -nodefaults -no-reboot -display none";
    let mut command = Command::new("timeout");
    command
        .args(["--foreground", &limit.as_secs().to_string()])
        .arg(tools::require(&qemu::program(kernel.arch))?)
        .args(
            [accelerator, common, PORTS, board, NICS]
                .join(" ")
                .split_whitespace(),
        )
        .args(["-append", &format!("{BOOT} {devices}")])
        .arg("-kernel")
        .arg(std::path::absolute(kernel.image())?)
        .arg("-initrd")
        .arg(initramfs);
    Ok(command)
}
