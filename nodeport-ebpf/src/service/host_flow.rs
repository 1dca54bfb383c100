//! Flows on the host route. Their packets are never rewritten here: requests get the flow's tag at
//! ingress, and both directions are counted.
//!
//! For the flow cache and the counters a record is summed up as a [`Flow`] of the route `Foreign`.

use nodeport_common::*;

use super::{backend, frontend, handshake};
use crate::{
    conntrack::entry,
    decision::Decision,
    hook::Hook,
    maps::{HOST_FLOWS, HOST_USE, INTERFACES, SETTINGS},
    nat::{abort, tag},
    packet::interest,
    routing::fib,
    scratch::{Choice, Connection, Fib, Packet},
    shared::{Entries, Shared, Values, field},
};

/// A summary has no hop, so the tag takes the place of its device.
#[inline(always)]
pub fn tag_of(summary: &Flow) -> Tag {
    Tag(summary.hop.ifindex)
}

/// And the [`Lane`] that of its link addresses.
#[inline(always)]
pub fn lane_of(summary: &Flow) -> u32 {
    summary.hop.link_addresses[0]
}

#[inline(always)]
pub fn set_lane(summary: &mut Flow, lane: Lane) {
    summary.hop.link_addresses[0] = lane as u32;
}

#[inline(always)]
pub fn summarize<H: Hook>(packet: &Packet, record: &HostFlow, summary: &mut Flow) {
    entry::start(packet, Route::Foreign, summary);
    if H::IS_EGRESS {
        summary.direction = Direction::Reply;
    } else {
        summary.to.destination = record.backend.address;
        summary.to.destination_port = record.backend.port;
    }
    summary.hop.ifindex = record.tag.0;
    set_lane(summary, Lane::Young);
    summary.slot = record.slot;
    summary.revision = record.revision;
    summary.internal = record.internal;
    // Only such a summary is cached.
    if !record.is_refused() {
        summary.state = State::Established;
    }
}

#[inline(always)]
pub fn start(packet: &Packet, choice: &Choice, tag: Tag, is_internal: bool, record: &mut HostFlow) {
    let is_refused = choice.backend.port.0 == 0;
    *record = HostFlow {
        backend: choice.backend,
        tag,
        slot: if is_refused {
            NO_SLOT
        } else {
            choice.frontend.slot
        },
        revision: choice.frontend.revision,
        created: packet.now,
        seen: packet.now,
        request_arrival: packet.arrival,
        reply_arrival: NO_DEVICE,
        client_finished: false,
        backend_finished: false,
        internal: is_internal,
        superseded: false,
    };
}

/// Tells whether the record is new. If another CPU has opened the flow meanwhile, its choice stands.
#[inline(always)]
pub fn insert(packet: &Packet, record: &mut HostFlow) -> bool {
    if let Some(is_used) = HOST_USE.find(&port_cell(packet.tuple.destination_port))
        && is_used.get() == 0
    {
        is_used.set(1);
    }
    if HOST_FLOWS.put_new(&packet.tuple, record) {
        return true;
    }
    if let Some(stored) = HOST_FLOWS.find(&packet.tuple) {
        stored.copy_to(record);
    }
    false
}

