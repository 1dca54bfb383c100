//! Chooses a backend, and tells whether an earlier choice still holds.
//!
//! The agent deletes a backend set as soon as it has switched the Service to the next. A program
//! that is still reading the old one finds an entry missing, and reads the Service again.

use core::{cmp::Ordering, mem::transmute, ops::Range};

use nodeport_common::*;

use super::{affinity, frontend, guard};
use crate::{
    clock::random_below,
    maps::{BACKENDS, FRONTEND_BACKENDS, RELEASED, REVISIONS},
    nat::tag,
    packet::interest,
    scratch::{Choice, Connection, Packet},
    shared::{Shared, Values, field},
};

const ATTEMPTS: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Chosen {
    Backend,
    NoService,
    NoBackend,
    NoLocalBackend,
    /// The packet is already addressed to an endpoint on this node.
    Arrived,
    /// The set was replaced while it was being read.
    Interrupted,
}

/// The results of a search. An exported function can return only a plain integer.
const ABSENT: u32 = 0;
const INTERRUPTED: u32 = 1;
const ELSEWHERE: u32 = 2;
const ON_THIS_NODE: u32 = 3;

/// Beside a port, in [`nodeport_search`]'s last argument.
const AT_ADDRESS: u32 = 1 << 16;

#[inline(always)]
fn load_frontend(choice: &mut Choice) -> bool {
    (frontend::find(choice).map(|stored| stored.copy_to(&mut choice.frontend))).is_some()
}

#[inline(always)]
fn backend_at(
    is_at_address: bool,
    service: ServiceKey,
    revision: u32,
    index: u32,
) -> Option<Shared<Endpoint>> {
    let key = BackendKey {
        service,
        revision,
        index,
    };
    let backend = match is_at_address {
        true => FRONTEND_BACKENDS.find(&key),
        false => BACKENDS.find(&key),
    };
    backend.map(|backend| field!(backend.wire))
}

/// Whether the Service still has the revision that was read, and so whether all that was read
/// since came from that revision and not from a recycled entry.
#[inline(always)]
fn is_unchanged(choice: &Choice) -> bool {
    frontend::find(choice)
        .is_some_and(|stored| field!(stored.revision).get() == choice.frontend.revision)
}

/// Looks for `choice.backend` in one run of the set, and completes it if it is there.
#[inline(always)]
fn search(choice: &mut Choice, run: Range<u32>) -> u32 {
    let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
    // SAFETY: a key is four bytes with no padding.
    let set = pair(
        unsafe { transmute::<ServiceKey, u32>(choice.dialled.service()) },
        choice.frontend.revision,
    );
    let (high, low, port) = choice.backend.rank();
    let port = u32::from(port) | (u32::from(choice.is_at_address) * AT_ADDRESS);
    let result = nodeport_search(set, pair(run.start, run.end), high, low, port);
    choice.backend.on_this_node = result == ON_THIS_NODE;
    result
}

/// Exported, so that the verifier checks it once rather than at each call. Before Linux 5.12 such a
/// function can take no pointers, so [`search`] packs its arguments.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn nodeport_search(set: u64, run: u64, high: u64, low: u64, port: u32) -> u32 {
    // SAFETY: `search` made the word from a key.
    let service = unsafe { transmute::<u32, ServiceKey>((set >> 32) as u32) };
    let (mut start, mut end, wanted) = ((run >> 32) as u32, run as u32, (high, low, port as u16));
    let is_at_address = interest::has_frontends() && port & AT_ADDRESS != 0;
    for _ in 0..=MAX_SET_SIZE_LOG2 {
        if start >= end {
            break;
        }
        let middle = (start + end) / 2;
        let Some(candidate) =
            backend_at(is_at_address, service, set as u32, middle).map(Shared::get)
        else {
            return INTERRUPTED;
        };
        if candidate.rank() == wanted {
            return ELSEWHERE + u32::from(candidate.on_this_node);
        }
        match candidate.rank().partial_cmp(&wanted) {
            Some(Ordering::Less) => start = middle + 1,
            _ => end = middle,
        }
    }
    ABSENT
}

