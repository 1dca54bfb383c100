//! Decides whether a packet at ingress starts a flow to a Service, is refused, or is not ours.

use aya_log_ebpf::debug;
use nodeport_common::*;

use super::{
    backend::{self, Chosen},
    failover, frontend, guard, host_flow, outcomes,
    route::{self, Way},
};
use crate::{
    conntrack::{entry, foreign, tables},
    counters,
    decision::Decision,
    hook::{
        Hook,
        socket::{self, Socket},
    },
    maps::{BYPASS, PREFIXES, SETTINGS, YIELDED_PORTS, longest_match},
    nat::{snat, tag},
    packet::interest,
    routing::{fib, hop},
    scratch::{Choice, Connection, Fib, Packet},
    shared::Values,
};

/// Whether the packet could open a flow to a Service, or be kept from one. If so, its device is loaded.
#[inline(never)]
pub fn is_candidate<H: Hook>(hook: H, packet: &Packet, arrival: &mut Interface) -> bool {
    let (address, port) = (&packet.tuple.destination, packet.tuple.destination_port);
    packet.opens_flow()
        && (interest::may_be_frontend(address, port)
            || (interest::may_be_node_port(port)
                && (frontend::takes_node_ports(packet) || interest::may_be_guarded(port))))
        && fib::load_arrival(hook, packet, arrival)
}

/// At egress: whether the node itself sends the packet to a Service's address that the node does not have.
#[inline(never)]
pub fn is_own_call<H: Hook>(
    hook: H,
    packet: &Packet,
    connection: &mut Connection,
    choice: &mut Choice,
) -> bool {
    let tuple = &packet.tuple;
    if packet.arrival != 0
        || hook.ifindex() == LOOPBACK_IFINDEX
        || !interest::may_be_frontend(&tuple.destination, tuple.destination_port)
    {
        return false;
    }
    connection.reverse_key = *tuple;
    connection.reverse_key.side = Side::Ingress;
    let has_flow =
        tables::load_reverse(connection) && connection.reverse.arrival == LOOPBACK_IFINDEX;
    if !packet.opens_flow() {
        return has_flow;
    }
    frontend::locate(tuple, choice);
    // A closed flow's tuple may be used again after its address has gone.
    (has_flow && packet.is_udp()) || (choice.is_at_address && pause(packet.now).is_none())
}

/// A program's frames share 512 bytes, so this adds none, and its steps are calls of their own.
#[inline(always)]
pub fn open<H: Hook>(
    hook: H,
    packet: &Packet,
    choice: &mut Choice,
    connection: &mut Connection,
    fib: &mut Fib,
) -> Decision {
    let begun = begin(hook, packet, &fib.arrival, &mut connection.flow, choice);
    if !begun.forwards() {
        return begun;
    }
    let chosen = backend::choose(packet, connection.flow.internal, choice);
    let may_be_answer = may_be_answer(packet);
    if may_be_answer && (H::IS_XDP || chosen != Chosen::Backend) {
        return Decision::PASS;
    }
    let decision = match chosen {
        Chosen::Backend if !failover::steer(packet, connection.flow.internal, choice) => {
            Decision::drop(Reason::Busy)
        }
        Chosen::Backend => launch(hook, packet, choice, connection, fib, may_be_answer),
        Chosen::NoBackend => Decision::drop(Reason::NoBackend),
        Chosen::NoService if is_released(hook, packet, choice) => {
            choice.frontend.slot = NO_SLOT;
            Decision::drop(Reason::Released)
        }
        Chosen::NoService | Chosen::Arrived => return Decision::PASS,
        Chosen::NoLocalBackend => Decision::drop(Reason::NoLocalBackend),
        Chosen::Interrupted => Decision::drop(Reason::Busy),
    }
    .blurred(&mut connection.decision);
    if H::IS_XDP || !decision.has_reason() {
        return decision;
    }
    let reason = match decision.reason() {
        Reason::NoReplyPort => Reason::NoSourcePort,
        reason => reason,
    };
    outcomes::reject(choice, reason, packet.now);
    match reason {
        Reason::NoBackend | Reason::Released | Reason::TableFull | Reason::NoSourcePort => {
            refuse(hook, packet, choice, connection).after(Decision::forward(reason))
        }
        _ => decision,
    }
}

