//! Chooses a backend, and tells whether an earlier choice still holds.
//!
//! The agent deletes a backend set as soon as it has switched the Service to the next. A program
//! that is still reading the old one finds an entry missing, and reads the Service again.

use core::cmp::Ordering;

use aya_ebpf::helpers::bpf_get_prandom_u32;
use nodeport_common::*;

use crate::{
    maps::{AFFINITY, BACKENDS, Entries, RELEASED, REVISIONS, SERVICES, Values},
    work::Work,
};

const ATTEMPTS: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Choice {
    /// It is in `work.backend`.
    Backend,
    NoService,
    NoBackend,
    NoLocalBackend,
    /// The packet is already addressed to an endpoint on this node.
    Arrived,
    /// The set was replaced while it was being read.
    Interrupted,
}

const ABSENT: u32 = 0;
const FOUND: u32 = 1;
const INTERRUPTED: u32 = 2;

#[inline(always)]
pub fn set_service(mut work: Work, node_port: WirePort) {
    work.service = ServiceKey {
        node_port: node_port.number(),
        protocol: work.packet.tuple.protocol,
        family: work.packet.tuple.family,
    };
}

#[inline(always)]
fn load_frontend(mut work: Work) -> bool {
    SERVICES
        .find(&work.service)
        .map(|service| work.frontend = service.frontend)
        .is_some()
}

#[inline(always)]
fn backend_at<'run>(work: Work, index: u32) -> Option<&'run Endpoint> {
    let key = BackendKey {
        service: work.service,
        revision: work.frontend.revision,
        index,
    };
    BACKENDS.find(&key).map(|backend| &backend.wire)
}

/// Whether the Service still has the revision that was read, and so whether all that was read
/// since came from that revision and not from a recycled entry.
#[inline(always)]
fn is_unchanged(work: Work) -> bool {
    let service = SERVICES.find(&work.service);
    service.is_some_and(|service| service.frontend.revision == work.frontend.revision)
}

/// Looks for `work.backend` in one run of the set, and completes it if it is there.
///
/// Exported, so that the verifier checks it once rather than at each call.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn nodeport_search(mut start: u32, mut end: u32) -> u32 {
    let Some(mut work) = Work::of_this_cpu() else {
        return ABSENT;
    };
    for _ in 0..=MAX_SET_SIZE_LOG2 {
        if start >= end {
            break;
        }
        let middle = (start + end) / 2;
        let Some(candidate) = backend_at(work, middle) else {
            return INTERRUPTED;
        };
        let (found, wanted) = (candidate.rank(), work.backend.rank());
        if found == wanted {
            work.backend.on_this_node = candidate.on_this_node;
            return FOUND;
        }
        match found.partial_cmp(&wanted) {
            Some(Ordering::Less) => start = middle + 1,
            _ => end = middle,
        }
    }
    ABSENT
}

#[inline(always)]
fn search_whole_set(work: Work) -> u32 {
    let local_start = work.frontend.cluster_backends;
    let draining_start = local_start + work.frontend.local_backends;
    let mut result = nodeport_search(0, local_start);
    if result == ABSENT {
        result = nodeport_search(local_start, draining_start);
    }
    if result == ABSENT {
        result = nodeport_search(draining_start, work.frontend.set_size());
    }
    result
}

#[inline(always)]
pub fn is_local_only(work: Work) -> bool {
    matches!(work.frontend.policy, TrafficPolicy::Local) && !work.flow.internal
}

/// The run that this client's backend is chosen from.
#[inline(always)]
fn eligible(work: Work) -> (u32, u32) {
    let local_start = work.frontend.cluster_backends;
    match is_local_only(work) {
        true => (local_start, local_start + work.frontend.local_backends),
        false => (0, local_start),
    }
}

