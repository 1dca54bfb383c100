//! Removes idle flows, and gives the flow table its size. It has a thread to itself, since it reads
//! every flow.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use nodeport_common::{Address, Flow, Ticks, Tuple, WirePort, interest::Bit};
use tokio::sync::watch;
use zerocopy::IntoBytes;

use super::{
    accounts::{self, Census},
    nat_use::Cells,
};
use crate::{
    agent::{
        host_route::adoption::{self, Barriers},
        ports::interest::Bits,
        shared_state::SharedState,
    },
    dataplane::{
        clock,
        flow_table::{self, AllFlows},
        host_route::HostMaps,
        maps::Maps,
        pins::Pins,
        room::RoomMaps,
        sys,
        usage::FlowEntries,
    },
    host::{conntrack::Conntrack, flows, follower::HostReport},
};

const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
const LONGEST_PERIOD: Duration = Duration::from_secs(10);
/// With fewer entries, nobody waits for the room or the ports of idle ones.
const CROWD: usize = 8_192;
/// Times what a sweep took.
const REST: u32 = 3;
/// UDP flows would pile up, so the agent then exits.
const MOST_FAILURES: u32 = 5;
const LINK_HEADER: [u8; 14] = [0; 14];

pub(crate) struct Sweeper {
    pub pins: Pins,
    pub maps: Arc<Maps>,
    pub host_maps: Arc<HostMaps>,
    pub room: Arc<RoomMaps>,
    pub shared: Arc<SharedState>,
    /// There is one once this version's programs are in place.
    pub host_report: watch::Receiver<Option<HostReport>>,
    pub expire_program: Arc<OwnedFd>,
    pub flow_entries: u32,
}

#[derive(Default)]
pub(crate) struct Sweep {
    /// The interest bits that flows still depend on.
    pub needed_bits: Bits,
    pub entries: FlowEntries,
    /// Until another flow may have been idle for too long.
    next_due: Duration,
}

impl Sweep {
    fn need(&mut self, request: &Tuple, backend: &Address, target_port: WirePort) {
        for bit in Bit::of_backend(backend, target_port)
            .into_iter()
            .chain([Bit::of_node_port(request.destination_port)])
            .chain(Bit::of_frontend(
                &request.destination,
                request.destination_port,
            ))
        {
            self.needed_bits.insert(bit);
        }
    }
}

impl Sweeper {
    /// Runs until `report` fails.
    pub(crate) fn run(self, report: impl Fn(Sweep) -> Result<()>) -> Result<()> {
        let (mut has_its_size, mut last_obstacle, mut failures) = (false, None, 0);
        let (mut sweeps_in_place, mut conntrack) = (0_u32, None);
        loop {
            if !has_its_size {
                let obstacle = self.resize();
                if obstacle != last_obstacle {
                    match &obstacle {
                        Some(obstacle) => tracing::warn!("{obstacle}"),
                        None => tracing::info!("the flow table has the size of --max-flows"),
                    }
                }
                (has_its_size, last_obstacle) = (obstacle.is_none(), obstacle);
            }
            let is_in_place = self.host_report.borrow().is_some();
            sweeps_in_place = sweeps_in_place.saturating_add(is_in_place.into());
            let (mut period, started) = (self.period(), clock::cpu_time());
            match self.sweep(sweeps_in_place) {
                Ok((sweep, barred)) => {
                    failures = 0;
                    if sweep.entries.established >= CROWD.min(self.flow_entries as usize / 2) {
                        let rest = SHORTEST_PERIOD.max((clock::cpu_time() - started) * REST);
                        period = period.min(sweep.next_due.max(rest));
                    }
                    if is_in_place {
                        let adopted = self.adopt(&mut conntrack, &barred);
                        self.shared.note_outcome(
                            "adoption",
                            adopted.context("open direct flows go on skipping the host's rules"),
                        );
                        period = if barred.is_empty() {
                            period
                        } else {
                            SHORTEST_PERIOD
                        };
                    }
                    report(sweep)?;
                }
                Err(error) if failures == MOST_FAILURES => {
                    return Err(error.context("cannot expire flows"));
                }
                Err(error) => {
                    tracing::warn!("cannot expire flows, and will retry: {error:#}");
                    (failures, period) = (failures + 1, SHORTEST_PERIOD);
                }
            }
            std::thread::park_timeout(period);
        }
    }

