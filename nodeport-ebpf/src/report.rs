//! Counters, trace events and diagnostics.

use aya_log_ebpf::debug;
use nodeport_common::*;

use crate::{
    clock,
    hook::Hook,
    maps::{COUNTERS, REASONS, TRACE, TRACING, Values},
    work::Work,
};

#[inline(always)]
pub fn count(reason: Reason) {
    if let Some(count) = REASONS.find(&(reason as u32)) {
        *count += 1;
    }
}

#[inline(always)]
pub fn forwarded<H: Hook>(hook: H, mut work: Work, flow: &Flow, verdict: Verdict) {
    if let Some(counters) = COUNTERS.find(&flow.slot) {
        counters.packets += 1;
        counters.bytes += u64::from(work.packet.length);
        counters.xdp_packets += u64::from(H::IS_XDP);
    }
    if is_tracing() {
        work.event.to = flow.to;
        work.event.route = flow.route;
        work.event.direction = flow.direction;
        work.event.next_ifindex = flow.hop.ifindex;
        trace(work, hook.ifindex(), H::IS_XDP, verdict);
    }
}

/// For a packet with a reason. If it was forwarded all the same, it has been traced already.
#[inline(always)]
pub fn exception<H: Hook>(hook: H, mut work: Work, verdict: Verdict) {
    count(work.reason);
    if is_tracing() && matches!(verdict, Verdict::Passed | Verdict::Dropped) {
        work.event.to = work.packet.tuple;
        trace(work, hook.ifindex(), H::IS_XDP, verdict);
    }
}

#[inline(always)]
fn is_tracing() -> bool {
    TRACING.find(&0).is_some_and(|tracing| tracing.enabled)
}

#[inline(never)]
fn trace(mut work: Work, ifindex: u32, by_xdp: bool, verdict: Verdict) {
    let Some(tracing) = TRACING.find(&0) else {
        return;
    };
    if !work.now.is_within(TRACE_LEASE, tracing.renewed) {
        tracing.enabled = false;
        return;
    }
    let wanted = WirePort::new(tracing.node_port).0;
    if wanted != 0
        && wanted != work.packet.tuple.destination_port.0
        && wanted != work.event.to.source_port.0
    {
        return;
    }
    let scratch = &mut *work;
    let event = &mut scratch.event;
    event.tuple = scratch.packet.tuple;
    event.monotonic_nanos = clock::precise_nanos();
    event.ifindex = ifindex;
    event.length = scratch.packet.length;
    event.by_xdp = by_xdp;
    event.verdict = verdict;
    event.reason = scratch.reason;
    event.kind = scratch.packet.kind;
    event.signal = scratch.packet.signal;
    // A reader that falls behind loses events, never packets.
    let _ = TRACE.output_untyped::<TraceEvent>(event, 0);
}

/// The level is a constant at load, so the verifier removes this when it is off.
#[inline(never)]
pub fn log_new_flow(work: Work) {
    let backend = &work.flow.to.destination;
    // SAFETY: an address is sixteen bytes in network order.
    let octets = unsafe { *core::ptr::from_ref(backend).cast::<[u8; 16]>() };
    debug!(
        &work,
        "new flow to node port {}: backend {:i} port {}",
        work.service.node_port,
        octets,
        work.flow.to.destination_port.number()
    );
}
