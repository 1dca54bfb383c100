//! Gives the programs conntrack's translation of the flows that they ask for, and takes it back.

use std::{
    collections::HashMap,
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nodeport_common::*;
use zerocopy::TryFromBytes;

use super::upkeep::{Upkeep, unanswered_mark};
use crate::dataplane::{
    clock,
    host_route::HostMaps,
    maps::Maps,
    offloads::{OffloadMaps, REQUEST_RING},
    pins::Pins,
};

const REVIEW_PERIOD: Duration = Duration::from_secs(10);
/// Times what the work took.
const REST: u32 = 3;
const BATCH: usize = 256;

pub(crate) struct Offloader {
    maps: Arc<Maps>,
    host_maps: Arc<HostMaps>,
    offload_maps: OffloadMaps,
    ring: RingBuf<MapData>,
    upkeep: Upkeep,
    /// In `offloads`, with those that the programs have removed since the last review.
    entries: usize,
    /// What `offload_filter` holds.
    filter: Vec<u64>,
    /// Each flow's request entry at the last review, with the time of either direction's last sample,
    /// or an earlier one if the next review must settle it again.
    reviewed: HashMap<Tuple, Flow>,
}

impl Offloader {
    pub(crate) fn new(pins: &Pins, maps: Arc<Maps>, host_maps: Arc<HostMaps>) -> Result<Self> {
        let open = || {
            RingBuf::try_from(Map::from_map_data(MapData::from_pin(
                pins.path(REQUEST_RING),
            )?)?)
        };
        let offload_maps = OffloadMaps::open(pins)?;
        Ok(Self {
            maps,
            upkeep: Upkeep::new(host_maps.clone()),
            host_maps,
            ring: open().context("cannot open the buffer of offload requests")?,
            entries: offload_maps.offloads.count()?,
            filter: offload_maps.offload_filter.values()?,
            offload_maps,
            reviewed: HashMap::new(),
        })
    }

    /// `report` gets the outcome of each round.
    pub(crate) fn run(mut self, report: impl Fn(Result<()>)) -> Result<()> {
        let mut next_review = Instant::now();
        loop {
            let started = clock::cpu_time();
            let ring = &mut self.ring;
            let next = || ring.next().map(|key| Tuple::try_read_from_bytes(&key).ok());
            let keys: Vec<_> = std::iter::from_fn(next).take(BATCH).flatten().collect();
            let mut outcome =
                (!keys.is_empty()).then(|| keys.iter().try_for_each(|key| self.answer(key)));
            std::thread::sleep((clock::cpu_time() - started) * REST);
            if next_review <= Instant::now() {
                let started = clock::cpu_time();
                outcome = Some(self.review().and(outcome.unwrap_or(Ok(()))));
                next_review =
                    Instant::now() + REVIEW_PERIOD.max((clock::cpu_time() - started) * 3 * REST);
            }
            if let Some(outcome) = outcome {
                report(outcome.context("cannot offload flows, and will retry"));
            }
            let wait =
                PollTimeout::try_from(next_review.saturating_duration_since(Instant::now()))?;
            // A signal only ends the wait.
            let _ = poll(
                &mut [PollFd::new(self.ring.as_fd(), PollFlags::POLLIN)],
                wait,
            );
        }
    }

    fn capacity(&self) -> usize {
        self.offload_maps.offloads.capacity() as usize
    }

    fn answer(&mut self, key: &Tuple) -> Result<()> {
        match self.offload_maps.offloads.get(key)? {
            Some(request) if request.closed => self.close(key, &request),
            Some(_) if key.protocol == Protocol::TCP => self.upkeep.doubt(key),
            Some(_) => Ok(()),
            None => self.offload(key),
        }
    }

    /// The record is read first: if the tuple is reused meanwhile, the programs see that the entries are older.
    fn offload(&mut self, key: &Tuple) -> Result<()> {
        let Some(record) = self.host_maps.host_flows.get(key)? else {
            return Ok(());
        };
        // The message was of a reset, and a review has ended the offload since.
        if key.protocol == Protocol::TCP && record.is_closed() {
            return self.upkeep.doubt(key);
        }
        if self.entries + 2 > self.capacity() {
            return Ok(());
        }
        let entry = match self.maps.addresses.get(&record.backend.address)? {
            // The node itself is the backend.
            Some(_) => None,
            None => self.upkeep.begin(key, &record.backend)?,
        };
        let Some(entry) = entry else {
            // The programs then stop asking, until the next review.
            let declined = Flow {
                state: State::Opening,
                ..half(key.reversed(), Direction::Request, &record)
            };
            return self.insert(&[(*key, declined)]);
        };
        let half = |to, direction| Flow {
            sent: unanswered_mark(&entry),
            ..half(to, direction, &record)
        };
        let request = half(entry.reply.reversed(), Direction::Request);
        // So that a flow which ends before the next review is settled too.
        self.reviewed.insert(
            *key,
            Flow {
                checked: record.created,
                ..request
            },
        );
        self.insert(&[
            (entry.reply, half(key.reversed(), Direction::Reply)),
            (*key, request),
        ])
    }

    /// The filter comes last, since a sample needs both halves.
    fn insert(&mut self, halves: &[(Tuple, Flow)]) -> Result<()> {
        self.entries += halves.len();
        (halves.iter()).try_for_each(|(key, half)| self.offload_maps.offloads.insert(key, half))?;
        halves.iter().try_for_each(|(key, _)| {
            let bit = key.offload_bit();
            let word = &mut self.filter[bit.word() as usize];
            *word |= bit.mask();
            self.offload_maps.offload_filter.insert(&bit.word(), word)
        })
    }

    fn remove(&self, key: &Tuple, request: &Flow) -> Result<()> {
        self.offload_maps.offloads.remove(key)?;
        self.offload_maps.offloads.remove(&request.to.reversed())
    }

    fn close(&mut self, key: &Tuple, request: &Flow) -> Result<()> {
        self.upkeep.close(key, request)?;
        self.reviewed.remove(key);
        self.remove(key, request)
    }

    fn review(&mut self) -> Result<()> {
        let all: HashMap<_, _> = self.offload_maps.offloads.entries()?.into_iter().collect();
        let (mut earlier, mut filter) = (
            std::mem::take(&mut self.reviewed),
            vec![0; self.filter.len()],
        );
        self.entries = all.len();
        self.upkeep.read_timeouts();
        for (key, half) in &all {
            let (bit, other) = (key.offload_bit(), all.get(&half.to.reversed()));
            filter[bit.word() as usize] |= bit.mask();
            match (half.direction, other) {
                (Direction::Reply, Some(request)) if request.to == key.reversed() => {}
                (Direction::Reply, _) => self.offload_maps.offloads.remove(key)?,
                _ if half.closed => self.close(key, half)?,
                (_, Some(reply)) if half.state == State::Established => {
                    let is_reply_later = reply.checked.since(half.checked).0 > 0;
                    let request = Flow {
                        checked: if is_reply_later {
                            reply.checked
                        } else {
                            half.checked
                        },
                        ..*half
                    };
                    let last = earlier.remove(key).map(|last| last.checked);
                    self.review_flow(key, &request, last != Some(request.checked))?;
                }
                _ => self.remove(key, half)?,
            }
        }
        (earlier.iter()).try_for_each(|(key, request)| self.upkeep.end(key, request))?;
        for (index, word) in (0..).zip(&filter) {
            if self.filter[index as usize] != *word {
                self.offload_maps.offload_filter.insert(&index, word)?;
            }
        }
        self.filter = filter;
        Ok(())
    }

    fn review_flow(&mut self, key: &Tuple, request: &Flow, has_new_sample: bool) -> Result<()> {
        // While there is room an idle connection keeps its place, for a reset that may come.
        let longest_rest = match key.protocol == Protocol::TCP && self.entries < self.capacity() / 2
        {
            true => self.upkeep.established,
            false => REVIEW_PERIOD,
        };
        if clock::elapsed(request.checked) <= longest_rest
            && (!has_new_sample || self.upkeep.keep_up(key, request)?)
        {
            // Longer packets go on crossing the stack for a period after a sample, and leave no time behind.
            let is_over = !clock::now().is_within(Ticks(2 * RECHECK_PERIOD.0), request.checked);
            let checked = if is_over {
                request.checked
            } else {
                request.created
            };
            self.reviewed.insert(
                *key,
                Flow {
                    checked,
                    ..*request
                },
            );
            return Ok(());
        }
        // A reset may have come since the review read the entry.
        if (self.offload_maps.offloads.get(key)?).is_some_and(|latest| latest.closed) {
            return self.close(key, request);
        }
        self.remove(key, request)?;
        self.upkeep.end(key, request)
    }
}

/// It has no hop until a sample has come out.
fn half(to: Tuple, direction: Direction, record: &HostFlow) -> Flow {
    Flow {
        to,
        hop: Hop {
            ifindex: 0,
            link_addresses: [0; 3],
            mtu: 0,
            transmit: Transmit::Continue,
            needs_route: false,
        },
        checked: clock::now(),
        arrival: NO_DEVICE,
        revision: record.revision,
        slot: record.slot,
        route: Route::Direct,
        direction,
        state: State::Established,
        masquerade: false,
        generation: 0,
        acknowledged: 0,
        created: record.created,
        closed: false,
        internal: record.internal,
        sent: Sent::Nothing,
        was_refused: false,
    }
}
