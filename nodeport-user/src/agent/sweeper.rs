//! Removes idle flows, and gives the flow table its size. It has a thread to itself, since it reads
//! every flow.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use nodeport_common::{Flow, Tuple, interest::Bit};
use zerocopy::IntoBytes;

use crate::{
    dataplane::{clock, flow_table, flows, maps::Maps, pins::Pins, sys, usage::FlowEntries},
    services::interest::Bits,
};

const LONGEST_PERIOD: Duration = Duration::from_secs(10);
const LINK_HEADER: [u8; 14] = [0; 14];

pub struct Sweeper {
    pub pins: Pins,
    pub maps: Arc<Maps>,
    pub expire_program: Arc<OwnedFd>,
    pub flow_entries: u32,
}

#[derive(Default)]
pub struct Sweep {
    /// The interest bits that flows still depend on.
    pub needed_bits: Bits,
    pub entries: FlowEntries,
}

impl Sweeper {
    /// Runs until `report` says that nobody is listening.
    pub fn run(self, report: impl Fn(Sweep) -> bool) {
        let (mut has_its_size, mut last_obstacle, mut is_failing) = (false, None, false);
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
            match self.sweep().map(&report) {
                Ok(true) => is_failing = false,
                Ok(false) => return,
                Err(_) if is_failing => {}
                Err(error) => {
                    tracing::warn!("cannot expire flows, and will retry: {error:#}");
                    is_failing = true;
                }
            }
            std::thread::sleep(self.period());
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
            settings
                .timeouts
                .udp_established
                .min(settings.timeouts.established)
        });
        shortest.map_or(LONGEST_PERIOD, |ticks| {
            clock::duration(ticks).clamp(Duration::from_secs(1), LONGEST_PERIOD)
        })
    }

    fn sweep(&self) -> Result<Sweep> {
        let (timeouts, now) = (self.maps.settings.value()?.timeouts, clock::now());
        let mut sweep = Sweep::default();
        let mut idle = Vec::new();
        let mut visit = |count: &mut usize, key: Tuple, flow: Flow| {
            *count += 1;
            let request = flows::request_tuples(key, &flow);
            sweep
                .needed_bits
                .insert(Bit::of_node_port(request.0.destination_port));
            for bit in Bit::of_backend(&request.1.destination, request.1.destination_port) {
                sweep.needed_bits.insert(bit);
            }
            // The other direction may be busy; the program looks at both.
            if !now.is_within(flow.timeout(&timeouts), flow.checked) {
                idle.push(key);
            }
        };
        self.maps
            .pending
            .for_each(|key, flow| visit(&mut sweep.entries.pending, key, flow))?;
        for table in flow_table::open_all(&self.pins)? {
            table.for_each(|key, flow| visit(&mut sweep.entries.established, key, flow))?;
        }
        for key in idle {
            let frame = [&LINK_HEADER, key.as_bytes()].concat();
            sys::run_program(self.expire_program.as_fd(), &frame)
                .context("cannot run the expiry program")?;
        }
        Ok(sweep)
    }
}
