//! The ports that the agent leaves to the node.

use crate::ports::{DEFAULT_LISTEN_PORT, DEFAULT_RESERVED_PORTS, PortSet};

/// The `--reserved-ports` flag of the commands that judge ports.
#[derive(Clone, Debug, clap::Args)]
pub struct ReservedFlag {
    /// Ports that the agent never captures
    #[arg(long, value_name = "LIST", env = "NODEPORT_RESERVED_PORTS", default_value_t = agents_default())]
    pub reserved_ports: PortSet,
}

fn agents_default() -> PortSet {
    let mut ports: PortSet = DEFAULT_RESERVED_PORTS
        .parse()
        .expect("the default is a valid list");
    ports.insert(DEFAULT_LISTEN_PORT);
    ports
}
