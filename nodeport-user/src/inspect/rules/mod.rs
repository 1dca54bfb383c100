//! The rules that more than one command applies.

pub(crate) mod conntrack;
pub(crate) mod host;
pub(crate) mod host_ports;
mod placement;
pub(crate) mod ports;

pub(crate) fn is_nearly_full(used: u64, capacity: u64) -> bool {
    used * 10 >= capacity * 9
}
