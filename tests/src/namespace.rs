//! Anonymous network namespaces, and running code and commands in them.

use std::{
    env,
    fs::{self, File},
    io,
    os::unix::process::CommandExt as _,
    panic,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    thread,
};

use anyhow::{Context, Result};
use nix::{
    errno::Errno,
    sched::{CloneFlags, setns, unshare},
    sys::{prctl, signal::Signal},
    unistd::{getpid, getppid},
};

use crate::{
    CommandExt, Process, Sandbox,
    sandbox::{descriptor_path, mount_new},
    tools,
};

/// A new namespace copies some of the machine's IPv4 settings, so state those that matter.
const SETTINGS: [(&str, &str); 9] = [
    ("ipv4/ip_forward", "0"),
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/default/rp_filter", "0"),
    ("ipv4/icmp_ratemask", "0"),
    // A closed socket keeps its namespace alive for as long as it retransmits.
    ("ipv4/tcp_orphan_retries", "2"),
    ("ipv6/icmp/ratelimit", "0"),
    ("ipv6/conf/all/accept_dad", "0"),
    ("ipv6/conf/default/accept_dad", "0"),
    ("ipv6/conf/default/accept_ra", "0"),
];

/// A network namespace. Its commands see the sandbox's files and a `/sys` of their own.
#[derive(Clone)]
pub struct Namespace(Arc<Handles>);

struct Handles {
    name: String,
    network: File,
    mounts: File,
    sandbox: Sandbox,
}

impl Namespace {
    pub(crate) fn new(sandbox: &Sandbox, name: &str) -> Result<Self> {
        let namespace = on_own_thread(|| {
            sandbox.branch()?;
            unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
            mount_new("sysfs", "/sys")?;
            Ok(Self(Arc::new(Handles {
                name: name.to_owned(),
                network: File::open("/proc/thread-self/ns/net")?,
                mounts: File::open("/proc/thread-self/ns/mnt")?,
                sandbox: sandbox.clone(),
            })))
        })?;
        for (setting, value) in SETTINGS {
            namespace.sysctl(setting, value)?;
        }
        namespace.ip("link set lo up")?;
        Ok(namespace)
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn sandbox(&self) -> &Sandbox {
        &self.0.sandbox
    }

    /// What `ip ... netns` takes to mean this namespace.
    pub fn path(&self) -> PathBuf {
        descriptor_path(&self.0.network)
    }

    /// Runs `work` on a thread in this network namespace. Sockets that it opens stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            setns(&self.0.network, CloneFlags::CLONE_NEWNET)?;
            work()
        })
    }

    /// Sets a value under `/proc/sys/net`, such as `ipv4/ip_forward`.
    pub fn sysctl(&self, setting: &str, value: &str) -> Result<()> {
        self.enter(|| Ok(fs::write(format!("/proc/sys/net/{setting}"), value)?))
            .with_context(|| format!("cannot set {setting} in {}", self.name()))
    }

    pub fn enable_forwarding(&self) -> Result<()> {
        self.sysctl("ipv4/ip_forward", "1")?;
        self.sysctl("ipv6/conf/all/forwarding", "1")
    }

    /// A command for a tool, or for a program given by its absolute path.
    ///
    /// The child is killed when the thread that spawned it ends: see [`Self::spawn`].
    pub fn command(&self, program: impl AsRef<Path>) -> Result<Command> {
        let program = program.as_ref();
        let mut command = Command::new(if program.is_absolute() {
            program.to_owned()
        } else {
            tools::require(&program.to_string_lossy())?
        });
        command.env("PATH", env::join_paths(tools::search_path())?);
        for (variable, _) in env::vars_os() {
            let name = variable.to_string_lossy().to_uppercase();
            if name.starts_with("NODEPORT_") || name.starts_with("KUBE") || name.ends_with("_PROXY")
            {
                command.env_remove(variable);
            }
        }

        let (handles, parent) = (Arc::clone(&self.0), getpid());
        let move_in = move || -> io::Result<()> {
            setns(&handles.mounts, CloneFlags::CLONE_NEWNS)?;
            setns(&handles.network, CloneFlags::CLONE_NEWNET)?;
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            // The parent may have died before the signal was asked for.
            if getppid() != parent {
                return Err(Errno::ESRCH.into());
            }
            Ok(())
        };
        // SAFETY: the closure makes system calls only; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(move_in) };
        Ok(command)
    }

    /// Runs a command line, split at white space, and returns what it printed.
    pub fn run(&self, line: &str) -> Result<String> {
        let mut words = line.split_whitespace();
        let mut command = self.command(words.next().context("an empty command")?)?;
        let printed = command.args(words).read();
        printed.with_context(|| format!("in {}", self.name()))
    }

    /// Runs `ip` commands, one on each line.
    pub fn ip(&self, script: &str) -> Result<()> {
        self.script("ip", "-batch", script)
    }

    /// Loads nftables rules.
    pub fn nft(&self, script: &str) -> Result<()> {
        self.script("nft", "-f", script)
    }

    fn script(&self, program: &str, flag: &str, script: &str) -> Result<()> {
        let fed = self.command(program)?.args([flag, "-"]).feed(script);
        fed.map(drop)
            .with_context(|| format!("in {}:\n{script}", self.name()))
    }

    /// Starts a [`Self::command`] that runs until it is dropped or this process ends.
    pub fn spawn(&self, label: &str, command: Command) -> Result<Process> {
        Process::spawn(self.sandbox(), &format!("{}-{label}", self.name()), command)
    }
}

/// Namespace changes last as long as their thread, so they get one that ends.
pub(crate) fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|cause| panic::resume_unwind(cause))
}
