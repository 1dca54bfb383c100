//! The packets that a flow's entry alone can forward, found in the flow cache or in a table.

use core::mem::MaybeUninit;

use nodeport_common::*;

use crate::{
    clock,
    conntrack::{cache::Line, entry, established, foreign, offloads, passing, state},
    decision::Decision,
    hook::Hook,
    maps::SETTINGS,
    packet::interest::{self, Ends},
    routing::hop,
    scratch::{Connection, Packet, Table},
    service::backend,
    shared::{Shared, Values, field},
    slow_path::is_for_tc,
};

/// So many packets on the host route cost more than an offload does to set up.
const BUSY: u32 = 128;
/// So many in a whole recheck period promise more.
const STEADY: u32 = 8;
/// Of so many checks of a quiet entry one is a whole one, for what no event announces, such as a path's MTU.
const WHOLE_CHECK_ODDS: u32 = 16;
const HEARTBEAT: Ticks = Ticks::from_secs(1);

/// What the flow cache says of a packet.
#[derive(Clone, Copy)]
pub enum Cached<'a> {
    Translate(&'a Flow),
    LeaveAlone,
    /// As `LeaveAlone`, and for a while yet.
    Passing,
    Miss,
    /// As `Miss`, of a host-route flow that has had many packets.
    Busy,
}

#[inline(always)]
pub fn by_cache<'a, H: Hook>(
    packet: &Packet,
    line: Line,
    room: &'a mut MaybeUninit<Flow>,
) -> Cached<'a> {
    let found = match line.load(packet, room) {
        Some(flow) if packet.is_tunnelled() && !matches!(flow.route, Route::Direct) => {
            return Cached::LeaveAlone;
        }
        // By whichever device: a bridged packet arrives by the port, and again by the bridge.
        Some(flow) if matches!(flow.route, Route::Foreign) && flow.slot == NO_SLOT => {
            if hop::is_fresh(packet, flow) && may_pass_unseen(packet) {
                return match H::IS_EGRESS && packet.now.is_within(passing::YOUNG_LINE, flow.checked)
                {
                    true => Cached::Passing,
                    false => Cached::LeaveAlone,
                };
            }
            Cached::Miss
        }
        Some(flow) if is_routine(packet, flow) && hop::is_fresh(packet, flow) => {
            if is_for_tc::<H>(flow.route) {
                return Cached::LeaveAlone;
            }
            if !matches!(flow.route, Route::Foreign) {
                if !packet.is_udp() {
                    line.acknowledge(packet.acknowledgement);
                }
                return Cached::Translate(flow);
            }
            if line.count_packet() < BUSY {
                return Cached::Translate(flow);
            }
            Cached::Busy
        }
        Some(flow)
            if matches!(flow.route, Route::Foreign)
                && !packet.now.is_within(RECHECK_PERIOD, flow.checked)
                && packet
                    .now
                    .is_within(Ticks(2 * RECHECK_PERIOD.0), flow.checked)
                && line.count_packet() > STEADY =>
        {
            Cached::Busy
        }
        _ => Cached::Miss,
    };
    line.vacate();
    found
}

/// `None` where the packet needs the slow path.
#[inline(always)]
pub fn by_table<H: Hook>(
    packet: &Packet,
    line: Line,
    connection: &mut Connection,
) -> Option<Decision> {
    connection.table = Table::None;
    if !matches!(packet.signal, Signal::Data) {
        return None;
    }
    let live_offload = || {
        let stored = (!H::IS_EGRESS).then(|| offloads::find(&packet.tuple))??;
        let is_live = field!(stored.generation).get() == packet.network.generation
            && (packet.now).is_within(RECHECK_PERIOD, field!(stored.checked).get());
        is_live.then_some(stored)
    };
    // Each lookup that fails waits for memory, so the likelier table comes first.
    let stored = if packet.network.stack_only
        && let Some(stored) = live_offload()
    {
        stored
    } else if let Some(stored) = established::current(&packet.tuple) {
        connection.table = Table::Established;
        stored
    } else {
        (!packet.network.stack_only).then(live_offload)??
    };
    let route = field!(stored.route).get();
    if is_for_tc::<H>(route) || (packet.is_tunnelled() && !matches!(route, Route::Direct)) {
        return Some(Decision::PASS);
    }
    let flow = &mut connection.flow;
    stored.copy_to(flow);
    if !is_routine(packet, flow) || !(hop::is_fresh(packet, flow) || renew(packet, stored, flow)) {
        return None;
    }
    if !packet.is_udp() {
        field!(stored.acknowledged).set(packet.acknowledgement);
    }
    // A young flow's first answer changes its entry, and would not reach a copy.
    let may_be_copied = flow.is_confirmed() || flow.checked.0 != flow.created.0;
    if may_be_copied && line.is_free(packet.now) {
        line.store(&packet.tuple, flow);
    }
    Some(Decision::FORWARD)
}

