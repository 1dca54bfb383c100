//! `nodeport lifecycle`: what the chart's pods run before and after the agent. The image has no shell.

pub(crate) mod flag_schema;
mod removal;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use nix::mount::{MsFlags, mount};
use tokio::signal::unix::{SignalKind, signal};

use self::removal::Release;
use super::uninstall;
use crate::{cli::output, config::Common, dataplane::pins::is_bpffs, inspect::Outcome};

#[derive(Debug, clap::Subcommand)]
pub enum Step {
    /// Mount a bpffs on a folder, unless it has one
    MountBpffs { dir: PathBuf },
    /// Delete the agents' DaemonSet, and wait until every node is clean
    Remove {
        /// When to give up, and name the nodes that are not clean
        #[arg(long, env = "NODEPORT_REMOVAL_TIMEOUT", value_name = "DURATION", default_value = "4m", value_parser = humantime::parse_duration)]
        timeout: Duration,
    },
    /// Uninstall, once the agents' DaemonSet and this node's agent are gone
    CleanNode {
        /// This node's name in the cluster
        #[arg(long, env = "NODEPORT_NODE_NAME", value_name = "NAME")]
        node_name: String,
        #[command(flatten)]
        uninstall: uninstall::Args,
    },
    /// Do nothing until SIGTERM
    Idle,
}

pub async fn run(common: &Common, step: Step) -> Result<Outcome> {
    // A container's first process ignores the signals that it does not handle.
    let mut terminate = signal(SignalKind::terminate())?;
    match step {
        Step::MountBpffs { dir } => mount_bpffs(&dir),
        Step::Remove { timeout } => tokio::select! {
            outcome = Release::new(common.client().await?).remove(timeout) => outcome,
            _ = terminate.recv() => bail!("stopped before every node was clean"),
        },
        Step::CleanNode {
            node_name,
            uninstall,
        } => tokio::select! {
            () = Release::new(common.client().await?).leaves(&node_name) => uninstall::run(common, uninstall).await,
            _ = terminate.recv() => bail!("stopped before the agent had gone; nothing was removed"),
        },
        Step::Idle => {
            terminate.recv().await;
            Ok(Outcome::Fine)
        }
    }
}

fn mount_bpffs(dir: &Path) -> Result<Outcome> {
    // A second mount would hide the pins in the first.
    if is_bpffs(dir) {
        output::print(format!("{} is a bpffs already.\n", dir.display()))?;
        return Ok(Outcome::Fine);
    }
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("bpf"), dir, Some("bpf"), flags, Some("mode=700"))
        .with_context(|| format!("cannot mount a bpffs on {}", dir.display()))?;
    output::print(format!("Mounted a bpffs on {}.\n", dir.display()))?;
    Ok(Outcome::Fine)
}
