use std::{fs, os::unix::fs::PermissionsExt};

use anyhow::Result;
use nodeport_lab::{blockage::Blockage, *};

use crate::support::*;

const PASSWORD: &str = "pa55w0rd-of-the-url";
const TOKEN: &str = "t0ken-of-the-kubeconfig";

#[test]
fn a_bug_report_has_the_nodes_state_and_none_of_its_secrets() -> Result<()> {
    let rig = running(&[])?;
    let (node, port) = (&rig.node().namespace, rig.serve([rig.remote_pod()])?);
    let _open = connect(&rig, port)?;
    let _rule = Blockage::new(node, "forward", "tcp dport 23 drop")?;
    let secret = rig.agent.dump("settings")?[0]["value"]["stamp_secret"].to_string();

    // An agent that has secrets, and cannot use them.
    rig.agent.stop()?;
    let kubeconfig = serde_json::json!({
        "current-context": "own",
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        "clusters": [{"name": "own", "cluster": {"server": format!("http://user:{PASSWORD}@127.0.0.1:1")}}],
        "users": [{"name": "own", "user": {"token": TOKEN}}],
    });
    let kubeconfig = rig.sandbox.write("kubeconfig", kubeconfig.to_string())?;
    let agent = Agent::new(node, Source::Kubeconfig(kubeconfig), Mode::Tc);
    agent.spawn(&[])?;
    eventually("the agent answers", || {
        Run::line(agent.command(&[])?, "status")?.expect(1, &["Connection refused"])
    })?;

    let archive = format!("{}/report.tar.gz", Sandbox::DIR);
    let report = || {
        Run::of(
            agent
                .command(&["bugreport", "-f", &archive])?
                .env("API_TOKEN", TOKEN),
            "",
        )
    };
    report()?.expect(0, &["Wrote"])?;
    assert_eq!(
        fs::metadata(rig.sandbox.outside(&archive))?
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
    report()?.expect(2, &["File exists"])?;
    let read = |name: &str| node.run(&format!("tar -xzOf {archive} nodeport-bugreport{name}"));
    for (name, phrases) in [
        ("/versions.txt", &["nodeport 0.", "Linux version"][..]),
        ("/status.txt", &["INGRESS", "eth0", "http://127.0.0.1:1"]),
        ("/list.json", &[&format!("default/s{port}"), "10.244.2.11"]),
        ("/flows.jsonl", &["198.51.100.2"]),
        ("/maps/outcomes.txt", &["opened: 1"]),
        ("/routes.txt", &["10.244.2.0"]),
        ("/routing-rules.txt", &["Priority(32766)"]),
        ("/firewall-rules.txt", &["blockage", "Drop"]),
    ] {
        assert_has(read(name)?, phrases);
    }
    let all = read("")?;
    for secret in [PASSWORD, TOKEN, &secret] {
        assert!(!all.contains(secret), "it has {secret}");
    }
    assert!(
        !node
            .run(&format!("tar -tzf {archive}"))?
            .contains("errors.txt")
    );

    agent.stop()?;
    agent.command(&["uninstall", "--drain", "0s"])?.read()?;
    fs::remove_file(rig.sandbox.outside(&archive))?;
    report()?.expect(0, &["some parts are missing"])?;
    assert_has(read("/errors.txt")?, &["not installed"]);
    Ok(())
}
