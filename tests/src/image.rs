//! Builds OCI archives with buildah, which needs neither a registry nor a daemon.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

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

impl Build<'_> {
    /// For buildah, run as root.
    pub fn arguments(&self) -> Vec<OsString> {
        let mut target = OsString::from("oci-archive:");
        target.push(self.archive);
        target.push(format!(":{}", self.name));
        vec![
            "--storage-driver=vfs".into(),
            "--root".into(),
            self.storage.join("root").into(),
            "--runroot".into(),
            self.storage.join("run").into(),
            "bud".into(),
            "--quiet".into(),
            "--cni-config-dir".into(),
            self.storage.join("cni").into(),
            "--isolation=chroot".into(),
            "--pull-never".into(),
            "--disable-compression=false".into(),
            // The same files make the same image.
            "--timestamp=0".into(),
            "--file".into(),
            self.containerfile.into(),
            "--tag".into(),
            target,
            self.context.into(),
        ]
    }
}