/// Chooses for `work.service`, and leaves the Service in `work.frontend`.
#[inline(never)]
pub fn choose(work: Work) -> Choice {
    for _ in 0..ATTEMPTS {
        if !load_frontend(work) {
            return Choice::NoService;
        }
        let choice = choose_once(work);
        if choice != Choice::Interrupted && is_unchanged(work) {
            return choice;
        }
    }
    Choice::Interrupted
}

#[inline(always)]
fn choose_once(mut work: Work) -> Choice {
    // Otherwise two nodes would bounce a packet whose target port is the node port.
    if work.frontend.backend_on_node_port {
        work.backend.address = work.packet.tuple.destination;
        work.backend.port = work.packet.tuple.destination_port;
        if search_whole_set(work) == FOUND {
            return Choice::Arrived;
        }
    }
    let (start, end) = eligible(work);
    if start == end {
        return if work.frontend.cluster_backends == 0 {
            Choice::NoBackend
        } else {
            Choice::NoLocalBackend
        };
    }
    let client = AffinityKey {
        client: work.packet.tuple.source,
        service: work.service,
    };
    let is_sticky = work.frontend.affinity_seconds != 0;
    if is_sticky
        && let Some(affinity) = AFFINITY.find(&client)
        && work.now.is_within(
            Ticks::from_secs(work.frontend.affinity_seconds),
            affinity.renewed,
        )
    {
        work.backend = affinity.endpoint;
        affinity.renewed = work.now;
        match nodeport_search(start, end) {
            FOUND => return Choice::Backend,
            INTERRUPTED => return Choice::Interrupted,
            _ => {}
        }
    }
    let Some(backend) = backend_at(work, start + random_below(end - start)) else {
        return Choice::Interrupted;
    };
    work.backend = *backend;
    if is_sticky {
        let affinity = Affinity {
            endpoint: work.backend,
            renewed: work.now,
        };
        AFFINITY.put(&client, &affinity);
    }
    Choice::Backend
}

#[inline(always)]
pub fn random_below(limit: u32) -> u32 {
    // SAFETY: the helper takes no arguments.
    let random = unsafe { bpf_get_prandom_u32() };
    ((u64::from(random) * u64::from(limit)) >> 32) as u32
}

/// Whether the flow's Service has changed or gone since it last vouched for the backend.
#[inline(always)]
pub fn has_changed(flow: &Flow) -> bool {
    REVISIONS
        .find(&flow.slot)
        .is_some_and(|revision| *revision != flow.revision)
}

/// Whether the flow may keep its backend: any that serves for UDP, only a chosen one for a new connection.
#[inline(never)]
pub fn still_serves(mut work: Work) -> bool {
    if matches!(work.flow.direction, Direction::Request) {
        set_service(work, work.packet.tuple.destination_port);
        work.backend.address = work.flow.to.destination;
        work.backend.port = work.flow.to.destination_port;
    } else {
        set_service(work, work.flow.to.source_port);
        work.backend.address = work.packet.tuple.source;
        work.backend.port = work.packet.tuple.source_port;
    }
    let is_udp = work.packet.is_udp();
    if !load_frontend(work) {
        return is_udp
            && recent_release(work).is_some_and(|cause| matches!(cause, ReleaseCause::HandedOver));
    }
    let (start, end) = eligible(work);
    let result = if is_udp {
        search_whole_set(work)
    } else {
        nodeport_search(start, end)
    };
    if result == INTERRUPTED || !is_unchanged(work) {
        // The backend served an instant ago; the next datagram asks again.
        return is_udp;
    }
    work.flow.revision = work.frontend.revision;
    work.flow.slot = work.frontend.slot;
    result == FOUND && (work.backend.on_this_node || !is_local_only(work))
}

#[inline(always)]
pub fn recent_release(work: Work) -> Option<ReleaseCause> {
    let release = RELEASED.find(&work.service)?;
    work.now
        .is_within(RELEASE_PERIOD, release.at)
        .then_some(release.cause)
}
