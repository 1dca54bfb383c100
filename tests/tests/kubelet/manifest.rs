//! The plain manifest, applied as it is shipped.

use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result, ensure};
use nodeport_lab::{
    CommandExt,
    kubelet::{BUSYBOX_IMAGE, KubeletLab, UNLOADABLE_IMAGE, is_ready},
    wait::within,
};
use serde_json::json;

use crate::{
    agents::{self, API_SERVER, NAMESPACE, ROLLOUT, SELECTOR, name_of, settled_pods, shipped},
    plugin,
    workload::{self, NODE_PORT},
};

const INSTALL: &str = "nodeport.yaml";
const UNINSTALL: &str = "uninstall/nodeport.yaml";
const RAISING_LIMITS: &str = ", SYS_RESOURCE";

fn kubectl_file(lab: &KubeletLab, verb: &str, file: &str) -> Result<String> {
    let mut objects = fs::read_to_string(shipped(file))?;
    if !agents::may_raise_limits() && objects.contains(RAISING_LIMITS) {
        eprintln!("        this machine lacks CAP_SYS_RESOURCE, so the pods go without it");
        objects = objects.replace(RAISING_LIMITS, "");
    }
    let mut kubectl = lab.command("kubectl")?;
    kubectl.args(verb.split(' ')).arg("--filename=-");
    kubectl.feed(&objects)
}

pub fn installs_on_nodes_without_bpffs_or_kube_proxy(lab: &KubeletLab) -> Result<()> {
    lab.kubectl(&format!(
        "create configmap nodeport --namespace={NAMESPACE}
         --from-literal=KUBERNETES_SERVICE_HOST={API_SERVER} --from-literal=KUBERNETES_SERVICE_PORT=6443"
    ))?;
    kubectl_file(lab, "apply", INSTALL)?;
    agents::ready(lab)?;
    for kubelet in &lab.kubelets {
        let has_pins = kubelet.pin_dir().join("services").exists();
        ensure!(has_pins, "{} cannot see the pins", kubelet.node_name());
    }
    Ok(())
}

pub fn agents_have_only_the_rights_that_they_need(lab: &KubeletLab) -> Result<()> {
    // BPF and PERFMON, SYS_RESOURCE, and NET_ADMIN.
    let capabilities = match agents::may_raise_limits() {
        true => "CapEff:\t000000c001001000",
        false => "CapEff:\t000000c000001000",
    };
    let rules = |account: &str| -> Result<BTreeSet<String>> {
        let table = lab.kubectl(&format!(
            "auth can-i --list --as=system:serviceaccount:{NAMESPACE}:{account}"
        ))?;
        let squeeze = |row: &str| row.split_whitespace().collect::<Vec<_>>().join(" ");
        Ok(table.lines().map(squeeze).collect())
    };
    let granted = &rules("nodeport")? - &rules("default")?;
    let expected = [
        "endpointslices.discovery.k8s.io [] [] [list watch]",
        "events [] [] [create]",
        "nodes [] [] [list watch]",
        "services [] [] [list watch]",
    ];
    ensure!(granted.iter().eq(expected), "the account may {granted:?}");

    let status = lab.kubelets[0].process_status("/nodeport run")?;
    for line in [capabilities, "NoNewPrivs:\t1", "Seccomp:\t2"] {
        ensure!(status.contains(line), "no {line:?} in {status}");
    }
    Ok(())
}

pub fn a_deployment_is_reached_as_it_scales_and_rolls(lab: &KubeletLab) -> Result<()> {
    workload::deploy(lab, 1, "one")?;
    workload::deploy(lab, 3, "one").context("scaled up")?;
    workload::deploy(lab, 2, "two").context("scaled down and rolled")
}

/// Leaves the listener running on the first node.
pub fn explain_names_the_pod_of_a_loopback_listener(lab: &KubeletLab) -> Result<()> {
    let (node, address) = (lab.nodes[0].name(), format!("127.0.0.1:{NODE_PORT}"));
    let pod = lab.cluster().apply_object(&json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "listener", "namespace": "default", "labels": {"app": "listener"}},
        "spec": {
            "nodeName": node,
            "hostNetwork": true,
            "securityContext": {"runAsUser": 1234},
            "containers": [{
                "name": "listener",
                "image": BUSYBOX_IMAGE,
                "command": ["/busybox", "httpd", "-f", "-p", address],
            }],
        },
    }))?;
    within(ROLLOUT, "the listener runs", || {
        settled_pods(lab, "default", "app=listener", 1)
    })?;
    explain_says(
        lab,
        &[&address, "uid 1234, pod default/listener", "default/web"],
    )?;
    let report = plugin::run(lab, &format!("explain {NODE_PORT} --node {node} -o json"))?.json();
    let listener = &report["nodes"][0]["sockets"]["known"]["listeners"][0];
    let uid = pod["metadata"]["uid"]
        .as_str()
        .context("a pod with no UID")?;
    let cgroup = listener["cgroup"].as_str().unwrap_or_default();
    ensure!(
        cgroup.contains(uid) && listener["pid"].is_null(),
        "{listener}"
    );
    Ok(())
}

