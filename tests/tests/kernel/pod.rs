//! What a container runtime leaves to the shipped manifests' containers.

use std::{io, os::unix::process::CommandExt, process::Command};

use anyhow::{Context, Result};
use nix::{
    errno::Errno,
    sys::{
        prctl,
        resource::{Resource, setrlimit},
    },
};

/// The default of Linux 5.10, which runtimes pass on.
const MEMLOCK: u64 = 64 << 10;
const CAPABILITIES: [(&str, libc::c_ulong); 4] = [
    ("NET_ADMIN", 12),
    ("SYS_RESOURCE", 24),
    ("PERFMON", 38),
    ("BPF", 39),
];

pub struct Container {
    capabilities: Vec<(&'static str, libc::c_ulong)>,
}

impl Container {
    pub fn agent() -> Result<Self> {
        Self::of(include_str!("../../../deploy/nodeport.yaml"))
    }

    pub fn cleaner() -> Result<Self> {
        Self::of(include_str!("../../../deploy/uninstall/nodeport.yaml"))
    }

    fn of(manifest: &str) -> Result<Self> {
        let added = (manifest.lines())
            .find_map(|line| line.trim().strip_prefix("add: [")?.strip_suffix(']'))
            .context("the manifest adds no capability")?;
        let number = |name| {
            let known = CAPABILITIES.into_iter().find(|known| known.0 == name);
            known.with_context(|| format!("{name} has no number here"))
        };
        let capabilities = added.split(", ").map(number).collect::<Result<_>>()?;
        Ok(Self { capabilities })
    }

    pub fn without(mut self, capability: &str) -> Self {
        self.capabilities.retain(|&(name, _)| name != capability);
        self
    }

    pub fn confine(&self, mut command: Command) -> Command {
        let kept: Vec<_> = self.capabilities.iter().map(|kept| kept.1).collect();
        let confine = move || -> io::Result<()> {
            setrlimit(Resource::RLIMIT_MEMLOCK, MEMLOCK, MEMLOCK)?;
            // Root's programs start with the bounding set.
            for capability in (0..64).filter(|capability| !kept.contains(capability)) {
                // SAFETY: the call takes no pointer.
                match Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability) }) {
                    Ok(_) | Err(Errno::EINVAL) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            Ok(prctl::set_no_new_privs()?)
        };
        // SAFETY: the closure makes system calls only; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(confine) };
        command
    }
}
