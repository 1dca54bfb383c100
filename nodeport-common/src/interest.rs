//! A bitmap that lets other people's traffic leave the programs without a hash lookup.
//!
//! It has a bit for each node port, one for each port of a backend, and one for each backend by
//! hash. Frontends at an address, and source ranges, have hashed bits among the backends'.
//! A clear bit is certain; a set one only means that the maps must be asked.

use crate::{Address, WirePort};

const PORT_BITS: u32 = 1 << 16;
const ENDPOINT_BITS_LOG2: u32 = 20;
pub const WORDS: u32 = (2 * PORT_BITS + (1 << ENDPOINT_BITS_LOG2)) / u64::BITS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bit(pub u32);

impl Bit {
    pub const fn of_node_port(port: WirePort) -> Self {
        Self(port.number() as u32)
    }

    /// A backend needs both. The first is its port's, which rules out most packets and, unlike the
    /// second, stays in the CPU's cache. The second hashes the last word of the address only: it is
    /// all of IPv4, and what varies most in IPv6.
    pub const fn of_backend(address: &Address, port: WirePort) -> [Self; 2] {
        let packed = (address.0[3] as u64) << 16 | port.0 as u64;
        let hash = packed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - ENDPOINT_BITS_LOG2);
        [
            Self(PORT_BITS + port.number() as u32),
            Self(2 * PORT_BITS + hash as u32),
        ]
    }

    /// As for a backend, by another hash.
    pub const fn of_frontend(address: &Address, port: WirePort) -> [Self; 2] {
        Self::of_backend(&Address::from_ipv4_word(!address.0[3]), port)
    }

    /// Some frontend with this port number has source ranges. Port zero stands for any.
    pub const fn of_guard(port: WirePort) -> Self {
        Self::of_backend(&Address::from_ipv4_word(0), port)[1]
    }

    pub const fn word(self) -> u32 {
        self.0 / u64::BITS
    }

    pub const fn is_set_in(self, word: u64) -> bool {
        word & self.mask() != 0
    }

    pub const fn mask(self) -> u64 {
        1 << (self.0 % u64::BITS)
    }
}
