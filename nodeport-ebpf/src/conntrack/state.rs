//! Follows a known flow through its states, and decides when it is over.

use nodeport_common::{
    Direction, Flow, Protocol, RECHECK_PERIOD, Sent, Signal, State, Tick, Ticks,
};

use super::{cache, entry, foreign, tables};
use crate::{
    maps::{PENDING, SETTINGS},
    scratch::{Connection, Packet, Table},
    shared::{Entries, Values, field},
};

/// How far past the peer's last acknowledgement a sequence number is believed.
const SEQUENCE_WINDOW: u32 = 1 << 17;
/// How far it can be with a full window in flight.
const MOST_IN_FLIGHT: u32 = 1 << 23;
/// A SYN can bring data, with TCP Fast Open.
const LONGEST_SYN: u32 = 1 << 14;

pub const LONGEST_RESTART: Ticks = Ticks::from_secs(60);

#[inline(always)]
pub fn is_agent_away(now: Tick, span: Ticks) -> bool {
    let settings = SETTINGS.find(&0);
    settings.is_some_and(|settings| !now.is_within(span, field!(settings.heartbeat).get()))
}

/// Removes the flow under the packet's tuple if it has been idle for too long, and tells whether it is gone.
#[inline(always)]
pub fn expire(packet: &Packet, connection: &mut Connection, is_forced: bool) -> bool {
    connection.table = tables::load(&packet.tuple, &mut connection.flow);
    if connection.table == Table::None {
        return false;
    }
    if !complete(packet, connection) {
        return true;
    }
    let is_over = is_forced || is_expired(packet, connection);
    if is_over {
        tables::delete_both(&packet.tuple, connection);
    } else if connection.flow.is_confirmed()
        && !connection.flow.is_unanswered(&connection.reverse)
        && let Some(stored) = tables::in_place(&packet.tuple, connection.table)
    {
        // So that the agent does not ask again at each sweep.
        field!(stored.sent).set(Sent::Nothing);
    }
    is_over
}

/// Loads the other direction, rebuilding it if it was evicted. If its tuple now belongs to another
/// flow, this half is removed.
#[inline(always)]
pub fn complete(packet: &Packet, connection: &mut Connection) -> bool {
    connection.reverse_key = connection.flow.to.reversed();
    if matches!(packet.signal, Signal::Reset) {
        // It may have the newest acknowledgement, which the reset is checked against.
        cache::forget(&connection.reverse_key);
    }
    tables::load_own_reverse(connection);
    let is_whole = match (connection.reverse_table, connection.table) {
        (Table::None, Table::Pending)
            if !foreign::is_expected(packet.now, &connection.reverse_key) =>
        {
            entry::mirror(packet, &connection.flow, &mut connection.reverse);
            connection.reverse.generation = 0;
            connection.reverse.state = State::Opening;
            connection.reverse_table = Table::Pending;
            PENDING.put_new(&connection.reverse_key, &connection.reverse)
        }
        (Table::None, _) => false,
        _ => connection.reverse.to.answers(&packet.tuple),
    };
    if !is_whole {
        tables::delete(&packet.tuple, connection.table, &connection.flow);
    }
    is_whole
}

#[inline(never)]
pub fn is_expired(packet: &Packet, connection: &Connection) -> bool {
    SETTINGS.find(&0).is_some_and(|settings| {
        let timeouts = field!(settings.timeouts).get();
        (connection.flow).is_expired(&connection.reverse, &timeouts, packet.now)
    })
}

/// Whether either end has closed, so that a new SYN is a new connection.
#[inline(always)]
pub fn is_closing(connection: &Connection) -> bool {
    connection.flow.closed || has_finished(&connection.flow) || has_finished(&connection.reverse)
}

#[inline(always)]
fn has_finished(flow: &Flow) -> bool {
    matches!(flow.state, State::Finished)
}

#[inline(always)]
fn distance(sequence: u32, base: u32) -> u32 {
    u32::from_be(sequence).wrapping_sub(u32::from_be(base))
}

#[inline(always)]
pub fn is_just_past(sequence: u32, base: u32) -> bool {
    distance(sequence, base) < SEQUENCE_WINDOW
}

#[inline(always)]
pub fn may_be_in_flight(sequence: u32, acknowledged: u32) -> bool {
    distance(sequence, acknowledged) < MOST_IN_FLIGHT
}

/// Whether a backend's first segment fails to acknowledge our SYN, and so is of another connection.
/// The first release's flows have no number to compare with.
#[inline(always)]
pub fn is_stray(packet: &Packet, Connection { flow, reverse, .. }: &Connection) -> bool {
    matches!(
        (flow.direction, flow.state, reverse.state),
        (Direction::Reply, State::Opening, State::Opening)
    ) && packet.is_tcp()
        && packet.has_transport_header()
        && reverse.acknowledged != 0
        && distance(packet.acknowledgement, reverse.acknowledged) >= LONGEST_SYN
}

