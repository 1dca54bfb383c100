//! QEMU, unpacked into the cache. Installing it would make apt remove a `qemu-utils` of another
//! version, as machines with Debian's backports have.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
};

use anyhow::Result;
use nodeport_build::cache_dir;
use nodeport_lab::tools;

use super::apt;
use crate::arch::Arch;

const SHARED_PARTS: [&str; 3] = ["qemu-system-common", "qemu-system-data", "seabios"];

pub fn program(arch: Arch) -> String {
    format!("qemu-system-{}", arch.name())
}

pub fn provide(arch: Arch) -> Result<()> {
    let program = program(arch);
    let emulator = match arch {
        Arch::X86_64 => "qemu-system-x86",
        Arch::Aarch64 => "qemu-system-arm",
    };
    if tools::find(&program).is_some() {
        return Ok(());
    }
    let prefix = cache_dir()?.join(&program);
    if !prefix.exists() {
        let files = super::workbench()?;
        for package in SHARED_PARTS.into_iter().chain([emulator]) {
            apt::unpack_into(package, files.path())?;
        }
        super::keep(files.path(), &prefix)?;
    }
    let dependencies = apt::dependencies(emulator);
    let libraries: Vec<_> = (dependencies.iter().map(String::as_str))
        .filter(|package| package.starts_with("lib") && !apt::is_installed(package))
        .collect();
    if !libraries.is_empty() {
        apt::install(&libraries)?;
    }

    let workbench = super::workbench()?;
    let launcher = workbench.path().join(&program);
    fs::write(&launcher, include_str!("qemu.sh"))?;
    fs::set_permissions(&launcher, Permissions::from_mode(0o755))?;
    super::keep(&launcher, &tools::unpacked_programs()?.join(program))
}
