//! Takes one packet of a direct flow across the stack, which can do what a redirect cannot: split
//! it, act on its options, or answer it with an ICMP error.
//!
//! The stack sees it between the client's address and the backend's, with the translated source
//! port, which no other direct flow has. Two short-lived entries finish the translation at egress:
//! one for the packet, and one for whatever comes back the other way.

use nodeport_common::*;

use crate::{
    foreign, fragment,
    maps::{Entries, PENDING},
    shortcut,
    tables::{self, Table},
    work::{Decision, Work},
};

const LIFETIME: Ticks = Ticks::from_secs(5);

/// Whether the entry in `work.flow` still applies. If not, it is removed.
#[inline(always)]
pub fn is_live(work: Work) -> bool {
    let is_live = work.now.is_within(LIFETIME, work.flow.created);
    if !is_live {
        PENDING.delete(&work.packet.tuple);
    }
    is_live
}

/// Changes `work.flow.to` to the tuple that the stack is to see.
#[inline(never)]
pub fn begin(mut work: Work) -> Decision {
    let scratch = &mut *work;
    let (arrived, crossing) = (&scratch.packet.tuple, &mut scratch.twin_key);
    *crossing = scratch.flow.to;
    crossing.side = Side::Egress;
    crossing.source = arrived.source;
    if matches!(scratch.flow.direction, Direction::Reply) {
        crossing.source_port = arrived.source_port;
        crossing.destination_port = arrived.destination_port;
    }

    if foreign::is_active(work.now, &work.twin_key, LIFETIME) || !add_entry(work, false) {
        return work.drop(Reason::DetourClash);
    }
    work.flow.to = work.twin_key;
    work.twin_key = work.twin_key.reversed();
    if !add_entry(work, true) {
        return work.drop(Reason::DetourClash);
    }
    if matches!(work.packet.kind, PacketKind::FirstFragment) {
        fragment::remember(work, true);
    }
    work.reason = Reason::Detour;
    Decision::Forward
}

#[inline(always)]
fn add_entry(mut work: Work, is_for_answers: bool) -> bool {
    tables::load_twin(work);
    if work.twin_table != Table::None
        && !matches!(work.twin.route, Route::Detour)
        && !work.twin.closed
    {
        return false;
    }
    shortcut::forget(&work.twin_key);
    work.twin = work.flow;
    if is_for_answers {
        work.twin.to = work.packet.tuple.reversed();
    }
    work.twin.route = Route::Detour;
    work.twin.state = State::Opening;
    work.twin.slot = NO_SLOT;
    work.twin.created = work.now;
    PENDING.put(&work.twin_key, &work.twin)
}
