//! Reads the headers into a [`Packet`].
//!
//! The one parser is compiled twice. In place it takes only plain TCP and UDP, at constant offsets;
//! through copies it takes everything, wherever the bytes are.

use nodeport_common::{Address, Family, Outcome, PacketKind, Protocol, Signal};

use crate::{
    hook::{Hook, skb::Skb},
    scratch::Packet,
};

const ICMP: u8 = 1;
const ICMPV6: u8 = 58;
const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;
const MAX_EXTENSION_HEADERS: u32 = 6;
const MAX_OPTION_WORDS: u32 = 10;
const ICMP_HEADER: u32 = 8;
/// The first byte of a header without options.
pub(super) const PLAIN_IPV4: u8 = 0x45;
/// The offset, and the flag for more fragments.
pub(super) const IPV4_FRAGMENT_BITS: u16 = 0x3fff_u16.to_be();

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Parsed {
    Complete,
    /// Another protocol, or malformed.
    Foreign,
    /// It needs the copying reader.
    Unusual,
}

pub trait Reader {
    const PLAIN_ONLY: bool;

    fn words<const N: usize>(&mut self, offset: u32) -> Result<[u32; N], Parsed>;
}

pub struct InPlace<H>(pub H);

impl<H: Hook> Reader for InPlace<H> {
    const PLAIN_ONLY: bool = true;

    #[inline(always)]
    fn words<const N: usize>(&mut self, offset: u32) -> Result<[u32; N], Parsed> {
        self.0.read(offset).ok_or(Parsed::Unusual)
    }
}

pub struct Copied<'a>(pub Skb, pub &'a mut [u32; 10]);

impl Reader for Copied<'_> {
    const PLAIN_ONLY: bool = false;

    #[inline(always)]
    fn words<const N: usize>(&mut self, offset: u32) -> Result<[u32; N], Parsed> {
        let words = self.1.first_chunk_mut().ok_or(Parsed::Foreign)?;
        match self.0.load(offset, words) {
            true => Ok(*words),
            false => Err(Parsed::Foreign),
        }
    }
}

/// Where a network header leads.
struct Payload {
    offset: u32,
    protocol: u8,
}

#[inline(always)]
pub fn parse<H: Hook>(
    hook: H,
    reader: &mut impl Reader,
    packet: &mut Packet,
    family: Family,
) -> Parsed {
    let result = match family {
        Family::IPv4 => headers::<H, _, true>(hook, reader, packet),
        Family::IPv6 => headers::<H, _, false>(hook, reader, packet),
    };
    result.err().unwrap_or(Parsed::Complete)
}

#[inline(always)]
fn headers<H: Hook, R: Reader, const IPV4: bool>(
    hook: H,
    reader: &mut R,
    packet: &mut Packet,
) -> Result<(), Parsed> {
    packet.tuple.family = if IPV4 { Family::IPv4 } else { Family::IPv6 };
    packet.tuple.side = H::SIDE;
    packet.tuple.reserved = 0;
    packet.kind = PacketKind::Whole;
    packet.signal = Signal::Data;
    packet.has_options = false;
    packet.follows_detour = false;
    if !R::PLAIN_ONLY {
        packet.may_hide_port = false;
    }
    packet.header_sum = 0xffff;

    let payload = network::<R, IPV4, false>(reader, packet, H::LINK_HEADER)?;
    packet.transport_offset = payload.offset;
    let headers_end = match Protocol::from_number(payload.protocol) {
        Some(protocol) => {
            if !R::PLAIN_ONLY {
                packet.may_hide_port = matches!(packet.kind, PacketKind::FirstFragment);
            }
            transport(reader, packet, protocol, payload.offset)?
        }
        None if !R::PLAIN_ONLY && !IPV4 && is_extension(payload.protocol) => {
            packet.may_hide_port = !matches!(packet.kind, PacketKind::LaterFragment);
            return Err(Parsed::Foreign);
        }
        None if payload.protocol != if IPV4 { ICMP } else { ICMPV6 } => {
            return Err(Parsed::Foreign);
        }
        None if R::PLAIN_ONLY => return Err(Parsed::Unusual),
        None => icmp_error::<R, IPV4>(reader, packet, payload.offset)?,
    };

    let headers = headers_end - H::LINK_HEADER;
    packet.headers_length = headers;
    let present = hook.frame_length() - H::LINK_HEADER;
    let segment_size = hook.segment_size();
    if segment_size != 0 {
        // The length field of an offloaded packet can overflow, and is then zero.
        packet.length = present;
        packet.wire_length = headers + segment_size;
    } else if headers <= packet.length
        && (packet.length <= present || packet.length <= hook.whole_length() - H::LINK_HEADER)
    {
        packet.wire_length = packet.length;
    } else {
        return Err(Parsed::Foreign);
    }
    Ok(())
}

/// Of a `QUOTED` header, only the addresses are kept.
#[inline(always)]
fn network<R: Reader, const IPV4: bool, const QUOTED: bool>(
    reader: &mut R,
    packet: &mut Packet,
    offset: u32,
) -> Result<Payload, Parsed> {
    match IPV4 {
        true => ipv4::<R, QUOTED>(reader, packet, offset),
        false => ipv6::<R, QUOTED>(reader, packet, offset),
    }
}

