//! `kubectl nodeport`, from a workstation, against the agents' pods.

use std::{fs, path::Path, process::Command, thread};

use anyhow::{Context, Result, ensure};
use nodeport_lab::{CommandExt, Family, Run, Sandbox, eventually, kubelet::KubeletLab};
use serde_json::{Value, json};

use crate::workload::{self, Call};

/// Every command that takes `--node`. None changes anything while bypass is off.
const COMMANDS: [&str; 7] = [
    "list",
    "flows",
    "status",
    "audit",
    "explain 30080",
    "wait 30080 --for programmed --service web",
    "bypass off",
];

pub fn run(lab: &KubeletLab, line: &str) -> Result<Run> {
    Run::line(lab.command("kubectl")?, &format!("nodeport {line}"))
}

/// Tries again, since rights take a moment to apply, and a starved agent may not answer in time.
pub fn comes_to(lab: &KubeletLab, line: &str, status: i32, phrases: &[&str]) -> Result<Run> {
    eventually(&format!("`{line}` says so"), || {
        let run = run(lab, line)?;
        run.expect(status, phrases).map(|()| run)
    })
}

/// The values at these JSON pointers, for each item of an array.
fn columns(array: &Value, pointers: &[&str]) -> Value {
    let row = |item: &Value| json!(Vec::from_iter(pointers.iter().map(|at| item.pointer(at))));
    array.as_array().into_iter().flatten().map(row).collect()
}

fn report(lab: &KubeletLab, line: &str) -> Result<Value> {
    Ok(comes_to(lab, &format!("{line} -o json"), 0, &[])?.json())
}

pub fn reads_each_node(lab: &KubeletLab) -> Result<()> {
    let listed = report(lab, "list --all-nodes")?;
    ensure!(
        columns(
            &listed,
            &["/node", "/nodePort", "/service", "/backends/1/port"]
        ) == json!([
            ["node-a", 30080, "default/web", 8080],
            ["node-b", 30080, "default/web", 8080]
        ]),
        "{listed}"
    );
    run(lab, "list --all-nodes")?.expect(0, &["== node-a ==\nPORT", "== node-b ==\nPORT"])?;

    // The agent's few capabilities are enough for every view.
    let statuses = report(lab, "status --all-nodes")?;
    ensure!(
        columns(&statuses, &["/node", "/agent/nodeName", "/unknown"])
            == json!([["node-a", "node-a", []], ["node-b", "node-b", []]]),
        "{statuses}"
    );
    let audit = report(lab, "audit --all-nodes --strict")?;
    ensure!(
        audit["nodesCompared"] == 2 && audit["unknown"] == json!([]),
        "{audit}"
    );

    let _open = Call::to(lab, &lab.nodes[1])?;
    let dialled = lab.nodes[1].addresses.socket(Family::V4, 30080);
    let flows = report(lab, "flows --port 30080 --node node-b")?;
    ensure!(
        columns(&flows, &["/node", "/nodeAddress"])[0] == json!(["node-b", dialled]),
        "{flows}"
    );
    ensure!(report(lab, "flows --port 30081 --all-nodes")? == json!([]));
    let views = [
        "On node node-a",
        "On node node-b",
        "belongs to Service default/web",
    ];
    run(lab, "explain 30080 --all-nodes")?.expect(0, &views)
}

