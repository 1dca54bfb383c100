//! The project's tasks. Each one first installs what it needs.

mod arch;
mod cargo;
mod demo;
mod deploy;
mod dist;
mod guest;
mod process;
mod root;
mod run;
mod setup;
mod soak;
mod static_link;
mod test;

use std::{ffi::OsString, process::ExitCode};

use anyhow::Result;
use clap::Parser;
use nodeport_lab::Cni;

/// Set up, build, try out, test and measure nodeport
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install everything that the other tasks need
    Setup,
    /// Build the release binary
    Build,
    /// Show nodeport at work in a private cluster, then open a shell there
    Run {
        /// A real cluster's network, beside kube-proxy: flannel, firewalld, aws, calico, calico-vxlan, calico-prednat, calico-ipip or kindnet
        #[arg(long, value_name = "NAME", conflicts_with = "arguments")]
        network: Option<Cni>,
        /// Instead, run `nodeport run` with these arguments on this host
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
    /// Make the archives, the images and the packaged chart, in target/dist
    Dist(dist::Options),
    /// Generate the chart's schema of flags from the binary, and the plain manifests from the chart
    Manifest,
    /// Run rustfmt and clippy on every crate, and check the licences, chart, scripts and workflows
    Lint,
    /// Run the lints and all tests, on this kernel and on Debian's in QEMU
    Test(test::Options),
    /// Measure packets, changes and memory beside kube-proxy; --help lists the options
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Churn Services, kill agents and restart the API server under traffic, then check the maps
    Soak(soak::Options),
    /// The part of `soak` that needs root
    #[command(hide = true)]
    SoakAsRoot(soak::Options),
    /// The part of `run` that needs root
    #[command(hide = true)]
    Demo { network: Option<Cni> },
}

impl Task {
    fn perform(self) -> Result<()> {
        match self {
            Self::Setup => setup::everything(),
            Self::Build => {
                println!("{}", cargo::Profile::Release.binary("nodeport")?.display());
                Ok(())
            }
            Self::Run { network, arguments } if arguments.is_empty() => run::demo(network),
            Self::Run { arguments, .. } => run::agent_on_this_host(&arguments),
            Self::Demo { network } => demo::run(network),
            Self::Bench { arguments } => run::bench(&arguments),
            Self::Soak(_) => run::soak(),
            Self::SoakAsRoot(options) => soak::run(&options),
            Self::Dist(options) => dist::run(&options),
            Self::Manifest => deploy::write_manifests(),
            Self::Lint => test::lint(),
            Self::Test(options) => test::run(&options),
        }
    }
}

fn main() -> ExitCode {
    match Task::parse().perform() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
