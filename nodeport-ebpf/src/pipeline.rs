//! One packet's way through a hook: parse, filter, find or make its flow, translate, report.

use nodeport_common::{
    Flow, PacketKind, Protocol, RECHECK_PERIOD, Reason, Route, Signal, State, Transmit, Verdict,
};

use crate::{
    admit, backend, checksum, clock, detour, foreign,
    hook::Hook,
    hop, interest,
    maps::{NETWORK, Values},
    parse::{self, Parsed},
    report,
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
    work.now = clock::now();
    work.arrival = hook.arrival();
    work.reason = Reason::None;

    let established = tables::established(&work.packet.tuple);
    let (verdict, action) = match established {
        Some(flow) if H::IS_XDP && !matches!(flow.route, Route::Direct) => return H::NEXT,
        Some(flow) if is_routine(work, flow) => {
            if !work.packet.is_udp() {
                flow.acknowledged = work.packet.acknowledgement;
            }
            forward(hook, work, flow)
        }
        _ => match decide(hook, work) {
            Decision::Forward => forward(hook, work, &work.flow),
            Decision::Drop => (Verdict::Dropped, H::DROP),
            Decision::Pass => (Verdict::Passed, H::NEXT),
        },
    };
    if !H::IS_XDP && !matches!(work.reason, Reason::None) {
        report::exception(hook, work, verdict);
    }
    action
}

#[inline(always)]
fn relevant_packet<H: Hook>(hook: H) -> Option<Work> {
    let family = hook.family()?;
    let work = Work::of_this_cpu()?;
    let parsed = match parse::parse(hook, parse::InPlace(hook), work, family) {
        Parsed::Unusual => hook.parse_unusual(work, family),
        parsed => parsed,
    };
    let is_relevant = parsed == Parsed::Complete
        && interest::concerns_us::<H>(&work.packet.tuple)
        && !hook.is_translated(work);
    is_relevant.then_some(work)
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
        && flow.generation == work.network.generation
        && flow.arrival == work.arrival
        && work.now.is_within(RECHECK_PERIOD, flow.checked)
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
    tables::load_flow(work);
    let resumed = match work.table {
        Table::None => Resumed::Gone,
        _ if H::IS_XDP && !matches!(work.flow.route, Route::Direct) => return Decision::Pass,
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
