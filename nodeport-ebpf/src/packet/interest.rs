//! Asks the `interest` bitmap whether a packet could concern us.

use nodeport_common::{Address, Tuple, WirePort, interest::Bit};

use crate::{maps::INTEREST, shared::Values};

/// Set as the programs are loaded. While it is zero, the verifier removes all that depends on it.
#[unsafe(no_mangle)]
static HAS_FRONTENDS: u8 = 0;

#[inline(always)]
pub fn has_frontends() -> bool {
    // SAFETY: it is a reference.
    unsafe { core::ptr::from_ref(&HAS_FRONTENDS).read_volatile() != 0 }
}

#[inline(always)]
fn is_set(bit: Bit) -> bool {
    INTEREST
        .read(&bit.word())
        .is_some_and(|word| bit.is_set_in(word))
}

#[inline(always)]
pub fn may_be_node_port(port: WirePort) -> bool {
    is_set(Bit::of_node_port(port))
}

/// A load balancer's address or an external IP, with one of its ports.
#[inline(always)]
pub fn may_be_frontend(address: &Address, port: WirePort) -> bool {
    has_frontends() && {
        let [of_port, of_frontend] = Bit::of_frontend(address, port);
        is_set(of_port) && is_set(of_frontend)
    }
}

/// Either kind of way in.
#[inline(always)]
pub fn may_be_served(address: &Address, port: WirePort) -> bool {
    may_be_node_port(port) || may_be_frontend(address, port)
}

#[inline(always)]
pub fn may_be_guarded(port: WirePort) -> bool {
    is_set(Bit::of_guard(port))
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

    #[inline(always)]
    pub fn destination_port(self) -> WirePort {
        WirePort((self.ports >> 16) as u16)
    }
}