#[inline(always)]
fn search_whole_set(choice: &mut Choice) -> u32 {
    let local_start = choice.frontend.cluster_backends;
    let draining_start = local_start + choice.frontend.local_backends;
    let mut result = search(choice, 0..local_start);
    if result == ABSENT {
        result = search(choice, local_start..draining_start);
    }
    if result == ABSENT {
        result = search(choice, draining_start..choice.frontend.set_size());
    }
    result
}

#[inline(always)]
fn is_local_only(frontend: &Frontend, is_internal: bool) -> bool {
    matches!(frontend.policy, TrafficPolicy::Local) && !is_internal
}

/// The run that such a client's backend is chosen from.
#[inline(always)]
pub fn eligible(frontend: &Frontend, is_internal: bool) -> Range<u32> {
    let local_start = frontend.cluster_backends;
    match is_local_only(frontend, is_internal) {
        true => local_start..local_start + frontend.local_backends,
        false => 0..local_start,
    }
}

/// Chooses for the way in that has been located.
#[inline(never)]
pub fn choose(packet: &Packet, is_internal: bool, choice: &mut Choice) -> Chosen {
    for _ in 0..ATTEMPTS {
        if !load_frontend(choice) {
            return Chosen::NoService;
        }
        let chosen = choose_once(packet, is_internal, choice);
        if chosen != Chosen::Interrupted && is_unchanged(choice) {
            return chosen;
        }
    }
    Chosen::Interrupted
}

#[inline(always)]
fn choose_once(packet: &Packet, is_internal: bool, choice: &mut Choice) -> Chosen {
    // Otherwise two nodes would bounce a packet whose target port is the node port.
    if choice.frontend.backend_on_node_port {
        choice.backend.address = packet.tuple.destination;
        choice.backend.port = packet.tuple.destination_port;
        if search_whole_set(choice) >= ELSEWHERE {
            return Chosen::Arrived;
        }
    }
    let run = eligible(&choice.frontend, is_internal);
    if run.start == run.end {
        return match choice.frontend.cluster_backends {
            0 => Chosen::NoBackend,
            _ => Chosen::NoLocalBackend,
        };
    }
    let seconds = choice.frontend.affinity_seconds;
    if seconds != 0
        && let Some(affinity) = affinity::find(choice)
        && (packet.now).is_within(Ticks::from_secs(seconds), field!(affinity.renewed).get())
    {
        field!(affinity.endpoint).copy_to(&mut choice.backend);
        field!(affinity.renewed).set(packet.now);
        match search(choice, run.clone()) {
            ABSENT => {}
            INTERRUPTED => return Chosen::Interrupted,
            _ => return Chosen::Backend,
        }
    }
    if !load(choice, run.start + draw(packet, 0, run.end - run.start)) {
        return Chosen::Interrupted;
    }
    affinity::stick(packet, choice);
    Chosen::Backend
}

/// Makes this one of the set the chosen backend, unless the set has been replaced.
#[inline(always)]
pub fn load(choice: &mut Choice, index: u32) -> bool {
    backend_at(
        frontend::is_at_address(choice),
        choice.dialled.service(),
        choice.frontend.revision,
        index,
    )
    .map(|backend| backend.copy_to(&mut choice.backend))
    .is_some()
}

/// For a backend that has replaced the chosen one. Tells whether it is of the Service's current set.
#[inline(never)]
pub fn settle_on(packet: &Packet, choice: &Choice) -> bool {
    affinity::stick(packet, choice);
    is_unchanged(choice)
}

/// Whether the way in that has been located has more than one backend for such a client.
#[inline(always)]
pub fn has_alternatives(is_internal: bool, choice: &mut Choice) -> bool {
    load_frontend(choice) && {
        let run = eligible(&choice.frontend, is_internal);
        run.end - run.start > 1
    }
}

