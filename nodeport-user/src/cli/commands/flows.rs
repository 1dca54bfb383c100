//! `nodeport flows`: the tracked flows.

use std::{
    net::{IpAddr, SocketAddr},
    str::FromStr,
    time::Duration,
};

use anyhow::{Context, Result};
use ipnet::IpNet;

use crate::{
    cli::{
        output::{self, Format, FormatFlag},
        relay::{Relayed, flag},
        terminal,
    },
    config::{Common, ports::parse_port},
    dataplane::pins::Pins,
    host::flows::{self, FlowState, TrackedFlow},
    inspect::Outcome,
    report::directory::{Directory, with_names},
    text::{Table, age},
};

/// So many flows are sorted and printed at a time.
const PAGE: usize = 16_384;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only those to this port, at whichever address
    #[arg(long, env = "NODEPORT_FLOWS_PORT", value_parser = parse_port)]
    port: Option<u16>,

    /// Only those in these states
    #[arg(
        long,
        env = "NODEPORT_FLOWS_STATE",
        value_name = "STATE,..",
        value_delimiter = ','
    )]
    state: Vec<FlowState>,

    /// Only those of this client: an address, with a port or not, or a CIDR
    #[arg(long, env = "NODEPORT_FLOWS_CLIENT", value_name = "ADDR|CIDR")]
    client: Option<Client>,

    #[command(flatten)]
    output: FormatFlag,
}

#[derive(Clone, Copy, Debug)]
enum Client {
    Socket(SocketAddr),
    Within(IpNet),
}

impl FromStr for Client {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let range = text.parse().or(text.parse::<IpAddr>().map(IpNet::from));
        (range
            .map(Self::Within)
            .or(text.parse().map(Self::Socket))
            .ok())
        .context("expected an address, an address with a port, or a CIDR")
    }
}

impl Args {
    fn selects(&self, flow: &TrackedFlow) -> bool {
        (self.state.is_empty() || self.state.contains(&flow.state))
            && self.client.is_none_or(|client| match client {
                Client::Socket(socket) => socket == flow.client,
                Client::Within(range) => range.contains(&flow.client.ip()),
            })
    }
}

impl Relayed for Args {
    fn words(&self) -> Vec<String> {
        let client = self.client.map(|client| match client {
            Client::Socket(socket) => socket.to_string(),
            Client::Within(range) => range.to_string(),
        });
        let states = self
            .state
            .iter()
            .map(|state| flag("state", Some(state.name())));
        let words = [
            Some("flows".to_owned()),
            flag("port", self.port),
            flag("client", client),
        ];
        words.into_iter().chain(states).flatten().collect()
    }

    fn format(&self) -> Option<Format> {
        Some(self.output.format)
    }
}

pub async fn run(common: &Common, args: Args) -> Result<Outcome> {
    let mut printer = Printer {
        format: args.output.format,
        directory: match args.output.format {
            Format::Json => Directory::default(),
            Format::Table | Format::Wide => Directory::ask(&common.run_dir),
        },
        page: Vec::new(),
        has_printed: false,
    };
    let (pins, maps) = (Pins::new(&common.pin_dir), common.maps()?);
    flows::for_each(
        &pins,
        &maps,
        args.port,
        &mut |flow| match args.selects(&flow) {
            true => printer.add(flow),
            false => Ok(()),
        },
    )?;
    printer.finish()?;
    Ok(Outcome::Fine)
}

struct Printer {
    format: Format,
    directory: Directory,
    page: Vec<TrackedFlow>,
    has_printed: bool,
}

impl Printer {
    fn add(&mut self, flow: TrackedFlow) -> Result<()> {
        if self.page.len() == PAGE {
            self.print_page()?;
        }
        self.page.push(flow);
        Ok(())
    }

    /// JSON's array is left open.
    fn print_page(&mut self) -> Result<()> {
        flows::sort(&mut self.page);
        let (text, joint) = match self.format {
            Format::Table => (
                terminal::fit(table(&self.page, &self.directory, false).to_string(), false),
                "",
            ),
            Format::Wide => (
                terminal::fit(
                    format!("{:#}", table(&self.page, &self.directory, true)),
                    true,
                ),
                "",
            ),
            Format::Json => (serde_json::to_string_pretty(&self.page)?, ",\n"),
        };
        let text = text.strip_suffix("\n]").unwrap_or(&text);
        match text.split_once('\n').filter(|_| self.has_printed) {
            Some((_heading, rows)) => output::print(format_args!("{joint}{rows}"))?,
            None => output::print(text)?,
        }
        self.page.clear();
        self.has_printed = true;
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        let end = match self.format {
            Format::Table | Format::Wide => "",
            Format::Json if self.page.is_empty() => "\n",
            Format::Json => "\n]\n",
        };
        self.print_page()?;
        output::print(end)
    }
}

fn table(flows: &[TrackedFlow], directory: &Directory, names_nodes: bool) -> Table {
    let mut table = Table::new([
        "PORT",
        "CLIENT",
        "DIALLED",
        "SEEN AS",
        "ROUTE",
        "STATE",
        "AGE",
        "IDLE",
        "OFFLOADED",
        "BACKEND",
    ])
    .wide_only(&["DIALLED", "SEEN AS", "ROUTE", "IDLE", "OFFLOADED"]);
    let named = |socket: SocketAddr| {
        let pod = directory.pod(None, socket.ip());
        let (name, node) = pod.map_or((None, None), |pod| {
            (pod.name.as_deref(), pod.node.as_deref())
        });
        with_names(socket, name, node.filter(|_| names_nodes))
    };
    let or_dash = |text: Option<String>| text.unwrap_or("-".to_owned());
    for flow in flows {
        table.row([
            &flow.port_label(),
            &flow.client,
            &flow.node_address,
            &or_dash(flow.translated_source.map(|socket| socket.to_string())),
            &flow.route,
            &flow.state.name(),
            &age(Duration::from_secs(flow.age_seconds)),
            &age(Duration::from_secs(flow.idle_seconds)),
            &if flow.offloaded { "yes" } else { "no" },
            &or_dash(flow.backend.map(named)),
        ]);
    }
    table
}
