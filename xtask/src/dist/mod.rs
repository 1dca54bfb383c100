//! `cargo xtask dist`: all that a release publishes, with checksums.

mod archive;
mod deployment;
mod images;
mod krew;

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::{
    arch::Arch,
    cargo::{self, Profile},
    process::{Run, step},
    setup, static_link,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LARGEST_IMAGE_CONTENT: u64 = 30_000_000;
const CHECKSUMS: &str = "SHA256SUMS";

#[derive(clap::Args)]
pub struct Options {
    /// Build only for this architecture; may be repeated
    #[arg(long, default_values = ["x86_64", "aarch64"])]
    arch: Vec<Arch>,
    /// Where the image will be pushed, for the packaged chart and the manifests to name
    #[arg(long, value_name = "REPOSITORY")]
    image: Option<String>,
    /// Where the files will be served, for the krew manifest; without it none is made
    #[arg(long, value_name = "URL")]
    download_url: Option<String>,
}

pub fn run(options: &Options) -> Result<()> {
    setup::bpf_toolchain()?;
    setup::shipping::image_builder()?;
    setup::shipping::helm()?;
    let mut binaries = Vec::new();
    for &arch in (Arch::value_variants().iter()).filter(|arch| options.arch.contains(arch)) {
        step(format!("Building the static binary for {}", arch.name()));
        let binary = static_link::release(arch)?;
        let size = fs::metadata(&binary)?.len();
        ensure!(
            size < LARGEST_IMAGE_CONTENT,
            "the binary has grown to {size} bytes"
        );
        binaries.push((arch, binary));
    }
    let runnable = match binaries.iter().find(|(arch, _)| arch.is_native()) {
        Some((_, binary)) => binary.clone(),
        None => Profile::Unoptimised.nodeport()?,
    };

    step("Packing the archives, the images and the chart");
    let dist = cargo::target_dir()?.join("dist");
    if dist.exists() {
        fs::remove_dir_all(&dist)?;
    }
    fs::create_dir_all(&dist)?;
    let scratch = tempfile::tempdir()?;
    let deploy = deployment::prepare(scratch.path(), options.image.as_deref())?;
    deployment::publish(&deploy, &dist)?;
    let mut trees = Vec::new();
    for (arch, binary) in binaries {
        let tree = scratch.path().join(archive::name(arch));
        archive::stage(&tree, &binary, &runnable, &deploy)?;
        archive::pack(&tree, &dist)?;
        krew::pack(&tree, arch, &dist)?;
        trees.push((arch, tree));
    }
    images::build(&trees, &dist)?;
    if let Some(url) = &options.download_url {
        let built: Vec<_> = trees.iter().map(|&(arch, _)| arch).collect();
        krew::write_manifest(url, &built, &dist)?;
    }
    write_checksums(&dist)
}

fn write_checksums(dist: &Path) -> Result<()> {
    let entries = fs::read_dir(dist)?.map(|entry| Ok(entry?.file_name()));
    let mut files: Vec<_> = entries.collect::<Result<_>>()?;
    files.sort();
    let mut sha256sum = Command::new("sha256sum");
    let sums = sha256sum.current_dir(dist).args(&files).read()?;
    fs::write(dist.join(CHECKSUMS), sums)?;
    for file in files.into_iter().chain([CHECKSUMS.into()]) {
        println!("{}", dist.join(file).display());
    }
    Ok(())
}
