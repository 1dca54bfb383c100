//! The copy of a packet's next hop in its flow's entry, and how it is kept fresh.

use nodeport_common::*;

use super::{
    fib::{self, Lookup},
    ipsec,
};
use crate::{
    decision::Decision,
    hook::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, Hook},
    maps::{ADDRESS_DEVICES, INTERFACES, PROBE_CELLS_LOG2, PROBES},
    scratch::{Fib, FibQuery, Gateway, Packet},
    shared::{Shared, Values},
};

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
        needs_route: false,
    }
}

/// `bpf_redirect_neigh` adds the link header to the device's sum of the packet and then discards
/// the header, so the host would find the sum wrong. These addresses make the header add nothing.
#[inline(always)]
fn neutral_link_addresses(packet: &Packet) -> [u32; 3] {
    let ethertype = match packet.is_ipv4() {
        true => ETHERTYPE_IPV4,
        false => ETHERTYPE_IPV6,
    };
    [0, 0, (!ethertype).into()]
}

/// To a socket of this host, which takes it as having come by `ifindex`.
#[inline(always)]
pub fn to_host(packet: &Packet, ifindex: u32) -> Hop {
    let device = is_received_again(packet, ifindex).then(|| INTERFACES.read(&ifindex));
    let link_addresses = match device
        .flatten()
        .map(|device| device.host_mac.map(u32::from))
    {
        Some([first, second, third]) => [first | second << 16, third, 0],
        None => neutral_link_addresses(packet),
    };
    Hop {
        ifindex,
        link_addresses,
        ..unrouted(Transmit::Host)
    }
}

/// For a request that came to `lo` from another device, and so has no route to this host. IPv4 finds
/// one, without which it sends no reset, only by the address's own device.
#[inline(always)]
pub fn to_own_address(packet: &Packet, address: &Address) -> Hop {
    let device = packet.is_ipv4().then(|| ADDRESS_DEVICES.read(address));
    to_host(packet, device.flatten().unwrap_or(LOOPBACK_IFINDEX))
}

/// IPv6 takes the host's own address for a source on any device, and has no route to it through one.
#[inline(always)]
pub fn is_received_again(packet: &Packet, ifindex: u32) -> bool {
    !packet.is_ipv4() && ifindex != LOOPBACK_IFINDEX
}

#[inline(always)]
fn last_probe(hop: &Hop) -> Option<Shared<Tick>> {
    let [first, second, _] = hop.link_addresses;
    let neighbour = u64::from(first) << 32 | u64::from(second << 16 ^ hop.ifindex);
    let hash = neighbour.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    PROBES.find(&((hash >> (64 - PROBE_CELLS_LOG2)) as u32))
}

#[inline(always)]
pub fn is_probe_due(hop: &Hop, now: Tick) -> bool {
    last_probe(hop).is_some_and(|last| now.0.wrapping_sub(last.get().0) > PROBE_PERIOD.0)
}

#[inline(always)]
pub fn note_probe(hop: &Hop, now: Tick) {
    if let Some(last) = last_probe(hop) {
        last.set(now);
    }
}

/// Starts a hop by this device, which has yet to get its link addresses.
#[inline(always)]
fn start(ifindex: u32, hop: &mut Hop) {
    let device = INTERFACES.read(&ifindex);
    hop.ifindex = ifindex;
    hop.needs_route = device.is_some_and(|device| device.is_ip_tunnel);
    hop.transmit = match device {
        Some(device) if !device.has_link_header => Transmit::Bare,
        Some(device) if device.runs_our_xdp => Transmit::Xdp,
        _ => Transmit::Ethernet,
    };
}

/// Makes the way that the packet is leaving by a hop, for packets that are no longer.
#[inline(always)]
pub fn observe<H: Hook>(hook: H, packet: &Packet, hop: &mut Hop) -> Option<()> {
    start(hook.ifindex(), hop);
    hop.mtu = packet.wire_length as u16;
    hop.link_addresses = match H::LINK_HEADER {
        0 => neutral_link_addresses(packet),
        _ => hook.read(0)?,
    };
    Some(())
}