    /// Returns what is in the way, if anything.
    fn resize(&self) -> Option<String> {
        match flow_table::resize(&self.pins, &self.maps, self.flow_entries) {
            Ok(true) => None,
            Ok(false) => Some(
                "--max-flows is too low for the live flows; the table shrinks once enough have ended"
                    .to_owned(),
            ),
            Err(error) => Some(format!(
                "cannot resize the flow table, and will retry: {error:#}"
            )),
        }
    }

    fn period(&self) -> Duration {
        let shortest = self.maps.settings.value().map(|settings| {
            let timeouts = settings.timeouts;
            (timeouts.udp_established.min(timeouts.udp_unconfirmed)).min(timeouts.established)
        });
        shortest.map_or(LONGEST_PERIOD, |ticks| {
            clock::duration(ticks).clamp(SHORTEST_PERIOD, LONGEST_PERIOD)
        })
    }

    /// Also returns the direct flows that may no longer be direct.
    fn sweep(&self, sweeps_in_place: u32) -> Result<(Sweep, Vec<Tuple>)> {
        let (timeouts, now) = (self.maps.settings.value()?.timeouts, clock::now());
        let (mut sweep, mut cells) = (Sweep::default(), Cells::new());
        let barriers = Barriers::read(&self.maps, &self.host_maps)?;
        let (mut idle, mut barred, mut entries) = (Vec::new(), Vec::new(), FlowEntries::default());
        let mut next_due = clock::ticks(LONGEST_PERIOD);
        let mut visit = |count: &mut usize, key: Tuple, flow: Flow| {
            *count += 1;
            let (request, translated) = flows::request_tuples(key, &flow);
            sweep.need(
                &request,
                &translated.destination,
                translated.destination_port,
            );
            cells.note(&request, &translated);
            // The other direction may be busy; the program looks at both.
            match flow
                .shortest_timeout(&timeouts)
                .0
                .saturating_sub(now.since(flow.checked).0)
            {
                0 => idle.push(key),
                left => next_due = next_due.min(Ticks(left)),
            }
            barred.extend(barriers.stop(&flow).then_some(key));
        };
        self.maps
            .pending
            .for_each(|key, flow| visit(&mut entries.pending, key, flow))?;
        let mut census = Census::begin(&self.room)?;
        for table in flow_table::open_all(&self.pins)? {
            table.for_each(|key, flow| {
                census.note(&flow);
                visit(&mut entries.established, key, flow);
            })?;
        }
        census.commit(&self.maps, &self.room)?;
        accounts::write_limit(&self.pins, &self.room)?;
        cells.commit(&self.host_maps, sweeps_in_place)?;
        idle.iter().try_for_each(|key| self.expire(key, false))?;

        // An expired record is left for a newer one to push out: removing it could take a reused tuple's.
        self.host_maps.host_flows.for_each(|key, record| {
            if !record.is_expired(&key, &timeouts, now) {
                sweep.need(&key, &record.backend.address, record.backend.port);
            }
        })?;
        (sweep.entries, sweep.next_due) = (entries, clock::duration(next_due));
        Ok((sweep, barred))
    }

    fn expire(&self, key: &Tuple, is_forced: bool) -> Result<()> {
        let frame = [&LINK_HEADER, key.as_bytes(), &[is_forced.into()]].concat();
        sys::run_program(self.expire_program.as_fd(), &frame)
            .map(drop)
            .context("cannot run the expiry program")
    }

    /// Goes on after a failure, and returns the last.
    fn adopt(&self, conntrack: &mut Option<Conntrack>, keys: &[Tuple]) -> Result<()> {
        let conntrack = match conntrack {
            _ if keys.is_empty() => return Ok(()),
            Some(conntrack) => conntrack,
            None => conntrack.insert(Conntrack::open()?),
        };
        let tables = AllFlows::open(&self.pins)?;
        let mut adopt_one = |key| {
            if let Some(request) = tables.get(key)?.filter(|request| !request.closed)
                && let Some(reply) = tables.reverse_of(key, &request)?
                && adoption::adopt(
                    conntrack,
                    &self.maps,
                    &self.host_maps,
                    &self.room,
                    key,
                    [&request, &reply],
                )?
            {
                self.expire(key, true)?;
            }
            Ok(())
        };
        keys.iter()
            .map(&mut adopt_one)
            .filter(Result::is_err)
            .last()
            .unwrap_or(Ok(()))
    }
}
