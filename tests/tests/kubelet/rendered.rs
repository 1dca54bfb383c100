//! The chart as GitOps tools use it: rendered with no cluster, and then applied.

use anyhow::{Result, ensure};
use nodeport_lab::{CommandExt, kubelet::KubeletLab};

use crate::{
    agents::{self, API_SERVER, NAMESPACE, shipped},
    workload,
};

/// Not the default, so that the removal must follow it.
const NAME: &str = "edge-nodeport";
const REMOVAL: &[&str] = &[
    "--set=uninstall.enabled=true",
    "--show-only=templates/uninstall.yaml",
];

/// `helm template FLAGS | kubectl VERB --filename=-`
fn pipe(lab: &KubeletLab, flags: &[&str], verb: &str) -> Result<()> {
    let objects = (lab.command("helm")?)
        .args(["template", "nodeport", "--namespace", NAMESPACE])
        .arg(shipped("chart"))
        .arg(format!(
            "--set=nameOverride={NAME},apiServer.host={API_SERVER}"
        ))
        .arg(format!("--set=raiseMemlock={}", agents::may_raise_limits()))
        .args(flags)
        .read()?;
    let mut kubectl = lab.command("kubectl")?;
    kubectl.args(verb.split(' ')).arg("--filename=-");
    kubectl.feed(&objects).map(drop)
}

pub fn applying_it_installs_and_removes_nothing(lab: &KubeletLab) -> Result<()> {
    pipe(lab, &[], "apply")?;
    agents::ready(lab)?;
    workload::every_pod_answers(lab)?;
    let running = lab.kubectl("get daemonsets,jobs --all-namespaces --output=name")?;
    ensure!(running == format!("daemonset.apps/{NAME}\n"), "{running}");
    Ok(())
}

pub fn the_manuals_removal_leaves_every_node_clean(lab: &KubeletLab) -> Result<()> {
    agents::are_removed_by(lab, &agents::pinned(lab)?, || {
        pipe(lab, &[], "delete")?;
        pipe(lab, REMOVAL, "create")?;
        lab.kubectl(&format!(
            "wait job/{NAME}-uninstall --namespace={NAMESPACE} --for=condition=complete --timeout=5m"
        ))?;
        pipe(lab, REMOVAL, "delete")
    })
}
