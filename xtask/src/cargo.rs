//! Builds the workspace.
//!
//! Every build selects the workspace's default members and narrows by target, never by package:
//! another selection would resolve other features and compile the dependencies again.

use std::{
    env,
    path::{self, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use nodeport_build::{use_core_sources, workspace_root};
use serde_json::Value;

use crate::{
    arch::Arch,
    process::{Run, step},
    setup,
};

pub fn command(subcommand: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(workspace_root()).arg(subcommand);
    // `cargo run` describes this package in these; build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// `cargo build` for another architecture. What it links is static, so it needs no libraries there.
pub fn cross_build(arch: Arch) -> Result<Command> {
    let target = arch.rust_target();
    let prefix = format!("CARGO_TARGET_{}", target.to_uppercase().replace('-', "_"));
    let mut cargo = command("build");
    cargo
        .args(["--target", &target])
        .env(format!("{prefix}_LINKER"), arch.cross_gcc())
        .env(format!("{prefix}_RUSTFLAGS"), crate::static_link::STATIC);
    if !setup::cross::toolchain(arch)? {
        cargo.arg("-Zbuild-std");
        use_core_sources(&mut cargo)?;
    }
    Ok(cargo)
}

/// Where this tool's own builds for the BPF target go.
pub fn bpf_target_dir() -> Result<PathBuf> {
    Ok(target_dir()?.join("bpf-tools"))
}

pub fn target_dir() -> Result<PathBuf> {
    let metadata = command("metadata")
        .args(["--no-deps", "--format-version=1"])
        .read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let target = metadata["target_directory"].as_str();
    Ok(target.context("cargo named no target folder")?.into())
}

/// What one build produced, in cargo's own words.
pub struct Artifacts(Vec<Value>);

impl Artifacts {
    pub fn build(selection: &[&str]) -> Result<Self> {
        Self::of_command(command("build"), selection)
    }

    pub fn of_command(mut cargo: Command, arguments: &[&str]) -> Result<Self> {
        let messages = cargo
            .arg("--message-format=json-render-diagnostics")
            .args(arguments)
            .stderr(Stdio::inherit())
            .read()?;
        let parsed = messages.lines().flat_map(serde_json::from_str);
        Ok(Self(parsed.collect()))
    }

    pub fn binary(&self, name: &str) -> Result<PathBuf> {
        self.executable("bin", name)
    }

    pub fn integration_test(&self, name: &str) -> Result<PathBuf> {
        self.executable("test", name)
    }

    pub fn library(&self, name: &str) -> Result<PathBuf> {
        self.of("lib", name)
            .filter_map(|built| built["filenames"].as_array())
            .flatten()
            .filter_map(|file| file.as_str().filter(|file| file.ends_with(".rlib")))
            .map(PathBuf::from)
            .next()
            .with_context(|| format!("cargo built no library named {name}"))
    }

    fn of(&self, kind: &str, name: &str) -> impl Iterator<Item = &Value> {
        self.0.iter().filter(move |built| {
            built["target"]["name"] == name && built["target"]["kind"][0] == kind
        })
    }

    fn executable(&self, kind: &str, name: &str) -> Result<PathBuf> {
        self.of(kind, name)
            // A binary is built a second time to hold its unit tests.
            .filter(|built| built["profile"]["test"] == (kind == "test"))
            .find_map(|built| built["executable"].as_str())
            .map(PathBuf::from)
            .with_context(|| format!("cargo built no {kind} target named {name}"))
    }
}

#[derive(Clone, Copy)]
pub enum Profile {
    /// Quick to build. The BPF programs are the same in both.
    Unoptimised,
    Release,
}

impl Profile {
    pub fn binary(self, name: &str) -> Result<PathBuf> {
        setup::bpf_toolchain()?;
        step(format!("Building {name}"));
        let profile = match self {
            Self::Unoptimised => "--config=profile.dev.package.nodeport.opt-level=0",
            Self::Release => "--release",
        };
        Artifacts::build(&[profile, "--bin", name])?.binary(name)
    }

    /// The binary to try out, unless `NODEPORT_BIN` names one.
    pub fn nodeport(self) -> Result<PathBuf> {
        chosen_binary_or(|| self.binary("nodeport"))
    }
}

pub fn chosen_binary_or(build: impl FnOnce() -> Result<PathBuf>) -> Result<PathBuf> {
    match env::var_os("NODEPORT_BIN") {
        Some(chosen) => Ok(path::absolute(chosen)?),
        None => build(),
    }
}
