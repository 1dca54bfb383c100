use anyhow::Result;
use nodeport_lab::*;
use serde_json::Value;

use crate::support::*;

#[test]
fn the_json_log_is_quiet_but_for_the_start_and_end_of_trouble() -> Result<()> {
    let rig = running(&["--log-format", "json"])?;
    let manifests = rig.manifests()?;
    manifests.write("broken.yaml", "kind: [\u{1b}")?;
    rig.wait_for_findings(&["source"])?;
    let port = rig.serve([rig.remote_pod()])?;
    rig.dial(Protocol::Tcp, port).ask()?.answer()?;
    rig.wait_for_findings(&["source"])?;
    manifests.remove("broken.yaml")?;
    rig.wait_for_findings(&[])?;

    let rival = Service::new("z-rival", port)
        .protocols(&[Protocol::Tcp])
        .families(&Family::ALL[..1]);
    rig.cluster().apply(&rival)?;
    rig.wait_for_findings(&["contested-port"])?;

    let log = rig.agent.log()?;
    let lines: Value = log
        .lines()
        .map(serde_json::from_str::<Value>)
        .collect::<Result<_, _>>()?;
    assert_eq!(
        column(&lines, "level"),
        ["INFO", "WARN", "INFO", "WARN"],
        "{log}"
    );
    assert_has(&lines[1]["message"], &["broken.yaml"]);
    assert_has(
        &lines[3],
        &[
            "claims the same port",
            "default/z-rival",
            &format!("\"port\":{port}"),
        ],
    );
    Ok(())
}

#[test]
fn a_host_that_is_not_fit_gets_one_line_with_the_fix() -> Result<()> {
    let rig = idle(Feed::Manifests)?;
    let mut off_bpffs = rig.node().namespace.command(tools::nodeport()?)?;
    off_bpffs.args([
        "run",
        "--node-name",
        "n",
        "--pin-dir",
        &format!("{}/pins", Sandbox::DIR),
    ]);
    for (mut command, fix) in [
        (
            without_rights(&rig, &rig.agent.run_command(&[])?)?,
            "CAP_BPF",
        ),
        (off_bpffs, "mount -t bpf"),
        (rig.agent.command(&["status"])?, "start `nodeport run`"),
    ] {
        let (code, printed) = finish(&mut command)?;
        assert_eq!((code, printed.lines().count()), (2, 1), "{printed}");
        assert_has(printed, &[fix]);
    }

    for setting in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
        rig.node().namespace.sysctl(setting, "0")?;
    }
    rig.agent.start(&[])?;
    assert_eq!(
        rig.agent
            .log()?
            .matches("sysctl -w net.ipv4.ip_forward=1")
            .count(),
        1
    );
    Ok(())
}

#[test]
fn the_debug_log_has_the_programs_own_diagnostics() -> Result<()> {
    let rig = running(&["--log-level", "debug"])?;
    let port = rig.serve([rig.remote_pod()])?;
    rig.dial(Protocol::Tcp, port).ask()?.answer()?;
    rig.agent
        .wait_for_log(&format!("new flow to port {port}"))
        .map(drop)
}
