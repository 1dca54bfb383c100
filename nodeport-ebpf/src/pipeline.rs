//! One packet's way through a hook: parse, filter, find or make its flow, translate, report.

use core::ops::ControlFlow::{self, Break, Continue};

use nodeport_common::*;

use crate::{
    clock,
    conntrack::{cache::Line, offloads, passing},
    counters,
    decision::{Action, Decision},
    fast_path::{self, Cached},
    hook::{
        Hook,
        skb::{self, Skb},
        view::View,
    },
    maps::NETWORK,
    nat::{
        Translate,
        sample::{self, Sample},
        stamp::{self, Stamp},
        tag,
    },
    packet::{
        fragment, glance,
        interest::{self, Ends},
        outer,
        parse::{self, Parsed},
    },
    relevance,
    routing::tunnel,
    scratch::{self, Choice, Connection, Fib, Packet, Scratch, Table, User},
    service::{guard, host_flow, offload},
    shared::{Values, field},
    slow_path, trace,
};

#[inline(always)]
pub fn process<H: Translate>(hook: H) -> i32 {
    run::<H, false>(hook).unwrap_or(H::NEXT)
}

/// `None` leaves the packet alone. See [`View`] for `FRAGMENTS`.
#[inline(always)]
pub fn run<H: Translate, const FRAGMENTS: bool>(hook: H) -> Option<i32> {
    let family = hook.family()?;
    let shift = match first_look(hook, family) {
        Continue(shift) => shift,
        Break(action) => return Some(action),
    };
    // SAFETY: this is the program's only call.
    let Scratch {
        packet,
        jiffies,
        cached,
        connection,
        choice,
        fib,
        headers,
        words,
        event,
        tunnel_path,
    } = unsafe { scratch::borrow(User::Packet) }?;
    packet.outer_length = shift;
    let view = View::<H, FRAGMENTS> { hook, shift };
    let parsed = parse::parse(view, &mut parse::InPlace(view), packet, family);
    clock::update(&mut packet.now, jiffies);
    match parsed {
        Parsed::Complete => {}
        Parsed::Unusual if !packet.is_tunnelled() => {
            if read_unusual(hook, hook.skb()?, family, packet, words) != Parsed::Complete {
                return (!H::IS_EGRESS && guard::fears_hidden_port(packet)).then_some(H::DROP);
            }
            if let Break(action) = screen(hook, Ends::of(&packet.tuple), || packet.is_tcp()) {
                return Some(action);
            }
        }
        Parsed::Unusual | Parsed::Foreign => return None,
    }
    NETWORK.find(&0)?.copy_to(&mut packet.network);
    packet.arrival = hook.arrival();
    if H::LINK_HEADER != 0 && packet.is_tunnelled() {
        if let Some(skb) = hook.skb().filter(|_| H::IS_EGRESS) {
            let cell = sample::take(skb);
            if stamp::read(skb, Ends::of(&packet.tuple), true) == Stamp::Translated {
                tunnel::learn(hook, packet, cell, tunnel_path);
            }
            return None;
        }
        packet.arrival = tunnel::receiver(hook, packet);
        (packet.arrival != 0).then_some(())?;
    }
    let packet = &*packet;

    let (line, is_held) = Line::find(&packet.tuple, packet.now)?;
    let found = match is_held && sample_of(hook) == Sample::None {
        true => fast_path::by_cache::<H>(packet, line, cached),
        false => Cached::Miss,
    };
    let (mut decision, flow) = match found {
        Cached::Translate(flow) => {
            if let Some(skb) = hook.skb()
                && !H::IS_EGRESS
                && matches!(flow.route, Route::Foreign)
            {
                tag::vouch(skb, host_flow::tag_of(flow));
            }
            (Decision::FORWARD, flow)
        }
        Cached::LeaveAlone => return None,
        Cached::Passing => {
            passing::note(hook, packet.tuple.family, true);
            return None;
        }
        Cached::Miss | Cached::Busy => {
            connection.is_busy = matches!(found, Cached::Busy);
            let decision = match fast_path::by_table::<H>(packet, line, connection) {
                Some(decision) => decision,
                // It comes again, from the tunnel's device.
                None if packet.is_tunnelled() => return None,
                None => by_slow_path(hook, packet, line, connection, choice, fib),
            };
            (decision, &connection.flow)
        }
    };

    let is_summary = matches!(flow.route, Route::Foreign);
    let (verdict, action) = match decision.action() {
        Action::Forward if is_summary => leave_to_netfilter(hook, flow),
        Action::Forward => hook.translate(packet, flow, &fib.gateway, headers),
        Action::Drop if decision.is_final() => (Verdict::Dropped, H::DISCARD),
        Action::Divert => (Verdict::Passed, send_to_loopback(hook)),
        Action::Drop => (Verdict::Dropped, H::DROP),
        Action::Pass => (Verdict::Passed, H::NEXT),
    };
    if matches!(verdict, Verdict::Translated | Verdict::Redirected) {
        let lane = match verdict {
            _ if H::IS_XDP => Lane::Xdp as u32,
            Verdict::Redirected => Lane::Tc as u32,
            _ if is_summary => host_flow::lane_of(flow),
            _ => Lane::Detour as u32,
        };
        counters::count_packet(flow.slot, packet.length, lane);
        if trace::is_on() {
            trace::describe_translation(flow, event);
            trace::send(hook, packet, verdict, decision.reason(), event);
        }
    } else if decision.forwards() && matches!(verdict, Verdict::Dropped) {
        decision = Decision::drop(Reason::RewriteFailed);
    }
    // What XDP passes, TC counts.
    if (!H::IS_XDP || decision.is_final()) && decision.has_reason() {
        counters::count_reason(decision.reason());
        if !decision.forwards() && trace::is_on() {
            event.to = packet.tuple;
            trace::send(hook, packet, verdict, decision.reason(), event);
        }
    }
    Some(action)
}

