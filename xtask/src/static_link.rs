//! Links the `nodeport` binary statically.

use std::{env, ffi::OsString, path::PathBuf, process::Command};

use anyhow::{Context, Result};
use nodeport_build::workspace_root;

use crate::{
    arch::Arch,
    cargo::{self, Artifacts},
    process::Run,
};

pub const STATIC: &str = "-Ctarget-feature=+crt-static";

pub fn release(arch: Arch) -> Result<PathBuf> {
    let selection = ["--release", "--package=nodeport", "--bin=nodeport"];
    if !arch.is_native() {
        return Artifacts::of_command(cargo::cross_build(arch)?, &selection)?.binary("nodeport");
    }
    // In RUSTFLAGS the flag would reach the procedural macros too, which cannot be static.
    let arguments = [&selection[..], &["--", STATIC]].concat();
    Artifacts::of_command(cargo::command("rustc"), &arguments)?.binary("nodeport")
}

/// Links the tests' own libraries once more. `cargo rustc` builds one package, which has other
/// features than the workspace, so it would compile most dependencies a second time in every CI run.
pub fn for_tests(built: &Artifacts) -> Result<PathBuf> {
    let output = built.binary("nodeport")?.with_file_name("nodeport-static");
    let library = built.library("nodeport")?;
    let mut named_library = OsString::from("nodeport=");
    named_library.push(library);
    let dependencies = output
        .parent()
        .context("a binary with no folder")?
        .join("deps");
    Command::new(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()))
        .current_dir(workspace_root())
        .args(["nodeport-user/src/main.rs", "--edition=2024", "--extern"])
        .arg(named_library)
        .arg("-L")
        .arg(dependencies)
        .args([STATIC, "-Cstrip=symbols", "-o"])
        .arg(&output)
        .run()?;
    Ok(output)
}