#[inline(never)]
fn begin<H: Hook>(
    hook: H,
    packet: &Packet,
    arrival: &Interface,
    flow: &mut Flow,
    choice: &mut Choice,
) -> Decision {
    let is_internal = packet.arrival == LOOPBACK_IFINDEX
        || arrival.faces_pods
        || longest_match(&PREFIXES, SCOPE_PODS, &packet.tuple.source).is_some();
    frontend::locate(&packet.tuple, choice);
    if (frontend::is_at_address(choice) || packet.arrival == LOOPBACK_IFINDEX)
        && frontend::is_the_hosts(hook, packet, choice)
    {
        return Decision::pass(Reason::HostSocket);
    }
    if guard::keeps_out(choice, is_internal, packet.now) && !may_be_answer(packet) {
        return Decision::drop(Reason::SourceRange);
    }
    // Only these two let other packets come this far.
    let may_be_stray =
        interest::has_frontends() || interest::may_be_guarded(packet.tuple.destination_port);
    if may_be_stray && !frontend::is_at_address(choice) && !frontend::takes_node_ports(packet) {
        return Decision::PASS;
    }
    if let Some(reason) = reason_to_abstain(packet) {
        return Decision::pass(reason);
    }
    entry::start(packet, Route::Stack, flow);
    flow.internal = is_internal;
    Decision::FORWARD
}

/// To the host, which dialled from this port. Conntrack can tell, and ignores the tag if so.
#[inline(never)]
fn may_be_answer(packet: &Packet) -> bool {
    packet.is_udp() && foreign::is_expected(packet.now, &packet.tuple)
}

/// Why no new flow at all is taken now.
#[inline(always)]
fn pause(now: Tick) -> Option<Reason> {
    if BYPASS.read(&0).is_some_and(|bypass| bypass != 0) {
        Some(Reason::Bypassed)
    } else if (SETTINGS.read(&0)).is_some_and(|settings| settings.is_stale(now)) {
        Some(Reason::Stale)
    } else {
        None
    }
}

#[inline(always)]
fn reason_to_abstain(packet: &Packet) -> Option<Reason> {
    let port = nodeport_common::interest::Bit::of_node_port(packet.tuple.destination_port);
    let is_yielded = || {
        packet.arrival != LOOPBACK_IFINDEX
            && (YIELDED_PORTS.read(&port.word())).is_some_and(|word| port.is_set_in(word))
    };
    pause(packet.now).or_else(|| is_yielded().then_some(Reason::HostNat))
}

/// Routes and stores a flow to the chosen backend.
#[inline(always)]
fn launch<H: Hook>(
    hook: H,
    packet: &Packet,
    choice: &mut Choice,
    connection: &mut Connection,
    fib: &mut Fib,
    may_be_answer: bool,
) -> Decision {
    let flow = &mut connection.flow;
    (flow.to.destination, flow.to.destination_port) = (choice.backend.address, choice.backend.port);
    (flow.revision, flow.slot) = (choice.frontend.revision, choice.frontend.slot);
    let way = match packet.arrival {
        LOOPBACK_IFINDEX if may_be_answer || H::IS_XDP => return Decision::PASS,
        LOOPBACK_IFINDEX => Way::Loopback,
        _ if may_be_answer => Way::Host,
        _ => route::from_device(hook, packet, &choice.backend, connection, fib),
    };
    let routed = match way {
        Way::Loopback if !H::IS_XDP => route::from_host(hook, packet, choice, connection, fib),
        Way::Direct => route::translate_source(&mut connection.flow, Route::Direct),
        Way::Martian => Decision::drop(Reason::Martian),
        Way::Host | Way::Loopback => {
            let prepared = prepare_record(hook, packet, choice, connection, fib);
            if prepared.forwards() && keep_record::<H>(packet, connection, may_be_answer) {
                count(packet, choice);
            }
            return if may_be_answer && !prepared.forwards() {
                Decision::PASS
            } else {
                prepared
            };
        }
    };
    if !routed.forwards() {
        return routed;
    }
    if !tables::has_room(&connection.flow, &mut connection.reverse_key) {
        return Decision::drop(Reason::TableFull);
    }
    let inserted = snat::insert(hook, packet, connection);
    if inserted.forwards() {
        count(packet, choice);
    }
    inserted
}