#[inline(always)]
fn sample_of<H: Hook>(hook: H) -> Sample {
    let leaving = hook.skb().filter(|_| H::IS_EGRESS);
    leaving.map_or(Sample::None, sample::read)
}

/// Most packets are other people's, and leave here without having written anything. For the others it
/// continues with the length of the tunnel headers that they are to be read behind.
#[inline(always)]
fn first_look<H: Hook>(hook: H, family: Family) -> ControlFlow<i32, u32> {
    if let Some(skb) = hook.skb().filter(|_| !H::IS_EGRESS) {
        tag::refuse_forgery(skb);
        if skb.is_for_another_host() && tunnel::is_known(hook.ifindex()) {
            return Break(H::NEXT);
        }
    }
    let sample = sample_of(hook);
    if sample == Sample::OfTunnel {
        return outer::length(hook, family).map_or(Break(H::NEXT), Continue);
    }
    let Some(ends) = glance::ends(hook, family) else {
        return match outer::length(hook, family) {
            Some(shift) if !H::IS_EGRESS => look_inside(hook, family, shift),
            _ => Continue(0),
        };
    };
    match screen(hook, ends, || glance::is_tcp(hook, family)) {
        _ if sample == Sample::OfFlow => Continue(0),
        Continue(())
            if H::IS_EGRESS
                && !relevance::is_from_service(ends)
                && passing::has(hook, family, ends) =>
        {
            Break(H::NEXT)
        }
        Continue(()) => unless_for_tc::<H>(ends, 0),
        Break(action) if H::IS_EGRESS => Break(action),
        Break(action) => match outer::length(hook, family) {
            Some(shift) => look_inside(hook, family, shift),
            None => Break(action),
        },
    }
}

#[inline(always)]
fn look_inside<H: Hook>(hook: H, family: Family, shift: u32) -> ControlFlow<i32, u32> {
    match glance::ends(View::<H, false> { hook, shift }, family) {
        Some(inner) if relevance::concerns_us::<H>(inner, || false) => {
            unless_for_tc::<H>(inner, shift)
        }
        _ => Break(H::NEXT),
    }
}

