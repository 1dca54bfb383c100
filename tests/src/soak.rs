//! Service churn, agent kills, API restarts and traffic, all at once.
//!
//! Node-a's agent is the one that is killed. Node-b's runs throughout, so its memory tells of leaks.

use std::{
    fmt,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use fastrand::Rng;
use nix::sys::signal::Signal;

use crate::{
    Agent, Lab, LabOptions, Load, Mode, Process, churn::Churn, eventually, ledger::Ledger,
    traffic::Tally,
};

const CHURN_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_AGENT_LIFE_MILLIS: u64 = 6_000;
/// A run is cut into equal spells of about this length, with an API restart between each two.
const SPELL: Duration = Duration::from_secs(45);
/// Of the memory after the first spell, by which time the allocator has warmed up.
const TOLERATED_GROWTH_PERCENT: u64 = 25;

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// Decides the changes and the agents' lifetimes, but not how they interleave.
    pub seed: u64,
    /// Of the churn; API restarts add to it.
    pub duration: Duration,
    pub mode: Mode,
}

pub struct Report {
    pub changes: u64,
    pub kills: u64,
    pub api_restarts: u64,
    pub traffic: Tally,
    /// How each node's maps differ from the API at the end.
    pub differences: Vec<String>,
    /// The lasting agent's, after each spell.
    pub resident_kib: Vec<u64>,
    ledger: Ledger,
}

pub fn run(plan: Plan) -> Result<Report> {
    let lab = Lab::start(LabOptions {
        agents: Some(plan.mode),
        ..LabOptions::default()
    })?;
    let report = run_in(&lab, plan);
    if !report.as_ref().is_ok_and(|report| report.verdict().is_ok()) {
        lab.sandbox.print_logs();
    }
    report
}

fn run_in(lab: &Lab, plan: Plan) -> Result<Report> {
    let server = &lab.control_plane()?.server;
    let mut churn = Churn::new(lab, plan.seed)?;
    let settle = |agent| {
        let ledger = Ledger::of_api(&server.api)?;
        eventually("the maps match the API", || ledger.ensure_held_by(agent))
    };
    lab.agents.iter().try_for_each(settle)?;

    let spells = plan.duration.div_duration_f64(SPELL).round().max(2.0) as u32;
    let (mut kills, mut resident_kib) = (0, Vec::new());
    let is_over = AtomicBool::new(false);
    let mut differences = Vec::new();
    let targets = lab.nodes.iter().flat_map(|node| churn.targets(node));
    let traffic = Load::on(targets).during(|_| {
        thread::scope(|scope| {
            let killer = scope.spawn(|| keep_killing(&lab.agents[0], &[], plan.seed, &is_over));
            let churned = (0..spells).try_for_each(|spell| {
                if spell > 0 {
                    server.restart()?;
                }
                let start = Instant::now();
                while start.elapsed() < plan.duration / spells {
                    churn.step()?;
                    thread::sleep(CHURN_PAUSE);
                }
                let resident = |process: &mut Process| process.resident_kib();
                resident_kib.push(lab.agents[1].with_process(resident)?);
                anyhow::Ok(())
            });
            is_over.store(true, Ordering::Relaxed);
            kills = killer.join().expect("it reports its errors")?;
            churned
        })?;
        lab.agents[0].wait_until_ready()?;
        for (node, agent) in lab.nodes.iter().zip(&lab.agents) {
            let difference = settle(agent).err();
            differences.extend(difference.map(|error| format!("{}: {error:#}", node.name())));
        }
        Ok(())
    })?;
    Ok(Report {
        changes: churn.changes(),
        kills,
        api_restarts: (spells - 1).into(),
        traffic,
        differences,
        resident_kib,
        ledger: Ledger::of_api(&server.api)?,
    })
}

/// Leaves an agent running, and returns how many it ended.
pub(crate) fn keep_killing(
    agent: &Agent,
    flags: &[&str],
    seed: u64,
    is_over: &AtomicBool,
) -> Result<u64> {
    let (mut random, mut kills) = (Rng::with_seed(seed), 0);
    loop {
        thread::sleep(Duration::from_millis(
            random.u64(..LONGEST_AGENT_LIFE_MILLIS),
        ));
        if is_over.load(Ordering::Relaxed) {
            return Ok(kills);
        }
        // This fails if it has ended by itself.
        agent.with_process(|process| process.signal(Signal::SIGKILL))?;
        agent.kill();
        agent.spawn(flags)?;
        kills += 1;
    }
}

impl Report {
    fn first_and_last_kib(&self) -> (u64, u64) {
        let samples = &self.resident_kib;
        (samples[0], samples[samples.len() - 1])
    }

    pub fn verdict(&self) -> Result<()> {
        ensure!(self.traffic.failures.is_empty(), "flows failed");
        ensure!(self.differences.is_empty(), "the maps differ from the API");
        let (first, last) = self.first_and_last_kib();
        ensure!(
            last * 100 <= first * (100 + TOLERATED_GROWTH_PERCENT),
            "the agent's memory grew by more than {TOLERATED_GROWTH_PERCENT}%"
        );
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        writeln!(
            formatter,
            "Faults:  {} changes to Services, {} agent kills, {} API restarts",
            self.changes, self.kills, self.api_restarts
        )?;
        writeln!(formatter, "Traffic: {}", self.traffic)?;
        let (ports, backends) = (self.ledger.ports(), self.ledger.backends());
        let maps = match self.differences.is_empty() {
            true => format!("both nodes hold the API's {ports} ports and {backends} backends"),
            false => self.differences.join("\n         "),
        };
        writeln!(formatter, "Maps:    {maps}")?;
        let (first, last) = self.first_and_last_kib();
        write!(
            formatter,
            "Memory:  {:+} KiB in the agent that was never killed; resident KiB after each spell: {:?}",
            last as i64 - first as i64,
            self.resident_kib
        )
    }
}
