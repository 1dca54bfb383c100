//! `nodeport preflight`: can this node run the agent, and what would change?

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;

use crate::{
    cli::{
        output::{Format, FormatFlag},
        relay::Relayed,
    },
    cluster::{allocation::PortRange, client::no_such_node},
    config::Common,
    dataplane::pins::Pins,
    host::{node::Node, options::NetworkOptions},
    inspect::{
        Outcome,
        preflight::{Grade, Preflight},
    },
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Read this Node's addresses and podCIDRs from the cluster, as the agent would
    #[arg(long, env = "NODEPORT_NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,

    /// The ports in which to look for firewall rules and listeners
    #[arg(
        long,
        env = "NODEPORT_NODE_PORT_RANGE",
        value_name = "A-B",
        default_value = "30000-32767"
    )]
    node_port_range: PortRange,

    /// Fail on warnings too
    #[arg(long, env = "NODEPORT_STRICT", value_parser = clap::builder::BoolishValueParser::new())]
    strict: bool,

    #[command(flatten)]
    network: NetworkOptions,

    #[command(flatten)]
    output: FormatFlag,
}

/// The pod's environment has its agent's flags, so only those that were changed are passed on.
impl Relayed for Args {
    fn words(&self) -> Vec<String> {
        let mut words = vec![
            "preflight".to_owned(),
            format!("--node-port-range={}", self.node_port_range),
        ];
        words.extend(self.strict.then(|| "--strict".to_owned()));
        words.extend(self.network.changed_flags());
        words
    }

    fn format(&self) -> Option<Format> {
        Some(self.output.format)
    }
}

pub async fn run(common: &Common, args: Args) -> Result<Outcome> {
    let mut preflight = Preflight::default();
    let pins = Pins::new(&common.pin_dir);
    preflight.check_kernel(&pins, args.network.mode);
    let node = match &args.node_name {
        Some(name) => preflight.require("node", read_node(common, name).await, |_| {
            format!("the cluster has {name}")
        }),
        None => None,
    };
    preflight
        .check_network(&pins, &args.network, &node.unwrap_or_default())
        .await?;
    preflight.check_ports(args.node_port_range);
    args.output.show(&preflight)?;
    let tolerated = if args.strict {
        Grade::Ok
    } else {
        Grade::Warning
    };
    Ok(if preflight.worst() > tolerated {
        Outcome::Finding
    } else {
        Outcome::Fine
    })
}

async fn read_node(common: &Common, name: &str) -> Result<Node> {
    // The agent's role may list Nodes, but not get one.
    let only_this = ListParams::default().fields(&format!("metadata.name={name}"));
    let listed = common
        .cluster()
        .await?
        .list::<core::Node>("nodes", None, only_this)
        .await;
    let node = listed.context("cannot read the Node")?.into_iter().next();
    node.map(Node::new).ok_or_else(|| no_such_node(name))
}
