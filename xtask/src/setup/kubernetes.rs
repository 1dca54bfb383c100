//! The Kubernetes programs.

use std::{
    env::consts::ARCH,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
};

use anyhow::{Result, ensure};
use nodeport_lab::tools::{KUBERNETES_VERSION as VERSION, kubernetes_prefix};

use super::conda;
use crate::process::{Run, step};

const PROGRAMS: &[&str] = &[
    "kube-apiserver",
    "kube-controller-manager",
    "kube-proxy",
    "kubectl",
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
    let arch = match ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    for program in missing {
        step(format!("Downloading {program} {VERSION}"));
        let bench = super::workbench()?;
        let staged = bench.path().join(program);
        let url = format!("https://dl.k8s.io/release/v{VERSION}/bin/linux/{arch}/{program}");
        download_program(&url, &staged)?;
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

/// Makes the file executable only if it matches the checksum published beside it.
fn download_program(url: &str, file: &Path) -> Result<()> {
    let curl = |url: &str| {
        let mut curl = Command::new("curl");
        curl.args([
            "--fail",
            "--location",
            "--retry",
            "3",
            "--progress-bar",
            url,
        ]);
        curl
    };
    let published = curl(&format!("{url}.sha256")).read()?;
    curl(url).arg("--output").arg(file).run()?;
    let actual = Command::new("sha256sum")
        .stdin(fs::File::open(file)?)
        .read()?;
    ensure!(
        published.split_whitespace().next() == actual.split_whitespace().next(),
        "{url} does not match its published checksum; try again"
    );
    Ok(fs::set_permissions(file, Permissions::from_mode(0o755))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHA256_OF_ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    /// Returns the outcome, and whether the downloaded file is executable.
    fn download_published_as_abc(content: &str) -> (Result<()>, bool) {
        let site = tempfile::tempdir().unwrap();
        fs::write(site.path().join("tool"), content).unwrap();
        fs::write(site.path().join("tool.sha256"), SHA256_OF_ABC).unwrap();
        let file = site.path().join("downloaded");
        let outcome = download_program(&format!("file://{}/tool", site.path().display()), &file);
        let mode = fs::metadata(file).unwrap().permissions().mode();
        (outcome, mode & 0o111 != 0)
    }

    #[test]
    fn a_download_that_matches_its_checksum_becomes_executable() {
        let (outcome, executable) = download_published_as_abc("abc");
        outcome.unwrap();
        assert!(executable);
    }

    #[test]
    fn a_damaged_download_is_refused() {
        let (outcome, executable) = download_published_as_abc("ab");
        assert!(outcome.unwrap_err().to_string().contains("checksum"));
        assert!(!executable);
    }
}
