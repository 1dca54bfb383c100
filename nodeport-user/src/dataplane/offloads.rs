//! The maps of offloaded flows, of tunnels and of the packets' lanes. The first release has none of them.

use anyhow::Result;
use nodeport_common::*;
use serde::Serialize;

use super::{maps::maps, pins::Pins, table::Table};

/// The ring buffer of flows that the programs want the agent to look at.
pub(crate) const REQUEST_RING: &str = "offload_requests";
/// Only the programs read it.
pub(crate) const TUNNEL_PATHS: &str = "tunnel_paths";

maps! {
    pub(crate) OffloadMaps;
    offloads: Tuple => Flow,
    offload_filter: u32 => u64,
    device_rights: u32 => DeviceRights,
    tunnels: u32 => Tunnel,
    lanes: u32 => u64,
}

#[derive(Debug, Serialize)]
pub(crate) struct LaneCount {
    pub(crate) path: &'static str,
    /// It skips the host's stack.
    pub(crate) fast: bool,
    pub(crate) packets: u64,
    pub(crate) meaning: &'static str,
}

const LANES: [(Lane, &str, &str); 6] = [
    (Lane::Xdp, "xdp", "redirected by XDP"),
    (Lane::Tc, "tc", "redirected by TC"),
    (
        Lane::Young,
        "young",
        "on the host route, of flows too new, short or slow to be offloaded",
    ),
    (
        Lane::Barred,
        "barred",
        "on the host route, of flows that the host, a helper or a close keeps from being offloaded",
    ),
    (
        Lane::Sampled,
        "sampled",
        "of offloaded flows: their samples, and all that follow one which did not come out on a device that allows offload",
    ),
    (
        Lane::Detour,
        "detour",
        "of other flows, where a redirect cannot carry the packet",
    ),
];

impl OffloadMaps {
    /// Whether the last sample of either direction came out.
    pub(crate) fn is_offloaded(&self, request: &Tuple) -> Result<bool> {
        let Some(entry) = self.offloads.get(request)? else {
            return Ok(false);
        };
        let halves = [Some(entry), self.offloads.get(&entry.to.reversed())?];
        let is_live = |half: &Flow| half.state == State::Established && half.generation != 0;
        Ok(halves.iter().flatten().any(is_live))
    }

    pub(crate) fn lane_counts(&self) -> Result<Vec<LaneCount>> {
        let count = |(lane, path, meaning)| {
            Ok(LaneCount {
                path,
                fast: matches!(lane, Lane::Xdp | Lane::Tc),
                packets: self.lanes.get_all(&(lane as u32))?.iter().sum(),
                meaning,
            })
        };
        LANES.into_iter().map(count).collect()
    }
}
