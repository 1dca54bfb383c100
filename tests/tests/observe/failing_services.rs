//! Ports that fail for what their Services say, with the real EndpointSlice controller.

use std::fs;

use anyhow::{Context, Result, ensure};
use nodeport_build::workspace_root;
use nodeport_lab::*;
use serde_json::{Value, json};

use crate::support::*;

/// One story, since a control plane takes seconds to start.
#[test]
fn each_mistake_in_a_service_is_named_and_its_mending_is_seen() -> Result<()> {
    let rig = idle(Feed::Api)?;
    let mut manager = rig.node().namespace.command("kube-controller-manager")?;
    manager
        .arg("--kubeconfig")
        .arg(&rig.control_plane()?.server.kubeconfig);
    manager.args([
        "--controllers=endpointslice",
        "--leader-elect=false",
        "--secure-port=0",
    ]);
    let _manager = rig.node().namespace.spawn("controller-manager", manager)?;
    rig.agent.start(&["--service-selector", "!elsewhere"])?;
    store_pod(&rig, "web-0", "web", rig.remote_pod(), true)?;
    store_pod(&rig, "slow-0", "slow", &rig.nodes[1].pods[1], false)?;

    the_readme_shows_what_explain_says(&rig)?;
    let mistakes = [
        (
            json!({"selector": {"app": "wbe"}}),
            "has no endpoints",
            "selector app=wbe matches no running pod",
        ),
        (
            json!({"selector": {"app": "slow"}}),
            "1 endpoint, and none is ready",
            "no ready endpoint",
        ),
        (
            json!({"ports": [{"name": "http", "port": 80, "nodePort": 30080, "targetPort": "htpp"}]}),
            "port name is",
            "named targetPort",
        ),
        (
            json!({"externalTrafficPolicy": "Local"}),
            "are on node-b",
            "externalTrafficPolicy is Local",
        ),
    ];
    for (spec, seen, cause) in mistakes {
        rig.cluster().apply_object(&web(spec))?;
        eventually("the mistake is foreseen", || {
            rig.ask("explain 30080")
                .and_then(|run| run.expect(run.status, &[cause]))
        })?;
        ensure!(
            rig.dial(Protocol::Tcp, 30080)
                .briefly()
                .ask()?
                .pod()
                .is_none()
        );
        let failing = verdict(&rig, 30080, "failing")?;
        assert_has(&failing["seen"], &["turned away", seen]);
        assert_has(&failing["cause"], &[cause]);
        assert_has(&rig.wait_for_findings(&[])?["notices"], &[cause]);
        mend(&rig)?;
    }

    let mut unselected = web(json!({}));
    unselected["metadata"]["labels"] = json!({"elsewhere": "yes"});
    rig.cluster().apply_object(&unselected)?;
    assert_has(
        &verdict(&rig, 30080, "failing")?["cause"],
        &["--service-selector"],
    );
    assert_eq!(rig.dial(Protocol::Tcp, 30080).ask()?, Outcome::Refused);
    mend(&rig)?;
    an_idle_service_is_not_failing_and_is_found_by_name(&rig)
}

fn web(changes: Value) -> Value {
    let mut spec = json!({
        "type": "NodePort",
        "selector": {"app": "web"},
        "ports": [{"name": "http", "port": 80, "nodePort": 30080, "targetPort": Pod::PORT}],
    });
    for (field, value) in changes.as_object().into_iter().flatten() {
        spec[field] = value.clone();
    }
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "default", "name": "web"}, "spec": spec})
}

/// Without a new client, since the cause is one that the agent sees go.
fn mend(rig: &Rig) -> Result<()> {
    rig.cluster().apply_object(&web(json!({})))?;
    rig.ask("wait 30080 --for programmed --min-backends 1")?
        .expect(0, &[])?;
    verdict(rig, 30080, "held").map(drop)
}

