//! Packets that have no flow of ours, but go to one of our backends or leave from a node port.
//!
//! The host, netfilter's masquerade and clients that dial a pod directly all choose ports without
//! asking us. Their flows are recorded so that ours keep clear, and one that arrives second gets
//! another source port.

use nodeport_common::*;

use crate::{
    claim,
    hook::Hook,
    hop, interest,
    maps::{ADDRESSES, Entries, FOREIGN, SETTINGS, Values},
    route,
    tables::{self, Table},
    work::{Decision, Work},
};

/// Whether somebody else's flow is waiting for replies with this tuple.
#[inline(always)]
pub fn is_expected(now: Tick, reply: &Tuple) -> bool {
    live_record(now, &at_ingress(reply)).is_some()
}

/// Whether somebody else's flow with this tuple, in either direction, has sent within `span`.
#[inline(never)]
pub fn is_active(now: Tick, tuple: &Tuple, span: Ticks) -> bool {
    let has_sent = |reply: &Tuple| {
        let record = FOREIGN.find(&at_ingress(reply));
        record.is_some_and(|record| now.is_within(span, record.seen))
    };
    has_sent(tuple) || has_sent(&tuple.reversed())
}

#[inline(always)]
fn at_ingress(tuple: &Tuple) -> Tuple {
    Tuple {
        side: Side::Ingress,
        ..*tuple
    }
}

/// Whether the packet belongs to a recorded flow, in either direction.
#[inline(never)]
pub fn is_recorded(work: Work) -> bool {
    let tuple = &work.packet.tuple;
    is_expected(work.now, tuple) || is_expected(work.now, &tuple.reversed())
}

#[inline(always)]
fn live_record<'run>(now: Tick, key: &Tuple) -> Option<&'run mut ForeignFlow> {
    FOREIGN
        .find(key)
        // A shortcut hides packets for up to a recheck period.
        .filter(|record| now.is_within(Ticks(record.lifetime.0 + RECHECK_PERIOD.0), record.seen))
}

#[inline(never)]
pub fn watch<H: Hook>(hook: H, mut work: Work) -> Decision {
    if !is_worth_recording(hook, work) {
        return Decision::Pass;
    }
    work.twin_key = work.packet.tuple.reversed();
    work.twin_key.side = Side::Ingress;
    if let Some(record) = live_record(work.now, &work.twin_key) {
        renew(work, record);
        return Decision::Pass;
    }

    work.twin_key.side = Side::Egress;
    tables::load_twin(work);
    let crosses_stack = work.twin_table != Table::None;
    work.twin_key.side = Side::Ingress;
    if H::IS_EGRESS && !crosses_stack {
        tables::load_twin(work);
    }
    if work.twin_table == Table::None {
        let mut record = ForeignFlow {
            seen: work.now,
            lifetime: Ticks(0),
        };
        renew(work, &mut record);
        FOREIGN.put(&work.twin_key, &record);
        return Decision::Pass;
    }

    // At egress, a packet whose replies a stack flow awaits is that flow's own.
    let is_ours = H::IS_EGRESS && crosses_stack;
    if !work.packet.opens_flow() || (is_ours && !work.twin.masquerade) {
        return Decision::Pass;
    }
    claim::start_flow(
        work,
        if H::IS_EGRESS {
            Route::Masquerade
        } else {
            Route::Stack
        },
    );
    if !is_ours {
        work.reason = Reason::SourcePortChanged;
    } else if route::use_source_of(work, hook.ifindex()) == Decision::Drop {
        return Decision::Drop;
    }
    claim::insert(hook, work)
}

#[inline(always)]
fn is_worth_recording<H: Hook>(hook: H, work: Work) -> bool {
    let tuple = &work.packet.tuple;
    if !matches!(
        work.packet.kind,
        PacketKind::Whole | PacketKind::FirstFragment
    ) {
        return false;
    }
    if interest::may_be_backend(&tuple.destination, tuple.destination_port) {
        return H::IS_EGRESS || hop::load_arrival(hook, work);
    }
    // Its replies would look like a new flow to that node port.
    H::IS_EGRESS
        && work.packet.is_udp()
        && interest::may_be_node_port(tuple.source_port)
        && ADDRESSES.has(&tuple.source)
}

#[inline(always)]
fn renew(work: Work, record: &mut ForeignFlow) {
    let Some(settings) = SETTINGS.find(&0) else {
        return;
    };
    let timeouts = &settings.timeouts;
    record.seen = work.now;
    record.lifetime = match work.packet.signal {
        _ if work.packet.is_udp() => timeouts.udp_established,
        // Long enough for the peer's TIME_WAIT. The last ACK does not lengthen it again.
        Signal::Finish | Signal::Reset => timeouts.opening,
        Signal::Data if record.lifetime.0 != 0 => record.lifetime,
        _ => timeouts.established,
    };
}
