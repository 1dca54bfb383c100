//! The destination ports in iptables' match extensions, which both of its back ends store alike.

use super::Ports;

const MULTIPORT_SLOTS: usize = 15;
const MULTIPORT_SOURCE_ONLY: u8 = 0;

pub fn native_u16(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub fn destination_ports(name: &str, data: &[u8]) -> Vec<Ports> {
    let ports = match name {
        "tcp" | "udp" => range_at(data, 4),
        "sctp" => range_at(data, 0),
        "multiport" => multiport(data),
        _ => None,
    };
    ports.unwrap_or_default()
}

/// A match on something else, such as TCP flags, holds the whole range.
fn range_at(data: &[u8], at: usize) -> Option<Vec<Ports>> {
    let ports = native_u16(data, at)?..=native_u16(data, at + 2)?;
    (ports != (0..=u16::MAX)).then(|| vec![ports])
}

/// A direction, a count, the ports, and for each a flag that it starts a range.
fn multiport(data: &[u8]) -> Option<Vec<Ports>> {
    let &[direction, count] = data.first_chunk()?;
    let port = |slot: usize| native_u16(data, 2 + 2 * slot);
    let (mut ranges, mut slot) = (Vec::new(), 0);
    while slot < count.into() && direction != MULTIPORT_SOURCE_ONLY {
        let starts_range = data
            .get(2 + 2 * MULTIPORT_SLOTS + slot)
            .is_some_and(|&flag| flag != 0);
        let last = slot + usize::from(starts_range);
        ranges.push(port(slot)?..=port(last)?);
        slot = last + 1;
    }
    Some(ranges)
}
