//! The flags of `nodeport run`.

use std::{
    net::{Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use nodeport_common::Timeouts;

use super::heartbeat::StaleAfter;
use crate::{
    cluster::services::selector::LabelSelector,
    config::{
        ports::{DEFAULT_LISTEN_PORT, DEFAULT_RESERVED_PORTS, PortSet},
        serve::{Serve, Served},
    },
    dataplane::{clock::ticks, flow_table::ENTRIES_PER_FLOW},
    host::options::NetworkOptions,
};

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// This node's name in the cluster; endpoints with it are local
    #[arg(long, env = "NODEPORT_NODE_NAME", value_name = "NAME")]
    pub node_name: String,

    /// Watch this folder's YAML and JSON files instead of an API server
    #[arg(long, env = "NODEPORT_MANIFESTS", value_name = "DIR")]
    pub manifests: Option<PathBuf>,

    /// The kinds of frontend to serve
    #[arg(
        long,
        env = "NODEPORT_SERVE",
        value_name = "KIND,..",
        value_delimiter = ',',
        default_value = "node-ports"
    )]
    pub(crate) serve: Vec<Serve>,

    /// Serve only the Services with these labels, and leave the others to kube-proxy
    #[arg(long, env = "NODEPORT_SERVICE_SELECTOR", value_name = "LABELS", value_parser = valid_selector)]
    pub service_selector: Option<String>,

    /// Ports that are never captured, whatever a Service says; the agent's own is added
    #[arg(long, env = "NODEPORT_RESERVED_PORTS", value_name = "LIST", default_value = DEFAULT_RESERVED_PORTS)]
    pub reserved_ports: PortSet,

    /// Further such ports, beside those of --reserved-ports
    #[arg(long, env = "NODEPORT_EXTRA_RESERVED_PORTS", value_name = "LIST")]
    pub(crate) extra_reserved_ports: Option<PortSet>,

    /// Whether to try another backend when one does not answer, and pass over one that keeps failing
    #[arg(long, env = "NODEPORT_FAILOVER", default_value = "on")]
    pub(crate) failover: Switch,

    #[command(flatten)]
    pub network: NetworkOptions,

    /// Whether lasting flows on the host route skip the stack between samples; never under --forward stack
    #[arg(long, env = "NODEPORT_OFFLOAD", default_value = "on")]
    pub(crate) offload: Switch,

    /// Which clients get the node's address under the Cluster policy
    #[arg(long, env = "NODEPORT_MASQUERADE", default_value = "remote")]
    pub masquerade: Masquerade,

    /// How many established connections and UDP flows the node can hold, off the host route
    #[arg(long, env = "NODEPORT_MAX_FLOWS", value_name = "N", default_value_t = 262_144,
          value_parser = clap::value_parser!(u32).range(1..=1 << 26))]
    pub max_flows: u32,

    /// Where to serve /livez, /readyz, /healthz and /metrics
    #[arg(long, env = "NODEPORT_LISTEN", value_name = "ADDR", default_value_t = (Ipv6Addr::UNSPECIFIED, DEFAULT_LISTEN_PORT).into())]
    pub listen: SocketAddr,

    /// Which ports get series of their own in /metrics
    #[arg(long, env = "NODEPORT_METRICS_PORTS", default_value = "all")]
    pub(crate) metrics_ports: MetricsPorts,

    /// A unix socket for `nodeport probe`, which no other agent may share
    #[arg(long, env = "NODEPORT_PROBE_SOCKET", value_name = "PATH")]
    pub probe_socket: Option<PathBuf>,

    /// With no agent for this long, new flows are left to the host [default: 5m where kube-proxy was seen, else never]
    #[arg(long, env = "NODEPORT_STALE_AFTER", value_name = "DURATION|never")]
    pub stale_after: Option<StaleAfter>,

    /// The least severe messages to log; `debug` includes the BPF programs' diagnostics
    #[arg(
        long,
        env = "NODEPORT_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info"
    )]
    pub log_level: tracing::Level,

    /// How to write the log
    #[arg(long, env = "NODEPORT_LOG_FORMAT", default_value = "text")]
    pub log_format: LogFormat,

    #[command(flatten)]
    pub timeouts: TimeoutOptions,
}

fn valid_selector(text: &str) -> anyhow::Result<String> {
    text.parse::<LabelSelector>().map(|_| text.to_owned())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Masquerade {
    /// Only where the reply would not come back otherwise
    Remote,
    /// All, as kube-proxy does
    Always,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Switch {
    On,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum MetricsPorts {
    All,
    /// Only those that have carried a packet on this node
    Used,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// The defaults are netfilter's, as kube-proxy sets them.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Idle time after which a flow expires")]
pub struct TimeoutOptions {
    /// TCP or SCTP, during the handshake
    #[arg(long, env = "NODEPORT_OPENING_TIMEOUT", value_name = "DURATION", default_value = "2m", value_parser = humantime::parse_duration)]
    opening_timeout: Duration,
    /// TCP or SCTP, established
    #[arg(long, env = "NODEPORT_ESTABLISHED_TIMEOUT", value_name = "DURATION", default_value = "24h", value_parser = humantime::parse_duration)]
    established_timeout: Duration,
    /// TCP, closed by one end
    #[arg(long, env = "NODEPORT_HALF_CLOSED_TIMEOUT", value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
    half_closed_timeout: Duration,
    /// TCP or SCTP, closed by both ends or reset
    #[arg(long, env = "NODEPORT_CLOSED_TIMEOUT", value_name = "DURATION", default_value = "2m", value_parser = humantime::parse_duration)]
    closed_timeout: Duration,
    /// UDP, until it goes on after a reply and has lasted two seconds
    #[arg(long, env = "NODEPORT_UDP_TIMEOUT", value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    udp_timeout: Duration,
    /// UDP, from then on
    #[arg(long, env = "NODEPORT_UDP_STREAM_TIMEOUT", value_name = "DURATION", default_value = "2m", value_parser = humantime::parse_duration)]
    udp_stream_timeout: Duration,
}

impl Options {
    pub fn flow_entries(&self) -> u32 {
        self.max_flows * ENTRIES_PER_FLOW
    }

    pub fn all_reserved_ports(&self) -> PortSet {
        (self.reserved_ports.clone())
            .with(self.extra_reserved_ports.as_ref())
            .and(self.listen.port())
    }

    pub(crate) fn served(&self) -> Served {
        Served::new(&self.serve)
    }

    pub fn wants_diagnostics(&self) -> bool {
        self.log_level >= tracing::Level::DEBUG
    }
}

impl TimeoutOptions {
    pub fn in_ticks(&self) -> Timeouts {
        Timeouts {
            opening: ticks(self.opening_timeout),
            established: ticks(self.established_timeout),
            half_closed: ticks(self.half_closed_timeout),
            closed: ticks(self.closed_timeout),
            udp_unconfirmed: ticks(self.udp_timeout),
            udp_established: ticks(self.udp_stream_timeout),
        }
    }
}
