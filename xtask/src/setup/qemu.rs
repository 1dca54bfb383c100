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

pub const PROGRAM: &str = "qemu-system-x86_64";
const EMULATOR: &str = "qemu-system-x86";
const PARTS: [&str; 4] = [
    EMULATOR,
    "qemu-system-common",
    "qemu-system-data",
    "seabios",
];

pub fn provide() -> Result<()> {
    if tools::find(PROGRAM).is_some() {
        return Ok(());
    }
    let prefix = cache_dir()?.join("qemu");
    if !prefix.exists() {
        let files = super::workbench()?;
        for package in PARTS {
            apt::unpack_into(package, files.path())?;
        }
        super::keep(files.path(), &prefix)?;
    }
    let dependencies = apt::dependencies(EMULATOR);
    let libraries: Vec<_> = (dependencies.iter().map(String::as_str))
        .filter(|package| package.starts_with("lib") && !apt::is_installed(package))
        .collect();
    if !libraries.is_empty() {
        apt::install(&libraries)?;
    }

    let workbench = super::workbench()?;
    let launcher = workbench.path().join(PROGRAM);
    fs::write(&launcher, include_str!("qemu.sh"))?;
    fs::set_permissions(&launcher, Permissions::from_mode(0o755))?;
    super::keep(&launcher, &tools::unpacked_programs()?.join(PROGRAM))
}
