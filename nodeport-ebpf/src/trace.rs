//! The events that `nodeport trace` shows.

use nodeport_common::*;

use crate::{
    clock,
    hook::Hook,
    maps::{TRACE, TRACING},
    scratch::Packet,
    shared::{Values, field},
};

#[inline(always)]
pub fn is_on() -> bool {
    let tracing = TRACING.find(&0);
    tracing.is_some_and(|tracing| field!(tracing.enabled).get())
}

#[inline(always)]
pub fn describe_translation(flow: &Flow, event: &mut TraceEvent) {
    event.to = flow.to;
    event.route = match flow.route {
        Route::Foreign => Route::Stack,
        route => route,
    };
    event.direction = flow.direction;
    event.next_ifindex = flow.hop.ifindex;
}

/// `event.to` must be filled in.
#[inline(never)]
pub fn send<H: Hook>(
    hook: H,
    packet: &Packet,
    verdict: Verdict,
    reason: Reason,
    event: &mut TraceEvent,
) {
    let Some(tracing) = TRACING.find(&0) else {
        return;
    };
    if !(packet.now).is_within(TRACE_LEASE, field!(tracing.renewed).get()) {
        return field!(tracing.enabled).set(false);
    }
    if field!(tracing.only_exceptions).get() && matches!(reason, Reason::None) {
        return;
    }
    let wanted = WirePort::new(field!(tracing.node_port).get()).0;
    if wanted != 0 && wanted != packet.tuple.destination_port.0 && wanted != event.to.source_port.0
    {
        return;
    }
    event.tuple = packet.tuple;
    event.monotonic_nanos = clock::precise_nanos();
    event.ifindex = hook.ifindex();
    event.length = packet.length;
    event.by_xdp = H::IS_XDP;
    event.verdict = verdict;
    event.reason = reason;
    event.kind = packet.kind;
    event.signal = packet.signal;
    // A reader that falls behind loses events, never packets.
    let _ = TRACE.output_untyped::<TraceEvent>(event, 0);
}
