//! The kubectl plugin, where no node can be asked. The tests under a kubelet have the other cases.

use std::{fs, os::unix::fs::symlink, path::Path, sync::LazyLock};

use anyhow::Result;
use nodeport_lab::{Run, Sandbox, eventually, tools};
use serde_json::{Value, json};

use crate::{explain_host::listen, fixture::Fixture};

/// Installs the plugin, stores an agent's pod for the first node, and returns a kubeconfig with the
/// contexts `lab`, `viewer` and the current one, which leads nowhere.
fn install() -> Result<String> {
    let lab = Fixture::shared();
    let sandbox = lab.host.sandbox();
    symlink(
        tools::nodeport()?,
        sandbox.outside(Path::new(Sandbox::DIR).join("kubectl-nodeport")),
    )?;

    let spec = json!({"nodeName": lab.node().name(), "hostNetwork": true});
    let mut pod = lab.add_pod("dataplane/nodeport-a", spec, json!({}))?;
    pod["status"]["containerStatuses"] =
        json!([{"name": "agent", "ready": true, "state": {"running": {}}}]);
    lab.api().call(
        "PUT",
        "/api/v1/namespaces/dataplane/pods/nodeport-a/status",
        Some(&pod),
    )?;
    for line in [
        "label pod nodeport-a app.kubernetes.io/name=nodeport",
        "create role viewer --verb=list --resource=pods",
        "create rolebinding viewer --role=viewer --user=viewer",
    ] {
        lab.kubectl(&format!("-n dataplane {line}"), "")?;
    }

    let mut config: Value = serde_json::from_slice(&fs::read(
        sandbox.outside(&lab.control_plane.server.kubeconfig),
    )?)?;
    let mut viewer = config["users"][0].clone();
    viewer["name"] = "viewer".into();
    viewer["user"]["as"] = "viewer".into();
    config["users"] = json!([config["users"][0], viewer]);
    config["contexts"] = json!([config["contexts"][0], {"name": "viewer", "context": {"cluster": "lab", "user": "viewer"}}]);
    config["current-context"] = "nowhere".into();
    Ok(sandbox
        .write("kubeconfig-plugin", config.to_string())?
        .display()
        .to_string())
}

fn kubectl_nodeport(line: &str) -> Result<Run> {
    static KUBECONFIG: LazyLock<String> = LazyLock::new(|| install().expect("a plugin"));
    let mut kubectl = Fixture::shared().host.command("kubectl")?;
    kubectl
        .env("KUBECONFIG", &*KUBECONFIG)
        .env("PATH", Sandbox::DIR)
        .env("HOME", Sandbox::DIR);
    Run::line(kubectl, &format!("nodeport {line}"))
}

#[test]
fn it_speaks_as_a_plugin_and_never_takes_this_machine_for_a_node() -> Result<()> {
    kubectl_nodeport("wait --help")?.expect(0, &["Usage: kubectl nodeport wait"])?;
    kubectl_nodeport("list")?.expect(2, &["--all-nodes"])?;
    for command in ["preflight", "uninstall"] {
        kubectl_nodeport(command)?
            .expect(2, &[&format!("run `nodeport {command}` on the node")])?;
    }
    kubectl_nodeport("explain 30061")?.expect(2, &["Services   unknown"])?;
    kubectl_nodeport("explain 30061 --context lab")?.expect(
        0,
        &[
            "Sockets    unknown",
            "`kubectl nodeport explain 30061 --all-nodes`",
        ],
    )
}

#[test]
fn nodes_without_an_agent_or_an_answer_are_named_and_fail_the_wait() -> Result<()> {
    // The API server connects here to reach the kubelet, and hears nothing.
    let _silent = listen("0.0.0.0:10250")?;
    let [first, second] = Fixture::shared()
        .network
        .nodes
        .each_ref()
        .map(|node| node.name());
    let expected = [
        &format!("{first}: cannot be asked: pod dataplane/nodeport-a: "),
        &format!("{second}: cannot be asked: no agent pod"),
        &format!("unknown state on {first}, {second}"),
    ];
    kubectl_nodeport("wait 30061 --for removed --all-nodes --context lab")?
        .expect(2, &expected.map(String::as_str))
}

#[test]
fn every_command_names_a_node_where_the_user_may_not_exec() -> Result<()> {
    let node = Fixture::shared().node().name();
    let as_viewer =
        |line: &str| kubectl_nodeport(&format!("{line} --node {node} --context viewer"));
    let refusal = [node, "exec was refused", "pods/exec"];
    eventually("the rights apply", || {
        as_viewer("list -n dataplane")?.expect(2, &refusal)
    })?;
    for line in [
        "bypass on",
        "explain 30061",
        "audit",
        "wait 30061 --for removed",
    ] {
        as_viewer(&format!("{line} --agent-namespace dataplane"))?.expect(2, &refusal)?;
    }
    as_viewer("list")?.expect(2, &["forbidden", "--agent-namespace"])
}

#[test]
fn the_environment_alone_cannot_bypass_every_node() -> Result<()> {
    let run = |line| {
        let mut nodeport = Fixture::shared().nodeport_as("nobody", "default")?;
        nodeport.env("NODEPORT_ALL_NODES", "1");
        Run::line(nodeport, line)
    };
    run("bypass on")?.expect(2, &["pass --all-nodes, or unset it"])?;
    // These get as far as the API server.
    run("bypass on --all-nodes")?.expect(2, &["forbidden"])?;
    run("list")?.expect(2, &["forbidden"])
}
