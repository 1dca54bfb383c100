//! The chart, with the real Helm.

use std::{fs::File, thread};

use anyhow::{Context, Result, ensure};
use nodeport_lab::{CommandExt, ControlPlane, eventually, kubelet::KubeletLab, tools};

use crate::{
    agents::{self, API_SERVER, NAMESPACE, shipped},
    manifest::explain_says,
    plugin,
    workload::{self, Call},
};

fn upgrade(lab: &KubeletLab, values: &[&str]) -> Result<String> {
    lab.command("helm")?
        .args(["upgrade", "--install", "--namespace", NAMESPACE, "nodeport"])
        .arg(shipped("chart"))
        .arg("--set=maxSurge=100%")
        .args(values.iter().map(|value| format!("--set={value}")))
        .read()
}

fn uninstall(lab: &KubeletLab) -> Result<String> {
    let mut helm = lab.command("helm")?;
    helm.args(["uninstall", "--namespace", NAMESPACE, "nodeport"])
        .read()
}

/// One rule stands in for kube-proxy, which would serve the node ports too. The manifest's agents
/// have left a bpffs on each node.
pub fn installs_with_no_privileged_container_through_the_cluster_ip(
    lab: &KubeletLab,
) -> Result<()> {
    let cluster_ip = ControlPlane::CLUSTER_IP;
    for node in &lab.nodes {
        node.namespace.nft(&format!(
            "add table ip proxy
             add chain ip proxy output {{ type nat hook output priority -100; }}
             add rule ip proxy output ip daddr {cluster_ip} tcp dport 443 dnat to {API_SERVER}:6443"
        ))?;
    }
    let notes = upgrade(lab, &["mountBpffs=false"])?;
    ensure!(
        notes.contains("pod-security.kubernetes.io/enforce=privileged"),
        "{notes}"
    );
    let needs_memlock = tools::kernel_version()? == (5, 10);
    for pod in agents::ready(lab)? {
        ensure!(!pod["spec"].to_string().contains("privileged"), "{pod}");
        ensure!(
            pod["spec"].to_string().contains("SYS_RESOURCE") == needs_memlock,
            "{pod}"
        );
    }
    plugin::comes_to(
        lab,
        "status --all-nodes",
        0,
        &[&format!("https://{cluster_ip}")],
    )?;
    workload::every_pod_answers(lab)
}

pub fn an_upgrade_keeps_the_pins_and_can_name_host_processes(lab: &KubeletLab) -> Result<()> {
    let api_server = format!("apiServer.host={API_SERVER}");
    let values = [
        "nameHostProcesses=true",
        "flags.log-format=json",
        &api_server,
    ];
    agents::replace_all(lab, || upgrade(lab, &values))?;
    plugin::comes_to(
        lab,
        "status --all-nodes",
        0,
        &[&format!("https://{API_SERVER}")],
    )?;
    let log = lab.kubectl("logs daemonset/nodeport --namespace=kube-system --tail=1")?;
    ensure!(
        log.starts_with('{'),
        "the flag did not reach the agent: {log}"
    );
    explain_says(lab, &["busybox (pid "])
}

pub fn uninstall_fails_and_names_a_node_that_it_cannot_clean(lab: &KubeletLab) -> Result<()> {
    lab.kubectl("create configmap nodeport --namespace=kube-system --from-literal=NODEPORT_REMOVAL_TIMEOUT=10s")?;
    // As an agent that somebody started by hand would, this takes over from the pod's.
    let lock = File::open(lab.kubelets[1].file("/run/nodeport/lock"))?;
    let stray_agent = thread::spawn(move || lock.lock().map(|()| lock));

    let complaint = uninstall(lab).err().context("Helm reported success")?;
    ensure!(
        ["node-b is not clean", "helm uninstall --no-hooks"]
            .iter()
            .all(|phrase| complaint.to_string().contains(phrase)),
        "{complaint}"
    );
    eventually("the agent has stopped", || {
        stray_agent
            .is_finished()
            .then_some(())
            .context("it has the lock")
    })?;
    Call::to(lab, &lab.nodes[1]).context("the node should go on forwarding")?;
    lab.kubectl("delete configmap nodeport --namespace=kube-system")
        .map(drop)
}

pub fn uninstall_leaves_every_node_clean(lab: &KubeletLab) -> Result<()> {
    agents::are_removed_by(lab, &lab.kubelets[1].pinned_objects()?, || {
        uninstall(lab).map(drop)
    })
}
