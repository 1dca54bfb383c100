//! Packages of another Debian release or architecture, by an apt whose state is kept apart.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::apt;
use crate::{
    arch::Arch,
    process::{Run, step},
};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub struct Release {
    state: TempDir,
    arch: Arch,
}

impl Release {
    /// From the mirror that this machine uses, unless `NODEPORT_DEBIAN_MIRROR` names another.
    pub fn open(codename: &str, arch: Arch) -> Result<Self> {
        step(format!("Listing Debian {codename} for {}", arch.platform()));
        let mirror = std::env::var("NODEPORT_DEBIAN_MIRROR")
            .or_else(|_| apt::retry_with_fresh_lists(own_mirror))?;
        let state = super::workbench()?;
        for folder in ["lists/partial", "archives/partial"] {
            fs::create_dir_all(state.path().join(folder))?;
        }
        fs::write(state.path().join("status"), "")?;
        fs::write(
            state.path().join("sources.list"),
            format!("deb [signed-by={KEYRING} target=Packages] {mirror} {codename} main\n"),
        )?;
        let release = Self { state, arch };
        let mut update = release.command("apt-get");
        (update.args(["update", "--error-on=any"]).read()).with_context(|| {
            format!("set NODEPORT_DEBIAN_MIRROR to a mirror that has {codename}")
        })?;
        Ok(release)
    }

    /// The package that a meta-package stands for.
    pub fn resolve(&self, meta_package: &str) -> Result<String> {
        let known = apt::dependencies_by(self.command("apt-cache"), meta_package);
        (known.into_iter().next()).with_context(|| format!("apt offers no {meta_package}"))
    }

    pub fn unpack(self, package: &str) -> Result<TempDir> {
        self.fetch(&["download"], &[package])
    }

    pub fn unpack_with_dependencies(self, packages: &[&str]) -> Result<TempDir> {
        let request = [
            "install",
            "--download-only",
            "--yes",
            "--no-install-recommends",
        ];
        self.fetch(&request, packages)
    }

    fn fetch(self, request: &[&str], packages: &[&str]) -> Result<TempDir> {
        step(format!("Unpacking {} into the cache", packages.join(", ")));
        let archives = self.state.path().join("archives");
        let mut apt = self.command("apt-get");
        apt.current_dir(&archives).args(request).args(packages);
        apt.read()?;
        let files = super::workbench()?;
        for entry in fs::read_dir(archives)? {
            let archive = entry?.path();
            if archive.extension().is_some_and(|suffix| suffix == "deb") {
                apt::extract(&archive, files.path())?;
            }
        }
        Ok(files)
    }

    fn command(&self, program: &str) -> Command {
        let own = |name| self.state.path().join(name).display().to_string();
        let mut command = Command::new(program);
        for (option, value) in [
            ("Dir::Etc::SourceList", own("sources.list")),
            ("Dir::Etc::SourceParts", "-".to_owned()),
            ("Dir::State::Lists", own("lists")),
            ("Dir::State::status", own("status")),
            ("Dir::Cache", own("")),
            ("APT::Architecture", self.arch.platform().to_owned()),
            ("APT::Architectures", self.arch.platform().to_owned()),
            ("Debug::NoLocking", "true".to_owned()),
        ] {
            command.arg(format!("--option={option}={value}"));
        }
        command
    }
}

fn own_mirror() -> Result<String> {
    let known = Command::new("apt-get")
        .args(["indextargets", "--format=$(REPO_URI)", "Label: Debian"])
        .read()?;
    let first = known.lines().next().map(str::to_owned);
    first
        .filter(|_| Path::new(KEYRING).exists())
        .context("this machine has no Debian mirror and keyring")
}
