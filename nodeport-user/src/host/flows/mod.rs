//! Reads the tracked flows back from the maps, each as one record.

mod host_flows;
mod kinds;

use std::net::SocketAddr;

use anyhow::Result;
use nodeport_common::*;
use serde::Serialize;

use self::kinds::{FOREIGN, Kinds};
use crate::config::ports::Dialled;
use crate::dataplane::{
    clock,
    flow_table::AllFlows,
    frontends::{self, kind_name},
    host_route::HostMaps,
    maps::Maps,
    offloads::OffloadMaps,
    pins::Pins,
    route::route_name,
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TrackedFlow {
    /// Zero for a flow to a Service's address, and for somebody else's, whose source port had to change.
    pub node_port: u16,
    pub protocol: &'static str,
    pub family: &'static str,
    pub client: SocketAddr,
    /// What the client dialled.
    pub node_address: SocketAddr,
    /// `None` for a flow that this node refused.
    pub backend: Option<SocketAddr>,
    /// What the backend sees as its client, where that differs.
    pub translated_source: Option<SocketAddr>,
    pub route: &'static str,
    pub state: FlowState,
    pub age_seconds: u64,
    /// Up to two seconds too long, since most packets leave no time behind.
    pub idle_seconds: u64,
    /// It is on the host route, and the programs forward it between samples.
    pub offloaded: bool,
    /// The kind of way in.
    pub(crate) frontend: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(into = "&str")]
pub enum FlowState {
    Opening,
    Answered,
    Established,
    HalfClosed,
    Closed,
    /// By this node, or by the backend in place of a first answer.
    Refused,
    /// A connection whose first packet has had no answer in time.
    Unanswered,
}

impl TrackedFlow {
    /// As `list` labels the port.
    pub(crate) fn port_label(&self) -> String {
        let is_at_address = self.node_port == 0 && self.frontend != FOREIGN;
        let dialled = Dialled::of(self.node_port, is_at_address.then_some(self.node_address));
        frontends::label(dialled, self.protocol, self.family)
    }
}

impl FlowState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Opening => "opening",
            Self::Answered => "answered",
            Self::Established => "established",
            Self::HalfClosed => "half-closed",
            Self::Closed => "closed",
            Self::Refused => "refused",
            Self::Unanswered => "unanswered",
        }
    }

    /// Whether it may still carry data.
    pub fn is_open(self) -> bool {
        !matches!(self, Self::Closed | Self::Refused | Self::Unanswered)
    }

    /// Of a flow that has had nothing back. UDP need not be answered.
    fn of_silence(protocol: Protocol, opened: Tick) -> Self {
        match protocol == Protocol::UDP || clock::now().is_within(ANSWER_PATIENCE, opened) {
            true => Self::Opening,
            false => Self::Unanswered,
        }
    }
}

impl From<FlowState> for &str {
    fn from(state: FlowState) -> Self {
        state.name()
    }
}

/// The flows to one node port or to all, in order of port and client. Expired ones are left out.
pub fn tracked(pins: &Pins, maps: &Maps, node_port: Option<u16>) -> Result<Vec<TrackedFlow>> {
    let mut flows = Vec::new();
    for_each(pins, maps, node_port, &mut |flow| {
        flows.extend(
            node_port
                .is_none_or(|port| port == flow.node_port)
                .then_some(flow),
        );
        Ok(())
    })?;
    sort(&mut flows);
    Ok(flows)
}

/// A flow that moved between tables while they were read was met twice.
pub(crate) fn sort(flows: &mut Vec<TrackedFlow>) {
    flows.sort_unstable();
    flows.dedup_by_key(|flow| (flow.protocol, flow.client, flow.node_address, flow.backend));
}

/// The flows to one port number, at whichever address, or to all: in no order, and without holding them.
pub(crate) fn for_each(
    pins: &Pins,
    maps: &Maps,
    node_port: Option<u16>,
    visit: &mut dyn FnMut(TrackedFlow) -> Result<()>,
) -> Result<()> {
    let mut kinds = Kinds::new(maps);
    let visit = &mut |flow| visit(kinds.label(flow)?);
    let (tables, timeouts) = (AllFlows::open(pins)?, maps.settings.value()?.timeouts);
    tables.try_for_each(|key, entry| {
        let (from, to) = request_tuples(key, &entry);
        let port = match entry.route {
            Route::Direct | Route::Loopback | Route::Stack => from.destination_port.number(),
            Route::Masquerade if from.source == to.source => 0,
            // These are parts of other flows.
            Route::Masquerade | Route::Detour | Route::Foreign => return Ok(()),
        };
        if node_port.is_some_and(|wanted| wanted != port) {
            return Ok(());
        }
        // A half that was evicted stands for both.
        let [request, reply] = match (entry.direction, tables.reverse_of(&key, &entry)?) {
            (Direction::Reply, Some(_)) => return Ok(()),
            (_, reverse) => [entry, reverse.unwrap_or(entry)],
        };
        if request.is_expired(&reply, &timeouts, clock::now()) {
            return Ok(());
        }
        let masquerade = request.masquerade.then(|| tables.get(&to)).transpose()?;
        let source = masquerade.flatten().map_or(to, |masquerade| masquerade.to);
        let source = source.source_socket();
        visit(TrackedFlow {
            node_port: port,
            translated_source: (source != from.source_socket()).then_some(source),
            ..describe(&from, &to, [request, reply])
        })
    })?;
    match HostMaps::open_if_present(pins)? {
        Some(host_maps) => {
            let offloads = OffloadMaps::open_if_present(pins)?;
            host_flows::for_each(&host_maps, offloads.as_ref(), &timeouts, node_port, visit)
        }
        None => Ok(()),
    }
}

/// A flow's tuple before and after translation, in the direction of its requests.
pub fn request_tuples(key: Tuple, entry: &Flow) -> (Tuple, Tuple) {
    match entry.direction {
        Direction::Request => (key, entry.to),
        Direction::Reply => (entry.to.reversed(), key.reversed()),
    }
}

fn describe(from: &Tuple, to: &Tuple, [request, reply]: [Flow; 2]) -> TrackedFlow {
    let seconds_since = |tick| clock::elapsed(tick).as_secs();
    let backend = Some(to.destination_socket()).filter(|backend| backend.port() != 0);
    let has = |state| request.state == state || reply.state == state;
    TrackedFlow {
        node_port: from.destination_port.number(),
        protocol: from.protocol.name(),
        family: from.family.name(),
        client: from.source_socket(),
        node_address: from.destination_socket(),
        backend,
        translated_source: None,
        route: route_name(request.route),
        state: match () {
            () if backend.is_none() || reply.was_refused => FlowState::Refused,
            () if request.closed || reply.closed => FlowState::Closed,
            () if has(State::Finished) => FlowState::HalfClosed,
            () if has(State::Established) => FlowState::Established,
            () if has(State::Answered) => FlowState::Answered,
            () => FlowState::of_silence(from.protocol, request.created),
        },
        age_seconds: seconds_since(request.created),
        idle_seconds: seconds_since(request.checked).min(seconds_since(reply.checked)),
        offloaded: false,
        frontend: kind_name(None),
    }
}