/// The Service takes no loopback traffic, so the listener is no collision.
pub fn explain_says(lab: &KubeletLab, phrases: &[&str]) -> Result<()> {
    let explain = format!("explain {NODE_PORT} --node {}", lab.nodes[0].name());
    plugin::comes_to(lab, &explain, 0, phrases).map(drop)
}

pub fn rolling_the_agents_under_load_fails_no_connection(lab: &KubeletLab) -> Result<()> {
    agents::replace_all(lab, || {
        lab.kubectl("rollout restart daemonset/nodeport --namespace=kube-system")
    })
}

pub fn evicted_agents_keep_their_pins_even_beside_leftover_cleaners(
    lab: &KubeletLab,
) -> Result<()> {
    let removal = fs::read_to_string(shipped(UNINSTALL))?;
    let objects = removal
        .split("---\n")
        .filter(|object| !object.contains("kind: Job"));
    let cleaners = objects.collect::<Vec<_>>().join("---\n");
    lab.command("kubectl")?
        .args(["create", "--filename=-"])
        .feed(&cleaners)?;
    within(
        ROLLOUT,
        "the cleaners have seen the agents' DaemonSet",
        || {
            let logs = lab.kubectl(
            "logs --namespace=kube-system --selector=app.kubernetes.io/name=nodeport-uninstall --container=clean-node",
        )?;
            ensure!(
                logs.matches("still exists").count() >= lab.nodes.len(),
                "{logs}"
            );
            Ok(())
        },
    )?;
    plugin::a_wait_outlasts(lab, || {
        agents::replace_all(lab, || {
            lab.kubectl(&format!(
                "delete pods --namespace={NAMESPACE} --selector={SELECTOR}"
            ))
        })
    })?;
    let mut kubectl = lab.command("kubectl")?;
    kubectl
        .args(["delete", "--filename=-"])
        .feed(&cleaners)
        .map(drop)
}

/// Leaves the roll stalled, since removal must work from there too.
pub fn a_roll_to_an_image_that_cannot_load_stalls(lab: &KubeletLab) -> Result<()> {
    let old: Vec<_> = agents::ready(lab)?.iter().map(name_of).collect();
    workload::under_load(lab, || {
        lab.kubectl(&format!(
            "set image daemonset/nodeport --namespace={NAMESPACE} *={UNLOADABLE_IMAGE}"
        ))?;
        within(
            ROLLOUT,
            "the new agent has failed, and been restarted",
            || {
                let pods = lab.find_pods(NAMESPACE, SELECTOR)?;
                let new = pods.iter().find(|pod| !old.contains(&name_of(pod)));
                let status = &new.context("there is no new pod")?["status"]["containerStatuses"][0];
                let last_words = status["lastState"]["terminated"]["message"].as_str();
                let is_rejected = last_words.is_some_and(|words| words.contains("GPL"));
                ensure!(is_rejected && status["restartCount"] != 0, "{status}");
                Ok(())
            },
        )?;
        agents::follow_changes(lab)
    })?;
    let pods = lab.find_pods(NAMESPACE, SELECTOR)?;
    let ready: Vec<_> = pods
        .iter()
        .filter(|pod| is_ready(pod))
        .map(name_of)
        .collect();
    ensure!(ready == old, "{ready:?} are ready, not {old:?}");
    ensure!(
        pods.len() == old.len() + 1,
        "the roll went on to another node"
    );
    Ok(())
}

pub fn removal_leaves_every_node_clean(lab: &KubeletLab) -> Result<()> {
    agents::are_removed_by(lab, &agents::pinned(lab)?, || {
        kubectl_file(lab, "create", UNINSTALL)?;
        lab.kubectl("wait job/nodeport-uninstall --namespace=kube-system --for=condition=complete --timeout=5m")?;
        kubectl_file(lab, "delete", UNINSTALL)?;
        kubectl_file(lab, "delete --ignore-not-found", INSTALL)?;
        lab.kubectl("delete configmap nodeport --namespace=kube-system")
            .map(drop)
    })
}