#[inline(always)]
fn ipv4<R: Reader, const QUOTED: bool>(
    reader: &mut R,
    packet: &mut Packet,
    offset: u32,
) -> Result<Payload, Parsed> {
    const FRAGMENT_OFFSET: u16 = 0x1fff_u16.to_be();

    let [first, second, hop_word, source, destination] = reader.words::<5>(offset)?;
    let fragment_bits = (second >> 16) as u16 & IPV4_FRAGMENT_BITS;
    if R::PLAIN_ONLY && (first as u8 != PLAIN_IPV4 || fragment_bits != 0) {
        return Err(Parsed::Unusual);
    }
    let option_words = match R::PLAIN_ONLY {
        true => 0,
        false => u32::from((first as u8).wrapping_sub(PLAIN_IPV4)),
    };
    if option_words > MAX_OPTION_WORDS {
        return Err(Parsed::Foreign);
    }
    packet.tuple.source = Address::from_ipv4_word(source);
    packet.tuple.destination = Address::from_ipv4_word(destination);
    if !R::PLAIN_ONLY && fragment_bits != 0 {
        fragment::<QUOTED>(
            packet,
            second & 0xffff,
            fragment_bits & FRAGMENT_OFFSET != 0,
        )?;
    }
    if !QUOTED {
        (packet.first_word, packet.second_word) = (first, second);
        packet.length = u16::from_be((first >> 16) as u16).into();
        packet.hop_word = hop_word;
        packet.hops_left = hop_word as u8;
        packet.header_sum = u64::from(first)
            + u64::from(second)
            + u64::from(hop_word)
            + u64::from(source)
            + u64::from(destination);
        for index in 0..MAX_OPTION_WORDS {
            // Older verifiers lose the count's range on the stack, and so need the constant bound.
            if R::PLAIN_ONLY || index >= core::hint::black_box(option_words) {
                break;
            }
            let [word] = reader.words::<1>(offset + 20 + 4 * index)?;
            packet.header_sum += u64::from(word);
            packet.has_options = true;
        }
    }
    Ok(Payload {
        offset: offset + 20 + 4 * option_words,
        protocol: (hop_word >> 8) as u8,
    })
}

#[inline(always)]
fn ipv6<R: Reader, const QUOTED: bool>(
    reader: &mut R,
    packet: &mut Packet,
    offset: u32,
) -> Result<Payload, Parsed> {
    const MORE_FRAGMENTS: u16 = 1_u16.to_be();
    const FRAGMENT_OFFSET: u16 = 0xfff8_u16.to_be();

    let header = reader.words::<10>(offset)?;
    let (first, second) = (header[0], header[1]);
    packet.tuple.source = Address([header[2], header[3], header[4], header[5]]);
    packet.tuple.destination = Address([header[6], header[7], header[8], header[9]]);
    // A mapped address on the wire would be taken for the IPv4 one in the maps.
    let tuple = &packet.tuple;
    if first as u8 >> 4 != 6 || tuple.source.is_mapped() || tuple.destination.is_mapped() {
        return Err(Parsed::Foreign);
    }
    if !QUOTED {
        (packet.first_word, packet.second_word) = (first, second);
        packet.length = 40 + u32::from(u16::from_be(second as u16));
        packet.hops_left = (second >> 24) as u8;
    }

    let mut payload = Payload {
        offset: offset + 40,
        protocol: (second >> 16) as u8,
    };
    for _ in 0..MAX_EXTENSION_HEADERS {
        if !is_extension(payload.protocol) {
            break;
        }
        if R::PLAIN_ONLY {
            return Err(Parsed::Unusual);
        }
        let [word, id] = reader.words::<2>(payload.offset)?;
        let header_type = core::mem::replace(&mut payload.protocol, word as u8);
        if header_type == FRAGMENT {
            let bits = (word >> 16) as u16;
            payload.offset += 8;
            if bits & (FRAGMENT_OFFSET | MORE_FRAGMENTS) != 0 {
                fragment::<QUOTED>(packet, id, bits & FRAGMENT_OFFSET != 0)?;
            }
            if bits & FRAGMENT_OFFSET != 0 {
                break;
            }
        } else if header_type == ROUTING && word >> 24 != 0 {
            // With segments left, this node is a waypoint and not the destination.
            return Err(Parsed::Foreign);
        } else {
            payload.offset += 8 + 8 * (word >> 8 & 0xff);
            packet.has_options |= !QUOTED;
        }
    }
    Ok(payload)
}

#[inline(always)]
fn is_extension(protocol: u8) -> bool {
    matches!(
        protocol,
        HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS
    )
}

#[inline(always)]
fn fragment<const QUOTED: bool>(
    packet: &mut Packet,
    id: u32,
    is_later: bool,
) -> Result<(), Parsed> {
    if QUOTED {
        return if is_later {
            Err(Parsed::Foreign)
        } else {
            Ok(())
        };
    }
    packet.fragment_id = id;
    packet.kind = if is_later {
        PacketKind::LaterFragment
    } else {
        PacketKind::FirstFragment
    };
    Ok(())
}

