//! Finds a packet's next hop, and keeps the copy in its flow entry fresh.

use core::ptr;

use aya_ebpf::{bindings::*, helpers::bpf_fib_lookup};
use nodeport_common::*;

use crate::{
    hook::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, Hook},
    maps::{ADDRESSES, INTERFACES, PROBE_CELLS_LOG2, PROBES, Values},
    route,
    work::{Decision, Work},
};

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
/// Redirected packets never touch the kernel's neighbour entry, so it would not notice that the
/// neighbour has moved. This often, one packet goes the slow way.
const PROBE_PERIOD: Ticks = Ticks::from_secs(1);

pub const CONTINUE: Hop = unrouted(Transmit::Continue);

const fn unrouted(transmit: Transmit) -> Hop {
    Hop {
        ifindex: LOOPBACK_IFINDEX,
        link_addresses: [0; 3],
        mtu: u16::MAX,
        transmit,
        reserved: 0,
    }
}

/// `bpf_redirect_neigh` adds the link header to the device's sum of the packet and then discards
/// the header, so the host would find the sum wrong. These addresses make the header add nothing.
#[inline(always)]
fn to_host(is_ipv4: bool) -> Hop {
    let ethertype = if is_ipv4 {
        ETHERTYPE_IPV4
    } else {
        ETHERTYPE_IPV6
    };
    Hop {
        link_addresses: [0, 0, (!ethertype).into()],
        ..unrouted(Transmit::Host)
    }
}

/// `struct bpf_fib_lookup`, without its unions. The answer overwrites the question.
#[repr(C)]
pub struct RouteQuery {
    family: u8,
    protocol: u8,
    source_port: WirePort,
    destination_port: WirePort,
    length_then_mtu: u16,
    ifindex: u32,
    traffic_class: u32,
    source: [u32; 4],
    destination_then_gateway: [u32; 4],
    vlan: u32,
    source_mac: [u16; 3],
    destination_mac: [u16; 3],
}

