//! Addresses, ports and the tuple that names one direction of a flow.

use core::net::{IpAddr, Ipv6Addr, SocketAddr};

const MAPPED_PREFIX: u32 = 0xffff_u32.to_be();

stored! {
    /// An IPv6 address, or an IPv4 one in its mapped form, in network byte order.
    #[repr(transparent)]
    pub struct Address(pub [u32; 4]);

    /// A port in network byte order.
    #[derive(Default)]
    #[repr(transparent)]
    pub struct WirePort(pub u16);

    #[repr(u8)]
    pub enum Protocol {
        TCP = 6,
        UDP = 17,
        SCTP = 132,
    }

    #[repr(u8)]
    pub enum Family {
        IPv4 = 4,
        IPv6 = 6,
    }

    /// Where a packet stands relative to the host's stack.
    #[repr(u8)]
    pub enum Side {
        Ingress,
        Egress,
    }

    #[repr(C, align(8))]
    pub struct Tuple {
        pub source: Address,
        pub destination: Address,
        pub source_port: WirePort,
        pub destination_port: WirePort,
        pub protocol: Protocol,
        pub family: Family,
        pub side: Side,
        pub reserved: u8,
    }
}

impl Address {
    pub const fn from_ipv4_word(word: u32) -> Self {
        Self([0, 0, MAPPED_PREFIX, word])
    }

    pub const fn is_mapped(&self) -> bool {
        self.0[0] | self.0[1] | (self.0[2] ^ MAPPED_PREFIX) == 0
    }

    /// Equality without `memcmp`, which BPF lacks.
    pub const fn is(&self, other: &Self) -> bool {
        let (a, b) = (&self.0, &other.0);
        (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) == 0
    }

    pub const fn octets(&self) -> [u8; 16] {
        // SAFETY: any sixteen bytes are a valid array.
        unsafe { core::mem::transmute(self.0) }
    }

    pub fn ip(&self) -> IpAddr {
        let bits =
            (self.0.iter()).fold(0, |bits, &word| bits << 32 | u128::from(u32::from_be(word)));
        Ipv6Addr::from_bits(bits).to_canonical()
    }
}

impl From<IpAddr> for Address {
    fn from(ip: IpAddr) -> Self {
        let bits = match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        Self([96, 64, 32, 0].map(|shift| ((bits >> shift) as u32).to_be()))
    }
}

impl WirePort {
    pub const fn new(number: u16) -> Self {
        Self(number.to_be())
    }

    pub const fn number(self) -> u16 {
        u16::from_be(self.0)
    }
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::TCP, Self::UDP, Self::SCTP];

    pub const fn from_number(number: u8) -> Option<Self> {
        match number {
            6 => Some(Self::TCP),
            17 => Some(Self::UDP),
            132 => Some(Self::SCTP),
            _ => None,
        }
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::TCP => "TCP",
            Self::UDP => "UDP",
            Self::SCTP => "SCTP",
        }
    }
}

impl Family {
    pub const ALL: [Self; 2] = [Self::IPv4, Self::IPv6];

    pub const fn of(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(_) => Self::IPv4,
            IpAddr::V6(_) => Self::IPv6,
        }
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::IPv4 => "IPv4",
            Self::IPv6 => "IPv6",
        }
    }
}

impl Tuple {
    /// The tuple of a packet that answers this one.
    pub const fn reversed(&self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            source_port: self.destination_port,
            destination_port: self.source_port,
            ..*self
        }
    }

    /// Whether the two have the same ends, swapped.
    pub const fn answers(&self, other: &Self) -> bool {
        self.source_port.0 == other.destination_port.0
            && self.destination_port.0 == other.source_port.0
            && self.source.is(&other.destination)
            && self.destination.is(&other.source)
    }

    /// Both ports as the one word that starts the transport header.
    pub const fn ports(&self) -> u32 {
        self.source_port.0 as u32 | (self.destination_port.0 as u32) << 16
    }

    pub const fn set_ports(&mut self, word: u32) {
        self.source_port = WirePort(word as u16);
        self.destination_port = WirePort((word >> 16) as u16);
    }

    pub fn source_socket(&self) -> SocketAddr {
        SocketAddr::new(self.source.ip(), self.source_port.number())
    }

    pub fn destination_socket(&self) -> SocketAddr {
        SocketAddr::new(self.destination.ip(), self.destination_port.number())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_keep_wire_order_and_family() {
        let (v4, v6): (IpAddr, IpAddr) = ([10, 1, 2, 3].into(), "fd00::1:2".parse().unwrap());
        let word = u32::from_ne_bytes([10, 1, 2, 3]);
        assert!(Address::from(v4).is(&Address::from_ipv4_word(word)));
        assert_eq!(Address::from(v6).0[0].to_ne_bytes(), [0xfd, 0, 0, 0]);
        assert_eq!([v4, v6].map(|ip| Address::from(ip).ip()), [v4, v6]);
    }
}
