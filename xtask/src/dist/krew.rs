//! The kubectl plugin for krew, which cannot unpack the main archive because of its link.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};
use nodeport_build::workspace_root;

use super::{VERSION, archive};
use crate::{arch::Arch, process::Run};

/// Ends in one platform, which is repeated for each.
const TEMPLATE: &str = "deploy/krew/nodeport.yaml.in";
const PLATFORMS: &str = "  platforms:\n";

fn archive_name(arch: Arch) -> String {
    format!("kubectl-{}.tar.gz", archive::name(arch))
}

pub fn pack(tree: &Path, arch: Arch, dist: &Path) -> Result<()> {
    archive::tar(tree, &dist.join(archive_name(arch)))
        .args(["--dereference", "kubectl-nodeport"])
        .args(archive::LICENCES)
        .run()
}

pub fn write_manifest(download_url: &str, built: &[Arch], dist: &Path) -> Result<()> {
    let template = fs::read_to_string(workspace_root().join(TEMPLATE))?;
    let (head, platform) = (template.split_once(PLATFORMS)).context("no platforms")?;
    let mut manifest = head.replace("@VERSION@", VERSION) + PLATFORMS;
    for &arch in built {
        let name = archive_name(arch);
        let sum = Command::new("sha256sum").arg(dist.join(&name)).read()?;
        let uri = format!("{}/{name}", download_url.trim_end_matches('/'));
        manifest += &platform
            .replace("@ARCH@", arch.platform())
            .replace("@URI@", &uri)
            .replace("@SHA256@", sum.split(' ').next().unwrap_or_default());
    }
    Ok(fs::write(dist.join("krew-nodeport.yaml"), manifest)?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use clap::ValueEnum;
    use serde_json::Value;

    use super::*;

    #[test]
    fn each_platform_names_an_archive_of_plain_files_by_its_checksum() -> Result<()> {
        let (tree, dist) = (tempfile::tempdir()?, tempfile::tempdir()?);
        symlink("nodeport", tree.path().join("kubectl-nodeport"))?;
        for &arch in Arch::value_variants() {
            for file in archive::LICENCES.iter().chain(&["nodeport"]) {
                fs::write(tree.path().join(file), arch.platform())?;
            }
            pack(tree.path(), arch, dist.path())?;
        }
        let url = format!("file://{}/", dist.path().display());
        write_manifest(&url, Arch::value_variants(), dist.path())?;

        let text = fs::read_to_string(dist.path().join("krew-nodeport.yaml"))?;
        let spec = serde_saphyr::from_str::<Value>(&text)?["spec"].take();
        assert_eq!(spec["version"], format!("v{VERSION}"));
        for (index, arch) in ["amd64", "arm64"].into_iter().enumerate() {
            let platform = &spec["platforms"][index];
            let field = |name: &str| platform[name].as_str().unwrap_or("missing");
            let file = field("uri").trim_start_matches("file://");
            assert_eq!(platform["selector"]["matchLabels"]["arch"], arch);
            let sum = Command::new("sha256sum").arg(file).read()?;
            assert!(sum.starts_with(field("sha256")), "{sum}");
            // A link would print nothing.
            let mut tar = Command::new("tar");
            assert_eq!(tar.args(["-xOf", file, field("bin")]).read()?, arch);
        }
        Ok(())
    }
}