/// `struct bpf_redir_neigh`.
#[repr(C)]
pub struct Gateway {
    family: u32,
    address: [u32; 4],
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Lookup {
    Resolved,
    /// There is a route, but its neighbour is not known yet.
    Unresolved,
    TooBig,
    NoRoute,
    /// Only the stack can tell: forwarding is off, or the route has a tunnel.
    Failed,
}

impl Lookup {
    #[inline(always)]
    pub fn is_routed(self) -> bool {
        matches!(self, Self::Resolved | Self::Unresolved)
    }
}

/// Loads the ingress device, and tells whether the frame is meant for this host.
#[inline(always)]
pub fn load_arrival<H: Hook>(hook: H, mut work: Work) -> bool {
    let interface = INTERFACES.find(&work.arrival);
    interface
        .map(|interface| work.interface = *interface)
        .is_some()
        && hook.is_addressed_to(&work.interface.host_mac)
}

/// Asks for the route as the stack would see the packet: from the client to the backend, or back.
#[inline(never)]
fn look_up<H: Hook>(hook: H, mut work: Work, ifindex: u32, is_onward: bool) -> Lookup {
    let scratch = &mut *work;
    let (packet, query) = (&scratch.packet, &mut scratch.query);
    let near = (&packet.tuple.source, packet.tuple.source_port);
    let far = (
        &scratch.flow.to.destination,
        scratch.flow.to.destination_port,
    );
    let (source, destination) = if is_onward { (near, far) } else { (far, near) };
    (query.source, query.source_port) = (source.0.0, source.1);
    (query.destination_then_gateway, query.destination_port) = (destination.0.0, destination.1);
    if packet.is_ipv4() {
        query.family = AF_INET;
        query.traffic_class = packet.first_word >> 8 & 0xff;
        query.source[0] = query.source[3];
        query.destination_then_gateway[0] = query.destination_then_gateway[3];
    } else {
        query.family = AF_INET6;
        query.traffic_class = packet.first_word & 0x0fff_ffff_u32.to_be();
    }
    query.protocol = packet.tuple.protocol as u8;
    query.ifindex = ifindex;
    // Before Linux 5.12 this comes back unchanged, as a length that is known to fit.
    query.length_then_mtu = if is_onward {
        packet.wire_length.min(u16::MAX.into()) as u16
    } else {
        64
    };

    let size = size_of::<RouteQuery>() as i32;
    // SAFETY: `RouteQuery` has the layout and size of the helper's parameters.
    let result = unsafe { bpf_fib_lookup(hook.context(), ptr::from_mut(query).cast(), size, 0) };
    match result as u32 {
        BPF_FIB_LKUP_RET_SUCCESS => Lookup::Resolved,
        BPF_FIB_LKUP_RET_NO_NEIGH => Lookup::Unresolved,
        BPF_FIB_LKUP_RET_FRAG_NEEDED => Lookup::TooBig,
        BPF_FIB_LKUP_RET_BLACKHOLE..=BPF_FIB_LKUP_RET_NOT_FWDED => Lookup::NoRoute,
        _ => Lookup::Failed,
    }
}

#[inline(always)]
fn probe_cell<'run>(ifindex: u32, family: u32, gateway: &[u32; 4]) -> Option<&'run mut Tick> {
    let word = if family == AF_INET.into() {
        gateway[0]
    } else {
        gateway[3]
    };
    let hash = (u64::from(word) << 32 | u64::from(ifindex)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    PROBES.find(&((hash >> (64 - PROBE_CELLS_LOG2)) as u32))
}

#[inline(always)]
pub fn note_probe(work: Work, ifindex: u32) {
    if let Some(last) = probe_cell(ifindex, work.gateway.family, &work.gateway.address) {
        *last = work.now;
    }
}

/// Writes the answer in `work.query` into an entry.
#[inline(never)]
fn cache_answer(work: Work, lookup: Lookup, flow: &mut Flow) {
    let query = &work.query;
    let device = INTERFACES.find(&query.ifindex);
    let (has_link_header, runs_our_xdp) = device.map_or((true, false), |device| {
        (device.has_link_header, device.runs_our_xdp)
    });
    let last_probe = probe_cell(
        query.ifindex,
        query.family.into(),
        &query.destination_then_gateway,
    );
    let is_probe_due =
        last_probe.is_some_and(|last| work.now.0.wrapping_sub(last.0) > PROBE_PERIOD.0);
    let transmit = if !has_link_header {
        Transmit::Bare
    } else if lookup == Lookup::Unresolved || is_probe_due {
        Transmit::Neighbour
    } else if runs_our_xdp {
        Transmit::Xdp
    } else {
        Transmit::Ethernet
    };
    let pair = |low: u16, high: u16| u32::from(low) | u32::from(high) << 16;
    let (target, sender) = (&query.destination_mac, &query.source_mac);
    flow.hop = Hop {
        ifindex: query.ifindex,
        link_addresses: match lookup {
            Lookup::Resolved => [
                pair(target[0], target[1]),
                pair(target[2], sender[0]),
                pair(sender[1], sender[2]),
            ],
            _ => [0; 3],
        },
        mtu: query.length_then_mtu,
        transmit,
        reserved: 0,
    };
    flow.generation = if matches!(transmit, Transmit::Neighbour) {
        0
    } else {
        work.network.generation
    };
}

#[inline(always)]
pub fn is_unresolved(hop: &Hop) -> bool {
    let [first, second, third] = hop.link_addresses;
    first | second | third == 0
}

/// Finds the packet's own hop, for `work.flow`. `work.interface` must be loaded.
#[inline(always)]
pub fn find_onward<H: Hook>(hook: H, mut work: Work) -> Lookup {
    let lookup = look_up(hook, work, work.interface.routed_ifindex, true);
    if lookup.is_routed() {
        cache_answer(work, lookup, &mut work.flow);
        work.gateway = Gateway {
            family: work.query.family.into(),
            address: work.query.destination_then_gateway,
        };
    }
    lookup
}

/// Finds the hop back to the packet's source, for `work.twin`, as if coming in by `ifindex`.
#[inline(always)]
pub fn find_back<H: Hook>(hook: H, mut work: Work, ifindex: u32) -> Lookup {
    let lookup = look_up(hook, work, ifindex, false);
    if lookup.is_routed() {
        cache_answer(work, lookup, &mut work.twin);
    }
    lookup
}

/// Whether the packet's source could be behind the device that it came in by.
#[inline(always)]
pub fn is_believable<H: Hook>(hook: H, work: Work) -> bool {
    let Some(device) = INTERFACES
        .find(&work.arrival)
        .filter(|device| device.faces_workloads)
    else {
        return true;
    };
    let ifindex = device.routed_ifindex;
    match look_up(hook, work, ifindex, false) {
        Lookup::Resolved | Lookup::Unresolved => work.query.ifindex == ifindex,
        Lookup::NoRoute => false,
        _ => true,
    }
}

#[inline(always)]
pub fn is_fresh(work: Work, flow: &Flow) -> bool {
    flow.generation == work.network.generation && work.now.is_within(RECHECK_PERIOD, flow.checked)
}

/// Makes `work.flow.hop` right for this packet, and marks the entry as checked.
#[inline(never)]
pub fn refresh<H: Hook>(hook: H, mut work: Work) -> Decision {
    let packet = &work.packet;
    let is_direct = matches!(work.flow.route, Route::Direct);
    let needs_stack =
        is_direct && (packet.hops_left <= 1 || packet.has_options || packet.follows_detour);
    let is_usable = is_fresh(work, &work.flow) && packet.wire_length <= work.flow.hop.mtu.into();
    if is_usable && !needs_stack {
        return Decision::Forward;
    }
    work.flow.checked = work.now;
    work.flow.generation = 0;

    let is_redirected = !H::IS_EGRESS && matches!(work.flow.route, Route::Direct | Route::Loopback);
    if work.network.has_ipsec
        && (is_redirected || H::IS_EGRESS)
        && would_leak(&work.flow.to.destination)
    {
        return work.drop(Reason::IpsecStarted);
    }
    if !is_redirected || (!is_direct && matches!(work.flow.direction, Direction::Reply)) {
        work.flow.hop = if is_redirected {
            to_host(work.packet.is_ipv4())
        } else {
            CONTINUE
        };
        work.flow.generation = work.network.generation;
        return Decision::Forward;
    }
    if !load_arrival(hook, work) {
        return Decision::Pass;
    }
    let lookup = if needs_stack {
        Lookup::Failed
    } else {
        find_onward(hook, work)
    };
    match lookup {
        Lookup::Resolved | Lookup::Unresolved => Decision::Forward,
        _ if is_direct && !matches!(work.packet.kind, PacketKind::IcmpError) => {
            work.flow.hop = unrouted(Transmit::Detour);
            Decision::Forward
        }
        Lookup::TooBig => work.drop(Reason::TooBig),
        _ => work.drop(Reason::NoRoute),
    }
}

#[inline(always)]
fn would_leak(destination: &Address) -> bool {
    route::ipsec_towards(destination).is_some() && !ADDRESSES.has(destination)
}
