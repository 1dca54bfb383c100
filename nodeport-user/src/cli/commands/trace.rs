//! `nodeport trace`: what the programs decide for each packet, as it happens.

use std::{io, num::NonZeroUsize, os::fd::AsFd};

use anyhow::{Context, Result, ensure};
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigSet, Signal},
        signalfd::SignalFd,
    },
};

use crate::{
    agent::lock::Lock,
    cli::{
        output::{self, Format, FormatFlag},
        relay::flag,
    },
    config::{Common, invocation::require_node, ports::parse_port},
    dataplane::{
        pins::Pins,
        tracer::{RENEWAL_PERIOD, Tracer},
    },
    inspect::{Outcome, remote::NodeFlags},
    text::printable,
};

/// Between batches the lease is renewed and signals are heard, however fast events come.
const BATCH: usize = 1024;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only the packets of flows to this port, at whichever address
    #[arg(long, env = "NODEPORT_TRACE_PORT", value_parser = parse_port)]
    port: Option<u16>,

    /// Stop after this many packets
    #[arg(short, long, env = "NODEPORT_TRACE_COUNT", value_name = "N")]
    count: Option<NonZeroUsize>,

    /// Only the packets that are dropped or refused
    #[arg(long, env = "NODEPORT_TRACE_DROPS", value_parser = clap::builder::BoolishValueParser::new())]
    drops: bool,

    /// For the plugin: a command in a pod would outlive its connection
    #[arg(long, hide = true)]
    until_input_closes: bool,

    #[command(flatten)]
    output: FormatFlag,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Anywhere {
    #[command(flatten)]
    args: Args,
    #[command(flatten)]
    nodes: NodeFlags,
}

impl Anywhere {
    pub(crate) async fn run(self, common: &Common) -> Result<Outcome> {
        let Self { args, nodes } = self;
        if !nodes.is_remote() {
            require_node(common)?;
            return run(common, args);
        }
        ensure!(
            !nodes.all_nodes,
            "`trace` follows one node; pass --node NAME"
        );
        let agent = nodes.agents(&common.cluster().await?).await?.remove(0);
        let words = [
            Some("trace".to_owned()),
            Some("--until-input-closes".to_owned()),
            flag("port", args.port),
            flag("count", args.count),
            args.drops.then(|| "--drops".to_owned()),
            flag(
                "output",
                (args.output.format == Format::Json).then_some("json"),
            ),
        ];
        output::note(&format!("tracing {}; Ctrl-C ends it", agent.node));
        let print = |line: &str| output::print_while_read(printable(line) + "\n");
        let followed = agent
            .follow(words.into_iter().flatten().collect(), print)
            .await;
        followed.with_context(|| agent.node.clone())
    }
}

pub fn run(common: &Common, args: Args) -> Result<Outcome> {
    let maps = common.maps()?;
    let lock = Lock::open(&common.run_dir, "trace.lock")?;
    ensure!(
        lock.try_take()?,
        "another `nodeport trace` is running on this node; stop it first"
    );
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;
    let signals = SignalFd::new(&signals)?;

    let mut tracer = Tracer::start(&Pins::new(&common.pin_dir), &maps, args.port)?;
    if args.drops {
        tracer.keep_only_drops()?;
    }
    if !args.until_input_closes {
        output::note("tracing; Ctrl-C ends it");
    }
    let mut left = args.count.map_or(usize::MAX, NonZeroUsize::get);
    while left > 0 && !must_end(&tracer, &signals, args.until_input_closes)? {
        let mut lines = String::new();
        for packet in tracer.read(left.min(BATCH))? {
            lines += &match args.output.format {
                Format::Table | Format::Wide => printable(&packet.to_string()).into_owned(),
                Format::Json => output::escape_json(&serde_json::to_string(&packet)?),
            };
            lines.push('\n');
            left -= 1;
        }
        if !output::print_while_read(lines)? {
            break;
        }
    }
    Ok(Outcome::Fine)
}

/// Waits for events, and tells whether a signal came or the reader left instead.
fn must_end(tracer: &Tracer, signals: &SignalFd, watches_input: bool) -> Result<bool> {
    let (stdin, stdout) = (io::stdin(), io::stdout());
    let mut sources = vec![
        PollFd::new(tracer.as_fd(), PollFlags::POLLIN),
        PollFd::new(signals.as_fd(), PollFlags::POLLIN),
        // A closed pipe is always reported.
        PollFd::new(stdout.as_fd(), PollFlags::empty()),
    ];
    sources.extend(watches_input.then(|| PollFd::new(stdin.as_fd(), PollFlags::POLLIN)));
    match poll(&mut sources, PollTimeout::try_from(RENEWAL_PERIOD)?) {
        Ok(_) | Err(Errno::EINTR) => {
            Ok(sources[1..].iter().any(|source| source.any() == Some(true)))
        }
        Err(error) => Err(error.into()),
    }
}
