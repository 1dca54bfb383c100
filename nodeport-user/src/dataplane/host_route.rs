//! The maps that came with the host route. Pins of the first release lack them until an agent of a
//! later one has started.

use anyhow::Result;
use nodeport_common::*;

use super::{clock, maps::maps, pins::Pins, table::Table};

maps! {
    pub(crate) HostMaps;
    host_route: u32 => u32,
    host_flows: Tuple => HostFlow,
    host_use: u32 => u32,
    address_ids: Address => u32,
    port_ids: u32 => u32,
    yielded_ports: u32 => u64,
    address_devices: Address => u32,
    nat_use: u32 => u32,
    nat_epochs: u32 => NatEpochs,
}

impl HostMaps {
    /// Whether a connection from outside has waited in vain, and none has been answered since it began.
    pub(crate) fn gets_no_answers(&self, timeouts: &Timeouts) -> Result<bool> {
        const PATIENCE: Ticks = Ticks::from_secs(1);
        let (now, mut longest_wait, mut since_answer) = (clock::now(), Ticks(0), Ticks(u32::MAX));
        self.host_flows.for_each(|key, record| {
            let is_telling =
                key.protocol == Protocol::TCP && !record.internal && !record.is_refused();
            match now.since(record.created) {
                _ if !is_telling || record.is_expired(&key, timeouts, now) => {}
                age if record.reply_arrival == NO_DEVICE => longest_wait = longest_wait.max(age),
                age => since_answer = since_answer.min(age),
            }
        })?;
        Ok(PATIENCE < longest_wait && longest_wait < since_answer)
    }

    pub(crate) fn has_table(&self) -> Result<bool> {
        Ok(self.host_route.value()? != 0)
    }
}
