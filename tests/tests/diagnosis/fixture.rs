//! One control plane for every test here. Tests keep apart by their ports and namespaces.

use std::{
    io::Write,
    net::Ipv4Addr,
    process::{Command, Stdio},
    sync::LazyLock,
};

use anyhow::{Context, Result};
use nodeport_lab::{Api, Cluster, CommandExt, ControlPlane, Namespace, Sandbox, tools};
use serde_json::{Value, json};

pub struct Fixture {
    pub host: Namespace,
    pub control_plane: ControlPlane,
}

/// How a run of `nodeport` ended.
#[derive(Debug)]
pub struct Run {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Fixture {
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Fixture> =
            LazyLock::new(|| Fixture::start().expect("a control plane"));
        &SHARED
    }

    fn start() -> Result<Self> {
        let host = Sandbox::new()?.namespace("control")?;
        let control_plane = ControlPlane::start(&host, Ipv4Addr::LOCALHOST)?;
        Ok(Self {
            host,
            control_plane,
        })
    }

    pub fn api(&self) -> &Api {
        &self.control_plane.server.api
    }

    pub fn add_namespace(&self, name: &str) -> Result<()> {
        let namespace =
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
        self.api().apply_object(&namespace).map(drop)
    }

    /// `nodeport` as the cluster's administrator.
    pub fn nodeport(&self) -> Result<Command> {
        let mut command = self.host.command(tools::nodeport()?)?;
        command.env("KUBECONFIG", &self.control_plane.server.kubeconfig);
        Ok(command)
    }

    /// `nodeport` as a user with only the rights that a test grants, working in `namespace`.
    pub fn nodeport_as(&self, user: &str, namespace: &str) -> Result<Command> {
        let sandbox = self.host.sandbox();
        let admin = std::fs::read(sandbox.outside(&self.control_plane.server.kubeconfig))?;
        let mut config: Value = serde_json::from_slice(&admin)?;
        config["users"][0]["user"]["as"] = user.into();
        config["contexts"][0]["context"]["namespace"] = namespace.into();
        let path = sandbox.write(
            &format!("kubeconfig-{user}-{namespace}"),
            config.to_string(),
        )?;
        let mut command = self.nodeport()?;
        command.env("KUBECONFIG", path);
        Ok(command)
    }

    pub fn kubectl(&self, arguments: &str, input: &str) -> Result<String> {
        let mut command = self.host.command("kubectl")?;
        command
            .env("KUBECONFIG", &self.control_plane.server.kubeconfig)
            .env("HOME", Sandbox::DIR);
        command.args(arguments.split_whitespace()).feed(input)
    }

    /// Removes a Service behind the API server's back, so that its ports stay allocated.
    pub fn leak(&self, namespace: &str, name: &str) -> Result<()> {
        let mut etcdctl = self.host.command("etcdctl")?;
        let key = format!("/registry/services/specs/{namespace}/{name}");
        etcdctl
            .env("ETCDCTL_API", "3")
            .args(["del", &key])
            .read()
            .map(drop)
    }
}

impl Run {
    pub fn of(command: &mut Command, input: impl AsRef<[u8]>) -> Result<Self> {
        let piped = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = piped.spawn()?;
        // A command that does not read its input says why in its status.
        _ = child
            .stdin
            .take()
            .context("no pipe")?
            .write_all(input.as_ref());
        let output = child.wait_with_output()?;
        Ok(Self {
            status: output.status.code().context("killed by a signal")?,
            stdout: String::from_utf8(output.stdout)?,
            stderr: String::from_utf8(output.stderr)?,
        })
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// The exit status and each finding of a JSON report, as `1: 30080 taken, 30081 leaked`.
    pub fn verdict(&self) -> String {
        let report = self.json();
        let findings = report["findings"].as_array().into_iter().flatten();
        let describe = |finding: &Value| {
            format!(
                " {} {}",
                finding["port"],
                finding["kind"].as_str().unwrap_or("?")
            )
        };
        format!(
            "{}:{}",
            self.status,
            findings.map(describe).collect::<Vec<_>>().join(",")
        )
    }
}

/// A NodePort Service named `namespace/name`. A port of 0 is left to the allocator.
pub fn service(name: &str, node_ports: &[u16]) -> Value {
    let port = |(index, &node_port): (usize, &u16)| {
        let mut port = json!({"name": format!("p{index}"), "port": 80 + index});
        if node_port != 0 {
            port["nodePort"] = node_port.into();
        }
        port
    };
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"type": "NodePort", "ports": node_ports.iter().enumerate().map(port).collect::<Vec<_>>()},
    })
}

/// One document for each object, on lines 1, 3, 5 and so on.
pub fn documents(objects: &[Value]) -> String {
    objects
        .iter()
        .map(|object| format!("{object}\n---\n"))
        .collect()
}
