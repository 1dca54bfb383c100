//! Real containerd and a real kubelet on one node of the lab.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{BUSYBOX_IMAGE, cgroups::Subtree};
use crate::{
    Namespace, Node, Process,
    pins::{self, BpfObject},
    tools,
};

/// The lab's own pods have the addresses below this.
const FIRST_POD: u8 = 100;
const PIN_DIR: &str = "/sys/fs/bpf/nodeport";

/// Dropping it kills every process of the node.
pub struct Kubelet {
    pub(super) process: Process,
    namespace: Namespace,
    _cgroups: Subtree,
}

impl Kubelet {
    /// The node starts with the sandbox's images, and with no bpffs.
    pub(super) fn start(node: &Node, kubeconfig: &Path) -> Result<Self> {
        let (name, sandbox) = (node.name(), node.namespace.sandbox());
        let write = |file: &str, contents: &str| sandbox.write(&format!("{name}/{file}"), contents);
        let script = write("node.sh", include_str!("node.sh"))?;
        let folder = script.parent().context("a script with no folder")?;
        write("cni/lab.conflist", &pod_network(node).to_string())?;
        write("containerd.toml", &containerd_settings(folder)?)?;
        write("kubelet.json", &kubelet_settings().to_string())?;

        let cgroups = Subtree::new(name)?;
        let mut command = node.namespace.command("unshare")?;
        command
            .args(["--mount", "--pid", "--uts", "--ipc", "--kill-child", "bash"])
            .arg(&script)
            .arg(name)
            .arg(folder)
            .args(cgroups.paths())
            .env("LAB_KUBECONFIG", kubeconfig)
            .env(
                "LAB_ADDRESSES",
                format!("{},{}", node.addresses.v4, node.addresses.v6),
            );
        Ok(Self {
            process: node.namespace.spawn("kubelet", command)?,
            namespace: node.namespace.clone(),
            _cgroups: cgroups,
        })
    }

    pub fn node_name(&self) -> &str {
        self.namespace.name()
    }

    /// The path by which any process of the lab reaches what the node calls `inside`.
    pub fn file(&self, inside: &str) -> PathBuf {
        format!("/proc/{}/root{inside}", self.process.id()).into()
    }

    /// The `/proc/PID/status` of a process of this node, given its whole command line.
    pub fn process_status(&self, command_line: &str) -> Result<String> {
        let wanted = command_line.replace(' ', "\0") + "\0";
        let mut processes = fs::read_dir(self.file("/proc"))?
            .flatten()
            .map(|entry| entry.path());
        let process = processes
            .find(|process| {
                fs::read(process.join("cmdline")).is_ok_and(|line| line == wanted.as_bytes())
            })
            .with_context(|| format!("`{command_line}` does not run on {}", self.node_name()))?;
        Ok(fs::read_to_string(process.join("status"))?)
    }

    pub fn pin_dir(&self) -> PathBuf {
        self.file(PIN_DIR)
    }

    pub fn pinned_objects(&self) -> Result<Vec<BpfObject>> {
        pins::objects_under(&self.namespace, &self.pin_dir())
    }
}

fn pod_network(node: &Node) -> Value {
    let (cidrs, first) = (node.pod_subnet.cidrs(), node.pod_subnet.host(FIRST_POD));
    json!({
        "cniVersion": "1.0.0",
        "name": "lab",
        "plugins": [{
            "type": "ptp",
            "ipam": {
                "type": "host-local",
                "ranges": [[{"subnet": cidrs[0], "rangeStart": first.v4}]],
                "routes": [{"dst": "0.0.0.0/0"}],
            },
        }],
    })
}

/// The plugins that are left out would load modules or write outside the node's mounts.
fn containerd_settings(folder: &Path) -> Result<String> {
    let plugins = json!(tools::require("ptp")?.parent());
    let networks = json!(folder.join("cni"));
    Ok(format!(
        r#"version = 2
disabled_plugins = [
    "io.containerd.internal.v1.opt",
    "io.containerd.snapshotter.v1.aufs",
    "io.containerd.snapshotter.v1.btrfs",
    "io.containerd.snapshotter.v1.devmapper",
    "io.containerd.snapshotter.v1.zfs",
]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{BUSYBOX_IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = {plugins}, conf_dir = {networks} }}
"#
    ))
}

fn kubelet_settings() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        // Only the lab can reach it. The API server authorises exec and logs before it calls.
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupDriver": "cgroupfs",
        "failCgroupV1": false,
        "failSwapOn": false,
        "oomScoreAdj": 0,
        "evictionHard": {"memory.available": "0%"},
        "imageGCHighThresholdPercent": 100,
        "localStorageCapacityIsolation": false,
        "makeIPTablesUtilChains": false,
        "nodeStatusUpdateFrequency": "2s",
        "resolvConf": "",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    })
}