/// Makes a routed answer the entry's hop.
#[inline(never)]
pub fn adopt(packet: &Packet, answer: &FibQuery, lookup: Lookup, flow: &mut Flow) {
    let hop = &mut flow.hop;
    start(answer.ifindex, hop);
    let pair = |low: u16, high: u16| u32::from(low) | u32::from(high) << 16;
    let (target, sender) = (&answer.destination_mac, &answer.source_mac);
    hop.mtu = answer.length_then_mtu;
    hop.link_addresses = match lookup {
        _ if hop.needs_route => neutral_link_addresses(packet),
        Lookup::Resolved => [
            pair(target[0], target[1]),
            pair(target[2], sender[0]),
            pair(sender[1], sender[2]),
        ],
        _ => [0; 3],
    };
    if !matches!(hop.transmit, Transmit::Bare)
        && (lookup == Lookup::Unresolved || is_probe_due(hop, packet.now))
    {
        hop.transmit = Transmit::Neighbour;
    }
    flow.generation = if matches!(hop.transmit, Transmit::Neighbour) {
        0
    } else {
        packet.network.generation
    };
}

#[inline(always)]
pub fn is_unresolved(hop: &Hop) -> bool {
    let [first, second, third] = hop.link_addresses;
    first | second | third == 0
}

/// Finds the packet's own hop. `fib.arrival` must be loaded.
#[inline(always)]
pub fn find_onward<H: Hook>(hook: H, packet: &Packet, flow: &mut Flow, fib: &mut Fib) -> Lookup {
    let arrival = fib.arrival.routed_ifindex;
    let lookup = fib::onward(hook, packet, &flow.to, arrival, &mut fib.query);
    if lookup.is_routed() {
        adopt(packet, &fib.query, lookup, flow);
        fib.gateway = Gateway {
            family: fib.query.family.into(),
            address: fib.query.destination_then_gateway,
        };
    }
    lookup
}

#[inline(always)]
pub fn is_fresh(packet: &Packet, flow: &Flow) -> bool {
    flow.generation == packet.network.generation
        && packet.now.is_within(RECHECK_PERIOD, flow.checked)
}

/// Makes the hop right for this packet, and marks the entry as checked.
#[inline(never)]
pub fn refresh<H: Hook>(hook: H, packet: &Packet, flow: &mut Flow, fib: &mut Fib) -> Decision {
    let is_direct = matches!(flow.route, Route::Direct);
    let needs_stack =
        is_direct && (packet.hops_left <= 1 || packet.has_options || packet.follows_detour);
    let is_usable = is_fresh(packet, flow) && packet.wire_length <= flow.hop.mtu.into();
    if is_usable && !needs_stack {
        return Decision::FORWARD;
    }
    flow.checked = packet.now;
    flow.generation = 0;

    let is_redirected = !H::IS_EGRESS && is_redirected(flow.route);
    if packet.network.has_ipsec
        && (is_redirected || H::IS_EGRESS)
        && ipsec::would_leak(&flow.to.destination)
    {
        return Decision::drop(Reason::IpsecStarted);
    }
    if !is_redirected || (!is_direct && matches!(flow.direction, Direction::Reply)) {
        flow.hop = match flow.hop.transmit {
            Transmit::Host
                if is_redirected
                    || !H::IS_EGRESS && matches!(flow.direction, Direction::Request) =>
            {
                to_host(packet, flow.hop.ifindex)
            }
            _ if !is_redirected => CONTINUE,
            _ => to_host(packet, LOOPBACK_IFINDEX),
        };
        flow.generation = packet.network.generation;
        return Decision::FORWARD;
    }
    if !fib::load_arrival(hook, packet, &mut fib.arrival) {
        return Decision::PASS;
    }
    let lookup = match needs_stack {
        true => Lookup::Failed,
        false => find_onward(hook, packet, flow, fib),
    };
    match lookup {
        Lookup::Resolved | Lookup::Unresolved => Decision::FORWARD,
        _ if is_direct && !packet.is_icmp_error() => {
            flow.hop = unrouted(Transmit::Detour);
            Decision::FORWARD
        }
        Lookup::TooBig => Decision::drop(Reason::TooBig),
        Lookup::NoRoute | Lookup::Failed => Decision::drop(Reason::NoRoute),
    }
}

#[inline(always)]
fn is_redirected(route: Route) -> bool {
    match route {
        Route::Direct | Route::Loopback => true,
        Route::Stack | Route::Masquerade | Route::Detour | Route::Foreign => false,
    }
}
