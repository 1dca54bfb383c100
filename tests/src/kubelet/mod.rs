//! A cluster whose pods are real: the lab's two nodes with containerd and a kubelet each, a
//! scheduler and a controller manager. It has no kube-proxy, and RBAC is on.

mod cgroups;
mod images;
mod node;

use std::{ops::Deref, os::unix::fs::symlink, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub use self::{
    images::{BUSYBOX_IMAGE, RELEASED_TAG, UNLOADABLE_IMAGE},
    node::Kubelet,
};
use crate::{CommandExt, ControlPlane, Feed, Host, Lab, LabOptions, Process, Sandbox, tools};

const CONTROLLERS: &str = "daemonset,deployment,endpointslice,garbagecollector,job,namespace,\
    nodelifecycle,podgc,replicaset,root-ca-cert-publisher,serviceaccount";
const WORKSTATION: u8 = 30;

/// A [`Lab`], which it dereferences to, and what makes it run pods.
pub struct KubeletLab {
    /// One for each node.
    pub kubelets: Vec<Kubelet>,
    /// Where an administrator's commands run.
    pub workstation: Host,
    _controllers: [Process; 2],
    lab: Lab,
}

impl KubeletLab {
    pub fn start() -> Result<Self> {
        let lab = Lab::start(LabOptions {
            feed: Feed::Api,
            ..LabOptions::default()
        })?;
        let workstation = lab.add_lan_host("workstation", WORKSTATION)?;
        let control_plane = lab.control_plane()?;
        let controllers = start_controllers(&workstation, control_plane)?;
        install_plugin(&lab.sandbox)?;
        images::build_all(&workstation.namespace)?;
        let start = |node| Kubelet::start(node, &control_plane.server.kubeconfig);
        let mut kubelets: Vec<_> = lab.nodes.iter().map(start).collect::<Result<_>>()?;
        for kubelet in &mut kubelets {
            let path = format!("/api/v1/nodes/{}", kubelet.node_name());
            kubelet.process.wait_until(|_| {
                let node = control_plane.server.api.call("GET", &path, None)?;
                let taints = &node["spec"]["taints"];
                ensure!(is_ready(&node) && taints.is_null(), "the Node is {node}");
                Ok(())
            })?;
        }
        Ok(Self {
            kubelets,
            workstation,
            _controllers: controllers,
            lab,
        })
    }

    /// A tool such as kubectl or helm, run as the administrator, with its files in the sandbox.
    /// kubectl has the plugin.
    pub fn command(&self, program: &str) -> Result<Command> {
        let mut command = self.workstation.namespace.command(program)?;
        command
            .env("KUBECONFIG", &self.control_plane()?.server.kubeconfig)
            .env("HOME", Sandbox::DIR)
            .env("PATH", Sandbox::DIR);
        Ok(command)
    }

    /// Runs kubectl with arguments split at white space, and returns what it printed.
    pub fn kubectl(&self, arguments: &str) -> Result<String> {
        self.command("kubectl")?
            .args(arguments.split_whitespace())
            .read()
    }

    /// The pods of a namespace that match a label selector.
    pub fn find_pods(&self, namespace: &str, selector: &str) -> Result<Vec<Value>> {
        let path = format!("/api/v1/namespaces/{namespace}/pods?labelSelector={selector}");
        let list = self.control_plane()?.server.api.call("GET", &path, None)?;
        list["items"]
            .as_array()
            .cloned()
            .context("a list with no items")
    }
}

impl Deref for KubeletLab {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

/// Whether a Pod or a Node has the condition Ready.
pub fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

fn install_plugin(sandbox: &Sandbox) -> Result<()> {
    let plugin = sandbox.outside(Sandbox::DIR).join("kubectl-nodeport");
    Ok(symlink(tools::static_nodeport()?, plugin)?)
}

fn start_controllers(host: &Host, control_plane: &ControlPlane) -> Result<[Process; 2]> {
    let command = |program| -> Result<Command> {
        let mut command = host.namespace.command(program)?;
        command
            .arg("--kubeconfig")
            .arg(&control_plane.server.kubeconfig);
        command.args(["--leader-elect=false", "--secure-port=0"]);
        Ok(command)
    };
    let mut manager = command("kube-controller-manager")?;
    manager.args(["--controllers", CONTROLLERS, "--node-monitor-period=1s"]);
    manager
        .arg("--root-ca-file")
        .arg(control_plane.certificate());
    Ok([
        host.namespace.spawn("controller-manager", manager)?,
        host.namespace
            .spawn("scheduler", command("kube-scheduler")?)?,
    ])
}
