//! Packets that leave with no flow of ours, but go to one of our backends or come from a node port.
//!
//! The host and netfilter's masquerade choose ports without asking us. Their flows are recorded so
//! that ours keep clear, and one that meets a live flow of ours gets another source port.

use nodeport_common::*;

use super::snat;
use crate::{
    conntrack::{entry, foreign, nat_use, state, tables},
    decision::Decision,
    hook::Hook,
    maps::ADDRESSES,
    packet::interest,
    scratch::{Connection, Packet, Table},
    shared::Values,
};

#[inline(never)]
pub fn avoid<H: Hook>(hook: H, packet: &Packet, connection: &mut Connection) -> Decision {
    let tuple = &packet.tuple;
    if !is_worth_recording(packet) {
        return Decision::PASS;
    }
    connection.reverse_key = tuple.reversed();
    connection.reverse_key.side = Side::Ingress;
    // The record comes first, so that of two CPUs at least one sees the other's flow. An old record
    // does not show that the tuple is free of ours.
    let is_known = foreign::note(packet, &connection.reverse_key);
    let may_clash =
        packet.opens_flow() && nat_use::may_have_flows(&tuple.destination, tuple.destination_port);
    if !may_clash || !tables::load_reverse(connection) || is_given_up(packet, connection, is_known)
    {
        return Decision::PASS;
    }
    foreign::forget(&connection.reverse_key);
    entry::start(packet, Route::Masquerade, &mut connection.flow);
    snat::insert(hook, packet, connection).after(Decision::forward(Reason::SourcePortChanged))
}

/// Whether the entry that has the reply tuple is of no live flow. That of an ended one is removed.
#[inline(never)]
fn is_given_up(packet: &Packet, connection: &mut Connection, is_known: bool) -> bool {
    let key = connection.reverse.to.reversed();
    connection.table = tables::load(&key, &mut connection.flow);
    let is_whole =
        connection.table != Table::None && connection.flow.to.answers(&connection.reverse_key);
    if !is_whole && is_known && packet.is_udp() {
        // Another CPU is trying the port, and will find the record.
        return true;
    }
    if !is_whole {
        connection.flow = connection.reverse;
    }
    if !connection.reverse.closed && !state::is_expired(packet, connection) {
        return false;
    }
    if is_whole {
        tables::delete(&key, connection.table, &connection.flow);
    }
    tables::delete(
        &connection.reverse_key,
        connection.reverse_table,
        &connection.reverse,
    );
    true
}

#[inline(always)]
fn is_worth_recording(packet: &Packet) -> bool {
    let tuple = &packet.tuple;
    // Its replies would look like a new flow to that node port.
    let is_from_node_port = || {
        packet.is_udp()
            && interest::may_be_served(&tuple.source, tuple.source_port)
            && ADDRESSES.has(&tuple.source)
    };
    packet.has_transport_header()
        && (interest::may_be_backend(&tuple.destination, tuple.destination_port)
            || is_from_node_port())
}
