//! An image for each architecture, and one index of them all.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use nodeport_lab::image::{self, Build};

use super::{VERSION, archive};
use crate::{arch::Arch, process::Run, root};

/// Each tree has the binary of its architecture.
pub fn build(trees: &[(Arch, PathBuf)], dist: &Path) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let (storage, built) = (scratch.path().join("storage"), scratch.path().join("built"));
    fs::create_dir(&built)?;
    let outcome = build_as_root(trees, &storage, &built);
    // What buildah leaves is root's.
    root::command("rm")?.arg("-rf").arg(storage).run()?;
    outcome?;
    for entry in fs::read_dir(built)? {
        let entry = entry?;
        fs::copy(entry.path(), dist.join(entry.file_name()))?;
    }
    Ok(())
}

fn build_as_root(trees: &[(Arch, PathBuf)], storage: &Path, built: &Path) -> Result<()> {
    let manifest = |words: &[&str]| {
        let mut buildah = root::command("buildah")?;
        buildah.args(image::storage_arguments(storage));
        anyhow::Ok(buildah.arg("manifest").args(words).read()?)
    };
    let reference = |archive: &Path| format!("oci-archive:{}", archive.display());
    manifest(&["create", "index"])?;
    for (arch, tree) in trees {
        let archive = built.join(format!("{}.oci.tar", archive::name(*arch)));
        let build = Build {
            containerfile: &image::shipped_containerfile(),
            context: tree,
            name: image::NODEPORT,
            archive: &archive,
            storage,
        };
        let platform = format!("--platform=linux/{}", arch.platform());
        let mut buildah = root::command("buildah")?;
        buildah
            .args(build.arguments(&[&platform, "--disable-compression=false"]))
            .read()?;
        manifest(&["add", "index", &reference(&archive)])?;
    }
    let index = reference(&built.join(format!("nodeport-{VERSION}.oci.tar")));
    let target = format!("{index}:{}", image::NODEPORT);
    manifest(&["push", "--all", "--format=oci", "index", &target]).map(drop)
}
