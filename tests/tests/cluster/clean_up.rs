//! Nothing of a lab outlives its process, however that ends.
//!
//! Each test runs itself again as the victim, which starts a lab and waits to be ended.

use std::{
    env, fs,
    io::{self, BufRead, BufReader, Read},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    sys::signal::{self, SigHandler, Signal},
    unistd::Pid,
};
use nodeport_lab::{LabOptions, Mode, ProxyMode, Sandbox, eventually, pins::BpfObject};

use crate::harness::{in_own_lab, without_api_server};

const VICTIM: &str = "LAB_CLEAN_UP_VICTIM";
const ANNOUNCEMENT: &str = "the lab holds ";

#[test]
fn nothing_remains_after_sigkill() -> Result<()> {
    let everything = LabOptions {
        agents: Some(Mode::Xdp),
        kube_proxy: Some(ProxyMode::Nftables),
        ..LabOptions::default()
    };
    end_a_lab(everything, Some(Signal::SIGKILL)).map(drop)
}

#[test]
fn nothing_remains_after_ctrl_c() -> Result<()> {
    end_a_lab(without_api_server(Mode::Tc), Some(Signal::SIGINT)).map(drop)
}

#[test]
fn a_failed_test_prints_the_logs_and_leaves_nothing() -> Result<()> {
    let printed = end_a_lab(without_api_server(Mode::Tc), None)?;
    ensure!(
        printed.contains("node-a-nodeport") && printed.contains("ready"),
        "{printed}"
    );
    Ok(())
}

/// Ends a victim with a signal, or else by letting it fail. Returns its standard error.
fn end_a_lab(options: LabOptions, signal: Option<Signal>) -> Result<String> {
    if env::var_os(VICTIM).is_some() {
        be_the_victim(options);
    }
    let was_there = Path::new(Sandbox::DIR).exists();
    let mounts = fs::read_to_string("/proc/self/mountinfo")?;
    let test = thread::current()
        .name()
        .context("a test's thread has its name")?
        .to_owned();
    let mut victim = Command::new(env::current_exe()?)
        .args(["--exact", &test, "--nocapture"])
        .env(VICTIM, "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut stdout = BufReader::new(victim.stdout.take().context("no pipe")?);
    let mut lines = stdout.by_ref().lines().map_while(io::Result::ok);
    let Some(held) = lines.find_map(|line| Some(line.split_once(ANNOUNCEMENT)?.1.to_owned()))
    else {
        bail!(
            "no lab: {}",
            String::from_utf8(victim.wait_with_output()?.stderr)?
        );
    };
    let (namespaces, objects): (Vec<PathBuf>, Vec<BpfObject>) = serde_json::from_str(&held)?;

    // A veth vanishes with the namespace that holds its peer.
    let witness = Sandbox::new()?.namespace("witness")?;
    for (number, namespace) in namespaces.iter().enumerate() {
        witness.ip(&format!(
            "link add to{number} type veth peer name witness netns {}",
            namespace.display()
        ))?;
    }
    let daemons = children_of(victim.id())?;
    ensure!(daemons.len() >= 2, "the victim runs only {daemons:?}");

    if let Some(signal) = signal {
        signal::kill(Pid::from_raw(victim.id().try_into()?), signal)?;
    }
    let ended = victim.wait_with_output()?;
    ensure_eq!(ended.status.signal(), signal.map(|signal| signal as i32));
    eventually("the lab is gone", || {
        for daemon in &daemons {
            ensure!(
                parent_if_alive(daemon).is_none(),
                "{} still runs",
                daemon.display()
            );
        }
        ensure_eq!(witness.run("ip -brief link show type veth")?, "");
        objects
            .iter()
            .try_for_each(|object| object.ensure_gone(&witness))
    })?;
    ensure_eq!(fs::read_to_string("/proc/self/mountinfo")?, mounts);
    ensure!(
        was_there || !Path::new(Sandbox::DIR).exists(),
        "scratch files reached the machine"
    );
    Ok(String::from_utf8(ended.stderr)?)
}

fn be_the_victim(options: LabOptions) {
    // SAFETY: the default action runs none of this process's code. Background jobs inherit SIGINT
    // as ignored, which would keep Ctrl-C from ending it.
    unsafe { signal::signal(Signal::SIGINT, SigHandler::SigDfl) }.expect("SIGINT can be reset");
    in_own_lab(options, |lab| {
        let node = &lab.nodes[0];
        let namespaces = [
            &lab.fabric,
            &lab.client.namespace,
            &node.namespace,
            &node.pods[0].namespace,
        ];
        let held = (
            namespaces.map(|namespace| namespace.path()),
            lab.agents[0].pinned_objects()?,
        );
        println!("{ANNOUNCEMENT}{}", serde_json::to_string(&held)?);
        io::stdin().read_line(&mut String::new())?;
        bail!("this test fails on purpose")
    });
}

fn children_of(parent: u32) -> Result<Vec<PathBuf>> {
    let processes = fs::read_dir("/proc")?.flatten().map(|entry| entry.path());
    Ok(processes
        .filter(|process| parent_if_alive(process) == Some(parent))
        .collect())
}

fn parent_if_alive(process: &Path) -> Option<u32> {
    let stat = fs::read_to_string(process.join("stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|&state| state != "Z")?;
    fields.next()?.parse().ok()
}