/// An object for one of the lab's pods, with the status that a kubelet would give it.
fn store_pod(rig: &Rig, name: &str, app: &str, pod: &Pod, is_ready: bool) -> Result<()> {
    let api = &rig.control_plane()?.server.api;
    api.apply_object(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": "default", "name": "default"}}))?;
    let object = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": "default", "name": name, "labels": {"app": app}},
        "spec": {"nodeName": pod.node_name, "containers": [{"name": "server", "image": "none"}]},
    });
    let mut stored = eventually("admission knows the service account", || {
        api.apply_object(&object)
    })?;
    stored["status"] = json!({
        "phase": "Running",
        "podIP": pod.addresses.v4,
        "podIPs": [{"ip": pod.addresses.v4}],
        "conditions": [{"type": "Ready", "status": if is_ready { "True" } else { "False" }}],
    });
    api.call(
        "PUT",
        &format!("/api/v1/namespaces/default/pods/{name}/status"),
        Some(&stored),
    )
    .map(drop)
}

/// The README has the terminal's lines, and `...` for those that it leaves out.
fn the_readme_shows_what_explain_says(rig: &Rig) -> Result<()> {
    rig.cluster().apply_object(&web(
        json!({"ports": [{"name": "http", "port": 80, "nodePort": 30080, "targetPort": 80}]}),
    ))?;
    rig.ask("wait 30080 --for programmed --min-backends 1")?
        .expect(0, &[])?;
    for _ in 0..3 {
        assert_eq!(rig.dial(Protocol::Tcp, 30080).ask()?, Outcome::Refused);
    }
    let readme = fs::read_to_string(workspace_root().join("README.md"))?;
    let (_, section) = readme
        .split_once("## Ask it\n")
        .context("no such section")?;
    let block = section.split("```").nth(1).context("no example")?;
    let (command, shown) = block
        .split_once("$ nodeport ")
        .and_then(|(_, rest)| rest.split_once('\n'))
        .context("no command")?;
    let command = rig.agent.command(&Vec::from_iter(command.split(' ')))?;
    let screen =
        terminal::Terminal::run(&rig.node().namespace, "", &command)?.wait_for(&["exit 1"])?;
    let screen: String = screen
        .lines()
        .map(|line| line.trim_end().to_owned() + "\n")
        .collect();
    let mut rest = screen.as_str();
    for passage in shown.split("...\n") {
        (_, rest) = rest
            .split_once(passage)
            .with_context(|| format!("no\n{passage}in\n{screen}"))?;
    }
    ensure!(
        shown.contains("is failing") && rest.trim() == "exit 1",
        "{screen}"
    );
    mend(rig)
}

fn an_idle_service_is_not_failing_and_is_found_by_name(rig: &Rig) -> Result<()> {
    let mut idle = web(json!({"selector": {"app": "none"}, "ports": [
        {"name": "a", "port": 80, "nodePort": 30081},
        {"name": "b", "port": 81, "nodePort": 30082},
    ]}));
    idle["metadata"]["name"] = "idle".into();
    rig.cluster().apply_object(&idle)?;
    rig.ask("wait 30082 --for programmed")?.expect(0, &[])?;
    let states = || {
        let run = rig.ask("explain default/idle -o json")?;
        let states = rows(&run.json())
            .iter()
            .map(|one| json!([one["port"], one["verdict"]["state"]]))
            .collect();
        anyhow::Ok((run.status, Value::Array(states)))
    };
    assert_eq!(states()?, (0, json!([[30081, "held"], [30082, "held"]])));
    assert_eq!(rig.dial(Protocol::Tcp, 30082).ask()?, Outcome::Refused);
    assert_eq!(states()?, (1, json!([[30081, "held"], [30082, "failing"]])));
    rig.ask("explain default/absent")?
        .expect(2, &["there is no Service default/absent"])?;
    rig.ask("explain default/kubernetes")?
        .expect(2, &["has no node port"])?;
    rig.ask("explain web")?.expect(2, &["NS/NAME"])?;

    rig.control_plane()?.server.kill();
    let refusal = ["https://192.0.2.10", "Connection refused"];
    eventually("status has the address and the cause", || {
        rig.ask("status")?.expect(1, &refusal)
    })?;
    rig.ask("list")?.expect(0, &["may be out of date"])?;
    rig.ask("wait 30080 --for programmed --service web --timeout 0s")?
        .expect(2, &refusal)?;
    rig.ask("preflight --node-name node-a -o wide")?
        .expect(1, &refusal)
}
