//! The command line: flags in, and text or JSON out.

pub(crate) mod commands;
mod generated;
pub(crate) mod output;
mod progress;
pub(crate) mod relay;
mod terminal;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, ensure};
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand, parser::ValueSource};

use self::relay::OnNodes;
use crate::{
    agent,
    config::{
        Common,
        impersonation::Impersonation,
        invocation::{VERSION, is_completer, is_plugin, program_name},
    },
    inspect::Outcome,
};

/// An eBPF NodePort dataplane for Kubernetes.
///
/// Exit status: 0 fine, 1 a finding or a time-out, 2 could not do the job.
#[derive(Parser)]
#[command(name = "nodeport", bin_name = program_name(), version = VERSION)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    impersonation: Impersonation,
}

#[derive(Subcommand)]
enum Command {
    /// Run the agent: follow Services and program this node
    Run(Box<agent::options::Options>),
    /// Show what the kernel is forwarding now
    List(OnNodes<commands::list::Args>),
    /// Show the tracked flows
    Flows(OnNodes<commands::flows::Args>),
    /// Show the decision for each packet, as it happens
    Trace(commands::trace::Anywhere),
    /// Watch ports, backends and clients by rate
    Top(OnNodes<commands::top::Args>),
    /// Show this node's hooks, agent, tables and drops, and what is wrong
    Status(OnNodes<commands::status::Args>),
    /// Test whether this node can run the agent, and what would change
    Preflight(OnNodes<commands::preflight::Args>),
    /// Ask one agent whether it is live or ready
    Probe(commands::probe::Args),
    /// Leave new flows to the host, or take them again
    Bypass(OnNodes<commands::bypass::Args>),
    /// Detach and unpin everything
    Uninstall(commands::uninstall::Args),
    /// Test manifests' node ports and host ports before they are applied
    Check(commands::check::Args),
    /// Say what holds or held a port, why its clients fail, and what to do about it
    Explain(commands::explain::Args),
    /// Free leaked ports, which are allocated although no Service holds them
    Reclaim(commands::reclaim::Args),
    /// Block until a port is programmed, removed, free or unbound
    Wait(commands::wait::Args),
    /// Find risks across the cluster, and drift between the API and the maps
    Audit(commands::audit::Args),
    /// Write one archive of what a maintainer would ask for, with no secrets
    Bugreport(commands::bugreport::Args),
    /// Answer the kubectl plugin
    #[command(hide = true)]
    Answer { question: String },
    /// What the chart's pods run before and after the agent
    #[command(subcommand, hide = true)]
    Lifecycle(commands::lifecycle::Step),
    /// Print the JSON Schema of the chart's `flags`
    #[command(hide = true)]
    FlagSchema,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    #[command(hide = true)]
    Manpages { dir: PathBuf },
}

pub fn main() -> ExitCode {
    let outcome = match is_completer() {
        true => generated::complete_for_kubectl(Cli::command()),
        false => parse_and_execute(),
    };
    match outcome {
        Ok(Outcome::Fine) => ExitCode::SUCCESS,
        Ok(Outcome::Finding) => ExitCode::from(1),
        Err(error) => {
            output::note(&format!("{error:#}"));
            ExitCode::from(2)
        }
    }
}

fn parse_and_execute() -> Result<Outcome> {
    let matches = Cli::command().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    refuse_accidents(&matches)?;
    execute(cli)
}

/// Stops a command that would act on other machines than the user has in mind.
fn refuse_accidents(matches: &ArgMatches) -> Result<()> {
    match matches.subcommand() {
        Some(("preflight", flags))
            if !flags.contains_id("node") && !flags.get_flag("all_nodes") =>
        {
            ensure!(
                !is_plugin(),
                "pass --node NAME or --all-nodes; where no agent runs yet, run `nodeport preflight` on the node"
            )
        }
        Some((name @ ("run" | "uninstall"), _)) => ensure!(
            !is_plugin(),
            "`{name}` acts on this machine, not on the cluster; run `nodeport {name}` on the node{}",
            if name == "uninstall" {
                ", or `helm uninstall` for every node"
            } else {
                ""
            }
        ),
        Some(("bypass", flags)) => ensure!(
            !flags.get_flag("all_nodes")
                || flags.value_source("all_nodes") == Some(ValueSource::CommandLine),
            "NODEPORT_ALL_NODES is not enough to switch every node; pass --all-nodes, or unset it"
        ),
        _ => {}
    }
    Ok(())
}

fn execute(cli: Cli) -> Result<Outcome> {
    cli.impersonation.choose();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(dispatch(cli.command, &cli.common));
    // A thread may still be blocked on the lock or on a name lookup.
    runtime.shutdown_background();
    outcome
}

async fn dispatch(command: Command, common: &Common) -> Result<Outcome> {
    match command {
        Command::Run(options) => agent::run(common, *options).await.map(|()| Outcome::Fine),
        Command::List(args) => args.run(common, commands::list::run).await,
        Command::Flows(args) => args.run(common, commands::flows::run).await,
        Command::Trace(args) => args.run(common).await,
        Command::Top(args) => args.run(common, commands::top::run).await,
        Command::Status(args) => args.run(common, commands::status::run).await,
        Command::Preflight(args) => args.run(common, commands::preflight::run).await,
        Command::Probe(args) => commands::probe::run(args),
        Command::Bypass(args) => args.run(common, commands::bypass::run).await,
        Command::Uninstall(args) => {
            progress::during(
                "letting open flows end",
                commands::uninstall::run(common, args),
            )
            .await
        }
        Command::Check(args) => commands::check::run(common, args).await,
        Command::Explain(args) => commands::explain::run(common, args).await,
        Command::Reclaim(args) => {
            progress::during("reclaiming", commands::reclaim::run(common, args)).await
        }
        Command::Wait(args) => {
            progress::during(&args.activity(), commands::wait::run(common, args)).await
        }
        Command::Audit(args) => {
            progress::during("asking the cluster", commands::audit::run(common, args)).await
        }
        Command::Bugreport(args) => {
            progress::during("gathering", commands::bugreport::run(common, args)).await
        }
        Command::Answer { question } => commands::answer::run(common, &question).await,
        Command::FlagSchema => commands::lifecycle::flag_schema::print(),
        Command::Lifecycle(step) => commands::lifecycle::run(common, step).await,
        Command::Completions { shell } => generated::print_completions(Cli::command(), shell),
        Command::Manpages { dir } => generated::write_man_pages(Cli::command(), &dir),
    }
}
