//! A private mount namespace with a scratch tmpfs and a bpffs.

use std::{
    fs::{self, File},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    process,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use anyhow::{Context, Result};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, setns, unshare},
};

use crate::{Namespace, namespace::on_own_thread, process::log_tail};

/// Mounting over a folder that every machine has leaves no mount point behind.
const SCRATCH: &str = "/run";

/// The files that a lab's namespaces share. Dropped in a panic, it prints its processes' logs.
#[derive(Clone)]
pub struct Sandbox(Arc<Mounts>);

struct Mounts {
    namespace: File,
    root: File,
    logs_printed: AtomicBool,
}

impl Sandbox {
    /// Scratch space, as processes in the sandbox name it.
    pub const DIR: &str = "/run/lab";
    /// A bpffs, as processes in the sandbox name it.
    pub const BPFFS: &str = "/run/lab/bpf";
    /// Has a log for each daemon, as processes in the sandbox name it.
    pub const LOGS: &str = "/run/lab/logs";

    pub fn new() -> Result<Self> {
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNS)
                .context("cannot make a mount namespace: the lab needs root")?;
            let private = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
            mount(None::<&str>, "/", None::<&str>, private, None::<&str>)
                .context("cannot make the mounts private")?;
            mount_new("tmpfs", SCRATCH)?;
            fs::create_dir_all(Self::LOGS)?;
            fs::create_dir_all(Self::BPFFS)?;
            mount_new("bpf", Self::BPFFS)?;
            Ok(Self(Arc::new(Mounts {
                namespace: File::open("/proc/thread-self/ns/mnt")?,
                root: File::open("/")?,
                logs_printed: AtomicBool::new(false),
            })))
        })
    }

    /// A new network namespace with only `lo`. The name labels logs and errors.
    pub fn namespace(&self, name: &str) -> Result<Namespace> {
        Namespace::new(self, name)
    }

    /// The path by which this process reaches a file that the sandbox's processes call `inside`.
    pub fn outside(&self, inside: impl AsRef<Path>) -> PathBuf {
        self.0.outside(inside.as_ref())
    }

    /// Writes a scratch file atomically, and returns its path inside the sandbox.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let inside = Path::new(Self::DIR).join(name);
        let file = self.outside(&inside);
        fs::create_dir_all(file.parent().context("a file needs a name")?)?;
        let draft = tempfile::NamedTempFile::new_in(self.outside(Self::DIR))?;
        fs::write(&draft, contents)?;
        draft.persist(file)?;
        Ok(inside)
    }

    /// Prints the end of the log of every process started here.
    pub fn print_logs(&self) {
        self.0.logs_printed.store(true, Ordering::Relaxed);
        self.0.print_logs();
    }

    /// Moves the calling thread, for good, into a mount namespace that starts as a copy of this.
    pub(crate) fn branch(&self) -> Result<()> {
        unshare(CloneFlags::CLONE_FS)?;
        setns(&self.0.namespace, CloneFlags::CLONE_NEWNS)?;
        Ok(unshare(CloneFlags::CLONE_NEWNS)?)
    }
}

impl Mounts {
    fn outside(&self, inside: &Path) -> PathBuf {
        descriptor_path(&self.root).join(inside.strip_prefix("/").unwrap_or(inside))
    }

    fn print_logs(&self) {
        let entries = fs::read_dir(self.outside(Sandbox::LOGS.as_ref()));
        let mut logs: Vec<_> = entries.into_iter().flatten().flatten().collect();
        logs.sort_by_key(fs::DirEntry::file_name);
        for log in logs {
            eprintln!(
                "==== {} ====\n{}",
                log.file_name().display(),
                log_tail(&log.path())
            );
        }
    }
}

impl Drop for Mounts {
    fn drop(&mut self) {
        if thread::panicking() && !*self.logs_printed.get_mut() {
            self.print_logs();
        }
    }
}

/// A path to an open file that holds for this process's children too.
pub(crate) fn descriptor_path(file: &File) -> PathBuf {
    format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd()).into()
}

pub(crate) fn mount_new(kind: &str, target: &str) -> Result<()> {
    mount(
        Some(kind),
        target,
        Some(kind),
        MsFlags::empty(),
        None::<&str>,
    )
    .with_context(|| format!("cannot mount a {kind} on {target}"))
}