/// A UDP flow draws by its tuple. If its record on the host route is pushed out, it then finds its way
/// back to conntrack's entry, and not to a direct flow to another backend.
#[inline(always)]
pub fn draw(packet: &Packet, round: u32, limit: u32) -> u32 {
    const MIX: u64 = 0x9e37_79b9_7f4a_7c15;
    if !packet.is_udp() {
        return random_below(limit);
    }
    let [first, second, third, last] = packet.tuple.source.0;
    let client = u64::from(first ^ second.rotate_left(11) ^ third.rotate_left(22) ^ last) << 32;
    let mixed = (client | u64::from(packet.tuple.ports())).wrapping_mul(MIX);
    let hash = (mixed ^ mixed >> 32 ^ u64::from(round)).wrapping_mul(MIX) >> 32;
    ((hash * u64::from(limit)) >> 32) as u32
}

/// The ids of the chosen backend, or of another that the host route's table knows, which then takes
/// its place. Zero if it finds none.
#[inline(never)]
pub fn translatable(choice: &mut Choice, is_internal: bool) -> Tag {
    const MOST_TRIED: u32 = 16;
    if let Some(ids) = tag::ids_of(&choice.backend) {
        return ids;
    }
    // A sticky client waits for its own.
    if choice.frontend.affinity_seconds != 0 {
        return Tag(0);
    }
    for _ in 0..MOST_TRIED {
        let run = eligible(&choice.frontend, is_internal);
        if !load(choice, run.start + random_below(run.end - run.start)) {
            break;
        }
        if let Some(ids) = tag::ids_of(&choice.backend) {
            return if is_unchanged(choice) { ids } else { Tag(0) };
        }
    }
    Tag(0)
}

/// Whether the flow's Service has changed or gone since it last vouched for the backend.
#[inline(always)]
pub fn has_changed(flow: &Flow) -> bool {
    let revision = REVISIONS.read(&flow.slot);
    revision.is_some_and(|revision| revision != flow.revision)
}

/// Makes a flow's earlier choice the current one.
#[inline(always)]
pub fn recall(packet: &Packet, connection: &Connection, choice: &mut Choice) {
    let (tuple, to) = (&packet.tuple, &connection.flow.to);
    let request;
    (request, choice.backend.address, choice.backend.port) = match connection.flow.direction {
        Direction::Request => (tuple, to.destination, to.destination_port),
        Direction::Reply => (&connection.reverse_key, tuple.source, tuple.source_port),
    };
    frontend::locate(request, choice);
}

/// Whether the flow may keep the backend in `choice`: any that serves for UDP, only a chosen one for
/// a new connection. The flow gets the revision that says so.
#[inline(never)]
pub fn still_serves(packet: &Packet, flow: &mut Flow, choice: &mut Choice) -> bool {
    let is_udp = packet.is_udp();
    if guard::keeps_out(choice, flow.internal, packet.now) {
        return false;
    }
    if !load_frontend(choice) {
        let release = recent_release(choice, packet.now);
        return is_udp && matches!(release, Some(ReleaseCause::HandedOver));
    }
    let result = match is_udp {
        true => search_whole_set(choice),
        false => search(choice, eligible(&choice.frontend, flow.internal)),
    };
    if result == INTERRUPTED || !is_unchanged(choice) {
        // The backend served an instant ago; the next datagram asks again.
        return is_udp;
    }
    flow.revision = choice.frontend.revision;
    flow.slot = choice.frontend.slot;
    result == ON_THIS_NODE
        || (result == ELSEWHERE && !is_local_only(&choice.frontend, flow.internal))
}

#[inline(always)]
pub fn recent_release(choice: &Choice, now: Tick) -> Option<ReleaseCause> {
    let release = RELEASED
        .find(&choice.dialled.service())
        .filter(|_| !frontend::is_at_address(choice))?;
    now.is_within(RELEASE_PERIOD, field!(release.at).get())
        .then_some(field!(release.cause).get())
}
