//! Links the `nodeport` binary statically.
//!
//! Only the final link differs, so rustc is given `main.rs` and the libraries that cargo has built.
//! With the flag in RUSTFLAGS, cargo would compile every dependency a second time.

use std::{env, ffi::OsString, path::PathBuf, process::Command};

use anyhow::{Context, Result};
use nodeport_build::workspace_root;

use crate::{cargo::Artifacts, process::Run};

/// The release profile's, whose libraries hold only bitcode.
pub const RELEASE_FLAGS: &[&str] = &["-Clto", "-Ccodegen-units=1", "-Copt-level=s"];

/// Returns the stripped result, which lies beside the ordinary binary.
pub fn nodeport(built: &Artifacts, flags: &[&str]) -> Result<PathBuf> {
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
        .args(flags)
        .args(["-Ctarget-feature=+crt-static", "-Cstrip=symbols", "-o"])
        .arg(&output)
        .run()?;
    Ok(output)
}
