//! Chooses the route of a new flow, by the rule that netfilter sees both of its directions or neither.

use nodeport_common::*;

use crate::{
    backend,
    hook::Hook,
    hop::{self, Lookup},
    maps::{ADDRESSES, INTERFACES, PREFIXES, SETTINGS, SOURCES, Values, longest_match},
    work::{Decision, Work},
};

/// Completes `work.flow`, which is a stack flow to `work.backend`. For a direct flow, also leaves
/// the way back in `work.twin.hop`.
#[inline(never)]
pub fn plan<H: Hook>(hook: H, mut work: Work) -> Decision {
    let is_from_host = work.arrival == LOOPBACK_IFINDEX;
    if !is_from_host && is_martian(&work.packet.tuple.source) {
        return work.drop(Reason::Martian);
    }
    let is_to_host = ADDRESSES.has(&work.backend.address);
    if work.network.has_ipsec && !can_honour_ipsec(work, is_from_host, is_to_host) {
        return work.pass(Reason::Ipsec);
    }
    if is_from_host && is_to_host {
        return Decision::Forward;
    }

    let arrival = work.interface.routed_ifindex;
    let onward = if is_to_host {
        Lookup::Failed
    } else {
        hop::find_onward(hook, work)
    };
    let backend_ifindex = if onward.is_routed() {
        work.flow.hop.ifindex
    } else {
        0
    };
    if is_from_host {
        // A first packet that does not fit has no hop to take the source address from.
        return match onward {
            Lookup::TooBig => work.drop(Reason::TooBig),
            _ if !onward.is_routed() => work.drop(Reason::NoRoute),
            _ => translate_source(work, Route::Loopback),
        };
    }

    let back = hop::find_back(
        hook,
        work,
        if onward.is_routed() {
            backend_ifindex
        } else {
            arrival
        },
    );
    let is_symmetric = back.is_routed() && work.twin.hop.ifindex == arrival;
    if !is_symmetric && is_forged(work, back) {
        return work.drop(Reason::Martian);
    }

    // Whatever is odd goes to the stack, which has rp_filter and ICMP for it.
    let is_local = is_to_host || work.backend.on_this_node;
    let is_plain =
        onward.is_routed() && is_symmetric && !work.packet.has_options && work.packet.hops_left > 1;
    if is_plain && !is_local && !work.flow.internal && !work.network.stack_only {
        return translate_source(work, Route::Direct);
    }
    work.flow.hop = hop::CONTINUE;
    work.flow.generation = work.network.generation;
    // A reply from the client's own device, or bridge, would not pass through this host.
    work.flow.masquerade = !is_to_host
        && !backend::is_local_only(work)
        && (!is_local || backend_ifindex == arrival || masquerades_always(work));
    Decision::Forward
}

#[inline(always)]
fn masquerades_always(work: Work) -> bool {
    matches!(work.frontend.policy, TrafficPolicy::Cluster)
        && SETTINGS
            .find(&0)
            .is_some_and(|settings| settings.masquerade_always)
}

#[inline(always)]
fn translate_source(mut work: Work, route: Route) -> Decision {
    work.flow.route = route;
    work.flow.to.side = Side::Ingress;
    use_source_of(work, work.flow.hop.ifindex)
}

/// Gives the flow the address that this host reaches its destination from, by that device.
#[inline(always)]
pub fn use_source_of(mut work: Work, ifindex: u32) -> Decision {
    let Some(source) = longest_match(&SOURCES, ifindex, &work.flow.to.destination) else {
        return work.drop(Reason::NoSourceAddress);
    };
    work.flow.to.source = *source;
    Decision::Forward
}

/// Unspecified, loopback, multicast, broadcast, or this host's own.
#[inline(always)]
fn is_martian(source: &Address) -> bool {
    let [first, second, third, last] = source.0;
    let is_special = match source.is_mapped() {
        true => matches!(last as u8, 0 | 127 | 224..=239) || last == u32::MAX,
        false => first as u8 == 0xff || first | second | third | (last & !1_u32.to_be()) == 0,
    };
    is_special || ADDRESSES.has(source)
}

/// For a source that is not routed by the device that it came in by. Between uplinks that is
/// asymmetric routing; to or from a workload it is a lie.
#[inline(always)]
fn is_forged(work: Work, back: Lookup) -> bool {
    if !back.is_routed() {
        // With marks in play, the stack may have a route that we cannot see.
        return back == Lookup::NoRoute && !work.network.stack_only;
    }
    work.interface.faces_workloads
        || INTERFACES
            .find(&work.twin.hop.ifindex)
            .is_some_and(|owner| owner.faces_workloads)
}

/// The kernel picks an IPsec policy before our egress hook translates the source. That is safe only
/// where the policy does not depend on the source, and where the packet is forwarded by the stack.
#[inline(always)]
fn can_honour_ipsec(work: Work, is_from_host: bool, is_to_host: bool) -> bool {
    if !is_from_host && ipsec_towards(&work.packet.tuple.source).is_some() {
        return false;
    }
    match ipsec_towards(&work.backend.address) {
        Some(PrefixKind::AlwaysEncrypted) => is_to_host || !is_from_host,
        Some(_) => is_to_host || (work.backend.on_this_node && !is_from_host),
        None => true,
    }
}

#[inline(always)]
pub fn ipsec_towards(destination: &Address) -> Option<PrefixKind> {
    longest_match(&PREFIXES, SCOPE_IPSEC, destination).copied()
}
