//! Lets other people's packets leave after a few array reads.

use nodeport_common::{Address, WirePort};

use crate::{
    conntrack::{nat_use, offloads},
    hook::Hook,
    packet::interest::{self, Ends},
};

/// A backend with no flow of ours may get one at any time. `needs_record` tells whether the packet's
/// flow must be known by then, which a TCP connection need not: it shows itself.
#[inline(always)]
pub fn concerns_us<H: Hook>(ends: Ends, needs_record: impl FnOnce() -> bool) -> bool {
    let (source, source_port) = (
        Address::from_ipv4_word(ends.source),
        WirePort(ends.ports as u16),
    );
    let (destination, destination_port) = (
        Address::from_ipv4_word(ends.destination),
        ends.destination_port(),
    );
    let has_service = match H::IS_EGRESS {
        true => is_from_service(ends) || interest::may_be_frontend(&destination, destination_port),
        false => interest::may_be_served(&destination, destination_port),
    };
    has_service
        || (interest::may_be_backend(&source, source_port)
            && (nat_use::may_have_flows(&source, source_port)
                || (!H::IS_EGRESS && offloads::may_have(ends))))
        || (H::IS_EGRESS
            && interest::may_be_backend(&destination, destination_port)
            && (nat_use::may_have_flows(&destination, destination_port) || needs_record()))
}

/// Refusals come from port zero.
#[inline(always)]
pub fn is_from_service(ends: Ends) -> bool {
    let port = WirePort(ends.ports as u16);
    port.0 == 0 || interest::may_be_served(&Address::from_ipv4_word(ends.source), port)
}
