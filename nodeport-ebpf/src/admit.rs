//! Decides whether a packet at ingress starts a flow to a Service, is refused, or is not ours.

use nodeport_common::*;

use crate::{
    backend::{self, Choice},
    claim, foreign,
    hook::Hook,
    hop, interest,
    maps::{ADDRESSES, BYPASS, COUNTERS, PREFIXES, SETTINGS, Values, longest_match},
    report, route, socket, tables,
    work::{Decision, Work},
};

#[inline(always)]
pub fn admit<H: Hook>(hook: H, work: Work) -> Decision {
    if work.packet.opens_flow() && is_for_node_port(work) && hop::load_arrival(hook, work) {
        let decision = open(hook, work);
        if decision != Decision::Pass {
            return decision;
        }
    }
    match H::IS_XDP {
        true => Decision::Pass,
        false => foreign::watch(hook, work),
    }
}

#[inline(always)]
fn is_for_node_port(work: Work) -> bool {
    let tuple = &work.packet.tuple;
    interest::may_be_node_port(tuple.destination_port)
        && ADDRESSES
            .find(&tuple.destination)
            .is_some_and(|address| address.serves_node_ports)
        && !(work.packet.is_udp() && foreign::is_expected(work.now, tuple))
}

#[inline(never)]
fn open<H: Hook>(hook: H, mut work: Work) -> Decision {
    if BYPASS.find(&0).is_some_and(|bypass| *bypass != 0) {
        return work.pass(Reason::Bypassed);
    }
    if SETTINGS
        .find(&0)
        .is_some_and(|settings| settings.is_stale(work.now))
    {
        return work.pass(Reason::Stale);
    }
    claim::start_flow(work, Route::Stack);
    work.flow.internal = work.arrival == LOOPBACK_IFINDEX
        || work.interface.faces_pods
        || longest_match(&PREFIXES, SCOPE_PODS, &work.packet.tuple.source).is_some();
    backend::set_service(work, work.packet.tuple.destination_port);

    let refusal = match backend::choose(work) {
        Choice::Backend if tables::has_room(work) => {
            work.flow.revision = work.frontend.revision;
            work.flow.slot = work.frontend.slot;
            let decision = launch(hook, work);
            if !matches!(work.reason, Reason::NoReplyPort) {
                return decision;
            }
            Reason::NoSourcePort
        }
        Choice::Backend => Reason::TableFull,
        Choice::NoBackend => Reason::NoBackend,
        Choice::NoService if is_released(hook, work) => Reason::Released,
        Choice::NoService | Choice::Arrived => return Decision::Pass,
        Choice::NoLocalBackend => return work.drop(Reason::NoLocalBackend),
        Choice::Interrupted => return work.drop(Reason::Busy),
    };
    if H::IS_XDP {
        return Decision::Pass;
    }
    // Nothing can listen on port zero, so the host's own stack sends the reset or the rate-limited
    // ICMP error, and the flow gives it the node port as its source.
    claim::start_flow(work, Route::Stack);
    work.backend.address = work.packet.tuple.destination;
    work.backend.port = WirePort(0);
    work.reason = refusal;
    launch(hook, work)
}

/// Routes and stores a flow to `work.backend`.
#[inline(always)]
fn launch<H: Hook>(hook: H, mut work: Work) -> Decision {
    work.flow.to.destination = work.backend.address;
    work.flow.to.destination_port = work.backend.port;
    let mut decision = route::plan(hook, work);
    if decision == Decision::Forward {
        decision = claim::insert(hook, work);
    }
    if decision == Decision::Forward {
        if let Some(counters) = COUNTERS.find(&work.flow.slot) {
            counters.flows += 1;
        }
        report::log_new_flow(work);
    }
    decision
}

/// A port that was just deleted refuses, so that kube-proxy's lagging rules cannot catch its
/// clients, unless a socket of the host has taken the number.
#[inline(always)]
fn is_released<H: Hook>(hook: H, work: Work) -> bool {
    matches!(backend::recent_release(work), Some(ReleaseCause::Deleted))
        && socket::find(hook, work, &work.packet.tuple) == socket::Socket::None
}
