//! Debian's kernels, unpacked for guests to boot.

use std::{
    env::consts::ARCH,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use nodeport_build::cache_dir;
use nodeport_lab::tools;

use super::apt;
use crate::process::Run;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Series {
    #[value(name = "6.1")]
    Linux6_1,
    #[value(name = "6.12")]
    Linux6_12,
}

impl Series {
    fn number(self) -> &'static str {
        match self {
            Self::Linux6_1 => "6.1",
            Self::Linux6_12 => "6.12",
        }
    }

    /// The newest image of the series. The cloud flavour is small and has every network driver
    /// that a guest can use.
    fn package(self) -> Result<String> {
        let number = self.number();
        [
            format!("linux-image-{number}-cloud-amd64"),
            "linux-image-cloud-amd64".to_owned(),
        ]
        .iter()
        .flat_map(|meta_package| apt::dependencies(meta_package))
        .find(|image| image.starts_with(&format!("linux-image-{number}.")))
        .with_context(|| format!("apt offers no Linux {number}; Debian 12 has it"))
    }
}

pub struct Kernel {
    /// Holds `boot` and `lib/modules`.
    pub root: PathBuf,
    /// As `uname -r` prints it.
    pub release: String,
}

impl Kernel {
    pub(super) fn provide(series: Series) -> Result<Self> {
        ensure!(ARCH == "x86_64", "guest kernels need an x86-64 machine");
        let root = cache_dir()?.join(format!("linux-{}", series.number()));
        if !root.exists() {
            apt::require_apt(&format!("Linux {}, in {}", series.number(), root.display()))?;
            let files = apt::retry_with_fresh_lists(|| apt::unpack(&series.package()?))?;
            // Newer packages follow the merged /usr; kmod looks in /lib.
            if !files.path().join("lib").exists() {
                symlink("usr/lib", files.path().join("lib"))?;
            }
            Self::unpacked_in(files.path().into())?.index_modules_in(files.path())?;
            super::keep(files.path(), &root)?;
        }
        Self::unpacked_in(root)
    }

    fn unpacked_in(root: PathBuf) -> Result<Self> {
        let release = fs::read_dir(root.join("boot"))
            .into_iter()
            .flatten()
            .find_map(|entry| {
                let name = entry.ok()?.file_name();
                Some(name.to_str()?.strip_prefix("vmlinuz-")?.to_owned())
            })
            .with_context(|| format!("{} holds no kernel; remove it", root.display()))?;
        Ok(Self { root, release })
    }

    /// Writes the index that modprobe needs for this kernel's modules under `root`.
    pub fn index_modules_in(&self, root: &Path) -> Result<()> {
        Command::new(tools::require("depmod")?)
            .arg("--basedir")
            .arg(root)
            .arg(&self.release)
            .run()
    }

    pub fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }
}
