//! Gives single programs root's rights, so that everything else runs as the user.

use std::{
    env,
    ffi::{OsStr, OsString},
    path::Path,
    process::Command,
};

use anyhow::{Result, ensure};
use nodeport_build::{cache_dir, find_on_path};
use nodeport_lab::tools;

/// `program`, to be run as root.
pub fn command(program: impl AsRef<OsStr>) -> Result<Command> {
    let launcher = launcher()?;
    let mut command = Command::new(&launcher[0]);
    command.args(&launcher[1..]).arg(program);
    Ok(command)
}

/// `program`, to be run as root in a lab that tries out the binary `nodeport`.
pub fn lab_command(program: impl AsRef<OsStr>, nodeport: &Path) -> Result<Command> {
    let mut command = command(binary_assignment(nodeport))?;
    command.arg(program);
    Ok(command)
}

/// The words that, put before a program, do what [`lab_command`] does.
pub fn lab_launcher(nodeport: &Path) -> Result<Vec<OsString>> {
    let mut words = launcher()?;
    words.push(binary_assignment(nodeport));
    Ok(words)
}

/// Ends in `env` and its assignments, because sudo resets the environment.
fn launcher() -> Result<Vec<OsString>> {
    let mut words = Vec::new();
    if !nix::unistd::geteuid().is_root() {
        ensure!(
            find_on_path("sudo").is_some(),
            "this step needs root: install sudo, or run it as root"
        );
        words.push("sudo".into());
        let kept: Vec<_> = env::vars_os()
            .filter_map(|(name, _)| name.into_string().ok())
            .filter(|name| is_kept(name))
            .collect();
        // By name, so that no value shows in the process list.
        if !kept.is_empty() {
            words.push(format!("--preserve-env={}", kept.join(",")).into());
        }
    }
    words.extend([
        "env".into(),
        assignment("PATH", env::join_paths(tools::search_path())?),
        assignment("NODEPORT_CACHE", cache_dir()?),
    ]);
    Ok(words)
}

fn is_kept(variable: &str) -> bool {
    ["NODEPORT_", "PROPTEST_", "RUST_", "KUBECONFIG"]
        .iter()
        .any(|prefix| variable.starts_with(prefix))
}

fn binary_assignment(nodeport: &Path) -> OsString {
    assignment("NODEPORT_BIN", nodeport)
}

/// A word that makes `env` set a variable.
pub fn assignment(name: &str, value: impl AsRef<OsStr>) -> OsString {
    let mut word = OsString::from(format!("{name}="));
    word.push(value);
    word
}
