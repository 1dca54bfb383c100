//! Chooses the route of a new flow, by the rule that netfilter does all of its NAT or none.

use nodeport_common::*;

use super::frontend;
use crate::{
    conntrack::state,
    decision::Decision,
    hook::{
        Hook,
        socket::{self, Socket},
    },
    maps::{ADDRESS_DEVICES, ADDRESSES, INTERFACES, SETTINGS},
    nat::{snat, tag},
    routing::{
        fib::{self, Lookup},
        hop, ipsec,
    },
    scratch::{Choice, Connection, Fib, Packet},
    shared::{Shared, Values, field},
};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Way {
    /// Both directions have their hops.
    Direct,
    Host,
    Loopback,
    Martian,
}

/// For a packet that came in by a device. The flow must have the backend as its destination.
#[inline(never)]
pub fn from_device<H: Hook>(
    hook: H,
    packet: &Packet,
    backend: &Endpoint,
    connection: &mut Connection,
    fib: &mut Fib,
) -> Way {
    let Connection { flow, reverse, .. } = connection;
    if is_martian(&packet.tuple.source) {
        return Way::Martian;
    }
    // Whatever is odd goes to the host, which has rp_filter and ICMP for it.
    let may_be_direct = !packet.network.stack_only
        && !fib.arrival.host_route_only
        && !flow.internal
        && !backend.on_this_node
        && !packet.has_options
        && packet.hops_left > 1
        && !would_never_expire(packet)
        && !ADDRESSES.has(&backend.address)
        && hop::find_onward(hook, packet, flow, fib).is_routed()
        && !(INTERFACES.read(&flow.hop.ifindex)).is_some_and(|device| device.host_route_only);
    if !may_be_direct && !flow.internal && !fib.arrival.faces_workloads {
        return Way::Host;
    }

    let arrival = fib.arrival.routed_ifindex;
    let replies_arrival = if may_be_direct {
        flow.hop.ifindex
    } else {
        arrival
    };
    let back = fib::back(hook, packet, &flow.to, replies_arrival, &mut fib.query);
    if !back.is_routed() {
        return match back == Lookup::NoRoute && !packet.network.stack_only {
            true => Way::Martian,
            // With marks in play, the stack may have a route that we cannot see.
            false => Way::Host,
        };
    }
    if fib.query.ifindex != arrival {
        // Between uplinks that is asymmetric routing; to or from a workload it is a lie.
        let owner = INTERFACES.read(&fib.query.ifindex);
        return match fib.arrival.faces_workloads || owner.is_some_and(|owner| owner.faces_workloads)
        {
            true => Way::Martian,
            false => Way::Host,
        };
    }
    if !may_be_direct {
        return Way::Host;
    }
    hop::adopt(packet, &fib.query, back, reverse);
    Way::Direct
}

/// Only the agent removes idle UDP flows, so while it is away they are better left to conntrack.
#[inline(always)]
fn would_never_expire(packet: &Packet) -> bool {
    packet.is_udp() && state::is_agent_away(packet.now, state::LONGEST_RESTART) && tag::has_table()
}

/// Completes a flow of the node itself. To one of its own addresses that is a stack flow on `lo`.
#[inline(never)]
pub fn from_host<H: Hook>(
    hook: H,
    packet: &Packet,
    choice: &Choice,
    connection: &mut Connection,
    fib: &mut Fib,
) -> Decision {
    let flow = &mut connection.flow;
    if ADDRESSES.has(&flow.to.destination) {
        if frontend::is_at_address(choice) {
            flow.hop = hop::to_own_address(packet, &flow.to.destination);
        }
        return Decision::FORWARD;
    }
    if packet.network.has_ipsec && ipsec::towards(&flow.to.destination).is_some() {
        return Decision::pass(Reason::Ipsec);
    }
    // A first packet that does not fit has no hop to take the source address from.
    match hop::find_onward(hook, packet, flow, fib) {
        Lookup::TooBig => return Decision::drop(Reason::TooBig),
        Lookup::NoRoute | Lookup::Failed => return Decision::drop(Reason::NoRoute),
        Lookup::Resolved | Lookup::Unresolved => {}
    }
    // A socket that `lo` cannot find is bound to a device, which must be that of its address.
    connection.reverse_key = packet.tuple.reversed();
    let is_bound = socket::find(hook, &connection.reverse_key) == Socket::None;
    let device = is_bound.then(|| ADDRESS_DEVICES.read(&packet.tuple.source));
    connection.reverse.hop = hop::to_host(packet, device.flatten().unwrap_or(LOOPBACK_IFINDEX));
    translate_source(flow, Route::Loopback)
}

#[inline(never)]
pub fn translate_source(flow: &mut Flow, route: Route) -> Decision {
    flow.route = route;
    flow.to.side = Side::Ingress;
    snat::use_source_of(flow.hop.ifindex, &mut flow.to)
}

/// As kube-proxy has it, but for the clients whom `--masquerade remote` spares.
#[inline(never)]
pub fn treatment<H: Hook>(
    hook: H,
    packet: &Packet,
    choice: &Choice,
    flow: &mut Flow,
    fib: &mut Fib,
) -> Treatment {
    let Choice {
        frontend, backend, ..
    } = choice;
    if packet.tuple.source.is(&backend.address) {
        return Treatment::Masqueraded;
    }
    if matches!(frontend.policy, TrafficPolicy::Local) {
        return Treatment::Unmarked;
    }
    let always = |settings: Shared<Settings>| field!(settings.masquerade_always).get();
    if !backend.on_this_node || frontend.masquerade_always || SETTINGS.find(&0).is_some_and(always)
    {
        return Treatment::Masqueraded;
    }
    // A reply from the client's own device, or bridge, would not pass through this host.
    (flow.to.destination, flow.to.destination_port) = (backend.address, backend.port);
    let arrival = fib.arrival.routed_ifindex;
    match fib::onward(hook, packet, &flow.to, arrival, &mut fib.query) {
        Lookup::Resolved | Lookup::Unresolved if fib.query.ifindex == arrival => {
            Treatment::Masqueraded
        }
        _ => Treatment::Kept,
    }
}

/// Unspecified, loopback, IPv6 link-local, multicast, broadcast, or this host's own.
#[inline(always)]
fn is_martian(source: &Address) -> bool {
    let [first, second, third, last] = source.0;
    let is_special = match source.is_mapped() {
        true => matches!(last as u8, 0 | 127 | 224..=239) || last == u32::MAX,
        false => {
            first as u8 == 0xff
                || first as u16 & 0xffc0_u16.to_be() == 0xfe80_u16.to_be()
                || first | second | third | (last & !1_u32.to_be()) == 0
        }
    };
    is_special || ADDRESSES.has(source)
}
