//! The Kubernetes programs.

use std::process::Command;

use anyhow::Result;
use nodeport_lab::tools::{KUBERNETES_VERSION as VERSION, kubernetes_prefix};

use super::{conda, download};
use crate::process::{Run, step};

const PROGRAMS: &[&str] = &[
    "kube-apiserver",
    "kube-controller-manager",
    "kube-proxy",
    "kube-scheduler",
    "kubectl",
    "kubelet",
];

pub fn provide() -> Result<()> {
    let folder = kubernetes_prefix()?.join("bin");
    let missing: Vec<_> = PROGRAMS
        .iter()
        .filter(|program| !folder.join(program).is_file() && !is_on_path(program))
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    if conda::is_available() {
        let packages = ["client", "node", "server"];
        let packages = packages.map(|part| format!("kubernetes-{part}={VERSION}"));
        return conda::create(&kubernetes_prefix()?, &packages);
    }
    let arch = download::architecture();
    for program in missing {
        step(format!("Downloading {program} {VERSION}"));
        let bench = super::workbench()?;
        let staged = bench.path().join(program);
        let url = format!("https://dl.k8s.io/release/v{VERSION}/bin/linux/{arch}/{program}");
        download::program(&url, &staged)?;
        super::keep(&staged, &folder.join(program))?;
    }
    Ok(())
}

fn is_on_path(program: &str) -> bool {
    let question: &[&str] = match program {
        "kubectl" => &["version", "--client"],
        _ => &["--version"],
    };
    let answer = Command::new(program).args(question).read();
    let wanted = format!("v{VERSION}");
    answer.is_ok_and(|answer| answer.split_whitespace().any(|word| word == wanted))
}
