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
    is_set(Bit::of_endpoint(address, port))
}

#[inline(always)]
pub fn concerns_us<H: Hook>(tuple: &Tuple) -> bool {
    let has_node_port = match H::IS_EGRESS {
        // Refusals come from port zero.
        true => tuple.source_port.0 == 0 || may_be_node_port(tuple.source_port),
        false => may_be_node_port(tuple.destination_port),
    };
    has_node_port
        || may_be_backend(&tuple.source, tuple.source_port)
        || (!H::IS_XDP && may_be_backend(&tuple.destination, tuple.destination_port))
}
