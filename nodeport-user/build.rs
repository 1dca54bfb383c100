//! Compiles the BPF programs, for `dataplane::programs` to embed.

use std::{env, path::PathBuf};

use anyhow::{Context, Result};

fn main() {
    if let Err(error) = build() {
        println!("cargo::error={error:#}");
    }
}

fn build() -> Result<()> {
    let root = nodeport_build::workspace_root();
    for input in ["nodeport-ebpf", "nodeport-common", "Cargo.toml"] {
        println!("cargo::rerun-if-changed={}", root.join(input).display());
    }
    // Shared by every profile, and apart from the outer build, which holds its folder's lock.
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").context("cargo set no OUT_DIR")?);
    let target_dir = out_dir.ancestors().nth(4).unwrap_or(&out_dir).join("bpf");
    let object = nodeport_build::compile("dataplane", &target_dir)?;
    std::fs::copy(object, out_dir.join("dataplane.o"))?;
    Ok(())
}
