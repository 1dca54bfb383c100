//! Turns the programs' trace events on, for as long as it keeps renewing their lease, and reads them.

use std::{
    collections::HashMap,
    fmt,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, RingBuf};
use nix::net::if_::if_indextoname;
use nodeport_common::*;
use serde::Serialize;
use zerocopy::TryFromBytes;

use super::{
    clock,
    maps::{Maps, TRACE_RING},
    pins::Pins,
    route::route_name,
};

/// A quarter of the lease.
pub const RENEWAL_PERIOD: Duration = Duration::from_millis(500);

pub struct Tracer<'a> {
    maps: &'a Maps,
    ring: RingBuf<MapData>,
    node_port: u16,
    only_drops: bool,
    /// By the monotonic clock. Older events were left behind by an earlier tracer.
    started: Duration,
    started_at: SystemTime,
    device_names: HashMap<u32, String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TracedPacket {
    time: String,
    device: String,
    hook: &'static str,
    protocol: &'static str,
    source: SocketAddr,
    destination: SocketAddr,
    /// What it means for its flow, or what kind of odd packet it is.
    kind: &'static str,
    length: u32,
    verdict: &'static str,
    reason: Option<&'static str>,
    translation: Option<Translation>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Translation {
    source: SocketAddr,
    destination: SocketAddr,
    route: &'static str,
    direction: &'static str,
    next_device: Option<String>,
}

impl<'a> Tracer<'a> {
    pub fn start(pins: &Pins, maps: &'a Maps, node_port: Option<u16>) -> Result<Self> {
        let open = || {
            RingBuf::try_from(Map::from_map_data(MapData::from_pin(
                pins.path(TRACE_RING),
            )?)?)
        };
        let mut tracer = Self {
            maps,
            ring: open().context("cannot open the trace buffer")?,
            node_port: node_port.unwrap_or(0),
            only_drops: false,
            started: clock::monotonic(),
            started_at: SystemTime::now(),
            device_names: HashMap::new(),
        };
        // A full buffer would lose our first events.
        tracer.set_enabled(false)?;
        while tracer.ring.next().is_some() {}
        tracer.set_enabled(true)?;
        Ok(tracer)
    }

    /// Leaves out all but the packets that are dropped or refused.
    pub(crate) fn keep_only_drops(&mut self) -> Result<()> {
        self.only_drops = true;
        self.set_enabled(true)
    }

    fn set_enabled(&self, enabled: bool) -> Result<()> {
        self.maps.tracing.set_value(&Tracing {
            renewed: clock::now(),
            node_port: self.node_port,
            enabled,
            only_exceptions: self.only_drops,
        })
    }

    /// Renews the lease, and returns up to `limit` of the events that are waiting.
    pub fn read(&mut self, limit: usize) -> Result<Vec<TracedPacket>> {
        self.set_enabled(true)?;
        let records = std::iter::from_fn(|| {
            self.ring
                .next()
                .map(|record| TraceEvent::try_read_from_bytes(&record).ok())
        });
        let events: Vec<_> = records.take(limit).flatten().collect();
        Ok(events
            .iter()
            .filter_map(|event| self.describe(event))
            .collect())
    }

    fn device_name(&mut self, index: u32) -> String {
        let look_up = || {
            if_indextoname(index).map_or(format!("#{index}"), |name| {
                name.to_string_lossy().into_owned()
            })
        };
        self.device_names
            .entry(index)
            .or_insert_with(look_up)
            .clone()
    }

    fn describe(&mut self, event: &TraceEvent) -> Option<TracedPacket> {
        let is_drop = event.verdict == Verdict::Dropped || event.reason.effect() == Effect::Refused;
        (is_drop || !self.only_drops).then_some(())?;
        let time = self.started_at
            + Duration::from_nanos(event.monotonic_nanos).checked_sub(self.started)?;
        let is_redirected = event.verdict == Verdict::Redirected;
        let translation =
            (is_redirected || event.verdict == Verdict::Translated).then(|| Translation {
                source: event.to.source_socket(),
                destination: event.to.destination_socket(),
                route: route_name(event.route),
                direction: match event.direction {
                    Direction::Request => "request",
                    Direction::Reply => "reply",
                },
                next_device: is_redirected.then(|| self.device_name(event.next_ifindex)),
            });
        Some(TracedPacket {
            time: humantime::format_rfc3339_micros(time).to_string(),
            device: self.device_name(event.ifindex),
            hook: match event.tuple.side {
                _ if event.by_xdp => "xdp",
                Side::Ingress => "ingress",
                Side::Egress => "egress",
            },
            protocol: event.tuple.protocol.name(),
            source: event.tuple.source_socket(),
            destination: event.tuple.destination_socket(),
            kind: kind_name(event),
            length: event.length,
            verdict: match event.verdict {
                Verdict::Passed => "passed",
                Verdict::Dropped => "dropped",
                Verdict::Translated if event.reason.effect() == Effect::Refused => "refused",
                Verdict::Translated => "translated",
                Verdict::Redirected => "redirected",
            },
            reason: (event.reason != Reason::None).then(|| event.reason.name()),
            translation: translation.filter(|_| event.reason.effect() != Effect::Refused),
        })
    }
}

fn kind_name(event: &TraceEvent) -> &'static str {
    match (event.kind, event.signal) {
        (PacketKind::FirstFragment, _) => "first-fragment",
        (PacketKind::LaterFragment, _) => "fragment",
        (PacketKind::IcmpError, _) => "icmp-error",
        (PacketKind::Whole, Signal::Data) => "data",
        (PacketKind::Whole, Signal::Open) => "open",
        (PacketKind::Whole, Signal::Answer) => "answer",
        (PacketKind::Whole, Signal::Finish) => "finish",
        (PacketKind::Whole, Signal::Reset) => "reset",
    }
}

impl AsFd for Tracer<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

impl Drop for Tracer<'_> {
    fn drop(&mut self) {
        // The lease runs out in any case.
        let _ = self.set_enabled(false);
    }
}

impl fmt::Display for TracedPacket {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            device,
            hook,
            protocol,
            source,
            destination,
            kind,
            length,
            verdict,
            ..
        } = self;
        let (_, time) = self.time.split_once('T').unwrap_or_default();
        write!(
            out,
            "{time} {device} {hook} {protocol} {source} > {destination} {kind} {length}B: {verdict}"
        )?;
        if let Some(to) = &self.translation {
            if let Some(device) = &to.next_device {
                write!(out, " to {device}")?;
            }
            write!(
                out,
                " as {} > {} ({} {})",
                to.source, to.destination, to.route, to.direction
            )?;
        }
        self.reason
            .iter()
            .try_for_each(|reason| write!(out, " [{reason}]"))
    }
}