pub fn traces_and_reports_on_a_node(lab: &KubeletLab) -> Result<()> {
    thread::scope(|scope| {
        let tracer = scope.spawn(|| run(lab, "trace --node node-b --port 30080 --count 2"));
        eventually("the tracer has seen two packets", || {
            Call::to(lab, &lab.nodes[1])?;
            ensure!(tracer.is_finished());
            Ok(())
        })?;
        tracer
            .join()
            .ok()
            .context("the tracer panicked")??
            .expect(0, &[":30080"])
    })?;
    let preflight = run(lab, "preflight --node node-a -o json")?;
    ensure!(
        preflight.status == 0 && preflight.stdout.contains("forwarding"),
        "{preflight:?}"
    );
    run(lab, "top --node node-a --interval 100ms")?.expect(0, &["30080/TCP"])?;

    let archive = Path::new(Sandbox::DIR).join("report.tar.gz");
    run(
        lab,
        &format!("bugreport --all-nodes -f {}", archive.display()),
    )?
    .expect(0, &[])?;
    let parts = Command::new("tar")
        .arg("-tzf")
        .arg(lab.sandbox.outside(archive))
        .read()?;
    let has_status = |node| {
        parts
            .lines()
            .any(|part| part.contains(node) && part.contains("status"))
    };
    ensure!(has_status("node-a") && has_status("node-b"), "{parts}");
    Ok(())
}

pub fn wait_follows_a_service_that_is_recreated(lab: &KubeletLab) -> Result<()> {
    lab.cluster().delete_object(&workload::service())?;
    run(lab, "wait 30080 --for removed --all-nodes")?.expect(0, &[])?;
    for node in &lab.nodes {
        workload::is_refused(lab, node)?;
    }
    run(lab, "wait 30080 --for free")?.expect(0, &[])?;
    run(lab, "explain 30080 --all-nodes")?.expect(0, &["released by default/web", "is free"])?;

    let wait = "wait 30080 --for programmed --service web --min-backends 2 --all-nodes";
    thread::scope(|scope| {
        let waiting = scope.spawn(|| run(lab, &format!("{wait} --timeout 2m")));
        run(lab, &format!("{wait} --timeout 200ms"))?
            .expect(1, &["node-a: Timed out", "node-b: Timed out"])?;
        ensure!(!waiting.is_finished(), "the wait ended without a Service");
        lab.cluster().apply_object(&workload::service())?;
        let ended = waiting.join().ok().context("the wait panicked")??;
        ended.expect(0, &["node-a: Port 30080 is", "node-b: Port 30080 is"])
    })?;
    // No second try: that is what the wait is for.
    for node in &lab.nodes {
        Call::to(lab, node)?;
    }
    run(lab, &format!("{wait} --timeout 0s -n other"))?.expect(1, &["default/web instead"])
}

fn is_answering(proc: &Path) -> Result<()> {
    let processes = fs::read_dir(proc)?.flatten();
    let mut commands = processes.filter_map(|entry| fs::read(entry.path().join("cmdline")).ok());
    ensure!(commands.any(|line| line.starts_with(b"/nodeport\0answer\0")));
    Ok(())
}

/// Checks that a wait which is under way in the agents' pods goes on in their successors.
pub fn a_wait_outlasts(
    lab: &KubeletLab,
    replace_agents: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let port = lab.fresh_node_port();
    let wait = format!("wait {port} --for programmed --all-nodes --timeout 5m");
    thread::scope(|scope| {
        let waiting = scope.spawn(|| run(lab, &wait));
        let replaced = lab
            .kubelets
            .iter()
            .try_for_each(|kubelet| {
                eventually("the wait has reached the node", || {
                    is_answering(&kubelet.file("/proc"))
                })
            })
            .and_then(|()| replace_agents());
        // Also after a failure, so that the wait ends.
        lab.kubectl(&format!(
            "create service nodeport late-{port} --tcp=80 --node-port={port}"
        ))?;
        replaced?;
        let ended = waiting.join().ok().context("the wait panicked")??;
        ended.expect(0, &["node-a: Port", "node-b: Port"])
    })
}

/// With no kube-proxy, a node that leaves a connection to its host refuses it.
pub fn bypass_switches_the_chosen_nodes(lab: &KubeletLab) -> Result<()> {
    let [first, second] = &lab.nodes;
    run(lab, "bypass on --node node-b")?.expect(0, &["Bypass is on"])?;
    Call::to(lab, first)?;
    workload::is_refused(lab, second)?;
    comes_to(lab, "status --node node-a", 0, &["No findings"])?;
    run(lab, "status --all-nodes")?.expect(1, &["bypass is on"])?;

    run(lab, "bypass on --all-nodes")?.expect(0, &[])?;
    workload::is_refused(lab, first)?;
    run(lab, "bypass off --all-nodes")?.expect(0, &[])?;
    workload::every_pod_answers(lab)
}

