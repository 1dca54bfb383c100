//! Writes a flow's translation into a packet at TC.

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use nodeport_common::{Address, Flow, PacketKind, Protocol, Route, Transmit};

use crate::{
    checksum::{self, Delta},
    icmp, sctp,
    skb::Skb,
    work::Work,
};

pub const TCP_CHECKSUM: u32 = 16;
pub const UDP_CHECKSUM: u32 = 6;

/// The IPv4 word of TTL, protocol and checksum, after a change of addresses and perhaps a hop.
#[inline(always)]
pub fn ipv4_hop_word(old: u32, addresses: Delta, is_hop: bool) -> u32 {
    let ttl_and_protocol = (old & 0xffff) - u32::from(is_hop);
    let delta = addresses + Delta::of_word(old & 0xffff, ttl_and_protocol);
    ttl_and_protocol | u32::from(checksum::patch((old >> 16) as u16, delta)) << 16
}

/// Whether we are this packet's router; otherwise the stack is, or the host is its sender or receiver.
#[inline(always)]
pub fn takes_hop(flow: &Flow) -> bool {
    matches!(flow.route, Route::Direct) && !matches!(flow.hop.transmit, Transmit::Detour)
}

#[inline(always)]
pub fn translate(skb: Skb, work: Work, flow: &Flow, network_offset: u32) -> bool {
    let packet = &work.packet;
    if matches!(packet.kind, PacketKind::IcmpError) {
        return icmp::translate(skb, work, flow, network_offset);
    }
    let addresses = Delta::of_addresses(&packet.tuple, &flow.to);
    let ends = (&flow.to.source, &flow.to.destination);
    if !write_network(skb, work, network_offset, ends, addresses, takes_hop(flow)) {
        return false;
    }
    match packet.tuple.protocol {
        _ if matches!(packet.kind, PacketKind::LaterFragment) => true,
        Protocol::SCTP => sctp::translate_ports(skb, work, flow, network_offset),
        _ => {
            patch_transport_checksum(skb, work, flow, addresses)
                && skb.store(packet.transport_offset, &flow.to.ports())
        }
    }
}

/// Of TCP or UDP.
#[inline(always)]
pub fn patch_transport_checksum(skb: Skb, work: Work, flow: &Flow, addresses: Delta) -> bool {
    let packet = &work.packet;
    let (offset, flags) = match packet.is_udp() {
        true => (packet.transport_offset + UDP_CHECKSUM, BPF_F_MARK_MANGLED_0),
        false => (packet.transport_offset + TCP_CHECKSUM, 0),
    };
    let ports = Delta::of_word(packet.tuple.ports(), flow.to.ports());
    if packet.is_udp() && packet.lacks_checksum {
        // A tunnel's inner packet is checked against the device's sum.
        skb.add_to_sum(ports);
        return true;
    }
    // Two calls, because a checksum that the device has yet to finish covers only the addresses.
    skb.patch_checksum(offset, addresses, flags | BPF_F_PSEUDO_HDR)
        && skb.patch_checksum(offset, ports, flags)
}

#[inline(always)]
pub fn write_network(
    skb: Skb,
    work: Work,
    offset: u32,
    (source, destination): (&Address, &Address),
    addresses: Delta,
    is_hop: bool,
) -> bool {
    let packet = &work.packet;
    if packet.is_ipv4() {
        let hop_word = ipv4_hop_word(packet.hop_word, addresses, is_hop);
        return skb.store(offset + 8, &[hop_word, source.0[3], destination.0[3]]);
    }
    // IPv6 has no header checksum to cancel these changes in the device's sum of the packet.
    skb.store_summed(offset + 8, &[*source, *destination])
        && (!is_hop || skb.store_summed(offset + 7, &(packet.hops_left - 1)))
}
