//! The pin folder, and the version of its layout.

use std::{
    fs, io,
    os::fd::BorrowedFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use aya::maps::Array;
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use nodeport_common::LAYOUT_VERSION;

use super::{flow_table::NEXT_FLOWS, maps::Maps, sys, table::Table};

const LAYOUT: &str = "layout";
const LINKS: &str = "links";
const PROGRAMS: &str = "programs";

pub const NEEDED_RIGHTS: &str = "run as root, or with CAP_BPF, CAP_NET_ADMIN and CAP_PERFMON";

#[derive(Clone)]
pub struct Pins {
    dir: PathBuf,
}

pub fn is_bpffs(path: &Path) -> bool {
    statfs(path).is_ok_and(|filesystem| filesystem.filesystem_type() == BPF_FS_MAGIC)
}

impl Pins {
    pub fn new(dir: &Path) -> Self {
        Self {
            dir: dir.to_owned(),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    pub fn links_dir(&self) -> PathBuf {
        self.path(LINKS)
    }

    pub(super) fn has_all(&self, names: &[&str]) -> bool {
        names.iter().all(|name| self.path(name).exists())
    }

    pub fn program_path(&self, name: &str) -> PathBuf {
        self.path(PROGRAMS).join(name)
    }

    /// `None` where nothing is installed.
    pub fn layout(&self) -> Result<Option<u32>> {
        match fs::metadata(self.path(LAYOUT)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(self.cannot("read", error)),
            Ok(_) => Table::open(&self.path(LAYOUT))?.value().map(Some),
        }
    }

    fn cannot(&self, action: &str, error: io::Error) -> anyhow::Error {
        let dir = self.dir.display();
        match error.kind() {
            io::ErrorKind::PermissionDenied => {
                anyhow!("no permission to {action} {dir}; {NEEDED_RIGHTS}")
            }
            _ => anyhow!(error).context(format!("cannot {action} {dir}")),
        }
    }

    /// Whether there are pins. Fails if they have another layout.
    pub fn has_known_layout(&self) -> Result<bool> {
        match self.layout()? {
            Some(version) if version != LAYOUT_VERSION => bail!(
                "the pins in {} have layout {version}, and this nodeport knows only layout {LAYOUT_VERSION}; \
                 they go on forwarding: use the version that made them, or run `nodeport uninstall`",
                self.dir.display()
            ),
            version => Ok(version.is_some()),
        }
    }

    /// The links folder is made after the last map.
    pub fn is_installed(&self) -> Result<bool> {
        Ok(self.has_known_layout()? && self.links_dir().exists())
    }

    pub fn require_installed(&self) -> Result<()> {
        ensure!(
            self.is_installed()?,
            "nodeport is not installed on this host: {} has no pins; start `nodeport run`, or pass its --pin-dir",
            self.dir.display()
        );
        Ok(())
    }

    /// Fails unless the folder is on a bpffs, or could be created on one.
    pub fn require_bpffs(&self) -> Result<()> {
        let parent = self.dir.parent().unwrap_or(&self.dir);
        ensure!(
            is_bpffs(&self.dir) || is_bpffs(parent),
            "{} is not on a bpffs; run `mount -t bpf bpf {}`, or pass --pin-dir",
            self.dir.display(),
            parent.display()
        );
        Ok(())
    }

    /// Makes the folder ours, by pinning the layout version before anything else.
    pub fn claim(&self) -> Result<()> {
        self.require_bpffs()?;
        if self.has_known_layout()? {
            return Ok(());
        }
        fs::create_dir_all(&self.dir).map_err(|error| self.cannot("create", error))?;
        if let Some(name) = own_names().find(|name| self.path(name).exists()) {
            bail!(
                "{} already holds somebody else's `{name}`; pass another --pin-dir",
                self.dir.display()
            );
        }
        let mut layout = Array::<_, u32>::create(1, 0)
            .context(format!("cannot create a BPF map; {NEEDED_RIGHTS}"))
            .map_err(super::memlock::explain)?;
        layout.set(0, LAYOUT_VERSION, 0)?;
        Ok(layout.pin(self.path(LAYOUT))?)
    }

    pub fn mark_installed(&self) -> Result<()> {
        let mut dirs = [self.path(PROGRAMS), self.links_dir()].into_iter();
        dirs.try_for_each(fs::create_dir_all)
            .map_err(|error| self.cannot("write to", error))
    }

    /// Replaces the program's pin in one step.
    pub fn pin_program(&self, name: &str, program: BorrowedFd) -> Result<()> {
        let staged = self.program_path("staged");
        remove_if_present(&staged)
            .and_then(|()| sys::pin(program, &staged))
            .and_then(|()| fs::rename(&staged, self.program_path(name)))
            .with_context(|| format!("cannot pin the program {name}"))
    }

    /// Unpins everything, the layout last. The root of a bpffs may be shared, so there only the
    /// names that this version knows are removed.
    pub fn remove_all(&self) -> Result<()> {
        let has_own_folder = self.dir.parent().is_some_and(is_bpffs);
        let remove = || {
            for entry in fs::read_dir(&self.dir)? {
                let entry = entry?;
                let name = entry.file_name();
                if name != LAYOUT && (has_own_folder || own_names().any(|own| name == own)) {
                    match entry.file_type()?.is_dir() {
                        true => fs::remove_dir_all(entry.path())?,
                        false => fs::remove_file(entry.path())?,
                    }
                }
            }
            fs::remove_file(self.path(LAYOUT))?;
            match has_own_folder.then(|| fs::remove_dir(&self.dir)) {
                // A container may have the folder as a mount point.
                Some(Err(error)) if error.kind() != io::ErrorKind::ResourceBusy => Err(error),
                _ => Ok(()),
            }
        };
        remove().map_err(|error| self.cannot("remove", error))
    }
}

fn own_names() -> impl Iterator<Item = &'static str> {
    Maps::pinned_names().chain([LINKS, PROGRAMS, NEXT_FLOWS])
}

pub fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
