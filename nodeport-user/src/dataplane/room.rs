//! The maps by which flows share the table and the source ports. The first release has none of them.

use anyhow::Result;
use nodeport_common::*;

use super::{maps::maps, pins::Pins, table::Table};

maps! {
    pub(crate) RoomMaps;
    flow_counts: u32 => i64,
    flow_accounts: u32 => FlowAccount,
    flow_limit: u32 => u32,
    foreign_use: u32 => Tick,
    foreign_ports: Tuple => ForeignFlow,
}
