//! What these tests share.

use std::{net::TcpStream, process::Command};

use anyhow::{Context, Result};
pub use nodeport_lab::rig::Rig;
use nodeport_lab::{wait::PATIENCE, *};
use serde_json::Value;

pub const LISTEN_PORT: u16 = Agent::LISTEN_PORT;

/// With no Service, and the agent not running yet.
pub fn idle(feed: Feed) -> Result<Rig> {
    Rig::without_services(
        Mode::Tc,
        LabOptions {
            feed,
            ..LabOptions::default()
        },
    )
}

pub fn running(flags: &[&str]) -> Result<Rig> {
    let rig = idle(Feed::Manifests)?;
    rig.agent.start(flags)?;
    Ok(rig)
}

pub fn connect(rig: &Rig, port: u16) -> Result<TcpStream> {
    let connect = || Ok(TcpStream::connect_timeout(&rig.address(port), PATIENCE)?);
    let stream = rig.client.namespace.enter(connect)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(stream)
}

/// An agent that need not become ready.
pub fn spawn_agent(rig: &Rig, label: &str, flags: &[&str]) -> Result<Process> {
    rig.node()
        .namespace
        .spawn(label, rig.agent.run_command(flags)?)
}

/// The same command, as a root with no capabilities.
pub fn without_rights(rig: &Rig, command: &Command) -> Result<Command> {
    let mut setpriv = rig.node().namespace.command("setpriv")?;
    setpriv.args(["--bounding-set=-all", "--inh-caps=-all"]);
    setpriv.arg(command.get_program()).args(command.get_args());
    Ok(setpriv)
}

/// The exit status, and standard output followed by standard error.
pub fn finish(command: &mut Command) -> Result<(i32, String)> {
    let output = command.output()?;
    let printed = String::from_utf8([output.stdout, output.stderr].concat())?;
    Ok((output.status.code().context("killed by a signal")?, printed))
}

/// Waits until `explain` reaches this verdict, and returns it.
pub fn verdict(rig: &Rig, port: u16, state: &str) -> Result<Value> {
    eventually(&format!("port {port} is {state}"), || {
        let run = rig.ask(&format!("explain {port} -o json"))?;
        let verdict = run.json()["verdict"].take();
        anyhow::ensure!(verdict["state"] == state, "{verdict}");
        assert_eq!(run.status, i32::from(state == "failing"), "{run:?}");
        Ok(verdict)
    })
}

pub fn rows(array: &Value) -> &[Value] {
    array
        .as_array()
        .unwrap_or_else(|| panic!("not an array: {array}"))
}

pub fn column<'a>(array: &'a Value, field: &str) -> Vec<&'a str> {
    rows(array)
        .iter()
        .map(|row| row[field].as_str().unwrap_or("null"))
        .collect()
}

/// How the agent names this process as the holder of a socket.
pub fn own_pid() -> String {
    format!("(pid {},", std::process::id())
}

#[track_caller]
pub fn assert_has(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
}
