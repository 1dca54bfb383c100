//! Node CPU time per packet, for nodeport and for what it competes with, in one run.

mod cluster;
mod contender;
mod flow;
mod frame;
mod measure;
mod napi;
mod report;
mod rig;
mod topology;
mod wire;

use std::{
    fs,
    io::{IsTerminal, stderr},
    num::NonZeroUsize,
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum, builder::PossibleValuesParser};

use crate::{
    cluster::Cluster,
    contender::Contender,
    measure::{MEASURES, Measure, Trial},
    report::{Row, Table},
    rig::Rig,
    wire::Equipment,
};

/// Measure node CPU time per packet, beside kube-proxy and the kernel's own floors
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// Run only these measures, or these contenders, or both
    #[arg(long, value_name = "NAME,..", value_delimiter = ',', value_parser = known_names())]
    only: Vec<String>,
    /// How many established flows the packets are spread over
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=250_000))]
    flows: u32,
    /// How many times each contender takes its turn
    #[arg(long, default_value = "15")]
    rounds: NonZeroUsize,
    #[arg(short, long, default_value = "table")]
    output: Output,
    /// The BPF object with the wire's programs
    #[arg(long, hide = true)]
    wire_object: PathBuf,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Output {
    Table,
    Json,
}

fn known_names() -> PossibleValuesParser {
    let measures = MEASURES.iter().map(|measure| measure.name);
    PossibleValuesParser::new(measures.chain(Contender::ALL.map(Contender::name)))
}

/// Those of `all` that are named; all of them if none is.
fn chosen<T: Copy>(all: &[T], name: impl Fn(T) -> &'static str, only: &[String]) -> Vec<T> {
    let mut named = all.to_vec();
    named.retain(|&item| only.iter().any(|wanted| wanted == name(item)));
    if named.is_empty() {
        all.to_vec()
    } else {
        named
    }
}

fn run(options: &Options) -> Result<()> {
    let object = fs::read(&options.wire_object)
        .with_context(|| format!("cannot read {}", options.wire_object.display()))?;
    let capacity = options.flows;
    let equipment = Equipment { object, capacity };
    progress("Starting etcd and kube-apiserver");
    let cluster = Cluster::start()?;
    let mut rigs = Vec::new();
    for contender in chosen(&Contender::ALL, Contender::name, &options.only) {
        progress(&format!("Starting {}", contender.name()));
        let rig = Rig::build(&cluster, contender, &equipment);
        rigs.push(rig.with_context(|| format!("cannot start {}", contender.name()))?);
    }
    // Only now, or the programs started above would inherit it.
    napi::join_measured_cpu(napi::THIS_THREAD)?;

    let mut tables = Vec::new();
    for measure in chosen(MEASURES, |measure| measure.name, &options.only) {
        let table = compare(measure, &mut rigs, options)?;
        progress("");
        if options.output == Output::Table {
            println!("{table}");
        }
        tables.push(table);
    }
    match options.output {
        Output::Table => println!("{}", report::legend(options.rounds.get())),
        Output::Json => println!("{}", serde_json::to_string_pretty(&tables)?),
    }
    Ok(())
}

/// The contenders take turns, so that whatever else the machine does weighs on all alike.
fn compare(measure: Measure, rigs: &mut [Rig], options: &Options) -> Result<Table> {
    let mut trials = Vec::new();
    for rig in rigs
        .iter_mut()
        .filter(|rig| rig.contender.reaches(measure.target))
    {
        let label = format!("{}: {}", measure.name, rig.contender.name());
        progress(&label);
        trials.push(Trial::prepare(measure, rig, options.flows).context(label)?);
    }
    for round in 1..=options.rounds.get() {
        let rounds = options.rounds;
        progress(&format!("{}: round {round} of {rounds}", measure.name));
        trials.iter_mut().try_for_each(Trial::take_sample)?;
    }
    let rows = trials
        .iter()
        .map(|trial| Row::new(trial.contender(), &trial.samples));
    Ok(Table::new(measure, options.flows, rows.collect()))
}

fn progress(status: &str) {
    if stderr().is_terminal() {
        eprint!("\r\x1b[K{status}");
    }
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            progress("");
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
