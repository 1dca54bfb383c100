//! `cargo xtask run`, `soak` and `bench`: build as the user, then hand over to root.

use std::{env, ffi::OsString, os::unix::process::CommandExt, path::Path, process::Command};

use anyhow::{Context, Result};
use nodeport_lab::Cni;

use crate::{
    cargo::{self, Profile},
    root, setup,
};

pub fn demo(network: Option<Cni>) -> Result<()> {
    let nodeport = setup::during(setup::lab, || Profile::Unoptimised.nodeport())?;
    hand_over(task_in_lab("demo", &nodeport)?.args(network.map(|cni| cni.to_string())))
}

/// Passes on this process's own options.
pub fn soak() -> Result<()> {
    let nodeport = setup::during(setup::lab, || Profile::Release.nodeport())?;
    hand_over(task_in_lab("soak-as-root", &nodeport)?.args(env::args_os().skip(2)))
}

pub fn task_in_lab(task: &str, nodeport: &Path) -> Result<Command> {
    let mut xtask = root::lab_command(env::current_exe()?, nodeport)?;
    xtask.arg(task);
    Ok(xtask)
}

pub fn agent_on_this_host(arguments: &[OsString]) -> Result<()> {
    let mut agent = root::command("env")?;
    // Root's home is not where the user's kubeconfig is.
    if env::var_os("KUBECONFIG").is_none()
        && let Some(kubeconfig) = env::home_dir().map(|home| home.join(".kube/config"))
        && kubeconfig.is_file()
    {
        agent.arg(root::assignment("KUBECONFIG", kubeconfig));
    }
    let agent = agent.arg(Profile::Release.nodeport()?).arg("run");
    hand_over(agent.args(arguments))
}

pub fn bench(arguments: &[OsString]) -> Result<()> {
    setup::benchmark()?;
    let nodeport = Profile::Release.nodeport()?;
    let mut bench = root::lab_command(Profile::Release.binary("nodeport-bench")?, &nodeport)?;
    let wire = nodeport_build::compile("wire", &cargo::bpf_target_dir()?)?;
    hand_over(bench.arg("--wire-object").arg(wire).args(arguments))
}

/// Replaces this process, so that signals and the exit status need no passing on.
fn hand_over(command: &mut Command) -> Result<()> {
    Err(command.exec()).with_context(|| format!("cannot start {}", command.get_program().display()))
}
