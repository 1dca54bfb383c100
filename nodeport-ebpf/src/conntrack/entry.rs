//! New entries.

use nodeport_common::*;

use crate::{routing::hop, scratch::Packet};

/// Makes `flow` a request that changes nothing yet.
#[inline(always)]
pub fn start(packet: &Packet, route: Route, flow: &mut Flow) {
    flow.to = packet.tuple;
    flow.to.side = match route {
        Route::Stack => Side::Egress,
        Route::Direct | Route::Loopback | Route::Masquerade | Route::Detour | Route::Foreign => {
            Side::Ingress
        }
    };
    flow.hop = hop::CONTINUE;
    flow.generation = packet.network.generation;
    flow.checked = packet.now;
    flow.arrival = packet.arrival;
    flow.acknowledged = 0;
    flow.revision = 0;
    flow.slot = NO_SLOT;
    flow.created = packet.now;
    flow.route = route;
    flow.direction = Direction::Request;
    flow.state = State::Opening;
    flow.closed = false;
    flow.masquerade = false;
    flow.internal = false;
    flow.sent = Sent::Nothing;
    flow.was_refused = false;
}

/// Makes `reverse` the other direction of `flow`. Its hop and generation are left as they are.
#[inline(always)]
pub fn mirror(packet: &Packet, flow: &Flow, reverse: &mut Flow) {
    let (hop, generation) = (reverse.hop, reverse.generation);
    *reverse = *flow;
    reverse.to = packet.tuple.reversed();
    reverse.hop = hop;
    reverse.sent = Sent::Nothing;
    reverse.generation = generation;
    // No device has this index, so the first packet has its arrival checked.
    reverse.arrival = u32::MAX;
    reverse.direction = match flow.direction {
        Direction::Request => Direction::Reply,
        Direction::Reply => Direction::Request,
    };
}
