//! A lab with an agent on its first node, and ways to question it.

use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use nodeport_lab::{wait::PATIENCE, *};
use serde_json::Value;

pub const LISTEN_PORT: u16 = Agent::LISTEN_PORT;

pub struct Rig {
    pub agent: Agent,
    pub lab: Lab,
}

impl Rig {
    /// The agent is not running yet.
    pub fn idle(feed: Feed) -> Result<Self> {
        let lab = Lab::start(LabOptions {
            feed,
            ..LabOptions::default()
        })?;
        Ok(Self {
            agent: lab.agent_for(&lab.nodes[0], Mode::Tc),
            lab,
        })
    }

    pub fn start(flags: &[&str]) -> Result<Self> {
        let rig = Self::idle(Feed::Manifests)?;
        rig.agent.start(flags)?;
        Ok(rig)
    }

    pub fn node(&self) -> &Node {
        &self.lab.nodes[0]
    }

    pub fn local_pod(&self) -> &Pod {
        &self.node().pods[0]
    }

    pub fn remote_pod(&self) -> &Pod {
        &self.lab.nodes[1].pods[0]
    }

    /// Returns once the maps hold it, with a backend or none as it has endpoints or none.
    pub fn apply(&self, service: &Service) -> Result<()> {
        self.lab.cluster().apply(service)?;
        eventually("the Service is programmed", || {
            let rows = self.agent.list_port(service.node_port)?;
            let complete = rows
                .iter()
                .filter(|row| row.backends.is_empty() == service.endpoints.is_empty());
            ensure!(
                complete.count() == service.protocols.len() * service.families.len(),
                "{rows:?}"
            );
            Ok(())
        })
    }

    /// A Service named `default/s<port>`.
    pub fn serve<'a>(&self, pods: impl IntoIterator<Item = &'a Pod>) -> Result<u16> {
        let port = self.lab.fresh_node_port();
        self.apply(&Service::new(&format!("s{port}"), port).pods(pods))?;
        Ok(port)
    }

    pub fn address(&self, port: u16) -> SocketAddr {
        self.node().addresses.socket(Family::ALL[0], port)
    }

    /// From the outside client.
    pub fn dial(&self, protocol: Protocol, port: u16) -> Dial<'_> {
        Dial::new(&self.lab.client.namespace, protocol, self.address(port))
    }

    /// A TCP listener of this process on every IPv4 address of the node.
    pub fn listen(&self, port: u16) -> Result<TcpListener> {
        self.node()
            .namespace
            .enter(|| Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?))
    }

    pub fn connect(&self, port: u16) -> Result<TcpStream> {
        let stream = self
            .lab
            .client
            .namespace
            .enter(|| Ok(TcpStream::connect_timeout(&self.address(port), PATIENCE)?))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(stream)
    }

    /// The status and body of an HTTP answer.
    pub fn get(&self, port: u16, path: &str) -> Result<(u16, String)> {
        traffic::http::get(&self.lab.client.namespace, self.address(port), path)
    }

    pub fn wait_for_code(&self, path: &str, wanted: u16) -> Result<String> {
        eventually(&format!("{path} answers {wanted}"), || {
            let (code, body) = self.get(LISTEN_PORT, path)?;
            ensure!(code == wanted, "{code} {body}");
            Ok(body)
        })
    }

    /// `series` is the name, without `nodeport_`, and the labels.
    pub fn wait_for_metric(&self, series: &str, is_right: impl Fn(f64) -> bool) -> Result<()> {
        eventually(&format!("{series} is right"), || {
            let value = self.agent.metric(series)?;
            ensure!(is_right(value), "it is {value}");
            Ok(())
        })
    }

    /// The exit status and the JSON of a command.
    pub fn report(&self, arguments: &[&str]) -> Result<(i32, Value)> {
        let (code, printed) = finish(self.agent.command(arguments)?.args(["-o", "json"]))?;
        Ok((code, serde_json::from_str(&printed).context(printed)?))
    }

    /// Waits until `status` finds exactly these kinds, and returns its report.
    pub fn wait_for_findings(&self, wanted: &[&str]) -> Result<Value> {
        eventually(&format!("status finds {wanted:?}"), || {
            let (code, status) = self.report(&["status"])?;
            let mut kinds = column(&status["findings"], "kind");
            kinds.dedup();
            ensure!(kinds == wanted, "{:#}", status["findings"]);
            assert_eq!(code, i32::from(!wanted.is_empty()));
            Ok(status)
        })
    }

    /// An agent that need not become ready.
    pub fn spawn_agent(&self, label: &str, flags: &[&str]) -> Result<Process> {
        self.node()
            .namespace
            .spawn(label, self.agent.run_command(flags)?)
    }

    /// The same command, as a root with no capabilities.
    pub fn without_rights(&self, command: &Command) -> Result<Command> {
        let mut setpriv = self.node().namespace.command("setpriv")?;
        setpriv.args(["--bounding-set=-all", "--inh-caps=-all"]);
        setpriv.arg(command.get_program()).args(command.get_args());
        Ok(setpriv)
    }
}

/// The exit status, and standard output followed by standard error.
pub fn finish(command: &mut Command) -> Result<(i32, String)> {
    let output = command.output()?;
    let printed = String::from_utf8([output.stdout, output.stderr].concat())?;
    Ok((output.status.code().context("killed by a signal")?, printed))
}

pub fn rows(array: &Value) -> &[Value] {
    array
        .as_array()
        .unwrap_or_else(|| panic!("not an array: {array}"))
}

pub fn column<'a>(array: &'a Value, field: &str) -> Vec<&'a str> {
    rows(array)
        .iter()
        .map(|row| row[field].as_str().unwrap_or("null"))
        .collect()
}

/// How the agent names this process as the holder of a socket.
pub fn own_pid() -> String {
    format!("(pid {},", std::process::id())
}

#[track_caller]
pub fn assert_has(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
}
