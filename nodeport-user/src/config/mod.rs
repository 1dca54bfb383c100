//! What the user has told the program, and how they called it.

pub(crate) mod impersonation;
pub(crate) mod invocation;
pub(crate) mod names;
pub(crate) mod ports;
pub(crate) mod serve;

use std::path::PathBuf;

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
    #[arg(short, long, global = true, value_name = "NAME", env = "NODEPORT_NAMESPACE", value_parser = names::parse_label)]
    pub namespace: Option<String>,
}
