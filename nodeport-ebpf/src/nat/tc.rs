//! Translates any kind of packet at TC.

use nodeport_common::{Flow, PacketKind, Protocol, Route, Transmit, Verdict};

use super::{Translate, icmp, plain, reroute, rewrite, sctp, stamp, tag, tc_tunnel};
use crate::{
    hook::{
        Hook,
        skb::{self, Skb},
        tc::Tc,
    },
    packet::checksum::Delta,
    routing::{hop, tunnel},
    scratch::{Gateway, Headers, Packet},
};

impl<const EGRESS: bool, const LINK_HEADER: u32> Translate for Tc<EGRESS, LINK_HEADER> {
    #[inline(always)]
    fn translate(
        self,
        packet: &Packet,
        flow: &Flow,
        gateway: &Gateway,
        room: &mut Headers,
    ) -> (Verdict, i32) {
        let skb = self.0;
        let transmit = flow.hop.transmit;
        if !EGRESS
            && LINK_HEADER != 0
            && packet.is_tunnelled()
            && !skb.adjust_room(-(packet.outer_length as i32), 0)
        {
            return (Verdict::Passed, Self::NEXT);
        }
        let is_written = match packet.is_icmp_error() {
            true => {
                icmp::translate(skb, packet, flow, LINK_HEADER) && write_link_header(self, flow)
            }
            false => write(self, packet, flow, room),
        };
        if !is_written {
            return (Verdict::Dropped, Self::DROP);
        }
        stamp::apply::<EGRESS>(skb, flow);
        if EGRESS && matches!(flow.route, Route::Detour) {
            tag::end_detour(skb);
        } else if !EGRESS && matches!(transmit, Transmit::Detour) {
            tag::begin_detour(skb);
        }
        if !is_redirected::<Self>(flow) {
            return (Verdict::Translated, Self::NEXT);
        }
        if matches!(transmit, Transmit::Ethernet | Transmit::Bare)
            && tunnel::is_known(flow.hop.ifindex)
        {
            match tc_tunnel::encapsulate(self, packet, flow, room) {
                tc_tunnel::BY_DEVICE => {}
                tc_tunnel::BROKEN => return (Verdict::Dropped, Self::DROP),
                underlay => return (Verdict::Redirected, skb::redirect(underlay)),
            }
        }
        (
            Verdict::Redirected,
            redirect::<Self>(skb, packet, flow, gateway),
        )
    }
}

#[inline(always)]
fn is_redirected<H: Hook>(flow: &Flow) -> bool {
    !H::IS_EGRESS && !matches!(flow.hop.transmit, Transmit::Continue | Transmit::Detour)
}

#[inline(always)]
fn needs_link_header<H: Hook>(flow: &Flow) -> bool {
    is_redirected::<H>(flow)
        && (!matches!(flow.hop.transmit, Transmit::Bare) || flow.hop.needs_route)
}

/// Its frame is large, and must not lie under the slow path's.
#[inline(never)]
fn write<const EGRESS: bool, const LINK_HEADER: u32>(
    hook: Tc<EGRESS, LINK_HEADER>,
    packet: &Packet,
    flow: &Flow,
    room: &mut Headers,
) -> bool {
    let needs_link_header = needs_link_header::<Tc<EGRESS, LINK_HEADER>>(flow);
    plain::translate(hook, packet, flow, needs_link_header, room).unwrap_or_else(|| {
        write_each_field(hook.0, packet, flow, LINK_HEADER) && write_link_header(hook, flow)
    })
}

#[inline(always)]
fn write_link_header<const EGRESS: bool, const LINK_HEADER: u32>(
    Tc(skb): Tc<EGRESS, LINK_HEADER>,
    flow: &Flow,
) -> bool {
    !needs_link_header::<Tc<EGRESS, LINK_HEADER>>(flow)
        || ((LINK_HEADER != 0 || skb.add_link_header()) && skb.store(0, &flow.hop.link_addresses))
}

#[inline(always)]
fn write_each_field(skb: Skb, packet: &Packet, flow: &Flow, network_offset: u32) -> bool {
    let addresses = Delta::of_addresses(&packet.tuple, &flow.to);
    let (ends, is_hop) = (
        (&flow.to.source, &flow.to.destination),
        rewrite::takes_hop(flow),
    );
    if !rewrite::write_network(skb, packet, network_offset, ends, addresses, is_hop) {
        return false;
    }
    match packet.tuple.protocol {
        _ if matches!(packet.kind, PacketKind::LaterFragment) => true,
        Protocol::SCTP => sctp::translate_ports(skb, packet, flow, network_offset),
        Protocol::TCP | Protocol::UDP => {
            rewrite::patch_transport_checksum(skb, packet, flow, addresses)
                && skb.store(packet.transport_offset, &flow.to.ports())
        }
    }
}

#[inline(always)]
fn redirect<H: Hook>(skb: Skb, packet: &Packet, flow: &Flow, gateway: &Gateway) -> i32 {
    let ifindex = flow.hop.ifindex;
    match flow.hop.transmit {
        // A packet that has waited for its neighbour goes by the route that it carries, and this
        // one's leads to `lo`.
        Transmit::Neighbour
            if matches!(flow.route, Route::Loopback) && hop::is_unresolved(&flow.hop) =>
        {
            reroute::begin::<H>(skb, packet, ifindex)
        }
        Transmit::Neighbour => {
            hop::note_probe(&flow.hop, packet.now);
            skb::redirect_to_gateway(ifindex, gateway)
        }
        Transmit::Host if hop::is_received_again(packet, ifindex) => skb::receive_again(ifindex),
        // Without a local route the stack would take this host's own address for a martian source.
        Transmit::Host => {
            skb.address_to_this_host();
            reroute::begin::<H>(skb, packet, ifindex)
        }
        Transmit::Bare if flow.hop.needs_route => reroute::begin::<H>(skb, packet, ifindex),
        _ => skb::redirect(ifindex),
    }
}
