//! `nodeport wait`: blocks until a port is programmed, removed, free or unbound.

use std::{net::IpAddr, time::Duration};

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use crate::{
    cli::output::FormatFlag,
    cluster::{allocation::RangeFlag, client::Cluster, manifest::DEFAULT_NAMESPACE},
    config::{Common, names::parse_label, ports::Dialled},
    inspect::{
        Outcome,
        remote::NodeFlags,
        wait::{Progress, State, free, maps::Goal, nodes},
    },
    text::{age, printable},
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A port; for `programmed` and `removed`, also a port at a Service's address
    #[arg(value_name = "[ADDR:]PORT")]
    port: Dialled,

    /// What to wait for
    #[arg(long = "for", value_name = "CONDITION", env = "NODEPORT_FOR")]
    condition: Condition,

    /// Count only this Service's entries; for `programmed`, only those with its current UID; `removed` needs the NS
    #[arg(long, value_name = "[NS/]NAME", env = "NODEPORT_SERVICE", value_parser = parse_service)]
    service: Option<String>,

    /// For `programmed`: the backends that each protocol and family must have
    #[arg(long, value_name = "N", env = "NODEPORT_MIN_BACKENDS")]
    min_backends: Option<usize>,

    /// When to give up; 0s looks once
    #[arg(long, value_name = "DURATION", env = "NODEPORT_TIMEOUT", default_value = "30s", value_parser = humantime::parse_duration)]
    timeout: Duration,

    #[command(flatten)]
    range: RangeFlag,

    #[command(flatten)]
    nodes: NodeFlags,

    #[command(flatten)]
    output: FormatFlag,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Condition {
    /// The kernel's maps hold the port
    Programmed,
    /// They do not
    Removed,
    /// The API server can allocate it
    Free,
    /// No process on the node holds it
    Unbound,
}

#[derive(Serialize)]
struct Report {
    port: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    address: Option<IpAddr>,
    condition: Condition,
    /// The worst of the results.
    state: State,
    results: Vec<NodeResult>,
}

#[derive(Serialize)]
struct NodeResult {
    node: Option<String>,
    #[serde(flatten)]
    progress: Progress,
}

impl Args {
    pub(crate) fn activity(&self) -> String {
        let condition = format!("{:?}", self.condition).to_lowercase();
        format!(
            "waiting up to {} until port {} is {condition}",
            age(self.timeout),
            self.port
        )
    }
}

pub(super) fn parse_service(text: &str) -> Result<String, String> {
    for part in text.splitn(2, '/') {
        parse_label(part).map_err(|error| error.to_string())?;
    }
    Ok(text.to_owned())
}

pub async fn run(common: &Common, args: Args) -> Result<Outcome> {
    ensure!(
        args.min_backends.is_none() || args.condition == Condition::Programmed,
        "--min-backends goes only with --for programmed"
    );
    ensure!(
        args.port.address.is_none()
            || matches!(args.condition, Condition::Programmed | Condition::Removed),
        "an address goes only with --for programmed or removed"
    );
    let results = match args.condition {
        Condition::Free => vec![(None, until_free(common, &args).await?)],
        Condition::Unbound => {
            ensure!(
                args.service.is_none(),
                "--for unbound is about the node's processes, so it takes no --service"
            );
            nodes::until_unbound(common, &args.nodes, args.port.port, args.timeout).await?
        }
        Condition::Programmed | Condition::Removed => in_maps(common, &args).await?,
    };
    let state = results.iter().map(|(_, progress)| progress.state).max();
    let report = Report {
        port: args.port.port,
        address: args.port.address,
        condition: args.condition,
        state: state.unwrap_or(State::Unknown),
        results: results
            .into_iter()
            .map(|(node, progress)| NodeResult { node, progress })
            .collect(),
    };
    args.output.print(&report, text)?;
    let unknown = report
        .results
        .iter()
        .filter(|result| result.progress.state == State::Unknown);
    match unknown
        .map(|result| result.node.as_deref().ok_or(&result.progress.detail))
        .collect::<Result<Vec<_>, _>>()
    {
        Err(reason) => bail!(reason.clone()),
        Ok(nodes) => ensure!(
            nodes.is_empty(),
            "port {} is in an unknown state on {}",
            args.port.port,
            nodes.join(", ")
        ),
    }
    Ok(Outcome::finding_if(report.state != State::Reached))
}

async fn until_free(common: &Common, args: &Args) -> Result<Progress> {
    ensure!(
        args.service.is_none() && !args.nodes.is_remote(),
        "a port is free for the whole cluster, so --for free takes no --service, --node or --all-nodes"
    );
    let cluster = common.cluster().await?;
    let range = args.range.resolve(Some(&cluster)).await;
    ensure!(
        !range.rules_out(args.port.port),
        "port {} will never be allocated: it is out of range {range}",
        args.port.port
    );
    let mut progress = free::wait(&cluster, args.port.port, args.timeout).await;
    // A dry run accepts any port outside the range.
    if progress.state == State::Reached && !range.range.contains(args.port.port) {
        progress.detail = format!("is not allocated, but may be out of range {range}");
    }
    Ok(progress)
}

async fn in_maps(common: &Common, args: &Args) -> Result<nodes::Results> {
    // A name in the wrong namespace is in no map, and so would count as removed at once.
    ensure!(
        args.condition != Condition::Removed
            || args.service.as_ref().is_none_or(|name| name.contains('/')),
        "--for removed needs the Service's namespace spelled out: pass --service NS/NAME"
    );
    let cluster = common.cluster().await;
    let namespace = common
        .namespace
        .as_deref()
        .or(cluster.as_ref().ok().map(Cluster::default_namespace));
    let service = args.service.as_ref().map(|name| match name.contains('/') {
        true => name.clone(),
        false => format!("{}/{name}", namespace.unwrap_or(DEFAULT_NAMESPACE)),
    });
    let mut goal = Goal::new(
        args.port.port,
        args.condition == Condition::Programmed,
        service,
        args.min_backends.unwrap_or(0),
    );
    goal.address = args.port.address;
    nodes::wait(common, cluster, &args.nodes, goal, args.timeout).await
}

fn text(report: &Report) -> String {
    let port = Dialled {
        address: report.address,
        port: report.port,
    };
    let line = |NodeResult { node, progress }: &NodeResult| {
        let place = node
            .as_ref()
            .map(|node| format!("{node}: "))
            .unwrap_or_default();
        let detail = &progress.detail;
        let line = match progress.state {
            State::Reached => format!("{place}Port {port} {detail}."),
            State::TimedOut => format!("{place}Timed out: port {port} {detail}."),
            // That is the command's error.
            State::Unknown if node.is_none() => return String::new(),
            State::Unknown => format!("{place}{detail}"),
        };
        format!("{}\n", printable(&line))
    };
    report.results.iter().map(line).collect()
}
