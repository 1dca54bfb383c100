//! Which way in a packet is addressed to: a node port, or a Service's own port at an address.

use nodeport_common::*;

use crate::{
    hook::{
        Hook,
        socket::{self, Socket},
    },
    maps::{ADDRESS_FRONTENDS, ADDRESSES, GUARDS, PREFIXES, SERVICES, longest_match},
    packet::interest,
    scratch::{Choice, Packet},
    shared::{Shared, Values, field},
};

/// Whether the host has the address, by a device or a route, and if so whether node ports are on it.
#[inline(always)]
pub fn of_host(address: &Address) -> Option<bool> {
    match ADDRESSES.read(address) {
        Some(address) => Some(address.serves_node_ports),
        None => longest_match(&PREFIXES, SCOPE_LOCAL, address).map(|_| true),
    }
}

#[inline(always)]
pub fn is_localhost(packet: &Packet) -> bool {
    let address = &packet.tuple.destination;
    let [first, second, third, last] = address.0;
    packet.arrival == LOOPBACK_IFINDEX
        && match address.is_mapped() {
            true => last as u8 == 127,
            false => first | second | third | (last ^ 1_u32.to_be()) == 0,
        }
}

#[inline(never)]
pub fn takes_node_ports(packet: &Packet) -> bool {
    match is_localhost(packet) {
        true => packet.network.serves_localhost,
        false => {
            !packet.network.leaves_node_ports && of_host(&packet.tuple.destination) == Some(true)
        }
    }
}

/// `request` is the tuple as the client sends it.
#[inline(always)]
pub fn locate(request: &Tuple, choice: &mut Choice) {
    choice.client = request.source;
    choice.dialled = AddressKey {
        address: request.destination,
        port: request.destination_port.number(),
        protocol: request.protocol,
        family: request.family,
    };
    choice.is_at_address =
        interest::may_be_frontend(&request.destination, request.destination_port)
            && is_claimed_at_address(&choice.dialled);
}

/// No Service takes another's node port by naming the node's address.
#[inline(never)]
fn is_claimed_at_address(dialled: &AddressKey) -> bool {
    (ADDRESS_FRONTENDS.has(dialled) || GUARDS.has(dialled))
        && !(SERVICES.has(&dialled.service()) && of_host(&dialled.address).is_some())
}

#[inline(always)]
pub fn is_at_address(choice: &Choice) -> bool {
    interest::has_frontends() && choice.is_at_address
}

#[inline(always)]
pub fn find(choice: &Choice) -> Option<Shared<Frontend>> {
    match is_at_address(choice) {
        true => (ADDRESS_FRONTENDS.find(&choice.dialled)).map(|entry| field!(entry.frontend)),
        false => (SERVICES.find(&choice.dialled.service())).map(|entry| field!(entry.frontend)),
    }
}

/// A Service chooses its addresses, but cannot take what the node has there; nor can localhost's.
/// An address that only a route gives is a cloud's load balancer, whose port 22 is not the node's.
#[inline(never)]
pub fn is_the_hosts<H: Hook>(hook: H, packet: &Packet, choice: &Choice) -> bool {
    if is_at_address(choice) {
        if !ADDRESSES.has(&packet.tuple.destination) {
            return false;
        }
        if (ADDRESS_FRONTENDS.find(&choice.dialled))
            .is_some_and(|entry| field!(entry.is_reserved).get())
        {
            return true;
        }
    } else if !is_localhost(packet) {
        return false;
    }
    socket::find(hook, &packet.tuple) != Socket::None
}
