//! Keeps the conntrack entry of an offloaded flow right, while conntrack sees only its samples.

use std::{
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use nodeport_common::*;

use crate::{
    dataplane::{clock, host_route::HostMaps, offloads::OffloadMaps, pins::Pins},
    host::conntrack::{Conntrack, Entry, Progress, TcpChange},
};

/// A flow is named by its client's tuple and its request entry in `offloads`, whose `checked` is the
/// time of the last sample.
pub(crate) struct Upkeep {
    host_maps: Arc<HostMaps>,
    conntrack: Option<Conntrack>,
    /// Conntrack's timeouts for TCP.
    pub(crate) established: Duration,
    unacknowledged: Duration,
}

impl Upkeep {
    pub(crate) fn new(host_maps: Arc<HostMaps>) -> Self {
        let mut upkeep = Self {
            host_maps,
            conntrack: None,
            established: Duration::ZERO,
            unacknowledged: Duration::ZERO,
        };
        upkeep.read_timeouts();
        upkeep
    }

    /// A host without them has no entries either.
    pub(crate) fn read_timeouts(&mut self) {
        [self.established, self.unacknowledged] = ["established", "unacknowledged"].map(|state| {
            let text = fs::read_to_string(format!(
                "/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_{state}"
            ));
            Duration::from_secs(text.unwrap_or_default().trim().parse().unwrap_or(0))
        });
    }

    fn conntrack(&mut self) -> Result<&mut Conntrack> {
        let conntrack = self.conntrack.take().map_or_else(Conntrack::open, Ok)?;
        Ok(self.conntrack.insert(conntrack))
    }

    fn entry(&mut self, key: &Tuple, request: &Flow) -> Result<Option<Entry>> {
        let entry = self.conntrack()?.find(key)?;
        Ok(entry.filter(|entry| entry.reply == request.to.reversed()))
    }

    /// Readies the entry of a flow to this backend for an offload, if it can have one.
    pub(crate) fn begin(&mut self, key: &Tuple, backend: &Endpoint) -> Result<Option<Entry>> {
        let entry = self.conntrack()?.find(key)?.filter(|entry| {
            may_be_offloaded(entry)
                && (entry.reply.source, entry.reply.source_port) == (backend.address, backend.port)
        });
        if let Some(entry) = entry.as_ref().filter(|_| key.protocol == Protocol::TCP) {
            self.conntrack()?.change(entry, TcpChange::BeLiberal)?;
        }
        Ok(entry)
    }

    /// Tells whether the offload may go on.
    pub(crate) fn keep_up(&mut self, key: &Tuple, request: &Flow) -> Result<bool> {
        let Some(entry) = self.entry(key, request)? else {
            return Ok(false);
        };
        self.settle(&entry, request)?;
        Ok(may_be_offloaded(&entry)
            && request.sent == unanswered_mark(&entry)
            && !self.was_reset(key)?)
    }

    /// For a flow that conntrack may see whole again.
    pub(crate) fn end(&mut self, key: &Tuple, request: &Flow) -> Result<()> {
        match key.protocol {
            Protocol::TCP => {
                (self.entry(key, request)?).map_or(Ok(()), |entry| self.settle(&entry, request))
            }
            _ => Ok(()),
        }
    }

    /// The programs have seen a reset that conntrack has not, or would not believe.
    pub(crate) fn close(&mut self, key: &Tuple, request: &Flow) -> Result<()> {
        if let Some(entry) = self.entry(key, request)? {
            self.conntrack()?.change(&entry, TcpChange::Close)?;
        }
        Ok(())
    }

    /// After a reset that may not be genuine, conntrack gives a connection minutes to speak again.
    pub(crate) fn doubt(&mut self, key: &Tuple) -> Result<()> {
        if self.was_reset(key)?
            && let Some(entry) = self.conntrack()?.find(key)?
            && entry.is_on_host_route
        {
            self.read_timeouts();
            let timeout = Some(self.unacknowledged).filter(|&timeout| timeout < entry.time_left);
            self.conntrack()?
                .change(&entry, TcpChange::Settle(timeout))?;
        }
        Ok(())
    }

    /// Conntrack never sees a sample's acknowledgement, and so would give the connection minutes and not
    /// days once it is idle. After a reset, that is right.
    fn settle(&mut self, entry: &Entry, request: &Flow) -> Result<()> {
        if entry.original.protocol != Protocol::TCP || entry.progress == Progress::Closed {
            return Ok(());
        }
        let left = self
            .established
            .saturating_sub(clock::elapsed(request.checked));
        let is_cut_short = entry.progress == Progress::Established
            && entry.time_left <= self.unacknowledged
            && left > self.unacknowledged
            && !self.was_reset(&entry.original)?;
        let timeout = is_cut_short.then_some(left);
        Ok(self
            .conntrack()?
            .change(entry, TcpChange::Settle(timeout))?)
    }

    fn was_reset(&self, key: &Tuple) -> Result<bool> {
        Ok((self.host_maps.host_flows.get(key)?).is_some_and(|record| record.is_closed()))
    }
}

fn may_be_offloaded(entry: &Entry) -> bool {
    let is_open =
        entry.original.protocol == Protocol::UDP || entry.progress == Progress::Established;
    entry.is_on_host_route && !entry.needs_every_packet && is_open
}

/// How an offload's entries say that the flow has had no answer.
pub(crate) fn unanswered_mark(entry: &Entry) -> Sent {
    match entry.progress {
        Progress::Opening => Sent::Data,
        _ => Sent::Nothing,
    }
}

/// For when no agent may follow. It stops at the deadline.
pub(crate) fn end_all(pins: &Pins, deadline: Option<Instant>) -> Result<()> {
    let Some(maps) = OffloadMaps::open_if_present(pins)? else {
        return Ok(());
    };
    let mut upkeep = Upkeep::new(Arc::new(HostMaps::open(pins)?));
    maps.offloads
        .try_for_each(|key, half| match (half.direction, half.state) {
            _ if deadline.is_some_and(|deadline| deadline < Instant::now()) => Ok(()),
            (Direction::Request, State::Established) => upkeep.end(&key, &half),
            (Direction::Request, State::Reset) => upkeep.close(&key, &half),
            _ => Ok(()),
        })
}
