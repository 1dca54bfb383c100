//! Builds OCI archives with buildah, which needs neither a registry nor a daemon.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

pub const REPOSITORY: &str = "localhost/nodeport";
/// The image that the chart and the manifest name.
pub const NODEPORT: &str = concat!("localhost/nodeport:", env!("CARGO_PKG_VERSION"));

pub fn shipped_containerfile() -> PathBuf {
    nodeport_build::workspace_root().join("Containerfile")
}

pub struct Build<'a> {
    pub containerfile: &'a Path,
    pub context: &'a Path,
    pub name: &'a str,
    pub archive: &'a Path,
    /// A folder for buildah's own files.
    pub storage: &'a Path,
}

/// What goes before any command of buildah's, to keep its own files in one folder.
pub fn storage_arguments(storage: &Path) -> Vec<OsString> {
    vec![
        "--storage-driver=vfs".into(),
        "--root".into(),
        storage.join("root").into(),
        "--runroot".into(),
        storage.join("run").into(),
    ]
}

impl Build<'_> {
    /// For buildah, run as root.
    pub fn arguments(&self, further_flags: &[&str]) -> Vec<OsString> {
        let mut target = OsString::from("oci-archive:");
        target.push(self.archive);
        target.push(format!(":{}", self.name));
        let mut arguments = storage_arguments(self.storage);
        arguments.push("bud".into());
        arguments.extend(further_flags.iter().map(OsString::from));
        arguments.extend([
            "--quiet".into(),
            "--cni-config-dir".into(),
            self.storage.join("cni").into(),
            "--isolation=chroot".into(),
            "--pull-never".into(),
            // The same files make the same image.
            "--timestamp=0".into(),
            "--file".into(),
            self.containerfile.into(),
            "--tag".into(),
            target,
            self.context.into(),
        ]);
        arguments
    }
}
