//! `nodeport check`: will these manifests' node ports be accepted, and do they collide?

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use futures::FutureExt;

use super::{Common, Outcome};
use crate::allocation::{Cluster, RangeFlag, ReservedFlag};
use crate::check::{Input, Judge, Survey};
use crate::manifest::DEFAULT_NAMESPACE;
use crate::output::FormatFlag;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A manifest, a folder of them, or - for standard input; may be repeated
    #[arg(short = 'f', long = "filename", value_name = "FILE|DIR|-", env = "NODEPORT_FILENAME", required = true, num_args = 1..)]
    sources: Vec<PathBuf>,

    /// Check only what needs no cluster
    #[arg(long, env = "NODEPORT_OFFLINE", value_parser = clap::builder::BoolishValueParser::new())]
    offline: bool,

    /// Exit with status 1 on warnings too
    #[arg(long, env = "NODEPORT_STRICT", value_parser = clap::builder::BoolishValueParser::new())]
    strict: bool,

    #[command(flatten)]
    range: RangeFlag,

    #[command(flatten)]
    reserved: ReservedFlag,

    #[command(flatten)]
    output: FormatFlag,
}

pub async fn run(common: &Common, args: Args) -> Result<Outcome> {
    let connection = match args.offline {
        true => Ok(None),
        false => common.cluster().await.map(Some),
    };
    let cluster = connection.as_ref().ok().and_then(Option::as_ref);
    let namespace = common
        .namespace
        .as_deref()
        .or(cluster.map(Cluster::default_namespace));
    let input = read(&args.sources, namespace.unwrap_or(DEFAULT_NAMESPACE))?;

    let range = args.range.resolve(cluster).shared();
    let survey = match cluster {
        Some(cluster) => Survey::take(cluster, &input, range.clone()).await.map(Some),
        None => Ok(None),
    };
    let judge = Judge {
        input: &input,
        range: range.await,
        reserved: &args.reserved.reserved_ports,
        survey: survey.as_ref().ok().and_then(Option::as_ref),
    };
    let report = judge.report();
    args.output.print(&report, ToString::to_string)?;

    connection
        .and(survey)
        .context("whether the ports are taken is unknown (--offline checks without a cluster)")?;
    report.fails(args.strict).map(Outcome::finding_if)
}

/// Reports every file that cannot be read, so that one run is enough to mend them.
fn read(sources: &[PathBuf], namespace: &str) -> Result<Input> {
    let mut input = Input::read(sources, namespace);
    if let Some(last) = input.errors.pop() {
        for error in &input.errors {
            // The last error still sets the exit status if standard error is closed.
            _ = writeln!(std::io::stderr(), "nodeport: {error}");
        }
        bail!(last);
    }
    Ok(input)
}