/// Applies the packet to the states of both directions.
#[inline(never)]
pub fn advance(packet: &Packet, flow: &mut Flow, reverse: &mut Flow) {
    if !packet.has_transport_header() {
        return;
    }
    match packet.signal {
        Signal::Open => {
            if packet.is_tcp() && matches!(flow.state, State::Opening) {
                flow.acknowledged = packet.sequence;
            }
            return;
        }
        Signal::Reset => {
            if is_genuine_reset(packet, flow, reverse) {
                flow.state = State::Reset;
            } else if may_follow_data_in_flight(packet, flow, reverse) {
                flow.sent = Sent::DoubtfulReset;
            } else if flow.is_confirmed() && !flow.is_unanswered(reverse) {
                // It renews the entry, and answered data would then look newer than its answer.
                flow.sent = Sent::Nothing;
            }
            return;
        }
        _ if flow.is_confirmed() => flow.acknowledged = packet.acknowledgement,
        // This also revives a direction that goes on talking after a reset in its name.
        _ if matches!(flow.direction, Direction::Reply) => answer(packet, flow, reverse),
        _ => confirm(packet, flow, reverse),
    }
    let is_finish = matches!(packet.signal, Signal::Finish);
    if is_finish && flow.is_confirmed() {
        flow.state = State::Finished;
    }
    flow.sent = match flow.sent {
        _ if !packet.is_tcp() => Sent::Nothing,
        _ if is_finish => Sent::Finish,
        // With TCP Fast Open a backend can finish before the handshake does.
        Sent::Finish if !flow.is_confirmed() => Sent::Finish,
        _ if packet.has_payload() => Sent::Data,
        _ => Sent::Nothing,
    };
}

#[inline(always)]
fn answer(packet: &Packet, reply: &mut Flow, request: &Flow) {
    if !matches!(reply.state, State::Answered) || matches!(packet.signal, Signal::Answer) {
        reply.state = State::Answered;
        reply.acknowledged = packet.sequence;
    } else if packet.is_udp()
        && (request.is_confirmed() || !packet.now.is_within(RECHECK_PERIOD, reply.created))
    {
        reply.state = State::Established;
    }
}

/// Backends answer every SYN, so only a client that has heard the answer proves its address.
#[inline(always)]
fn confirm(packet: &Packet, request: &mut Flow, reply: &mut Flow) {
    if matches!(reply.state, State::Answered) {
        if packet.is_tcp() {
            if !is_just_past(packet.acknowledgement, reply.acknowledged) {
                return;
            }
            reply.acknowledged = packet.sequence;
        }
        reply.state = match reply.sent {
            Sent::Finish => State::Finished,
            _ => State::Established,
        };
    }
    if reply.is_confirmed() {
        request.state = State::Established;
        request.acknowledged = packet.acknowledgement;
    }
}

/// Such a reset only shortens the flow's life, and only if its sender then stays silent.
#[inline(always)]
fn may_follow_data_in_flight(packet: &Packet, flow: &Flow, reverse: &Flow) -> bool {
    packet.is_tcp()
        && (packet.now).is_within(Ticks(2 * RECHECK_PERIOD.0), flow.checked)
        && is_just_past(packet.acknowledgement, flow.acknowledged)
        && may_be_in_flight(packet.sequence, reverse.acknowledged)
}

/// A reset is checked against what the *other* end has acknowledged, which its forger cannot set.
#[inline(always)]
fn is_genuine_reset(packet: &Packet, flow: &Flow, reverse: &Flow) -> bool {
    let sequence = packet.sequence;
    match packet.tuple.protocol {
        _ if !reverse.is_confirmed() => true,
        Protocol::TCP => is_just_past(sequence, reverse.acknowledged),
        _ => sequence == flow.acknowledged || sequence == reverse.acknowledged,
    }
}

/// Stores what the packet changed, in the table where the flow now belongs.
#[inline(never)]
pub fn save(packet: &Packet, connection: &mut Connection) {
    let Connection { flow, reverse, .. } = connection;
    if matches!(flow.sent, Sent::DoubtfulReset) {
        // The next packet must be seen, since it lifts the doubt.
        flow.generation = 0;
    }
    if packet.is_udp() && packet.now.is_within(RECHECK_PERIOD, flow.created) {
        // The first packet that makes it a stream must be seen too.
        flow.checked = flow.created;
    }
    if packet.is_udp()
        && matches!(
            (flow.state, reverse.state),
            (State::Answered, State::Opening)
        )
        && reverse.generation != 0
        && let Some(request) = tables::in_place(&connection.reverse_key, connection.reverse_table)
    {
        // So must the request that confirms it.
        field!(request.generation).set(0);
    }
    let was_closed = flow.closed;
    let is_closed = matches!(flow.state, State::Reset)
        || matches!(reverse.state, State::Reset)
        || (has_finished(flow) && has_finished(reverse));
    (flow.closed, reverse.closed) = (is_closed, is_closed);

    if !is_closed && flow.is_confirmed() && reverse.is_confirmed() {
        let must_move = connection.table != Table::Established;
        if must_move && tables::promote(&packet.tuple, connection) {
            return;
        }
        if must_move || packet.is_udp() {
            remember_confirmation(connection);
        }
    } else if is_closed != was_closed {
        return tables::demote(&packet.tuple, connection);
    }
    // Only this direction's entry is written: another CPU may be at work on the other.
    if let Some(stored) = tables::in_place(&packet.tuple, connection.table) {
        let flow = &connection.flow;
        field!(stored.hop).set(flow.hop);
        field!(stored.arrival).set(flow.arrival);
        field!(stored.acknowledged).set(flow.acknowledged);
        field!(stored.revision).set(flow.revision);
        field!(stored.slot).set(flow.slot);
        field!(stored.state).set(flow.state);
        field!(stored.sent).set(flow.sent);
        field!(stored.checked).set(flow.checked);
        field!(stored.generation).set(flow.generation);
    }
}

/// For a flow that was confirmed without moving: UDP, or a connection that found no room.
#[inline(always)]
fn remember_confirmation(connection: &Connection) {
    if let Some(stored) = tables::in_place(&connection.reverse_key, connection.reverse_table)
        && matches!(field!(stored.state).get(), State::Answered)
    {
        field!(stored.acknowledged).set(connection.reverse.acknowledged);
        field!(stored.state).set(connection.reverse.state);
    }
}
