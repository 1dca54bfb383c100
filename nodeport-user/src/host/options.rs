//! The flags that say how the host's network is used.

use std::str::FromStr;

use anyhow::{Context, Error, Result};
use ipnet::IpNet;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    /// Native XDP on the uplinks where attaching disturbs nothing, and TC everywhere
    #[default]
    Auto,
    /// Native XDP on every uplink, and TC everywhere
    Xdp,
    /// TC only
    Tc,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Forward {
    /// Redirect flows to other nodes past the host's stack, although its rules would act on them
    Direct,
    /// Send every flow through the host's routing and netfilter
    Stack,
    /// Direct where no rule of the host would act on the flow, and otherwise through the stack
    #[default]
    Auto,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AddressChoice {
    Primary,
    Within(IpNet),
}

impl FromStr for AddressChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim() {
            "primary" => Ok(Self::Primary),
            cidr => cidr
                .parse()
                .map(Self::Within)
                .ok()
                .context("expected `primary`, or a CIDR such as 192.0.2.0/24"),
        }
    }
}

impl NetworkOptions {
    /// The flags that differ from their defaults, as a command line has them.
    pub(crate) fn changed_flags(&self) -> Vec<String> {
        let Self {
            mode,
            uplinks,
            pod_cidrs,
            pod_interfaces,
            nodeport_addresses,
            forward,
        } = self;
        let choices = nodeport_addresses.iter().map(|choice| match choice {
            AddressChoice::Primary => "primary".to_owned(),
            AddressChoice::Within(range) => range.to_string(),
        });
        let flags = [
            (
                "mode",
                Vec::from_iter(
                    (*mode != Mode::default()).then(|| format!("{mode:?}").to_lowercase()),
                ),
            ),
            (
                "forward",
                Vec::from_iter(
                    (*forward != Forward::default()).then(|| format!("{forward:?}").to_lowercase()),
                ),
            ),
            ("uplinks", uplinks.clone()),
            (
                "pod-cidrs",
                pod_cidrs.iter().map(IpNet::to_string).collect(),
            ),
            ("pod-interfaces", pod_interfaces.clone()),
            ("nodeport-addresses", choices.collect()),
        ];
        let changed = flags.into_iter().filter(|(_, values)| !values.is_empty());
        changed
            .map(|(name, values)| format!("--{name}={}", values.join(",")))
            .collect()
    }

    /// Whether XDP stays where an earlier agent attached it: detaching disturbs a NIC as much.
    pub(crate) fn keeps_xdp(&self) -> bool {
        self.mode == Mode::Auto && self.uplinks.is_empty()
    }
}

#[derive(Clone, Debug, Default, clap::Args)]
pub struct NetworkOptions {
    /// Which hooks forward
    #[arg(long, env = "NODEPORT_MODE", default_value = "auto")]
    pub mode: Mode,

    /// The devices where XDP may go [default: those with a default route or one of the Node's addresses]
    #[arg(
        long,
        env = "NODEPORT_UPLINKS",
        value_name = "NAME,..",
        value_delimiter = ','
    )]
    pub uplinks: Vec<String>,

    /// Clients in these ranges are pods of this node [default: the Node's podCIDRs, and whoever is behind a container's device]
    #[arg(
        long,
        env = "NODEPORT_POD_CIDRS",
        value_name = "CIDR,..",
        value_delimiter = ','
    )]
    pub pod_cidrs: Vec<IpNet>,

    /// Clients behind devices whose names start like this are pods of this node
    #[arg(
        long,
        env = "NODEPORT_POD_INTERFACES",
        value_name = "PREFIX,..",
        value_delimiter = ','
    )]
    pub pod_interfaces: Vec<String>,

    /// The addresses that serve node ports [default: every non-loopback address]
    #[arg(
        long,
        env = "NODEPORT_NODEPORT_ADDRESSES",
        value_name = "CIDR,..|primary",
        value_delimiter = ','
    )]
    pub nodeport_addresses: Vec<AddressChoice>,

    /// How flows to other nodes are forwarded
    #[arg(long, env = "NODEPORT_FORWARD", default_value = "auto")]
    pub forward: Forward,
}