/// Spares an entry that has merely grown old the lookups of its other direction and of its route, while
/// the agent reports the network's changes and other flows keep the kernel's eye on the neighbour.
/// Tells whether it did.
#[inline(never)]
fn renew(packet: &Packet, stored: Shared<Flow>, flow: &mut Flow) -> bool {
    const LONGEST_REST: Ticks = Ticks::from_secs(60);
    let Some(settings) = SETTINGS.find(&0) else {
        return false;
    };
    let timeouts = field!(settings.timeouts);
    let (one, other) = match packet.is_udp() {
        true => (
            field!(timeouts.udp_unconfirmed),
            field!(timeouts.udp_established),
        ),
        false => (field!(timeouts.established), field!(timeouts.half_closed)),
    };
    let cannot_expire = Ticks(one.get().0.min(other.get().0).min(LONGEST_REST.0));
    let is_enough = matches!(flow.route, Route::Direct)
        && matches!(flow.hop.transmit, Transmit::Xdp | Transmit::Ethernet)
        && flow.generation == packet.network.generation
        && packet.now.is_within(cannot_expire, flow.checked)
        // Its device must see a packet now and then, or a rule that closes the tunnel would never apply.
        && !packet.is_tunnelled()
        && !state::is_agent_away(packet.now, HEARTBEAT)
        && !hop::is_probe_due(&flow.hop, packet.now)
        && clock::random_below(WHOLE_CHECK_ODDS) != 0;
    if is_enough {
        flow.checked = packet.now;
        field!(stored.checked).set(packet.now);
        field!(stored.sent).set(match packet.is_tcp() && packet.has_payload() {
            true => Sent::Data,
            false => Sent::Nothing,
        });
    }
    is_enough
}

/// Three common kinds of packet would otherwise miss in the flow table each time: those of the host
/// route, those to and from backends that use no node port, and replies on their way to the egress
/// hook that translates them or takes them for a sample.
#[inline(always)]
pub fn cache_untranslated<H: Hook>(
    packet: &Packet,
    decision: Decision,
    line: Line,
    connection: &mut Connection,
) {
    let is_known_at_ingress = |key: &mut Tuple| {
        *key = packet.tuple;
        key.side = Side::Egress;
        established::current(key).is_some() || offloads::find(&packet.tuple).is_some()
    };
    // Egress must see another client's datagram that gets an offloaded flow's tuple.
    let has_offloaded_tuple = || {
        let Ends {
            source,
            destination,
            ports,
        } = Ends::of(&packet.tuple);
        offloads::may_have(Ends {
            source: destination,
            destination: source,
            ports: ports.rotate_left(16),
        })
    };
    let flow = &mut connection.flow;
    if decision.forwards() {
        if matches!(flow.route, Route::Foreign)
            && flow.slot != NO_SLOT
            && !connection.host.is_closed()
            && packet.has_transport_header()
        {
            line.store(&packet.tuple, flow);
        }
    } else if connection.table == Table::None
        && may_pass_unseen(packet)
        && !(H::IS_EGRESS && packet.is_udp() && has_offloaded_tuple())
        && ((!H::IS_EGRESS && is_known_at_ingress(&mut connection.reverse_key))
            || foreign::is_recorded(packet))
    {
        entry::start(packet, Route::Foreign, flow);
        line.store(&packet.tuple, flow);
    }
}

/// Whether a packet of somebody else's flow can neither end it nor start one of ours.
#[inline(always)]
fn may_pass_unseen(packet: &Packet) -> bool {
    matches!(packet.signal, Signal::Data)
        && !interest::may_be_served(&packet.tuple.destination, packet.tuple.destination_port)
}

/// Whether the entry, while it is fresh, says all that there is to do.
#[inline(always)]
fn is_routine(packet: &Packet, flow: &Flow) -> bool {
    matches!(packet.signal, Signal::Data)
        && matches!(packet.kind, PacketKind::Whole)
        && !packet.has_options
        && packet.hops_left > 1
        && packet.wire_length <= flow.hop.mtu.into()
        && packet.has_valid_header()
        && (matches!(flow.state, State::Established) || is_one_way(packet, flow))
        && flow.arrival == packet.arrival
        && !(packet.is_udp() && backend::has_changed(flow))
}

#[inline(always)]
fn is_one_way(packet: &Packet, flow: &Flow) -> bool {
    packet.is_udp()
        && matches!(
            (flow.route, flow.direction, flow.state),
            (Route::Direct, Direction::Request, State::Opening)
        )
}
