//! Shows a flow's first packets to the count of outcomes and to failover, whichever its route.

use nodeport_common::*;

use super::{failover, outcomes};
use crate::{
    conntrack::tables,
    hook::Hook,
    scratch::{Choice, Connection, Packet},
    shared::{Shared, field},
};

/// For a flow of the programs' own NAT, before the packet changes its state. Tells whether it is to
/// be given up for one to another backend.
#[inline(never)]
pub fn of_own_flow(packet: &Packet, connection: &mut Connection, choice: &mut Choice) -> bool {
    let Connection { flow, reverse, .. } = connection;
    if flow.slot == NO_SLOT || !matches!(flow.state, State::Opening) {
        return false;
    }
    let (attempt, backend) = (&mut choice.attempt, &mut choice.backend);
    if matches!(flow.direction, Direction::Reply) {
        attempt.client = flow.to.reversed();
        (backend.address, backend.port) = (packet.tuple.source, packet.tuple.source_port);
        attempt.describe(flow.slot, backend, flow.created);
        let outcome = packet.outcome();
        if matches!(outcome, Outcome::None) {
            return false;
        }
        failover::hear(packet, attempt, !flow.was_refused);
        flow.was_refused = !matches!(outcome, Outcome::Answered);
        if let Some(stored) = tables::in_place(&packet.tuple, connection.table) {
            field!(stored.was_refused).set(flow.was_refused);
        }
        return false;
    }
    if packet.is_udp() || !packet.has_transport_header() {
        return false;
    }
    if !matches!(packet.signal, Signal::Open) {
        failover::confirm(packet, flow.slot, attempt);
        return false;
    }
    attempt.client = packet.tuple;
    (backend.address, backend.port) = (flow.to.destination, flow.to.destination_port);
    attempt.describe(flow.slot, backend, flow.created);
    matches!(reverse.state, State::Opening) && failover::is_due(packet, flow.internal, choice)
}

/// The same for a flow on the host route, whose record `connection` has as it was before the packet.
#[inline(never)]
pub fn of_host_flow<H: Hook>(
    packet: &Packet,
    stored: Shared<HostFlow>,
    connection: &Connection,
    choice: &mut Choice,
) -> bool {
    let record = &connection.host;
    if record.slot == NO_SLOT {
        return false;
    }
    let has_gone_on = !H::IS_EGRESS
        && packet.is_tcp()
        && packet.has_transport_header()
        && matches!(packet.signal, Signal::Data);
    if record.is_answered() {
        if has_gone_on {
            failover::confirm(packet, record.slot, &mut choice.attempt);
        }
        return false;
    }
    let is_first = record.reply_arrival == NO_DEVICE;
    choice.attempt.client = connection.reverse_key;
    choice.backend = record.backend;
    (choice.attempt).describe(record.slot, &record.backend, record.created);
    if H::IS_EGRESS {
        match packet.outcome() {
            Outcome::None => return false,
            Outcome::Answered => {}
            _ => field!(stored.reply_arrival).set(ONLY_REFUSALS),
        }
        failover::hear(packet, &choice.attempt, is_first);
        return false;
    }
    if has_gone_on && record.internal {
        field!(stored.reply_arrival).set(UNSEEN_DEVICE);
        outcomes::settle(packet, &choice.attempt, Outcome::Answered, is_first);
        failover::note_answer(&choice.attempt, packet.acknowledgement);
        failover::confirm(packet, record.slot, &mut choice.attempt);
        return false;
    }
    matches!(packet.signal, Signal::Open)
        && packet.arrival == record.request_arrival
        && failover::is_due(packet, record.internal, choice)
}
