//! Records of other people's flows, each under its reply tuple at ingress.

use nodeport_common::*;

use crate::{
    maps::{ADDRESSES, FOREIGN, FOREIGN_PORTS, FOREIGN_USE},
    packet::interest,
    scratch::Packet,
    shared::{Entries, Shared, Values, field},
};

/// A record's lifetime once an end has closed: the backend's TIME_WAIT.
const CLOSING: Ticks = Ticks::from_secs(60);
/// A peer's records are not looked for once none has been renewed for this long. The agent renews those
/// of idle connections.
const MEMORY: Ticks = Ticks::from_secs(600);

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Claim {
    None,
    Closing,
    /// A TCP connection that may have ended unseen. The backend's answer to a SYN would tell.
    Quiet,
    Live,
}

/// What somebody else's flow makes of this reply tuple.
#[inline(always)]
pub fn claim(now: Tick, reply: &Tuple) -> Claim {
    let Some(ForeignFlow { seen, lifetime }) =
        live_record(now, &at_ingress(reply)).map(Shared::get)
    else {
        return Claim::None;
    };
    match reply.protocol {
        Protocol::TCP if lifetime.0 == CLOSING.0 => Claim::Closing,
        Protocol::TCP if !now.is_within(RECHECK_PERIOD, seen) => Claim::Quiet,
        _ => Claim::Live,
    }
}

/// Whether somebody else's flow is waiting for replies with this tuple.
#[inline(never)]
pub fn is_expected(now: Tick, reply: &Tuple) -> bool {
    live_record(now, &at_ingress(reply)).is_some()
}

/// Whether somebody else's flow with this tuple, in either direction, has sent within `span`.
#[inline(never)]
pub fn is_active(now: Tick, tuple: &Tuple, span: Ticks) -> bool {
    let has_sent = |reply: &Tuple| {
        let record = FOREIGN.read(&at_ingress(reply));
        record.is_some_and(|record| now.is_within(span, record.seen))
    };
    has_sent(tuple) || has_sent(&tuple.reversed())
}

/// Whether the packet belongs to a recorded flow, in either direction.
#[inline(never)]
pub fn is_recorded(packet: &Packet) -> bool {
    is_expected(packet.now, &packet.tuple) || is_expected(packet.now, &packet.tuple.reversed())
}

/// Records a packet that is leaving, and tells whether its flow was known.
#[inline(never)]
pub fn note(packet: &Packet, reply: &Tuple) -> bool {
    note_peer(packet.now, reply);
    if let Some(record) = live_record(packet.now, reply) {
        record.set(after(packet, record.get()));
        return true;
    }
    let blank = ForeignFlow {
        seen: packet.now,
        lifetime: Ticks(0),
    };
    let record = after(packet, blank);
    // A TCP connection whose record was evicted still shows itself, by its answer to our SYN.
    let must_last =
        !packet.is_tcp() && !packet.network.stack_only && ADDRESSES.has(&reply.destination);
    if !(must_last && FOREIGN_PORTS.put(reply, &record)) {
        FOREIGN.put(reply, &record);
    }
    false
}

/// For a connection that has shown itself by this reply.
#[inline(never)]
pub fn note_reply(packet: &Packet) {
    let record = ForeignFlow {
        seen: packet.now,
        lifetime: CLOSING,
    };
    note_peer(packet.now, &packet.tuple);
    FOREIGN.put_new(&packet.tuple, &record);
}

#[inline(always)]
fn last_use(reply: &Tuple) -> Option<Shared<Tick>> {
    FOREIGN_USE.find(&nat_cell(&reply.source, reply.source_port))
}

#[inline(always)]
fn note_peer(now: Tick, reply: &Tuple) {
    // Every CPU reads these cells, so they are seldom written.
    if let Some(last) = last_use(reply)
        && now.0.abs_diff(last.get().0) > RECHECK_PERIOD.0
    {
        last.set(now);
    }
}

#[inline(always)]
pub fn forget(reply: &Tuple) {
    FOREIGN_PORTS.delete(reply);
    FOREIGN.delete(reply);
}

#[inline(always)]
fn at_ingress(tuple: &Tuple) -> Tuple {
    Tuple {
        side: Side::Ingress,
        ..*tuple
    }
}

#[inline(always)]
fn live_record(now: Tick, key: &Tuple) -> Option<Shared<ForeignFlow>> {
    last_use(key).filter(|last| now.is_within(MEMORY, last.get()))?;
    let is_live = |&record: &Shared<ForeignFlow>| {
        // The flow cache hides packets for up to a recheck period.
        let lifetime = Ticks(field!(record.lifetime).get().0 + RECHECK_PERIOD.0);
        now.is_within(lifetime, field!(record.seen).get())
    };
    (FOREIGN_PORTS.find(key).filter(is_live)).or_else(|| FOREIGN.find(key).filter(is_live))
}

/// The record after this packet. A new one has had no lifetime.
#[inline(always)]
fn after(packet: &Packet, last: ForeignFlow) -> ForeignFlow {
    const TIMEOUTS: Timeouts = Timeouts::NETFILTER;
    // The agent extends a record for as long as conntrack keeps its entry, but not on every host.
    let is_stream = || {
        !packet.now.is_within(RECHECK_PERIOD, last.seen)
            || last.lifetime.0 > TIMEOUTS.udp_unconfirmed.0
            || interest::may_be_served(&packet.tuple.source, packet.tuple.source_port)
    };
    ForeignFlow {
        seen: packet.now,
        lifetime: match packet.signal {
            _ if packet.is_udp() && is_stream() => TIMEOUTS.udp_established,
            _ if packet.is_udp() => TIMEOUTS.udp_unconfirmed,
            Signal::Finish | Signal::Reset => CLOSING,
            // The last ACK does not lengthen it again.
            Signal::Data if last.lifetime.0 != 0 => last.lifetime,
            _ => TIMEOUTS.established,
        },
    }
}
