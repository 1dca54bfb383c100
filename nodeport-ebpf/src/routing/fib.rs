//! Asks the kernel's routing table, about a packet as the stack would see it: between the client's
//! address and the backend's.

use core::ptr;

use aya_ebpf::{bindings::*, helpers::bpf_fib_lookup};
use nodeport_common::{Endpoint, Interface, Tuple};

use crate::{
    hook::Hook,
    maps::INTERFACES,
    scratch::{FibQuery, Packet},
    shared::Values,
};

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;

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
pub fn load_arrival<H: Hook>(hook: H, packet: &Packet, device: &mut Interface) -> bool {
    let Some(stored) = INTERFACES.find(&packet.arrival) else {
        return false;
    };
    stored.copy_to(device);
    hook.is_addressed_to(&device.host_mac)
}

/// From the packet's source to the destination of `to`, as if coming in by `ifindex`.
#[inline(always)]
pub fn onward<H: Hook>(
    hook: H,
    packet: &Packet,
    to: &Tuple,
    ifindex: u32,
    query: &mut FibQuery,
) -> Lookup {
    (query.source, query.source_port) = (packet.tuple.source.0, packet.tuple.source_port);
    query.destination_then_gateway = to.destination.0;
    query.destination_port = to.destination_port;
    // Before Linux 5.12 this comes back unchanged, as a length that is known to fit.
    query.length_then_mtu = packet.wire_length.min(u16::MAX.into()) as u16;
    look_up(hook, packet, ifindex, query)
}

/// The other way.
#[inline(always)]
pub fn back<H: Hook>(
    hook: H,
    packet: &Packet,
    to: &Tuple,
    ifindex: u32,
    query: &mut FibQuery,
) -> Lookup {
    (query.source, query.source_port) = (to.destination.0, to.destination_port);
    query.destination_then_gateway = packet.tuple.source.0;
    query.destination_port = packet.tuple.source_port;
    query.length_then_mtu = 64;
    look_up(hook, packet, ifindex, query)
}

#[inline(never)]
fn look_up<H: Hook>(hook: H, packet: &Packet, ifindex: u32, query: &mut FibQuery) -> Lookup {
    if packet.is_ipv4() {
        query.family = AF_INET;
        query.traffic_class = packet.first_word >> 8 & 0xff;
        query.source[0] = query.source[3];
        query.destination_then_gateway[0] = query.destination_then_gateway[3];
    } else {
        query.family = AF_INET6;
        query.traffic_class = packet.first_word & 0x0fff_ffff_u32.to_be();
        // The helper routes nothing from ::1, so that is asked for as from nowhere.
        if query.source[0] | query.source[1] | query.source[2] == 0 {
            query.source[3] = 0;
        }
    }
    query.protocol = packet.tuple.protocol as u8;
    query.ifindex = ifindex;

    let size = size_of::<FibQuery>() as i32;
    // SAFETY: `FibQuery` has the layout and size of the helper's parameters.
    let result = unsafe { bpf_fib_lookup(hook.context(), ptr::from_mut(query).cast(), size, 0) };
    match result as u32 {
        BPF_FIB_LKUP_RET_SUCCESS => Lookup::Resolved,
        BPF_FIB_LKUP_RET_NO_NEIGH => Lookup::Unresolved,
        BPF_FIB_LKUP_RET_FRAG_NEEDED => Lookup::TooBig,
        BPF_FIB_LKUP_RET_BLACKHOLE..=BPF_FIB_LKUP_RET_NOT_FWDED => Lookup::NoRoute,
        _ => Lookup::Failed,
    }
}

/// Whether the packet's source could be behind the device that it came in by.
#[inline(always)]
pub fn is_believable<H: Hook>(hook: H, packet: &Packet, to: &Tuple, query: &mut FibQuery) -> bool {
    leads_to_arrival(packet, query, |ifindex, query| {
        back(hook, packet, to, ifindex, query)
    })
}

/// The same, of the backend behind a reply that conntrack has translated.
#[inline(always)]
pub fn may_be_behind<H: Hook>(
    hook: H,
    packet: &Packet,
    backend: &Endpoint,
    query: &mut FibQuery,
) -> bool {
    leads_to_arrival(packet, query, |ifindex, query| {
        (query.source, query.source_port) =
            (packet.tuple.destination.0, packet.tuple.destination_port);
        (query.destination_then_gateway, query.destination_port) =
            (backend.address.0, backend.port);
        query.length_then_mtu = 64;
        look_up(hook, packet, ifindex, query)
    })
}

/// Only workloads are doubted.
#[inline(always)]
fn leads_to_arrival(
    packet: &Packet,
    query: &mut FibQuery,
    ask: impl FnOnce(u32, &mut FibQuery) -> Lookup,
) -> bool {
    let device = INTERFACES.read(&packet.arrival);
    let Some(device) = device.filter(|device| device.faces_workloads) else {
        return true;
    };
    match ask(device.routed_ifindex, query) {
        Lookup::Resolved | Lookup::Unresolved => query.ifindex == device.routed_ifindex,
        Lookup::NoRoute => false,
        Lookup::TooBig | Lookup::Failed => true,
    }
}
