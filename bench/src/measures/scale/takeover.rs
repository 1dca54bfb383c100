//! How soon an agent that stands by writes the maps, once the other is told to stop.

use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;
use nodeport_lab::{Agent, eventually, tools};

use crate::{
    measures::{Bench, Findings},
    progress,
    report::{Row, Unit, target::Verdict},
};

const ROUNDS: usize = 5;

pub fn run(bench: &mut Bench) -> Result<Findings> {
    bench.keep_one_agent();
    let (sizes, own, rounds) = (bench.sizes(), bench.agent(), bench.options.rounds(ROUNDS));
    let mut rows = Vec::new();
    for site in bench.running_sites(&sizes[..2])? {
        let forwarder = &site.rigs[0].forwarder;
        forwarder.daemon()?.resume()?;
        let mut row = Row::new("takeover", &site.describe(), Unit::Milliseconds);
        for round in 0..rounds {
            progress::count("round", round, rounds);
            row.record(own, take_over(forwarder.agent()?)?.as_secs_f64() * 1e3);
        }
        rows.push(row);
    }
    let targets = vec![Verdict::under("Takeover", &rows, own, 100.0)];
    Ok((rows, targets))
}

fn take_over(agent: &Agent) -> Result<Duration> {
    let standby = agent.stand_by(&tools::nodeport()?, &[])?;
    let start = Instant::now();
    agent.with_process(|process| process.signal(Signal::SIGTERM))?;
    eventually("the standby writes", || standby.is_active())?;
    let took = start.elapsed();
    agent.adopt(standby.process);
    agent.wait_until_ready()?;
    Ok(took)
}
