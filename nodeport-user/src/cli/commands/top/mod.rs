//! `nodeport top`: ports, backends and clients by rate, live on a terminal and once otherwise.

mod screen;
mod tables;

use std::{
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use crate::{
    cli::{
        output::{self, Format, FormatFlag},
        relay::{Relayed, flag},
        terminal,
    },
    config::{Common, ports::Dialled},
    inspect::{
        Outcome,
        rates::{Rates, Sample},
    },
    report::{directory::Directory, liveness::Doubt},
};

const INTERVALS: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(10);
const NAMES_LAST: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Only this port
    #[arg(long, env = "NODEPORT_TOP_PORT", value_name = "[ADDR:]PORT")]
    port: Option<Dialled>,

    /// The time between two looks, from 100ms to 10s
    #[arg(long, env = "NODEPORT_TOP_INTERVAL", value_name = "DURATION", default_value = "1s", value_parser = parse_interval)]
    interval: Duration,

    #[command(flatten)]
    output: FormatFlag,
}

fn parse_interval(text: &str) -> Result<Duration> {
    let interval = humantime::parse_duration(text)?;
    ensure!(
        INTERVALS.contains(&interval),
        "it must be from 100ms to 10s"
    );
    Ok(interval)
}

impl Relayed for Args {
    fn words(&self) -> Vec<String> {
        let interval = format!("--interval={}ms", self.interval.as_millis());
        ["top".to_owned(), interval]
            .into_iter()
            .chain(flag("port", self.port))
            .collect()
    }

    fn format(&self) -> Option<Format> {
        Some(self.output.format)
    }

    fn filters_by_namespace(&self) -> bool {
        true
    }
}

pub(crate) async fn run(common: &Common, args: Args) -> Result<Outcome> {
    let mut meter = Meter::start(common, args.port)?;
    if args.output.format == Format::Table && io::stdout().is_terminal() && !terminal::is_dumb() {
        screen::show(&mut meter, args.interval)?;
        return Ok(Outcome::Fine);
    }
    tokio::time::sleep(args.interval).await;
    let (rates, warning) = meter.read()?;
    args.output.print(&rates, |_| tables::Snapshot(&rates))?;
    warning.iter().for_each(|warning| output::note(warning));
    Ok(Outcome::Fine)
}

struct Meter<'a> {
    common: &'a Common,
    port: Option<Dialled>,
    directory: (Directory, Instant),
    last: Sample,
}

impl<'a> Meter<'a> {
    fn start(common: &'a Common, port: Option<Dialled>) -> Result<Self> {
        let directory = Directory::ask(&common.run_dir);
        Ok(Self {
            common,
            port,
            last: Sample::take(common, &common.maps()?, &directory, port)?,
            directory: (directory, Instant::now()),
        })
    }

    /// The rates since the last reading, and why they may not be all that there is.
    fn read(&mut self) -> Result<(Rates, Option<String>)> {
        let (common, maps) = (self.common, self.common.maps()?);
        if self.directory.1.elapsed() > NAMES_LAST {
            self.directory = (Directory::ask(&common.run_dir), Instant::now());
        }
        let sample = Sample::take(common, &maps, &self.directory.0, self.port)?;
        let rates = sample.rates_since(&self.last, common, &maps, &self.directory.0)?;
        self.last = sample;
        let warning = match maps.is_bypassed()? {
            true => Some("bypass is on: new flows are left to the host".to_owned()),
            false => Doubt::about(&maps, &common.run_dir)?.map(|doubt| doubt.to_string()),
        };
        Ok((rates, warning))
    }
}
