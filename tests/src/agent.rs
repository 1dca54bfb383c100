//! The `nodeport` binary on one node: its agent, its commands and its pins.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::{Command, ExitStatus},
    sync::{Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    CommandExt, Family, Namespace, Process, Protocol, Sandbox, Subnet, eventually,
    pins::{self, BpfObject},
    tools,
    traffic::http,
    wait_for_line,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Tc,
    Xdp,
}

/// Where an agent reads Services. Paths are as processes in the sandbox name them.
#[derive(Clone, Debug)]
pub enum Source {
    Kubeconfig(PathBuf),
    Manifests { dir: PathBuf, pods: Subnet },
}

/// A row of `nodeport list -o json`.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Listing {
    pub node_port: u16,
    /// Where it is no node port.
    pub address: Option<SocketAddr>,
    pub protocol: Protocol,
    pub family: Family,
    pub service: String,
    pub external_traffic_policy: String,
    pub backends: Vec<Backend>,
    pub counters: Counters,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Backend {
    pub address: IpAddr,
    pub port: u16,
    pub local: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Counters {
    pub packets: u64,
    pub bytes: u64,
    pub flows: u64,
    pub xdp_packets: u64,
}

/// The node is named as its namespace is.
pub struct Agent {
    pub(crate) namespace: Namespace,
    source: Source,
    mode: Mode,
    /// `None` for the binary under test.
    binary: Option<PathBuf>,
    process: Mutex<Option<Process>>,
}

impl Agent {
    /// The default of `--listen`.
    pub const LISTEN_PORT: u16 = 10286;

    pub const SERVE_ALL: &str = "--serve=node-ports,load-balancers,external-ips,localhost";

    /// An agent that is not running yet.
    pub fn new(namespace: &Namespace, source: Source, mode: Mode) -> Self {
        Self {
            namespace: namespace.clone(),
            source,
            mode,
            binary: None,
            process: Mutex::default(),
        }
    }

    /// Makes another version this node's agent and commands.
    pub fn of_binary(self, binary: &Path) -> Self {
        Self {
            binary: Some(binary.to_owned()),
            ..self
        }
    }

    /// As processes in the sandbox name it.
    pub fn pin_dir(&self) -> PathBuf {
        Path::new(Sandbox::BPFFS).join(self.namespace.name())
    }

    /// As processes in the sandbox name it.
    pub fn run_dir(&self) -> PathBuf {
        Path::new(Sandbox::DIR).join(format!("{}-run", self.namespace.name()))
    }

    /// `nodeport ARGUMENTS` on this node, with its folders and kubeconfig.
    pub fn command(&self, arguments: &[&str]) -> Result<Command> {
        let binary = self.binary.clone().map_or_else(tools::nodeport, Ok)?;
        let mut command = self.namespace.command(binary)?;
        command.args(arguments);
        command.arg("--pin-dir").arg(self.pin_dir());
        command.arg("--run-dir").arg(self.run_dir());
        if let Source::Kubeconfig(kubeconfig) = &self.source {
            command.arg("--kubeconfig").arg(kubeconfig);
        }
        Ok(command)
    }

    /// The `nodeport run` that [`Self::start`] spawns.
    pub fn run_command(&self, flags: &[&str]) -> Result<Command> {
        let mode = match self.mode {
            Mode::Tc => "tc",
            Mode::Xdp => "xdp",
        };
        let mut command =
            self.command(&["run", "--node-name", self.namespace.name(), "--mode", mode])?;
        if let Source::Manifests { dir, pods } = &self.source {
            command.arg("--manifests").arg(dir);
            command.args(["--pod-cidrs", &pods.cidrs().join(",")]);
        }
        command.args(flags);
        Ok(command)
    }

    /// The same, by another binary.
    pub fn run_command_of(&self, binary: &Path, flags: &[&str]) -> Result<Command> {
        let mut command = self.namespace.command(binary)?;
        command.args(self.run_command(flags)?.get_args());
        Ok(command)
    }

    /// Starts the agent with further flags, and waits until it forwards.
    pub fn start(&self, flags: &[&str]) -> Result<()> {
        self.spawn(flags)?;
        self.wait_until_ready().inspect_err(|_| self.kill())
    }

    /// Starts the agent, and does not wait for it.
    pub fn spawn(&self, flags: &[&str]) -> Result<()> {
        ensure!(self.process().is_none(), "the agent is running already");
        self.adopt(self.namespace.spawn("nodeport", self.run_command(flags)?)?);
        Ok(())
    }

    /// Makes a process this node's agent, and kills the one that was.
    pub fn adopt(&self, process: Process) {
        *self.process() = Some(process);
    }

    pub fn wait_until_ready(&self) -> Result<()> {
        self.with_process(|process| {
            process.wait_until(|process| {
                let log = process.log()?;
                let mut words = log.split(|letter: char| !letter.is_alphabetic());
                ensure!(words.any(|word| word == "ready"), "it has not said so");
                Ok(())
            })
        })
    }

    pub fn with_process<T>(&self, act: impl FnOnce(&mut Process) -> Result<T>) -> Result<T> {
        act(self.process().as_mut().context("no agent is running")?)
    }

    /// Ends the agent with SIGTERM.
    pub fn stop(&self) -> Result<ExitStatus> {
        self.process().take().context("no agent is running")?.stop()
    }

    /// Ends the agent with SIGKILL.
    pub fn kill(&self) {
        self.process().take();
    }

    pub fn restart(&self, flags: &[&str]) -> Result<()> {
        self.stop()?;
        self.start(flags)
    }

    pub fn process_id(&self) -> Result<u32> {
        Ok(self.process().as_ref().context("no agent is running")?.id())
    }

    /// What the running agent has logged.
    pub fn log(&self) -> Result<String> {
        self.with_process(|process| process.log())
    }

    pub fn wait_for_log(&self, text: &str) -> Result<String> {
        wait_for_line(|| self.log(), text)
    }

    /// The report of `nodeport status`, with or without findings.
    pub fn status(&self) -> Result<Value> {
        let output = self.command(&["status", "-o", "json"])?.output()?;
        serde_json::from_slice(&output.stdout)
            .with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())
    }

    /// The messages of `status` of one kind.
    pub fn findings(&self, kind: &str) -> Result<Vec<String>> {
        let status = self.status()?;
        let findings = status["findings"].as_array().into_iter().flatten();
        let of_kind = findings.filter(|finding| finding["kind"] == kind);
        Ok(of_kind
            .map(|finding| finding["message"].to_string())
            .collect())
    }

    /// Waits until flows from outside take this route, and returns the agent's report of it.
    pub fn wait_for_route(&self, outside: &str) -> Result<Value> {
        eventually(&format!("the route is {outside}"), || {
            let route = self.status()?["agent"]["route"].take();
            ensure!(route["outside"] == outside, "{route}");
            Ok(route)
        })
    }

    pub fn flows(&self) -> Result<Vec<Value>> {
        Ok(serde_json::from_str(
            &self.command(&["flows", "-o", "json"])?.read()?,
        )?)
    }

    /// How many packets `status` has counted on one path across the node.
    pub fn packets_by(&self, path: &str) -> Result<u64> {
        let status = self.status()?;
        let mut paths = status["paths"].as_array().into_iter().flatten();
        let found = paths.find(|count| count["path"] == path);
        (found.and_then(|count| count["packets"].as_u64()))
            .with_context(|| format!("no path {path}"))
    }

    /// `series` is the name, without `nodeport_`, and the labels.
    pub fn metric(&self, series: &str) -> Result<f64> {
        let address = (Ipv4Addr::LOCALHOST, Self::LISTEN_PORT).into();
        let (_, page) = http::get(&self.namespace, address, "/metrics")?;
        let prefix = format!("nodeport_{series} ");
        let value = page.lines().find_map(|line| line.strip_prefix(&prefix));
        Ok(value.with_context(|| format!("no {series}"))?.parse()?)
    }

    pub fn list(&self) -> Result<Vec<Listing>> {
        let printed = self.command(&["list", "-o", "json"])?.read()?;
        serde_json::from_str(&printed).with_context(|| format!("`list` printed {printed}"))
    }

    /// The rows of `list` for one port.
    pub fn list_port(&self, node_port: u16) -> Result<Vec<Listing>> {
        let mut rows = self.list()?;
        rows.retain(|row| row.node_port == node_port);
        Ok(rows)
    }

    /// The entries of a pinned map, as `bpftool map dump` shows them.
    pub fn dump(&self, map: &str) -> Result<Vec<Value>> {
        let mut bpftool = self.namespace.command("bpftool")?;
        bpftool.args(["--json", "map", "dump", "pinned"]);
        let entries: Vec<Value> =
            serde_json::from_str(&bpftool.arg(self.pin_dir().join(map)).read()?)?;
        let decoded = |entry: Value| entry.get("formatted").cloned().unwrap_or(entry);
        Ok(entries.into_iter().map(decoded).collect())
    }

    /// Every map, program and link that is pinned, of which there must be some.
    pub fn pinned_objects(&self) -> Result<Vec<BpfObject>> {
        let objects = pins::objects_under(&self.namespace, &self.pin_dir())?;
        ensure!(!objects.is_empty(), "nothing is pinned");
        Ok(objects)
    }

    fn process(&self) -> MutexGuard<'_, Option<Process>> {
        self.process.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
