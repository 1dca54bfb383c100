//! What packaging needs, and running pods under a real kubelet.

use std::{env::consts::ARCH, process::Command};

use anyhow::Result;
use nodeport_lab::tools;

use super::{Tool, conda, download, install, unpack, unpack_from};
use crate::process::{Run, step};

const HELM_VERSION: &str = "4.2.0";
const CARGO_DENY_VERSION: &str = "0.19.0";
const PROMETHEUS_VERSION: &str = "2.34.0";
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
    cargo_deny()?;
    let release = format!(
        "https://github.com/rhysd/actionlint/releases/download/v{ACTIONLINT_VERSION}/actionlint_{ACTIONLINT_VERSION}"
    );
    Release {
        program: "actionlint",
        conda_package: format!("actionlint={ACTIONLINT_VERSION}"),
        archive: format!("{release}_linux_{}.tar.gz", download::architecture()),
        checksums: format!("{release}_checksums.txt"),
        folder: String::new(),
    }
    .provide()
}

fn cargo_deny() -> Result<()> {
    let name = format!("cargo-deny-{CARGO_DENY_VERSION}-{ARCH}-unknown-linux-musl");
    let archive = format!(
        "https://github.com/EmbarkStudios/cargo-deny/releases/download/{CARGO_DENY_VERSION}/{name}.tar.gz"
    );
    Release {
        program: "cargo-deny",
        conda_package: format!("cargo-deny={CARGO_DENY_VERSION}"),
        checksums: format!("{archive}.sha256"),
        archive,
        folder: name,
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
        folder: platform,
    }
    .provide()
}

pub fn prometheus() -> Result<()> {
    // Debian's server cannot discover pods.
    unpack(&[("promtool", "prometheus")])?;
    let name = format!(
        "prometheus-{PROMETHEUS_VERSION}.linux-{}",
        download::architecture()
    );
    let release =
        format!("https://github.com/prometheus/prometheus/releases/download/v{PROMETHEUS_VERSION}");
    Release {
        program: "prometheus",
        conda_package: format!("prometheus={PROMETHEUS_VERSION}"),
        archive: format!("{release}/{name}.tar.gz"),
        checksums: format!("{release}/sha256sums.txt"),
        folder: name,
    }
    .provide()
}

/// A program that Debian lacks.
struct Release {
    program: &'static str,
    conda_package: String,
    archive: String,
    checksums: String,
    /// Where the archive has it.
    folder: String,
}

impl Release {
    /// One on PATH will not do: the checks depend on the version.
    fn provide(self) -> Result<()> {
        let place = tools::unpacked_programs()?.join(self.program);
        if place.exists() {
            return Ok(());
        }
        let bench = super::workbench()?;
        let folder = if conda::is_available() {
            let prefix = bench.path().join("prefix");
            conda::create(&prefix, &[self.conda_package])?;
            prefix.join("bin")
        } else {
            step(format!("Downloading {}", self.archive));
            let archive = bench.path().join("archive");
            download::verified(&self.archive, &self.checksums, &archive)?;
            Command::new("tar")
                .current_dir(&bench)
                .args(["--extract", "--gzip", "--file=archive"])
                .run()?;
            bench.path().join(self.folder)
        };
        super::keep(&folder.join(self.program), &place)
    }
}
