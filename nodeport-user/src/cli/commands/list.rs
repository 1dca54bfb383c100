//! `nodeport list`: what the kernel is forwarding now.

use std::fmt;

use anyhow::Result;

use crate::{
    cli::{
        output::{self, Format, FormatFlag},
        relay::{Relayed, flag},
    },
    config::{Common, ports::Dialled},
    dataplane::{
        frontends::{kind_name, label},
        ports::ServedPort,
    },
    inspect::{
        Outcome,
        listing::{self, ListedPort},
    },
    report::{
        directory::Directory,
        health::{BackendHealth, PortHealth},
        liveness::Doubt,
    },
    text::{Table, amount, latency, printable, size, some_of},
};

const BACKENDS_IN_A_WIDE_ROW: usize = 3;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only this port, and each of its backends' outcomes
    #[arg(long, env = "NODEPORT_LIST_PORT", value_name = "[ADDR:]PORT")]
    port: Option<Dialled>,

    #[command(flatten)]
    output: FormatFlag,
}

impl Relayed for Args {
    fn words(&self) -> Vec<String> {
        ["list".to_owned()]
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

pub async fn run(common: &Common, args: Args) -> Result<Outcome> {
    let maps = common.maps()?;
    let ports = listing::read(common, &maps, &Directory::ask(&common.run_dir), args.port)?;
    args.output.print(&ports, |_| Text {
        ports: &ports,
        has_backends: args.port.is_some(),
    })?;
    if maps.is_bypassed()? {
        output::note("bypass is on: new flows are left to the host");
    }
    if let Some(doubt) = Doubt::about(&maps, &common.run_dir)? {
        output::note(&doubt.to_string());
    }
    Ok(Outcome::Fine)
}

struct Text<'a> {
    ports: &'a [ListedPort],
    has_backends: bool,
}

impl fmt::Display for Text<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut table = headings();
        for listed in self.ports {
            let traits = [
                (
                    listed.localhost && listed.frontend != "localhost",
                    "+localhost",
                ),
                (listed.has_source_ranges, "+ranges"),
            ];
            let traits = traits
                .iter()
                .filter(|(holds, _)| *holds)
                .map(|(_, name)| *name);
            let kind = listed.frontend.to_owned() + &traits.collect::<String>();
            add_row(
                &mut table,
                [&listed.label, &kind],
                &listed.port,
                &listed.health,
                out.alternate(),
            );
        }
        table.fmt(out)?;
        for listed in self.ports.iter().filter(|_| self.has_backends) {
            writeln!(out, "\n{}: {}", listed.label, listed.health.outcomes)?;
            for line in listed
                .health
                .backend_outcomes
                .iter()
                .flat_map(BackendHealth::lines)
            {
                writeln!(out, "  {}", printable(&line))?;
            }
        }
        Ok(())
    }
}

/// Without names or outcomes, which a [`ServedPort`] does not have.
pub fn table(ports: &[ServedPort]) -> Table {
    let mut table = headings();
    for port in ports {
        let label = label(
            Dialled::of(port.node_port, None),
            port.protocol,
            port.family,
        );
        add_row(
            &mut table,
            [&label, kind_name(None)],
            port,
            &PortHealth::default(),
            true,
        );
    }
    table
}

fn headings() -> Table {
    Table::new([
        "PORT",
        "SERVICE",
        "FRONTEND",
        "POLICY",
        "FLOWS",
        "FAILED",
        "ANSWERED",
        "REFUSED",
        "UNANSWERED",
        "ANSWER IN",
        "PACKETS",
        "BY XDP",
        "BYTES",
        "BACKENDS",
    ])
    .wide_only(&[
        "FRONTEND",
        "POLICY",
        "ANSWERED",
        "REFUSED",
        "UNANSWERED",
        "ANSWER IN",
        "PACKETS",
        "BY XDP",
        "BYTES",
    ])
}

fn add_row(
    table: &mut Table,
    [label, kind]: [&str; 2],
    port: &ServedPort,
    health: &PortHealth,
    is_wide: bool,
) {
    let (counters, outcomes) = (&port.counters, &health.outcomes);
    let names = port.backends.iter().enumerate().map(|(index, backend)| {
        (health.backend_outcomes.get(index))
            .map_or(backend.socket().to_string(), BackendHealth::name)
    });
    let backends = match port.backends.is_empty() {
        true => "<none>".to_owned(),
        false => some_of(names, if is_wide { BACKENDS_IN_A_WIDE_ROW } else { 1 }),
    };
    table.row([
        &label,
        &port.service,
        &kind,
        &port.external_traffic_policy,
        &amount(counters.flows),
        &amount(health.failed(port.is_udp())),
        &amount(outcomes.answered),
        &amount(outcomes.refused),
        &amount(outcomes.unanswered),
        &outcomes.first_answer_micros.map_or("-".to_owned(), latency),
        &amount(counters.packets),
        &amount(counters.xdp_packets),
        &size(counters.bytes),
        &backends,
    ]);
}
