//! The maps that say what becomes of new flows. The first release has none of them.

use std::net::{Ipv6Addr, SocketAddr};

use anyhow::Result;
use nodeport_common::*;

use super::{maps::maps, pins::Pins, table::Table};

maps! {
    pub(crate) OutcomeMaps;
    port_outcomes: u32 => PortOutcomes,
    outcomes: BackendId => BackendOutcomes,
    suspects: BackendId => Suspect,
    retries: Tuple => Retry,
    rejections: RejectionKey => Rejection,
}

impl OutcomeMaps {
    pub(crate) fn forget(&self, backend: &BackendId) -> Result<()> {
        self.suspects.remove(backend)?;
        self.outcomes.remove(backend)
    }

    /// So that the slot's next owner is not blamed for them.
    pub(crate) fn forget_rejections(&self, slot: u32) -> Result<()> {
        Reason::ALL.iter().try_for_each(|&reason| {
            self.rejections.remove(&RejectionKey {
                slot,
                reason,
                reserved: [0; 3],
            })
        })
    }

    /// For a slot that gets a new owner.
    pub(crate) fn reset(&self, slot: u32) -> Result<()> {
        let unused = PortOutcomes {
            flows: Tally::default(),
            last_opened: Tick(0),
            last_answered: Tick(0),
            has_failed: false,
            reserved: [0; 7],
        };
        self.port_outcomes.insert(&slot, &unused)
    }
}

pub(crate) fn socket_of(backend: &BackendId) -> SocketAddr {
    SocketAddr::new(Ipv6Addr::from(backend.address).to_canonical(), backend.port)
}

pub(crate) fn id_of(slot: u32, dialled_port: u16, backend: SocketAddr) -> BackendId {
    BackendId {
        slot,
        address: Address::from(backend.ip()).octets(),
        port: backend.port(),
        dialled_port,
    }
}
