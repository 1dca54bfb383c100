//! Files that their makers publish with checksums.

use std::{
    env::consts::ARCH,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::process::Run;

/// This machine's, as Go names it.
pub fn architecture() -> &'static str {
    match ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// Fails unless the file's SHA-256 is in the list at `checksums`.
pub fn verified(url: &str, checksums: &str, file: &Path) -> Result<()> {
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
    let published = curl(checksums).read()?;
    curl(url).arg("--output").arg(file).run()?;
    let actual = Command::new("sha256sum")
        .stdin(fs::File::open(file)?)
        .read()?;
    let actual = actual
        .split_whitespace()
        .next()
        .context("sha256sum printed nothing")?;
    ensure!(
        published.split_whitespace().any(|word| word == actual),
        "{url} does not match its published checksum; try again"
    );
    Ok(())
}

/// Makes the file executable only if it matches the checksum published beside it.
pub fn program(url: &str, file: &Path) -> Result<()> {
    verified(url, &format!("{url}.sha256"), file)?;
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
        let outcome = program(&format!("file://{}/tool", site.path().display()), &file);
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
