//! A second agent on a node, as during a DaemonSet's roll.

use std::{
    io::BufReader,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::{Agent, CommandExt, Process, Sandbox};

pub struct Standby {
    pub process: Process,
    /// As this process names it.
    socket: PathBuf,
}

impl Agent {
    /// Starts a second agent, and waits until it says what a DaemonSet's roll waits for.
    pub fn stand_by(&self, binary: &Path, flags: &[&str]) -> Result<Standby> {
        static STARTED: AtomicU32 = AtomicU32::new(0);
        let name = format!("standby-{}", STARTED.fetch_add(1, Relaxed));
        let socket = format!("{}/{name}.sock", Sandbox::DIR);
        let mut command = self.run_command_of(binary, flags)?;
        command.args(["--probe-socket", &socket]);
        let mut process = self.namespace.spawn(&name, command)?;
        process.wait_until(|_| {
            let probe = ["probe", "ready", "--probe-socket", &socket];
            let answer = self.command(&probe)?.read()?;
            ensure!(answer.contains("without the lock"), "{answer}");
            Ok(())
        })?;
        let socket = self.namespace.sandbox().outside(socket);
        Ok(Standby { process, socket })
    }
}

impl Standby {
    /// Fails until it has the lock and has written what it knows.
    pub fn is_active(&self) -> Result<()> {
        let socket = BufReader::new(UnixStream::connect(&self.socket)?);
        let state: Value = serde_json::from_reader(socket)?;
        ensure!(state["active"] == true, "it stands by");
        Ok(())
    }

    /// Stops the node's agent, and becomes it.
    pub fn succeed(self, agent: &Agent) -> Result<()> {
        ensure!(agent.stop()?.success());
        agent.adopt(self.process);
        agent.wait_until_ready()
    }
}
