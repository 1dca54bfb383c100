//! What packaging needs, and running pods under a real kubelet.

use std::process::Command;

use anyhow::Result;
use nodeport_lab::tools;

use super::{Tool, conda, download, install, unpack, unpack_from};
use crate::process::{Run, step};

const HELM_VERSION: &str = "4.2.0";
const ACTIONLINT_VERSION: &str = "1.7.12";

/// These are unpacked into the cache: installing containerd would start it on the user's machine.
const RUNTIME: &[Tool] = &[
    ("containerd", "containerd"),
    ("containerd-shim-runc-v2", "containerd"),
    ("ctr", "containerd"),
    ("runc", "runc"),
    ("host-local", "containernetworking-plugins"),
    ("loopback", "containernetworking-plugins"),
    ("ptp", "containernetworking-plugins"),
];

pub fn image_builder() -> Result<()> {
    install(&[("buildah", "buildah")])
}

pub fn kubelets() -> Result<()> {
    super::lab()?;
    image_builder()?;
    unpack(RUNTIME)?;
    // One on PATH may need libraries, which an image has not.
    if !tools::unpacked_programs()?.join("busybox").exists() {
        unpack_from("busybox-static", &["busybox"])?;
    }
    helm()
}

pub fn linters() -> Result<()> {
    install(&[
        ("shellcheck", "shellcheck"),
        ("vagrant", "vagrant vagrant-libvirt"),
    ])?;
    helm()?;
    let release = format!(
        "https://github.com/rhysd/actionlint/releases/download/v{ACTIONLINT_VERSION}/actionlint_{ACTIONLINT_VERSION}"
    );
    Release {
        program: "actionlint",
        conda_package: format!("actionlint={ACTIONLINT_VERSION}"),
        archive: format!("{release}_linux_{}.tar.gz", download::architecture()),
        checksums: format!("{release}_checksums.txt"),
        member: "actionlint".to_owned(),
    }
    .provide()
}

pub fn helm() -> Result<()> {
    let platform = format!("linux-{}", download::architecture());
    let archive = format!("https://get.helm.sh/helm-v{HELM_VERSION}-{platform}.tar.gz");
    Release {
        program: "helm",
        conda_package: format!("kubernetes-helm={HELM_VERSION}"),
        checksums: format!("{archive}.sha256sum"),
        archive,
        member: format!("{platform}/helm"),
    }
    .provide()
}

/// A program that Debian lacks.
struct Release {
    program: &'static str,
    conda_package: String,
    archive: String,
    checksums: String,
    /// Its path in the archive.
    member: String,
}

impl Release {
    /// One on PATH will not do: the checks depend on the version.
    fn provide(self) -> Result<()> {
        let place = tools::unpacked_programs()?.join(self.program);
        if place.exists() {
            return Ok(());
        }
        let bench = super::workbench()?;
        if conda::is_available() {
            let prefix = bench.path().join("prefix");
            conda::create(&prefix, &[self.conda_package])?;
            return super::keep(&prefix.join("bin").join(self.program), &place);
        }
        step(format!("Downloading {}", self.archive));
        let archive = bench.path().join("archive");
        download::verified(&self.archive, &self.checksums, &archive)?;
        Command::new("tar")
            .current_dir(&bench)
            .args(["--extract", "--gzip", "--file=archive", &self.member])
            .run()?;
        super::keep(&bench.path().join(&self.member), &place)
    }
}
