//! What building for another architecture needs, and running its guests.

use std::{path::PathBuf, process::Command};

use anyhow::Result;
use nodeport_build::cache_dir;
use nodeport_lab::tools;

use super::{apt, foreign::Release};
use crate::{
    arch::Arch,
    process::{Run, step},
};

const GUEST_PACKAGES: &[&str] = &[
    "bpftool",
    "busybox-static",
    "dash",
    "ethtool",
    "iproute2",
    "kmod",
    "nftables",
    "wireguard-tools",
];

/// Returns whether Rust has a prebuilt standard library for it.
pub fn toolchain(arch: Arch) -> Result<bool> {
    if tools::find(&arch.cross_gcc()).is_none() {
        apt::install(&[
            &format!("gcc-{}-linux-gnu", arch.name().replace('_', "-")),
            &format!("libc6-dev-{}-cross", arch.platform()),
        ])?;
    }
    let target = arch.rust_target();
    let libraries = Command::new("rustc")
        .args(["--print=target-libdir", "--target", &target])
        .read()?;
    if PathBuf::from(libraries.trim()).is_dir() {
        return Ok(true);
    }
    step(format!("Installing Rust's {target} with rustup"));
    let is_added = (Command::new("rustup").args(["target", "add", &target])).succeeds();
    if !is_added {
        eprintln!("rustup cannot add it here, so the standard library will be compiled");
    }
    Ok(is_added)
}

/// A root with the programs that a guest's tests run.
pub fn userland(arch: Arch) -> Result<PathBuf> {
    let root = cache_dir()?.join(format!("userland-{}", arch.platform()));
    if !root.exists() {
        let files = Release::open("bookworm", arch)?.unpack_with_dependencies(GUEST_PACKAGES)?;
        super::keep(files.path(), &root)?;
    }
    Ok(root)
}
