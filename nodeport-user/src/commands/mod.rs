//! The subcommands, one to a file, and what they all accept.

pub mod audit;
pub mod bypass;
pub mod check;
pub mod explain;
pub mod flows;
pub mod lifecycle;
pub mod list;
pub mod preflight;
pub mod probe;
pub mod status;
pub mod trace;
pub mod uninstall;
pub mod wait;

use std::path::PathBuf;

use anyhow::{Context, Result};
use kube::config::{KubeConfigOptions, Kubeconfig};

use crate::dataplane::{maps::Maps, pins::Pins};

/// How a command that did its job ends: exit status 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Fine,
    Finding,
}

impl Outcome {
    pub fn finding_if(has_finding: bool) -> Self {
        match has_finding {
            true => Self::Finding,
            false => Self::Fine,
        }
    }
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Common {
    /// Where the maps, programs and links are pinned; its parent must be a bpffs
    #[arg(
        long,
        global = true,
        value_name = "DIR",
        env = "NODEPORT_PIN_DIR",
        default_value = "/sys/fs/bpf/nodeport"
    )]
    pub pin_dir: PathBuf,

    /// Where the agent keeps its lock and sockets
    #[arg(
        long,
        global = true,
        value_name = "DIR",
        env = "NODEPORT_RUN_DIR",
        default_value = "/run/nodeport"
    )]
    pub run_dir: PathBuf,

    /// The kubeconfig to use [default: as kubectl, then in-cluster]
    #[arg(long, global = true, value_name = "FILE", env = "NODEPORT_KUBECONFIG")]
    pub kubeconfig: Option<PathBuf>,

    /// The kubeconfig context to use
    #[arg(long, global = true, value_name = "NAME", env = "NODEPORT_CONTEXT")]
    pub context: Option<String>,

    /// The namespace for names and manifests without one, and for dry runs [default: as kubectl]
    #[arg(short, long, global = true, value_name = "NAME", env = "NODEPORT_NAMESPACE", value_parser = crate::manifest::parse_label)]
    pub namespace: Option<String>,
}

impl Common {
    pub fn maps(&self) -> Result<Maps> {
        Maps::open(&Pins::new(&self.pin_dir))
    }

    pub async fn kube_config(&self) -> Result<kube::Config> {
        let options = KubeConfigOptions {
            context: self.context.clone(),
            ..Default::default()
        };
        match (&self.kubeconfig, &self.context) {
            (Some(path), _) => {
                let cannot_use = || format!("cannot use the kubeconfig {}", path.display());
                let file = Kubeconfig::read_from(path).with_context(cannot_use)?;
                let config = kube::Config::from_custom_kubeconfig(file, &options).await;
                config.with_context(cannot_use)
            }
            (None, Some(_)) => Ok(kube::Config::from_kubeconfig(&options).await?),
            (None, None) => kube::Config::infer().await.map_err(|error| {
                // Its own text has both attempts, and its sources repeat the kubeconfig's.
                let is_in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
                let cause = std::error::Error::source(&error).filter(|_| !is_in_pod);
                anyhow::anyhow!(
                    "found no cluster to talk to; pass --kubeconfig ({})",
                    cause.unwrap_or(&error)
                )
            }),
        }
    }

    /// A client that gives up quickly, and works in the namespace of `-n`.
    pub async fn cluster(&self) -> Result<crate::allocation::Cluster> {
        let mut config = self.kube_config().await?;
        if let Some(namespace) = &self.namespace {
            config.default_namespace.clone_from(namespace);
        }
        crate::allocation::Cluster::new(config)
    }

    pub async fn client(&self) -> Result<kube::Client> {
        let config = self.kube_config().await?;
        config.try_into().context("cannot set up the API client")
    }
}