/// Tells whether the flow is new. XDP records its choice too: if TC chose again, local backends would
/// get less than their share.
#[inline(never)]
fn keep_record<H: Hook>(packet: &Packet, connection: &mut Connection, is_in_doubt: bool) -> bool {
    if is_in_doubt {
        connection.host.slot = NO_SLOT;
    }
    let is_new = !is_in_doubt && host_flow::insert(packet, &mut connection.host);
    host_flow::summarize::<H>(packet, &connection.host, &mut connection.flow);
    is_new
}

#[inline(never)]
fn prepare_record<H: Hook>(
    hook: H,
    packet: &Packet,
    choice: &mut Choice,
    connection: &mut Connection,
    fib: &mut Fib,
) -> Decision {
    if !tag::has_table() {
        return Decision::pass(Reason::NoHostRoute);
    }
    let is_internal = connection.flow.internal;
    let ids = backend::translatable(choice, is_internal);
    if ids.0 == 0 {
        return Decision::drop(Reason::Untranslatable);
    }
    let treatment = route::treatment(hook, packet, choice, &mut connection.flow, fib);
    host_flow::start(
        packet,
        choice,
        ids.with(treatment),
        is_internal,
        &mut connection.host,
    );
    Decision::FORWARD
}

#[inline(always)]
fn refuse<H: Hook>(
    hook: H,
    packet: &Packet,
    choice: &mut Choice,
    connection: &mut Connection,
) -> Decision {
    choice.backend.address = packet.tuple.destination;
    choice.backend.port = WirePort(0);
    if packet.arrival != LOOPBACK_IFINDEX && tag::has_table() {
        host_flow::start(packet, choice, Tag::REFUSE, false, &mut connection.host);
        keep_record::<H>(packet, connection, false);
        return Decision::FORWARD;
    }
    // Nothing can listen on port zero, so the host's own stack sends the reset or the rate-limited
    // ICMP error, and the flow gives it the node port as its source.
    entry::start(packet, Route::Stack, &mut connection.flow);
    connection.flow.to.destination_port = WirePort(0);
    if frontend::is_at_address(choice) {
        // The stack answers only at an address of its own.
        if packet.arrival != LOOPBACK_IFINDEX {
            return Decision::drop(Reason::None);
        }
        connection.flow.to.destination = match packet.is_ipv4() {
            true => Address::from_ipv4_word(u32::from_ne_bytes([127, 0, 0, 1])),
            false => packet.tuple.source,
        };
        connection.flow.hop = hop::to_host(packet, LOOPBACK_IFINDEX);
    }
    snat::insert(hook, packet, connection)
}

/// A port that was just deleted refuses, so that kube-proxy's lagging rules cannot catch its
/// clients, unless a socket of the host has taken the number.
#[inline(never)]
fn is_released<H: Hook>(hook: H, packet: &Packet, choice: &Choice) -> bool {
    let release = backend::recent_release(choice, packet.now);
    matches!(release, Some(ReleaseCause::Deleted))
        && socket::find(hook, &packet.tuple) == Socket::None
}

#[inline(always)]
fn count(packet: &Packet, choice: &mut Choice) {
    counters::count_flow(choice.frontend.slot);
    outcomes::open(packet, choice);
    log(choice);
}

/// The log's level is a constant at load, so the verifier removes the message when it is off.
#[inline(never)]
fn log(choice: &Choice) {
    let octets = choice.backend.address.octets();
    debug!(
        choice,
        "new flow to port {}: backend {:i} port {}",
        choice.dialled.port,
        octets,
        choice.backend.port.number()
    );
}