/// Leaves the summary in `connection.flow`. A plain pass means that the packet is of no such flow.
#[inline(never)]
pub fn resume<H: Hook>(
    hook: H,
    packet: &Packet,
    connection: &mut Connection,
    choice: &mut Choice,
    fib: &mut Fib,
) -> Decision {
    let Connection {
        flow: summary,
        reverse_key: key,
        host: record,
        ..
    } = connection;
    *key = if H::IS_EGRESS {
        packet.tuple.reversed()
    } else {
        packet.tuple
    };
    key.side = Side::Ingress;
    let is_possible = interest::may_be_served(&key.destination, key.destination_port)
        && (HOST_USE.read(&port_cell(key.destination_port))).is_some_and(|is_used| is_used != 0);
    let Some(stored) = is_possible.then(|| HOST_FLOWS.find(key)).flatten() else {
        return Decision::PASS;
    };
    stored.copy_to(record);
    summarize::<H>(packet, record, summary);
    let Some(skb) = hook.skb() else {
        return Decision::FORWARD;
    };
    if packet.is_icmp_error() {
        handshake::of_host_flow::<H>(packet, stored, connection, choice);
        return Decision::FORWARD;
    }
    let vetted = match H::IS_EGRESS {
        true => vet_reply(hook, packet, stored, connection, fib),
        false => vet_request(hook, packet, stored, connection, fib),
    };
    if !vetted.forwards() {
        return vetted;
    }

    let is_reopened = !H::IS_EGRESS && packet.opens_flow();
    let standing = standing(packet, connection, choice, is_reopened);
    if standing == Standing::Superseded {
        field!(stored.superseded).set(true);
        return Decision::drop(Reason::Superseded);
    }
    if standing == Standing::Over {
        HOST_FLOWS.delete(&connection.reverse_key);
        return Decision::PASS;
    }
    if handshake::of_host_flow::<H>(packet, stored, connection, choice)
        && abort::reset_and_repeat(skb, packet)
    {
        HOST_FLOWS.delete(&connection.reverse_key);
        return Decision::pass(Reason::Failover);
    }
    if standing == Standing::Renewed {
        field!(stored.slot).set(connection.flow.slot);
        field!(stored.revision).set(connection.flow.revision);
    }
    field!(stored.seen).set(packet.now);
    let is_reset = matches!(packet.signal, Signal::Reset);
    if is_reset || matches!(packet.signal, Signal::Finish) {
        if is_reset || !H::IS_EGRESS {
            field!(stored.client_finished).set(true);
        }
        if is_reset || H::IS_EGRESS {
            field!(stored.backend_finished).set(true);
        }
    }
    Decision::FORWARD
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Live,
    /// A newer revision of the Service has vouched for the backend.
    Renewed,
    /// The packet may start another flow, which conntrack will let it.
    Over,
    /// Conntrack would send it on to a backend that must not get it.
    Superseded,
}

#[inline(always)]
fn standing(
    packet: &Packet,
    connection: &mut Connection,
    choice: &mut Choice,
    is_reopened: bool,
) -> Standing {
    let (key, record) = (&connection.reverse_key, &connection.host);
    // An `Option` of the timeouts would be copied with its registers unset, which verifiers refuse.
    let is_expired = |settings: Shared<Settings>| {
        record.is_expired(key, &field!(settings.timeouts).get(), packet.now)
    };
    // Conntrack's timeouts are its own, so only a packet that can open a flow may end one by ours.
    if is_reopened
        && (record.is_refused() || record.is_closed() || SETTINGS.find(&0).is_some_and(is_expired))
    {
        return Standing::Over;
    }
    let mut standing = Standing::Live;
    if (is_reopened || packet.is_udp()) && backend::has_changed(&connection.flow) {
        frontend::locate(key, choice);
        choice.backend = record.backend;
        let release = backend::recent_release(choice, packet.now);
        if matches!(release, Some(ReleaseCause::HandedOver)) && frontend::find(choice).is_none() {
            return Standing::Over;
        }
        if !backend::still_serves(packet, &mut connection.flow, choice) {
            return Standing::Superseded;
        }
        standing = Standing::Renewed;
    }
    match is_reopened && (record.client_finished || record.backend_finished) {
        true => Standing::Over,
        false => standing,
    }
}

/// Conntrack would translate a forged packet, so it is dropped here.
#[inline(always)]
fn vet_request<H: Hook>(
    hook: H,
    packet: &Packet,
    stored: Shared<HostFlow>,
    connection: &mut Connection,
    fib: &mut Fib,
) -> Decision {
    let known = connection.host.request_arrival;
    if known == packet.arrival {
        return Decision::FORWARD;
    }
    if !fib::load_arrival(hook, packet, &mut fib.arrival) {
        return Decision::PASS;
    }
    // It has been counted at the bridge's port.
    if (INTERFACES.read(&known)).is_some_and(|port| port.routed_ifindex == packet.arrival) {
        connection.flow.slot = NO_SLOT;
        return Decision::FORWARD;
    }
    if !fib::is_believable(hook, packet, &connection.flow.to, &mut fib.query) {
        return Decision::drop(Reason::Spoofed);
    }
    field!(stored.request_arrival).set(packet.arrival);
    Decision::FORWARD
}

/// The first reply is believed, since conntrack may have an older choice than the record's.
#[inline(always)]
fn vet_reply<H: Hook>(
    hook: H,
    packet: &Packet,
    stored: Shared<HostFlow>,
    connection: &Connection,
    fib: &mut Fib,
) -> Decision {
    let record = &connection.host;
    if record.reply_arrival == packet.arrival {
        return Decision::FORWARD;
    }
    if record.is_answered()
        && tag::has_table()
        && !fib::may_be_behind(hook, packet, &record.backend, &mut fib.query)
    {
        return Decision::drop(Reason::Spoofed);
    }
    field!(stored.reply_arrival).set(packet.arrival);
    Decision::FORWARD
}
