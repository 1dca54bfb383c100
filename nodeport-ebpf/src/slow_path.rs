//! Whatever an entry alone cannot settle: new flows, changes of state, and hops that have grown old.

use nodeport_common::*;

use crate::{
    conntrack::{foreign, nat_use, state, tables},
    counters,
    decision::{Action, Decision},
    hook::Hook,
    nat::{clash, detour, snat},
    packet::interest,
    routing::{fib, hop},
    scratch::{Choice, Connection, Fib, Packet, Table},
    service::{admit, backend, handshake, host_flow},
};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
enum Resumed {
    Live,
    /// The packet is translated by the entry, but tells nothing of the flow's state.
    Related,
    /// The flow has ended, and the packet may start another.
    Gone,
    /// The frame is for another host, or of another connection.
    Passing,
    Forged,
}

#[inline(always)]
pub fn is_for_tc<H: Hook>(route: Route) -> bool {
    H::IS_XDP && !matches!(route, Route::Direct)
}

/// Leaves the translation in `connection.flow`, which may hold the packet's entry already.
#[inline(never)]
pub fn decide<H: Hook>(
    hook: H,
    packet: &Packet,
    connection: &mut Connection,
    choice: &mut Choice,
    fib: &mut Fib,
) -> Decision {
    if !packet.has_valid_header() {
        return Decision::pass(Reason::Malformed);
    }
    if connection.table == Table::None {
        let on_host_route = host_flow::resume(hook, packet, connection, choice, fib);
        if on_host_route.action() != Action::Pass || on_host_route.has_reason() {
            return on_host_route;
        }
        if nat_use::may_have_entry(&packet.tuple) {
            connection.table = tables::load(&packet.tuple, &mut connection.flow);
        }
    }
    let resumed = match connection.table {
        Table::None => Resumed::Gone,
        _ if is_for_tc::<H>(connection.flow.route) => return Decision::PASS,
        _ => resume(hook, packet, connection, choice, fib),
    };
    let opened = match resumed {
        Resumed::Live | Resumed::Related => Decision::FORWARD,
        Resumed::Passing => Decision::PASS,
        Resumed::Forged => Decision::pass(Reason::Forged),
        Resumed::Gone => open(hook, packet, connection, choice, fib),
    }
    .blurred(&mut connection.decision);
    if !opened.forwards() || matches!(connection.flow.route, Route::Foreign) {
        return opened;
    }
    let routed = hop::refresh(hook, packet, &mut connection.flow, fib)
        .after(opened)
        .blurred(&mut connection.decision);
    if resumed == Resumed::Live {
        state::save(packet, connection);
    }
    if H::IS_XDP || !routed.forwards() {
        routed
    } else if is_sctp_fragment(packet) {
        Decision::drop(Reason::SctpFragment)
    } else if !H::IS_EGRESS && matches!(connection.flow.hop.transmit, Transmit::Detour) {
        detour::begin(packet, connection)
    } else {
        routed
    }
}

#[inline(always)]
fn open<H: Hook>(
    hook: H,
    packet: &Packet,
    connection: &mut Connection,
    choice: &mut Choice,
    fib: &mut Fib,
) -> Decision {
    if H::IS_EGRESS
        && interest::has_frontends()
        && admit::is_own_call(hook, packet, connection, choice)
    {
        Decision::DIVERT
    } else if H::IS_EGRESS {
        clash::avoid(hook, packet, connection)
    } else if admit::is_candidate(hook, packet, &mut fib.arrival) {
        admit::open(hook, packet, choice, connection, fib)
    } else {
        Decision::PASS
    }
}

#[inline(never)]
fn resume<H: Hook>(
    hook: H,
    packet: &Packet,
    connection: &mut Connection,
    choice: &mut Choice,
    fib: &mut Fib,
) -> Resumed {
    let flow = &mut connection.flow;
    if matches!(flow.route, Route::Detour) {
        return match detour::is_live(packet, flow) {
            true => Resumed::Related,
            false => Resumed::Gone,
        };
    }
    if packet.is_icmp_error() {
        handshake::of_own_flow(packet, connection, choice);
        return Resumed::Related;
    }
    if flow.arrival != packet.arrival {
        if !H::IS_EGRESS && !fib::load_arrival(hook, packet, &mut fib.arrival) {
            return Resumed::Passing;
        }
        if !fib::is_believable(hook, packet, &flow.to, &mut fib.query) {
            return Resumed::Forged;
        }
        flow.arrival = packet.arrival;
        flow.generation = 0;
    }
    if !state::complete(packet, connection) {
        return Resumed::Gone;
    }
    if state::is_expired(packet, connection) || is_superseded(packet, connection, choice) {
        tables::delete_both(&packet.tuple, connection);
        return Resumed::Gone;
    }
    if !H::IS_EGRESS && state::is_stray(packet, connection) {
        return match H::IS_XDP {
            true => Resumed::Passing,
            false => give_up_port(packet, connection),
        };
    }
    if handshake::of_own_flow(packet, connection, choice) {
        tables::delete_both(&packet.tuple, connection);
        counters::count_reason(Reason::Failover);
        return Resumed::Gone;
    }
    state::advance(packet, &mut connection.flow, &mut connection.reverse);
    Resumed::Live
}

/// The backend has another connection on the flow's tuple. A bare ACK is its answer to our SYN, and
/// has the client try again at once; the reset that the client sends first then finds no flow.
#[inline(always)]
fn give_up_port(packet: &Packet, connection: &Connection) -> Resumed {
    foreign::note_reply(packet);
    tables::delete_both(&packet.tuple, connection);
    counters::count_reason(Reason::SourcePortTaken);
    match matches!(packet.signal, Signal::Data) && !packet.has_payload() {
        true => Resumed::Related,
        false => Resumed::Passing,
    }
}

/// Whether the packet must get a fresh choice of backend, or none.
#[inline(always)]
fn is_superseded(packet: &Packet, connection: &mut Connection, choice: &mut Choice) -> bool {
    let is_request = matches!(connection.flow.direction, Direction::Request);
    let is_reopened = is_request && matches!(packet.signal, Signal::Open);
    let is_refusal = is_request && connection.flow.to.destination_port.0 == 0;
    if is_refusal {
        return packet.opens_flow();
    }
    if is_reopened && state::is_closing(connection) {
        return true;
    }
    if is_request
        && packet.opens_flow()
        && !hop::is_fresh(packet, &connection.flow)
        && snat::has_lost_source(&connection.flow)
    {
        return true;
    }
    if !((is_reopened || packet.is_udp()) && backend::has_changed(&connection.flow)) {
        return false;
    }
    backend::recall(packet, connection, choice);
    !backend::still_serves(packet, &mut connection.flow, choice)
}

#[inline(always)]
fn is_sctp_fragment(packet: &Packet) -> bool {
    matches!(packet.tuple.protocol, Protocol::SCTP)
        && matches!(
            packet.kind,
            PacketKind::FirstFragment | PacketKind::LaterFragment
        )
}
