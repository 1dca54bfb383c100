//! Asks the `interest` bitmap whether a packet could concern us.

use nodeport_common::{Address, Tuple, WirePort, interest::Bit};

use crate::{
    hook::Hook,
    maps::{INTEREST, Values},
};

#[inline(always)]
fn is_set(bit: Bit) -> bool {
    INTEREST
        .find(&bit.word())
        .is_some_and(|word| bit.is_set_in(*word))
}

#[inline(always)]
pub fn may_be_node_port(port: WirePort) -> bool {
    is_set(Bit::of_node_port(port))
}

#[inline(always)]
pub fn may_be_backend(address: &Address, port: WirePort) -> bool {
    let [of_port, of_endpoint] = Bit::of_backend(address, port);
    is_set(of_port) && is_set(of_endpoint)
}

/// As much of a tuple as the bitmap tells apart.
#[derive(Clone, Copy)]
pub struct Ends {
    /// The last word of each address.
    pub source: u32,
    pub destination: u32,
    pub ports: u32,
}

impl Ends {
    #[inline(always)]
    pub fn of(tuple: &Tuple) -> Self {
        Self {
            source: tuple.source.0[3],
            destination: tuple.destination.0[3],
            ports: tuple.ports(),
        }
    }
}

#[inline(always)]
pub fn concerns_us<H: Hook>(ends: Ends) -> bool {
    let source_port = WirePort(ends.ports as u16);
    let destination_port = WirePort((ends.ports >> 16) as u16);
    let is_backend = |word, port| may_be_backend(&Address::from_ipv4_word(word), port);
    let has_node_port = match H::IS_EGRESS {
        // Refusals come from port zero.
        true => source_port.0 == 0 || may_be_node_port(source_port),
        false => may_be_node_port(destination_port),
    };
    has_node_port
        || is_backend(ends.source, source_port)
        || (!H::IS_XDP && is_backend(ends.destination, destination_port))
}
