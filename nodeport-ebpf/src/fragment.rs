//! Gives later fragments the ports of their first, so that they follow it without reassembly.

use nodeport_common::{Datagram, DatagramKey, PacketKind, Reason, Ticks};

use crate::{
    hook::Hook,
    maps::{ADDRESSES, Entries, FRAGMENTS, Values},
    parse::Parsed,
    report,
    work::{Packet, Work},
};

/// Short, because identifiers are reused.
const LIFETIME: Ticks = Ticks::from_secs(5);

#[inline(always)]
fn key(packet: &Packet) -> DatagramKey {
    DatagramKey {
        source: packet.tuple.source,
        destination: packet.tuple.destination,
        id: packet.fragment_id,
        protocol: packet.tuple.protocol as u32,
    }
}

#[inline(always)]
pub fn complete<H: Hook>(mut work: Work) -> Parsed {
    match work.packet.kind {
        // Other people's are recorded too, or their later fragments would count as early.
        PacketKind::FirstFragment => remember(work, false),
        PacketKind::LaterFragment => {
            let first = FRAGMENTS.find(&key(&work.packet));
            let Some(first) = first.filter(|first| work.now.is_within(LIFETIME, first.seen)) else {
                if !H::IS_EGRESS && ADDRESSES.has(&work.packet.tuple.destination) {
                    report::count(Reason::EarlyFragment);
                }
                return Parsed::Foreign;
            };
            work.packet.tuple.set_ports(first.ports);
            work.packet.follows_detour = first.detoured;
        }
        _ => {}
    }
    Parsed::Complete
}

#[inline(always)]
pub fn remember(work: Work, detoured: bool) {
    let datagram = Datagram {
        ports: work.packet.tuple.ports(),
        seen: work.now,
        detoured,
        reserved: [0; 3],
    };
    FRAGMENTS.put(&key(&work.packet), &datagram);
}
