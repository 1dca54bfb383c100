//! Which backend a sticky client had last.

use nodeport_common::*;

use super::frontend;
use crate::{
    maps::{AFFINITY, FRONTEND_AFFINITY},
    scratch::{Choice, Packet},
    shared::{Entries, Shared, Values},
};

#[inline(always)]
pub fn stick(packet: &Packet, choice: &Choice) {
    if choice.frontend.affinity_seconds != 0 {
        let affinity = Affinity {
            endpoint: choice.backend,
            renewed: packet.now,
        };
        let (of_node_port, of_slot) = keys(choice);
        match frontend::is_at_address(choice) {
            true => FRONTEND_AFFINITY.put(&of_slot, &affinity),
            false => AFFINITY.put(&of_node_port, &affinity),
        };
    }
}

#[inline(always)]
pub fn find(choice: &Choice) -> Option<Shared<Affinity>> {
    let (of_node_port, of_slot) = keys(choice);
    match frontend::is_at_address(choice) {
        true => FRONTEND_AFFINITY.find(&of_slot),
        false => AFFINITY.find(&of_node_port),
    }
}

#[inline(always)]
fn keys(choice: &Choice) -> (AffinityKey, SlotAffinityKey) {
    let (client, service, slot) = (
        choice.client,
        choice.dialled.service(),
        choice.frontend.slot,
    );
    (
        AffinityKey { client, service },
        SlotAffinityKey { client, slot },
    )
}
