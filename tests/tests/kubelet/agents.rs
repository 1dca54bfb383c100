//! The agents' pods, and what they leave on their nodes.

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use nodeport_lab::{
    eventually,
    kubelet::{KubeletLab, is_ready},
    pins::BpfObject,
    wait::within,
};
use serde_json::Value;

use crate::{plugin, workload};

pub const NAMESPACE: &str = "kube-system";
pub const SELECTOR: &str = "app.kubernetes.io/name=nodeport";
/// How long pods may take to start or stop on a loaded machine.
pub const ROLLOUT: Duration = Duration::from_secs(240);
/// Where the lab's API server listens.
pub const API_SERVER: &str = "192.0.2.10";

pub fn shipped(file: &str) -> PathBuf {
    nodeport_build::workspace_root().join("deploy").join(file)
}

/// A runtime cannot give a pod CAP_SYS_RESOURCE where this machine is a container that lacks it.
pub fn may_raise_limits() -> bool {
    const SYS_RESOURCE: libc::c_ulong = 24;
    // SAFETY: the call takes no pointer.
    unsafe { libc::prctl(libc::PR_CAPBSET_READ, SYS_RESOURCE) == 1 }
}

pub fn name_of(object: &Value) -> String {
    object["metadata"]["name"]
        .as_str()
        .unwrap_or_default()
        .to_owned()
}

/// Fails unless there are exactly this many, all ready and none on its way out.
pub fn settled_pods(
    lab: &KubeletLab,
    namespace: &str,
    selector: &str,
    count: usize,
) -> Result<Vec<Value>> {
    let pods = lab.find_pods(namespace, selector)?;
    ensure!(pods.len() == count, "there are {} pods", pods.len());
    for pod in &pods {
        let stays = pod["metadata"]["deletionTimestamp"].is_null();
        ensure!(is_ready(pod) && stays, "{} is not ready", name_of(pod));
    }
    Ok(pods)
}

/// Waits for one ready agent on each node.
pub fn ready(lab: &KubeletLab) -> Result<Vec<Value>> {
    ready_without(lab, &[])
}

fn ready_without(lab: &KubeletLab, old: &[String]) -> Result<Vec<Value>> {
    within(ROLLOUT, "each node has one ready agent", || {
        let pods = settled_pods(lab, NAMESPACE, SELECTOR, lab.nodes.len())?;
        ensure!(
            !pods.iter().any(|pod| old.contains(&name_of(pod))),
            "an old one remains"
        );
        Ok(pods)
    })
}

/// Makes a change that replaces every agent, under load, and checks that no map is replaced.
pub fn replace_all(lab: &KubeletLab, change: impl FnOnce() -> Result<String>) -> Result<()> {
    let old: Vec<_> = ready(lab)?.iter().map(name_of).collect();
    let maps = || -> Result<BTreeSet<_>> {
        let objects = pinned(lab)?.into_iter();
        Ok(objects
            .filter(|object| object.kind == "map")
            .map(|map| map.id)
            .collect())
    };
    let before = maps()?;
    workload::under_load(lab, || {
        change()?;
        for pod in ready_without(lab, &old)? {
            let restarts = &pod["status"]["containerStatuses"][0]["restartCount"];
            ensure!(restarts == 0, "{} restarted", name_of(&pod));
        }
        follow_changes(lab)
    })?;
    ensure!(maps()?.is_superset(&before), "the maps were replaced");
    Ok(())
}

/// Pins forward by themselves, so only a new Service shows that each node has a working agent.
pub fn follow_changes(lab: &KubeletLab) -> Result<()> {
    let port = lab.fresh_node_port();
    lab.kubectl(&format!(
        "create service nodeport new-{port} --tcp=80 --node-port={port}"
    ))?;
    let wait = format!("wait {port} --for programmed --service new-{port} --all-nodes");
    plugin::run(lab, &wait)?.expect(0, &[])
}

pub fn pinned(lab: &KubeletLab) -> Result<Vec<BpfObject>> {
    // An agent pins and unpins links as pods come and go.
    eventually("the pins are listed", || {
        let on_nodes = lab.kubelets.iter().map(|kubelet| kubelet.pinned_objects());
        Ok(on_nodes.collect::<Result<Vec<_>>>()?.concat())
    })
}

/// Checks that the nodes are clean the moment that `remove` returns, and then the cluster.
pub fn are_removed_by(
    lab: &KubeletLab,
    objects: &[BpfObject],
    remove: impl FnOnce() -> Result<()>,
) -> Result<()> {
    remove()?;
    for (kubelet, node) in lab.kubelets.iter().zip(&lab.nodes) {
        ensure!(
            !kubelet.pin_dir().exists(),
            "{} still has pins",
            node.name()
        );
        workload::is_refused(lab, node)?;
    }
    for object in objects {
        eventually("the kernel has freed it", || {
            object.ensure_gone(&lab.fabric)
        })?;
    }
    within(ROLLOUT, "no object of nodeport's is left", || {
        let left = lab.kubectl(
            "get daemonsets,jobs,pods,services,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings
             --namespace=kube-system --output=name",
        )?;
        let left: Vec<_> = left
            .lines()
            .filter(|name| name.contains("nodeport"))
            .collect();
        ensure!(left.is_empty(), "{left:?}");
        Ok(())
    })
}