/// The rights are those that docs/commands.md lists.
pub fn has_only_the_users_own_rights(lab: &KubeletLab) -> Result<()> {
    let kubeconfig = lab
        .control_plane()?
        .server
        .kubeconfig_as("operator", "default")?;
    let flags = format!(
        "--kubeconfig {} --context lab --agent-namespace kube-system",
        kubeconfig.display()
    );
    let operator = |line: &str, status, phrases: &[&str]| {
        comes_to(lab, &format!("{line} {flags}"), status, phrases).map(drop)
    };
    let grant = |kind: &str, name: &str, rule: &str| {
        lab.kubectl(&format!("create {kind} {name} {rule} -n kube-system"))?;
        lab.kubectl(&format!(
            "create {kind}binding {name} --{kind}={name} --user=operator -n kube-system"
        ))
    };

    grant("role", "find-agents", "--verb=list --resource=pods")?;
    operator(
        "bypass on --node node-a",
        2,
        &["node-a", "exec was refused"],
    )?;
    Call::to(lab, &lab.nodes[0]).context("a refused bypass took effect")?;

    grant(
        "role",
        "ask-agents",
        "--verb=get,create --resource=pods/exec",
    )?;
    operator("list --node node-a", 0, &["default/web"])?;
    operator("list --all-nodes", 2, &["cannot list the Nodes"])?;
    // The agent may list Services, but does not do it on the user's behalf.
    let views = ["Services   unknown", "is forwarded for Service default/web"];
    operator("explain 30080 --node node-a", 0, &views)?;

    grant("clusterrole", "find-nodes", "--verb=list --resource=nodes")?;
    operator("wait 30080 --for programmed --all-nodes", 0, &["node-b: "])?;
    let unbound = "wait 10250 --for unbound --all-nodes --timeout 0s";
    operator(unbound, 1, &["node-b: Timed out: port 10250 is still held"])?;
    let by_uid = "wait 30080 --for programmed --service web --all-nodes";
    operator(by_uid, 2, &["cannot learn the current UID"])?;

    let rule = "--verb=list,watch --resource=services,endpointslices";
    grant("clusterrole", "read-services", rule)?;
    operator(by_uid, 0, &[])?;
    operator(
        "audit --all-nodes",
        0,
        &["maps of 2 nodes", "unknown: leaked ports"],
    )
}

pub fn a_node_that_cannot_be_asked_is_named_and_fails_the_command(lab: &KubeletLab) -> Result<()> {
    let second = &lab.nodes[1].namespace;
    second.nft(
        "add table inet cut
         add chain inet cut input { type filter hook input priority 0; }
         add rule inet cut input tcp dport 10250 reject with tcp reset",
    )?;
    for command in COMMANDS {
        let run = run(lab, &format!("{command} --all-nodes"))?;
        run.expect(2, &["pod kube-system/nodeport-"])?;
        ensure!(run.stderr.ends_with(" node-b\n"), "{run:?}");
    }
    run(lab, "wait 30080 --for programmed --all-nodes")?
        .expect(2, &["node-a: Port 30080 is", "node-b: cannot be asked"])?;
    second.nft("delete table inet cut")?;

    // The DaemonSet selects Linux nodes, so this one gets no agent.
    let stranger = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-c"}});
    lab.cluster().apply_object(&stranger)?;
    let wait = "wait 30080 --for programmed --all-nodes";
    run(lab, wait)?.expect(2, &["node-c: cannot be asked: no agent pod"])?;
    run(
        lab,
        &format!("{wait} --node-selector kubernetes.io/os=linux"),
    )?
    .expect(0, &["node-b: "])?;
    run(lab, &format!("{wait} --node-selector a=b"))?.expect(2, &["no Node has the labels"])?;
    lab.cluster().delete_object(&stranger)
}
