//! A cgroup subtree for one node, which is removed however this process ends.

use std::{
    fs,
    os::unix::process::CommandExt as _,
    path::{Path, PathBuf},
    process::{self, Child, Command, Stdio},
};

use anyhow::{Context, Result};

const MOUNT: &str = "/sys/fs/cgroup";

/// Waits for its input to close, and then for the node's processes to die.
const JANITOR: &str = r#"
read -r _
for cgroup; do
    for _ in $(seq 300); do
        [ -d "$cgroup" ] || break
        find "$cgroup" -depth -type d -delete 2>/dev/null || sleep 0.1
    done
    [ ! -d "$cgroup" ] || echo "cannot remove the cgroup $cgroup" >&2
done"#;

pub(super) struct Subtree {
    /// One in each hierarchy.
    folders: Vec<PathBuf>,
    janitor: Child,
}

impl Subtree {
    pub fn new(node: &str) -> Result<Self> {
        let name = format!("nodeport-lab-{}-{node}", process::id());
        let folders: Vec<_> = parents()?.iter().map(|parent| parent.join(&name)).collect();
        let janitor = Command::new("sh")
            .args(["-c", JANITOR, "janitor"])
            .args(&folders)
            .stdin(Stdio::piped())
            // Out of the reach of a terminal's Ctrl-C.
            .process_group(0)
            .spawn()?;
        let subtree = Self { folders, janitor };
        for folder in &subtree.folders {
            create(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        }
        Ok(subtree)
    }

    /// The folders, as a process in another mount namespace names them.
    pub fn paths(&self) -> impl Iterator<Item = String> {
        let through_root =
            |folder: &PathBuf| format!("/proc/{}/root{}", process::id(), folder.display());
        self.folders.iter().map(through_root)
    }
}

impl Drop for Subtree {
    fn drop(&mut self) {
        // Waiting closes its input.
        let _ = self.janitor.wait();
    }
}

/// This process's own cgroups, so that their limits hold. Under v2 alone, only the root can have
/// both processes and children with controllers.
fn parents() -> Result<Vec<PathBuf>> {
    let mount = Path::new(MOUNT);
    if mount.join("cgroup.controllers").exists() {
        return Ok(vec![mount.to_owned()]);
    }
    let listing = fs::read_to_string("/proc/self/cgroup")?;
    let folders = listing.lines().filter_map(|line| {
        let (controllers, own) = line.split_once(':')?.1.split_once(":/")?;
        let hierarchy = match controllers {
            "" => "unified",
            named => named.trim_start_matches("name="),
        };
        Some(mount.join(hierarchy).join(own))
    });
    Ok(folders.filter(|folder| folder.is_dir()).collect())
}

fn create(folder: &Path) -> Result<()> {
    fs::create_dir(folder)?;
    // A v1 cpuset takes no process until it has CPUs and memory.
    for setting in ["cpuset.cpus", "cpuset.mems"] {
        if folder.join("tasks").exists() && folder.join(setting).exists() {
            fs::write(
                folder.join(setting),
                fs::read(folder.with_file_name(setting))?,
            )?;
        }
    }
    Ok(())
}
