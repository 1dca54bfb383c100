//! The archive for a node or a workstation. Its `lib` and `share` are laid out as under `/usr/local`.

use std::{fs, os::unix::fs::symlink, path::Path, process::Command};

use anyhow::{Context, Result};
use nodeport_build::workspace_root;

use super::VERSION;
use crate::{arch::Arch, process::Run};

pub const LICENCES: [&str; 3] = ["LICENSE-APACHE", "LICENSE-MIT", "LICENSE-GPL-2.0"];
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/nodeport"),
    ("fish", "share/fish/vendor_completions.d/nodeport.fish"),
    ("zsh", "share/zsh/site-functions/_nodeport"),
];
const UNIT: &str = "lib/systemd/system/nodeport.service";

pub fn name(arch: Arch) -> String {
    format!("nodeport-{VERSION}-linux-{}", arch.name())
}

/// `runnable` is a build for this machine, which writes the man pages and the completions.
pub fn stage(tree: &Path, binary: &Path, runnable: &Path, deploy: &Path) -> Result<()> {
    let place = |file: &str| {
        let path = tree.join(file);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        anyhow::Ok(path)
    };
    fs::copy(binary, place("nodeport")?)?;
    for link in ["kubectl-nodeport", "kubectl_complete-nodeport"] {
        symlink("nodeport", place(link)?)?;
    }
    fs::copy(deploy.join("systemd/nodeport.service"), place(UNIT)?)?;
    Command::new("cp")
        .current_dir(workspace_root())
        .args(["--recursive", "LICENSE-APACHE", "LICENSE-MIT"])
        .arg("nodeport-ebpf/LICENSE-GPL-2.0")
        .args([deploy, tree])
        .run()?;
    for (shell, file) in COMPLETIONS {
        let script = Command::new(runnable).args(["completions", shell]).read()?;
        fs::write(place(file)?, script)?;
    }
    let pages = tree.join("share/man/man1");
    fs::create_dir_all(&pages)?;
    (Command::new(runnable).arg("manpages").arg(pages).read()).map(drop)
}

pub fn pack(tree: &Path, dist: &Path) -> Result<()> {
    let (parent, name) = (tree.parent().zip(tree.file_name())).context("a tree with no name")?;
    let archive = dist.join(name).with_added_extension("tar.gz");
    tar(parent, &archive).arg(name).run()
}

/// Takes the members as further arguments.
pub fn tar(folder: &Path, archive: &Path) -> Command {
    let mut tar = Command::new("tar");
    tar.current_dir(folder)
        .args(["--create", "--gzip", "--sort=name", "--mode=go-w"])
        .args(["--owner=0", "--group=0", "--numeric-owner", "--file"])
        .arg(archive);
    tar
}

#[cfg(test)]
mod tests {
    use nodeport_lab::{Run, Sandbox, tools};

    use super::*;

    /// Runs the manual's commands on a private `/usr/local`.
    #[test]
    fn installed_from_the_archive_the_unit_the_pages_and_the_completions_work() -> Result<()> {
        let host = Sandbox::new()?.namespace("host")?;
        let (nodeport, deploy) = (tools::nodeport()?, workspace_root().join("deploy"));
        let tree = Path::new(Sandbox::DIR).join("unpacked");
        stage(
            &host.sandbox().outside(&tree),
            &nodeport,
            &nodeport,
            &deploy,
        )?;
        host.run("mount -t tmpfs local /usr/local")?;
        let shell = |script: &str| {
            let script = format!("cd {}; {script}", tree.display());
            Run::of(host.command("/bin/bash")?.args(["-ec", &script]), "")
        };
        shell(
            "mkdir /usr/local/bin; cp -P nodeport kubectl* /usr/local/bin/
             cp -r lib share /usr/local/",
        )?
        .expect(0, &[])?;

        // It exits with 0 after warning of a setting that it does not know.
        let verified = shell("systemd-analyze verify nodeport.service")?;
        verified.expect(0, &[])?;
        assert!(!verified.stderr.contains("nodeport"), "{verified:?}");
        shell("systemd-analyze security --offline=true --threshold=30 nodeport.service")?
            .expect(0, &["exposure level"])?;
        shell("man nodeport-run")?.expect(0, &["--max-flows"])?;
        shell(
            ". /usr/local/share/bash-completion/completions/nodeport
             COMP_WORDS=(nodeport recl) COMP_CWORD=1; _nodeport nodeport recl nodeport; echo $COMPREPLY",
        )?
        .expect(0, &["reclaim"])
    }
}
