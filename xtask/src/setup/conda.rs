//! Packages of conda-forge, for machines that have micromamba.

use std::{path::Path, process::Command};

use anyhow::Result;
use nodeport_build::find_on_path;

use crate::process::{Run, step};

pub fn is_available() -> bool {
    find_on_path("micromamba").is_some()
}

/// Creates `prefix` with these packages and none of their dependencies.
pub fn create(prefix: &Path, packages: &[String]) -> Result<()> {
    step(format!(
        "Installing {} from conda-forge into {}",
        packages.join(", "),
        prefix.display()
    ));
    let bench = super::workbench()?;
    let staged = bench.path().join("prefix");
    Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--no-deps"])
        .args(["--channel", "conda-forge", "--prefix"])
        .arg(&staged)
        .args(packages)
        .run()?;
    if prefix.exists() {
        std::fs::remove_dir_all(prefix)?;
    }
    super::keep(&staged, prefix)
}
