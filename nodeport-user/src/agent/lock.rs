//! The lock that gives the maps one writer. The kernel holds it, so it ends with its process.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::Path,
};

use anyhow::{Context, Result};

pub struct Lock(File);

impl Lock {
    /// Opens the named lock in the run folder, without taking it.
    pub fn open(run_dir: &Path, name: &str) -> Result<Self> {
        let open = || {
            fs::create_dir_all(run_dir)?;
            File::options()
                .create(true)
                .append(true)
                .open(run_dir.join(name))
        };
        open().map(Self).map_err(|error| {
            let fix = if error.kind() == io::ErrorKind::PermissionDenied {
                "; run as root, or pass --run-dir"
            } else {
                ""
            };
            anyhow::anyhow!(
                "cannot open the lock in {}: {error}{fix}",
                run_dir.display()
            )
        })
    }

    pub fn of_writer(run_dir: &Path) -> Result<Self> {
        Self::open(run_dir, "lock")
    }

    pub fn try_take(&self) -> Result<bool> {
        match self.0.try_lock() {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(error).context("cannot take the lock"),
        }
    }

    /// Returns the moment that the holder lets go or dies.
    pub async fn take(self) -> Result<Self> {
        let wait = tokio::task::spawn_blocking(move || self.0.lock().map(|()| self));
        wait.await?.context("cannot take the lock")
    }
}
