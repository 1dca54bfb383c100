//! The chart and the manifests, naming the image where it is published.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use nodeport_build::workspace_root;
use nodeport_lab::{image, tools};

use super::VERSION;
use crate::process::Run;

/// Returns a copy of `deploy` in `scratch`.
pub fn prepare(scratch: &Path, repository: Option<&str>) -> Result<PathBuf> {
    let deploy = scratch.join("deploy");
    let mut copy = Command::new("cp");
    copy.arg("--recursive").arg(workspace_root().join("deploy"));
    copy.arg(&deploy).run()?;
    let Some(repository) = repository else {
        return Ok(deploy);
    };
    let last_part = repository.rsplit('/').next().unwrap_or_default();
    ensure!(
        !last_part.is_empty() && !last_part.contains([':', '@']),
        "--image takes a repository with no tag or digest, not {repository:?}"
    );
    for file in [
        "chart/values.yaml",
        "nodeport.yaml",
        "uninstall/nodeport.yaml",
    ] {
        let text = fs::read_to_string(deploy.join(file))?;
        fs::write(
            deploy.join(file),
            text.replace(image::REPOSITORY, repository),
        )?;
    }
    Ok(deploy)
}

pub fn publish(deploy: &Path, dist: &Path) -> Result<()> {
    for (file, suffix) in [
        ("nodeport.yaml", ""),
        ("uninstall/nodeport.yaml", "-uninstall"),
    ] {
        let name = format!("nodeport-{VERSION}{suffix}.yaml");
        fs::copy(deploy.join(file), dist.join(name))?;
    }
    let mut helm = Command::new(tools::require("helm")?);
    helm.arg("package").arg(deploy.join("chart"));
    helm.arg("--destination").arg(dist).read().map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_packaged_chart_and_the_manifests_name_the_published_image() -> Result<()> {
        let (scratch, dist) = (tempfile::tempdir()?, tempfile::tempdir()?);
        let repository = "registry.example:5000/team/nodeport";
        publish(&prepare(scratch.path(), Some(repository))?, dist.path())?;
        let file = |suffix| dist.path().join(format!("nodeport-{VERSION}{suffix}"));
        let mut helm = Command::new(tools::require("helm")?);
        for text in [
            helm.arg("template").arg(file(".tgz")).read()?,
            fs::read_to_string(file(".yaml"))?,
            fs::read_to_string(file("-uninstall.yaml"))?,
        ] {
            assert!(text.contains(&format!("image: \"{repository}:{VERSION}\"")));
            assert!(!text.contains(image::REPOSITORY));
        }
        assert!(prepare(dist.path(), Some("registry.example/nodeport:1")).is_err());
        Ok(())
    }
}
