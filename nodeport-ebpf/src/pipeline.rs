//! One packet's way through a hook: parse, filter, find or make its flow, translate, report.

use nodeport_common::{
    Flow, PacketKind, Protocol, Reason, Route, Signal, State, Transmit, Verdict,
};

use crate::{
    admit, backend, checksum, claim, clock, detour, foreign,
    hook::Hook,
    hop,
    interest::{self, Ends},
    maps::{NETWORK, Values},
    parse::{self, Parsed},
    report,
    shortcut::Place,
    tables::{self, Table},
    tracking::{self, Resumed},
    work::{Decision, Work},
};

#[inline(always)]
pub fn process<H: Hook>(hook: H) -> i32 {
    let Some(mut work) = relevant_packet(hook) else {
        return H::NEXT;
    };
    let Some(network) = NETWORK.find(&0) else {
        return H::NEXT;
    };
    work.network = *network;
    work.arrival = hook.arrival();
    work.reason = Reason::None;
    work.table = Table::None;

    let Some((place, is_held)) = Place::find(&work.packet.tuple, work.now) else {
        return H::NEXT;
    };

    let routine = if is_held {
        by_shortcut::<H>(work, place)
    } else {
        None
    };
    let decision = match routine.or_else(|| by_table::<H>(work, place)) {
        Some(decision) => decision,
        None => {
            let decision = decide(hook, work);
            if !H::IS_XDP && decision == Decision::Pass {
                offer_passing_shortcut::<H>(work, place);
            }
            decision
        }
    };
    let (verdict, action) = match decision {
        Decision::Forward => forward(hook, work, &work.flow),
        Decision::Drop => (Verdict::Dropped, H::DROP),
        Decision::Pass => (Verdict::Passed, H::NEXT),
    };
    if !H::IS_XDP && !matches!(work.reason, Reason::None) {
        report::exception(hook, work, verdict);
    }
    action
}

#[inline(always)]
fn relevant_packet<H: Hook>(hook: H) -> Option<Work> {
    let family = hook.family()?;
    // Most packets are other people's, and leave here without having written anything.
    if parse::glance(hook, family).is_some_and(|ends| !is_relevant(hook, ends)) {
        return None;
    }
    let work = Work::of_this_cpu()?;
    clock::update(work);
    let is_ours = match parse::parse(hook, parse::InPlace(hook), work, family) {
        Parsed::Complete => true,
        Parsed::Foreign => false,
        Parsed::Unusual => {
            hook.parse_unusual(work, family) == Parsed::Complete
                && is_relevant(hook, Ends::of(&work.packet.tuple))
        }
    };
    is_ours.then_some(work)
}

#[inline(always)]
fn is_relevant<H: Hook>(hook: H, ends: Ends) -> bool {
    interest::concerns_us::<H>(ends) && !hook.is_translated(ends)
}

#[inline(always)]
fn by_shortcut<H: Hook>(work: Work, place: Place) -> Option<Decision> {
    place.load(work);
    if matches!(work.flow.route, Route::Foreign) {
        // By whichever device: a bridged packet arrives by the port, and again by the bridge.
        if hop::is_fresh(work, &work.flow) && may_pass_unseen(work) {
            return Some(Decision::Pass);
        }
    } else if is_routine(work, &work.flow) {
        if is_for_tc::<H>(&work.flow) {
            return Some(Decision::Pass);
        }
        if !work.packet.is_udp() {
            place.acknowledge(work.packet.acknowledgement);
        }
        return Some(Decision::Forward);
    }
    place.vacate();
    None
}

#[inline(always)]
fn by_table<H: Hook>(mut work: Work, place: Place) -> Option<Decision> {
    if !matches!(work.packet.signal, Signal::Data) {
        return None;
    }
    let flow = tables::established(&work.packet.tuple)?;
    if is_for_tc::<H>(flow) {
        return Some(Decision::Pass);
    }
    work.flow = *flow;
    work.table = Table::Established;
    if !is_routine(work, &work.flow) {
        return None;
    }
    if !work.packet.is_udp() {
        flow.acknowledged = work.packet.acknowledgement;
    }
    if place.is_free(work.now) {
        place.store(work);
    }
    Some(Decision::Forward)
}

