//! Debian packages.

use std::{
    fs,
    io::{IsTerminal, stdin},
    path::Path,
    process::Command,
    sync::{Mutex, Once},
};

use anyhow::{Context, Result, ensure};
use nodeport_build::find_on_path;
use tempfile::TempDir;

use crate::{
    process::{Run, step},
    root,
};

pub fn install(packages: &[&str]) -> Result<()> {
    // apt fails, and does not wait, if another one has its lock.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let names = packages.join(", ");
    require_apt(&names)?;
    step(format!("Installing {names} with apt"));
    refresh_lists()?;

    let request = ["install", "--quiet", "--no-install-recommends"];
    let only_adds = Command::new("apt-get")
        .args(request)
        .args(["--simulate", "--no-remove"])
        .args(packages)
        .succeeds();
    let mut apt = root::command("env")?;
    apt.args(["DEBIAN_FRONTEND=noninteractive", "apt-get"])
        .args(request)
        .args(packages);
    // Only someone at a terminal can agree to a removal.
    if only_adds || !stdin().is_terminal() {
        apt.args(["--yes", "--no-remove"]);
    }
    // A task's own output may be JSON.
    apt.stdout(std::io::stderr()).run()
}

/// The files of a package, in the cache's file system, without installing it.
pub fn unpack(package: &str) -> Result<TempDir> {
    let files = super::workbench()?;
    unpack_into(package, files.path())?;
    Ok(files)
}

pub fn unpack_into(package: &str, folder: &Path) -> Result<()> {
    require_apt(package)?;
    step(format!("Unpacking {package} into the cache"));
    let download = super::workbench()?;
    retry_with_fresh_lists(|| {
        Command::new("apt-get")
            .args(["download", package])
            .current_dir(&download)
            .read()
    })?;
    let archive = fs::read_dir(&download)?.next();
    extract(&archive.context("apt downloaded nothing")??.path(), folder)
}

pub fn extract(archive: &Path, folder: &Path) -> Result<()> {
    let mut dpkg = Command::new("dpkg-deb");
    dpkg.arg("--extract").args([archive, folder]).run()
}

pub fn is_installed(package: &str) -> bool {
    Command::new("dpkg-query")
        .args(["--show", "--showformat=${db:Status-Status}", package])
        .read()
        .is_ok_and(|status| status.starts_with("installed"))
}

/// The direct dependencies of a package; none if apt does not know it.
pub fn dependencies(package: &str) -> Vec<String> {
    dependencies_by(Command::new("apt-cache"), package)
}

pub fn dependencies_by(mut apt_cache: Command, package: &str) -> Vec<String> {
    let listing = apt_cache
        .args(["depends", package])
        .env("LC_ALL", "C")
        .read()
        .unwrap_or_default();
    listing
        .lines()
        .filter_map(|line| line.trim().strip_prefix("Depends: "))
        .map(str::to_owned)
        .collect()
}

/// Refreshing needs root, so it happens only when the lists at hand do not do.
pub fn retry_with_fresh_lists<T>(attempt: impl Fn() -> Result<T>) -> Result<T> {
    attempt().or_else(|_| {
        refresh_lists()?;
        attempt()
    })
}

pub fn require_apt(wanted: &str) -> Result<()> {
    ensure!(
        find_on_path("apt-get").is_some(),
        "this system has no apt: install its equivalent of Debian's {wanted}"
    );
    Ok(())
}

fn refresh_lists() -> Result<()> {
    static REFRESHED: Once = Once::new();
    let mut update = root::command("apt-get")?;
    REFRESHED.call_once(|| {
        // One broken third-party source fails the command, though Debian's lists arrived.
        if let Err(error) = update.args(["update", "-qq"]).run() {
            eprintln!("warning: {error:#}");
        }
    });
    Ok(())
}
