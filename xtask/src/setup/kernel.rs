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
use tempfile::TempDir;

use super::{apt, foreign::Release};
use crate::{arch::Arch, process::Run};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Series {
    #[value(name = "5.10")]
    Linux5_10,
    #[value(name = "6.1")]
    Linux6_1,
    #[value(name = "6.12")]
    Linux6_12,
    /// Linux 6.1, with the binary of the arm64 archive
    Arm64,
}

impl Series {
    /// The oldest that is supported, and one with TCX.
    pub const USUAL: &[Self] = &[Self::Linux5_10, Self::Linux6_12];

    fn version(self) -> (u32, u32) {
        match self {
            Self::Linux5_10 => (5, 10),
            Self::Linux6_1 | Self::Arm64 => (6, 1),
            Self::Linux6_12 => (6, 12),
        }
    }

    fn number(self) -> String {
        format!("{}.{}", self.version().0, self.version().1)
    }

    pub fn arch(self) -> Arch {
        match self {
            Self::Arm64 => Arch::Aarch64,
            _ => Arch::X86_64,
        }
    }

    /// The newest image of the series. The cloud flavour is small and has every network driver
    /// that a guest can use.
    fn unpack(self) -> Result<TempDir> {
        let codename = match self {
            Self::Linux5_10 => "bullseye",
            Self::Arm64 => "bookworm",
            _ => return apt::retry_with_fresh_lists(|| apt::unpack(&self.own_package()?)),
        };
        let release = Release::open(codename, self.arch())?;
        let image = release.resolve(&format!("linux-image-cloud-{}", self.arch().platform()))?;
        release.unpack(&image)
    }

    fn own_package(self) -> Result<String> {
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
    pub version: (u32, u32),
    pub arch: Arch,
}

impl Kernel {
    pub(super) fn provide(series: Series) -> Result<Self> {
        ensure!(ARCH == "x86_64", "guest kernels need an x86-64 machine");
        let suffix = match series.arch() {
            Arch::X86_64 => "",
            Arch::Aarch64 => "-arm64",
        };
        let root = cache_dir()?.join(format!("linux-{}{suffix}", series.number()));
        if !root.exists() {
            apt::require_apt(&format!("Linux {}, in {}", series.number(), root.display()))?;
            let files = series.unpack()?;
            // Newer packages follow the merged /usr; kmod looks in /lib.
            if !files.path().join("lib").exists() {
                symlink("usr/lib", files.path().join("lib"))?;
            }
            Self::unpacked_in(files.path().into(), series)?.index_modules_in(files.path())?;
            super::keep(files.path(), &root)?;
        }
        Self::unpacked_in(root, series)
    }

    fn unpacked_in(root: PathBuf, series: Series) -> Result<Self> {
        let release = fs::read_dir(root.join("boot"))
            .into_iter()
            .flatten()
            .find_map(|entry| {
                let name = entry.ok()?.file_name();
                Some(name.to_str()?.strip_prefix("vmlinuz-")?.to_owned())
            })
            .with_context(|| format!("{} holds no kernel; remove it", root.display()))?;
        Ok(Self {
            root,
            release,
            version: series.version(),
            arch: series.arch(),
        })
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