/// With no direct route, XDP has only the offloaded flows, and the clients that are to be kept out.
#[inline(always)]
fn unless_for_tc<H: Hook>(ends: Ends, shift: u32) -> ControlFlow<i32, u32> {
    let has_no_direct_route =
        || (NETWORK.find(&0)).is_some_and(|network| field!(network.stack_only).get());
    match H::IS_XDP
        && has_no_direct_route()
        && !offloads::may_have(ends)
        && !interest::may_be_guarded(ends.destination_port())
    {
        true => Break(H::NEXT),
        false => Continue(shift),
    }
}

#[inline(always)]
fn by_slow_path<H: Hook>(
    hook: H,
    packet: &Packet,
    line: Line,
    connection: &mut Connection,
    choice: &mut Choice,
    fib: &mut Fib,
) -> Decision {
    let mut decision =
        slow_path::decide(hook, packet, connection, choice, fib).blurred(&mut connection.decision);
    if H::IS_XDP {
        return decision;
    }
    let has_record = decision.forwards() && matches!(connection.flow.route, Route::Foreign);
    if connection.table == Table::None
        && (has_record || decision.action() == Action::Pass)
        && !decision.has_reason()
        && offload::attend(hook, packet, connection, has_record).forwards()
    {
        decision = Decision::FORWARD;
    }
    let decision = decision.blurred(&mut connection.decision);
    if !decision.has_reason() && matches!(packet.signal, Signal::Data) && line.is_free(packet.now) {
        fast_path::cache_untranslated::<H>(packet, decision, line, connection);
    }
    decision
}

/// Breaks with the program's return value for a packet that needs no closer look.
#[inline(always)]
fn screen<H: Hook>(hook: H, ends: Ends, is_tcp: impl FnOnce() -> bool) -> ControlFlow<i32> {
    let leaving = hook.skb().filter(|_| H::IS_EGRESS);
    let is_vouched = leaving.is_some_and(|skb| tag::remove(skb, ends.destination_port()));
    if !relevance::concerns_us::<H>(ends, || !is_vouched && !is_tcp()) {
        return Break(H::NEXT);
    }
    match hook.skb().map(|skb| stamp::read(skb, ends, H::IS_EGRESS)) {
        None | Some(Stamp::None) => Continue(()),
        Some(Stamp::ForThisHost) if hook.ifindex() != LOOPBACK_IFINDEX => {
            Break(skb::redirect(LOOPBACK_IFINDEX))
        }
        Some(Stamp::Translated | Stamp::ForThisHost) => Break(H::NEXT),
    }
}

/// The host route's part of a packet's work.
#[inline(always)]
fn leave_to_netfilter<H: Hook>(hook: H, summary: &Flow) -> (Verdict, i32) {
    let Some(skb) = hook.skb() else {
        return (Verdict::Passed, H::NEXT);
    };
    if !H::IS_EGRESS {
        skb.set_priority(host_flow::tag_of(summary).0);
    }
    (Verdict::Translated, H::NEXT)
}

/// As if the node had sent the packet to an address of its own.
#[inline(never)]
fn send_to_loopback<H: Hook>(hook: H) -> i32 {
    const ADDRESSES_OF_LOOPBACK: [u32; 3] = [0; 3];
    let is_framed = |skb: Skb| {
        (H::LINK_HEADER != 0 || skb.add_link_header()) && skb.store(0, &ADDRESSES_OF_LOOPBACK)
    };
    match H::IS_EGRESS && hook.skb().is_some_and(is_framed) {
        true => skb::receive_again(LOOPBACK_IFINDEX),
        false => H::DROP,
    }
}

/// Parses what is not plain TCP or UDP in the linear area.
#[inline(never)]
fn read_unusual<H: Hook>(
    hook: H,
    skb: Skb,
    family: Family,
    packet: &mut Packet,
    words: &mut [u32; 10],
) -> Parsed {
    match parse::parse(hook, &mut parse::Copied(skb, words), packet, family) {
        Parsed::Complete => fragment::complete::<H>(packet),
        Parsed::Foreign | Parsed::Unusual => Parsed::Foreign,
    }
}
