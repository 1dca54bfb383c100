//! Gives a new flow its source address, and a source port that makes its reply tuple its own.

use nodeport_common::*;

use crate::{
    clock::random_below,
    conntrack::{
        cache, entry, established,
        foreign::{self, Claim},
        nat_use, share, tables,
    },
    decision::Decision,
    hook::{
        Hook,
        socket::{self, Socket},
    },
    maps::{ADDRESSES, PENDING, SOURCES, longest_match},
    packet::interest,
    scratch::{self, Connection, Packet, PortSearch, Table},
    shared::{Entries, Values, field},
};

/// Lower ports would lend the client the trust that some servers give to a host's root.
const FIRST_SOURCE_PORT: u32 = 1024;
/// With 50,000 of the ports to one backend taken, all of these miss once in 10^14 flows.
const ATTEMPTS: u32 = 128;
/// A closed flow's port is a second choice, since the backend may hold it in TIME_WAIT.
const TAKE_CLOSED_FROM: u32 = 8;
/// That of a TCP connection in doubt is the last, so that a flood cannot keep every port.
const TAKE_DOUBTFUL_FROM: u32 = 32;
/// A handshake that is younger is not in doubt.
const HANDSHAKE: Ticks = Ticks::from_secs(1);

/// Gives the tuple the address that this host reaches its destination from, by that device.
#[inline(always)]
pub fn use_source_of(ifindex: u32, to: &mut Tuple) -> Decision {
    let Some(source) = longest_match(&SOURCES, ifindex, &to.destination) else {
        return Decision::drop(Reason::NoSourceAddress);
    };
    to.source = source;
    Decision::FORWARD
}

/// Whether the request's translated source is no longer this host's, so that no reply would come.
#[inline(never)]
pub fn has_lost_source(flow: &Flow) -> bool {
    let to = &flow.to;
    matches!(flow.route, Route::Direct | Route::Loopback)
        && !ADDRESSES.has(&to.source)
        && !longest_match(&SOURCES, flow.hop.ifindex, &to.destination)
            .is_some_and(|source| source.is(&to.source))
}

/// Stores both directions of the packet's new flow.
#[inline(never)]
pub fn insert<H: Hook>(hook: H, packet: &Packet, connection: &mut Connection) -> Decision {
    let Connection {
        flow,
        reverse,
        reverse_key,
        table,
        ..
    } = connection;
    if packet.is_tcp() {
        flow.acknowledged = packet.sequence;
    }
    *table = tables::first_table(flow);
    entry::mirror(packet, flow, reverse);
    if matches!(flow.route, Route::Direct) {
        reverse.arrival = flow.hop.ifindex;
    } else {
        reverse.generation = 0;
    }
    *reverse_key = flow.to.reversed();
    nat_use::note(&packet.tuple, &flow.to);
    if insert_reply(hook, reverse_key, reverse, *table).is_none() {
        return Decision::drop(Reason::NoReplyPort);
    }
    flow.to.source_port = reverse_key.destination_port;
    if packet.is_udp() {
        // The other protocols' answers are not routine, and so remove an old copy themselves.
        cache::forget(reverse_key);
    }
    if tables::insert(&packet.tuple, *table, flow) {
        if *table == Table::Established {
            share::count(flow.slot, 1);
        }
        return Decision::FORWARD;
    }
    // Another CPU has opened the same flow meanwhile, and its choice stands.
    tables::take_back(reverse_key, *table);
    *table = tables::load(&packet.tuple, flow);
    match table {
        Table::None => Decision::drop(Reason::Busy),
        _ => Decision::FORWARD,
    }
}

/// Leaves the port that it found in `key`.
#[inline(always)]
fn insert_reply<H: Hook>(hook: H, key: &mut Tuple, reply: &Flow, table: Table) -> Option<()> {
    // SAFETY: the reference ends before the search starts.
    let search = unsafe { scratch::port_search() }?;
    search.key = *key;
    search.entry = *reply;
    search.table = table;
    // A connection of the host that has been idle since before we watched is in no map of ours.
    let may_meet_socket =
        matches!(key.side, Side::Ingress) && matches!(key.protocol, Protocol::TCP);
    let mut attempts = 0;
    for _ in 0..4 {
        let found = nodeport_find_port(attempts);
        if found == 0 {
            return None;
        }
        (attempts, key.destination_port) = (found >> 16, WirePort(found as u16));
        if !may_meet_socket || socket::find(hook, key) != Socket::Connected {
            return Some(());
        }
        PENDING.delete(key);
    }
    None
}

/// Inserts the search's entry, with the client's own port or else random ones. Returns the number of
/// attempts made so far in the upper half and the port in the lower, or zero if all have failed.
///
/// Exported, so that the verifier checks it once rather than at each call.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn nodeport_find_port(attempts_made: u32) -> u32 {
    for attempt in 0..ATTEMPTS {
        let found = nodeport_try_port(attempts_made + attempt);
        if found != 0 {
            return found;
        }
    }
    0
}

/// Exported, as [`nodeport_find_port`] is.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn nodeport_try_port(attempt: u32) -> u32 {
    // SAFETY: the reference ends with this function, whose callers hold none.
    let Some(PortSearch { key, entry, table }) = (unsafe { scratch::port_search() }) else {
        return 0;
    };
    if attempt != 0 {
        let port = FIRST_SOURCE_PORT + random_below(0x1_0000 - FIRST_SOURCE_PORT);
        key.destination_port = WirePort::new(port as u16);
    }
    let is_host_port = matches!(key.side, Side::Ingress);
    let port = key.destination_port;
    if is_host_port
        && (u32::from(port.number()) < FIRST_SOURCE_PORT
            || interest::may_be_served(&key.destination, port))
    {
        return 0;
    }
    // A pending entry would hide an established one from other CPUs, however briefly.
    let now = entry.created;
    if established::has(key)
        || !make_vacant(key, attempt, now)
        || !tables::insert(key, *table, entry)
    {
        return 0;
    }
    let may_keep = match foreign::claim(now, key) {
        Claim::None => true,
        Claim::Closing => attempt >= TAKE_CLOSED_FROM,
        Claim::Quiet => attempt >= TAKE_DOUBTFUL_FROM,
        Claim::Live => false,
    };
    // Checked again, since another CPU may have taken and promoted the tuple meanwhile.
    if !may_keep || (*table == Table::Pending && established::has(key)) {
        tables::take_back(key, *table);
        return 0;
    }
    (attempt + 1) << 16 | u32::from(port.0)
}

/// Only TCP's numbers would keep a late answer from the port's next user.
#[inline(always)]
fn make_vacant(key: &Tuple, attempt: u32, now: Tick) -> bool {
    let Some(holder) = PENDING.find(key) else {
        return true;
    };
    let may_take = match field!(holder.state).get() {
        _ if field!(holder.closed).get() => attempt >= TAKE_CLOSED_FROM,
        // A refusal has no answer to wait for.
        _ if key.source_port.0 == 0 => attempt >= TAKE_DOUBTFUL_FROM,
        State::Established | State::Finished => false,
        State::Opening | State::Answered | State::Reset => {
            attempt >= TAKE_DOUBTFUL_FROM
                && matches!(key.protocol, Protocol::TCP)
                && !now.is_within(HANDSHAKE, field!(holder.created).get())
        }
    };
    if may_take {
        PENDING.delete(key);
    }
    may_take
}