/// Two common kinds of packet would otherwise miss in every table: those to and from backends that
/// use no node port, and replies on their way to the egress hook that translates them.
#[inline(always)]
fn offer_passing_shortcut<H: Hook>(work: Work, place: Place) {
    if matches!(work.reason, Reason::None)
        && work.table == Table::None
        && may_pass_unseen(work)
        && place.is_free(work.now)
        && ((!H::IS_EGRESS && tables::is_awaited_at_egress(work)) || foreign::is_recorded(work))
    {
        claim::start_flow(work, Route::Foreign);
        place.store(work);
    }
}

/// Whether a packet of somebody else's flow can neither end it nor start one of ours.
#[inline(always)]
fn may_pass_unseen(work: Work) -> bool {
    matches!(work.packet.signal, Signal::Data)
        && !interest::may_be_node_port(work.packet.tuple.destination_port)
}

#[inline(always)]
fn is_for_tc<H: Hook>(flow: &Flow) -> bool {
    H::IS_XDP && !matches!(flow.route, Route::Direct)
}

/// Whether the entry alone says all that there is to do: the fast path.
#[inline(always)]
fn is_routine(work: Work, flow: &Flow) -> bool {
    let packet = &work.packet;
    matches!(packet.signal, Signal::Data)
        && matches!(packet.kind, PacketKind::Whole)
        && !packet.has_options
        && packet.hops_left > 1
        && packet.wire_length <= flow.hop.mtu.into()
        && checksum::fold(packet.header_sum) == 0xffff
        && matches!(flow.state, State::Established)
        && flow.arrival == work.arrival
        && hop::is_fresh(work, flow)
        && !(packet.is_udp() && backend::has_changed(flow))
}

#[inline(always)]
fn forward<H: Hook>(hook: H, mut work: Work, flow: &Flow) -> (Verdict, i32) {
    let (verdict, action) = hook.forward(work, flow);
    match verdict {
        Verdict::Passed => {}
        Verdict::Dropped => work.reason = Reason::RewriteFailed,
        _ => report::forwarded(hook, work, flow, verdict),
    }
    (verdict, action)
}

/// The slow path. Leaves the translation in `work.flow`.
#[inline(never)]
fn decide<H: Hook>(hook: H, work: Work) -> Decision {
    if checksum::fold(work.packet.header_sum) != 0xffff {
        return work.pass(Reason::Malformed);
    }
    if work.table == Table::None {
        tables::load_flow(work);
    }
    let resumed = match work.table {
        Table::None => Resumed::Gone,
        _ if is_for_tc::<H>(&work.flow) => return Decision::Pass,
        _ => tracking::resume(hook, work),
    };
    let decision = match resumed {
        Resumed::Live => Decision::Forward,
        Resumed::Disowned => Decision::Pass,
        Resumed::Gone if H::IS_EGRESS => foreign::watch(hook, work),
        Resumed::Gone => admit::admit(hook, work),
    };
    if decision != Decision::Forward {
        return decision;
    }
    let decision = hop::refresh(hook, work);
    if resumed == Resumed::Live {
        tracking::save(work);
    }
    match decision {
        Decision::Forward if H::IS_XDP => decision,
        Decision::Forward if is_sctp_fragment(work) => work.drop(Reason::SctpFragment),
        Decision::Forward
            if !H::IS_EGRESS && matches!(work.flow.hop.transmit, Transmit::Detour) =>
        {
            detour::begin(work)
        }
        _ => decision,
    }
}

#[inline(always)]
fn is_sctp_fragment(work: Work) -> bool {
    matches!(work.packet.tuple.protocol, Protocol::SCTP)
        && matches!(
            work.packet.kind,
            PacketKind::FirstFragment | PacketKind::LaterFragment
        )
}