/// Returns the offset where the header ends.
#[inline(always)]
fn transport<R: Reader>(
    reader: &mut R,
    packet: &mut Packet,
    protocol: Protocol,
    offset: u32,
) -> Result<u32, Parsed> {
    packet.tuple.protocol = protocol;
    if !R::PLAIN_ONLY && matches!(packet.kind, PacketKind::LaterFragment) {
        return Ok(offset);
    }
    match protocol {
        Protocol::UDP => {
            let [ports, length_and_checksum] = reader.words::<2>(offset)?;
            packet.tuple.set_ports(ports);
            packet.checksum = (length_and_checksum >> 16) as u16;
            Ok(offset + 8)
        }
        Protocol::TCP => {
            let header = reader.words::<5>(offset)?;
            let length = (header[3] & 0xf0) >> 2;
            packet.tuple.set_ports(header[0]);
            packet.sequence = header[1];
            packet.acknowledgement = header[2];
            packet.checksum = header[4] as u16;
            packet.signal = tcp_signal((header[3] >> 8) as u8);
            if length < 20 {
                Err(Parsed::Foreign)
            } else {
                Ok(offset + length)
            }
        }
        Protocol::SCTP if R::PLAIN_ONLY => Err(Parsed::Unusual),
        Protocol::SCTP => {
            let [ports, tag, _, chunk] = reader.words::<4>(offset)?;
            packet.tuple.set_ports(ports);
            packet.sequence = tag;
            packet.acknowledgement = tag;
            packet.signal = sctp_signal(chunk as u8);
            Ok(offset + 12)
        }
    }
}

#[inline(always)]
pub(super) fn tcp_signal(flags: u8) -> Signal {
    const FIN: u8 = 0x01;
    const SYN: u8 = 0x02;
    const RST: u8 = 0x04;
    const ACK: u8 = 0x10;
    if flags & (FIN | SYN | RST) == 0 {
        Signal::Data
    } else if flags & RST != 0 {
        Signal::Reset
    } else if flags & FIN != 0 {
        Signal::Finish
    } else if flags & ACK != 0 {
        Signal::Answer
    } else {
        Signal::Open
    }
}

#[inline(always)]
fn sctp_signal(first_chunk: u8) -> Signal {
    const INIT: u8 = 1;
    const INIT_ACK: u8 = 2;
    const ABORT: u8 = 6;
    const SHUTDOWN_ACK: u8 = 8;
    const SHUTDOWN_COMPLETE: u8 = 14;
    match first_chunk {
        INIT => Signal::Open,
        INIT_ACK => Signal::Answer,
        ABORT => Signal::Reset,
        SHUTDOWN_ACK | SHUTDOWN_COMPLETE => Signal::Finish,
        _ => Signal::Data,
    }
}

/// Returns the offset where the quoted ports end.
#[inline(always)]
fn icmp_error<R: Reader, const IPV4: bool>(
    reader: &mut R,
    packet: &mut Packet,
    offset: u32,
) -> Result<u32, Parsed> {
    let [kind, code, ..] = reader.words::<1>(offset)?[0].to_le_bytes();
    // Unreachable, too big, time exceeded and parameter problem.
    let is_error = if IPV4 {
        matches!(kind, 3 | 11 | 12)
    } else {
        matches!(kind, 1..=4)
    };
    if !is_error || !matches!(packet.kind, PacketKind::Whole) {
        return Err(Parsed::Foreign);
    }
    packet.reporter = packet.tuple.source;
    packet.icmp_outcome = icmp_outcome::<IPV4>(kind, code);
    let recipient = packet.tuple.destination;

    let quoted = network::<R, IPV4, true>(reader, packet, offset + ICMP_HEADER)?;
    packet.tuple.protocol = Protocol::from_number(quoted.protocol).ok_or(Parsed::Foreign)?;
    packet.tuple.set_ports(reader.words::<1>(quoted.offset)?[0]);
    if !recipient.is(&packet.tuple.source) {
        return Err(Parsed::Foreign);
    }
    packet.tuple = packet.tuple.reversed();
    packet.kind = PacketKind::IcmpError;
    packet.quoted_network_offset = offset + ICMP_HEADER;
    packet.quoted_transport_offset = quoted.offset;
    Ok(quoted.offset + 4)
}

/// "Too big" and "time exceeded" are about one packet, and say nothing of the backend.
#[inline(always)]
fn icmp_outcome<const IPV4: bool>(kind: u8, code: u8) -> Outcome {
    match (IPV4, kind, code) {
        (true, 3, 4) => Outcome::None,
        (true, 3, 3) | (false, 1, 4) => Outcome::Refused,
        (true, 3, 0 | 1) | (false, 1, 0 | 3) => Outcome::Unreachable,
        (true, 3, _) | (false, 1, _) => Outcome::Prohibited,
        _ => Outcome::None,
    }
}
