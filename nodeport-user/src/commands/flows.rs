//! `nodeport flows`: the tracked flows.

use std::{net::SocketAddr, time::Duration};

use anyhow::Result;

use super::{Common, Outcome};
use crate::{
    dataplane::{
        flows::{self, TrackedFlow},
        pins::Pins,
    },
    output::{Format, FormatFlag, Table, age},
    plugin::Relayed,
    ports::parse_port,
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only this node port's
    #[arg(long, env = "NODEPORT_FLOWS_PORT", value_parser = parse_port)]
    port: Option<u16>,

    #[command(flatten)]
    output: FormatFlag,
}

impl Relayed for Args {
    fn words(&self) -> Vec<String> {
        let port = self.port.map(|port| format!("--port={port}"));
        ["flows".to_owned()].into_iter().chain(port).collect()
    }

    fn format(&self) -> Option<Format> {
        Some(self.output.format)
    }
}

pub async fn run(common: &Common, args: Args) -> Result<Outcome> {
    let flows = flows::tracked(&Pins::new(&common.pin_dir), &common.maps()?, args.port)?;
    args.output.print(&flows, |flows| table(flows))?;
    Ok(Outcome::Fine)
}

fn table(flows: &[TrackedFlow]) -> Table {
    let mut table = Table::new([
        "PROTOCOL", "CLIENT", "NODE", "BACKEND", "SEEN AS", "ROUTE", "STATE", "AGE", "IDLE",
    ]);
    let or_dash =
        |socket: Option<SocketAddr>| socket.map_or("-".to_owned(), |socket| socket.to_string());
    for flow in flows {
        table.row([
            &flow.protocol,
            &flow.client,
            &flow.node_address,
            &or_dash(flow.backend),
            &or_dash(flow.translated_source),
            &flow.route,
            &flow.state.name(),
            &age(Duration::from_secs(flow.age_seconds)),
            &age(Duration::from_secs(flow.idle_seconds)),
        ]);
    }
    table
}
