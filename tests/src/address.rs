//! Addresses that come in pairs, one for each family.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Family {
    #[serde(rename = "IPv4")]
    V4,
    #[serde(rename = "IPv6")]
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub const ALL: [Self; 2] = [Self::Tcp, Self::Udp];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addresses {
    pub v4: Ipv4Addr,
    pub v6: Ipv6Addr,
}

impl Addresses {
    pub fn of(self, family: Family) -> IpAddr {
        match family {
            Family::V4 => self.v4.into(),
            Family::V6 => self.v6.into(),
        }
    }

    pub fn both(self) -> [IpAddr; 2] {
        Family::ALL.map(|family| self.of(family))
    }

    pub fn socket(self, family: Family, port: u16) -> SocketAddr {
        SocketAddr::new(self.of(family), port)
    }
}

/// An IPv4 /24 and an IPv6 /64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    v4: [u8; 3],
    v6: [u16; 3],
}

impl Subnet {
    pub const fn new(v4: [u8; 3], v6: [u16; 3]) -> Self {
        Self { v4, v6 }
    }

    pub const fn host(self, number: u8) -> Addresses {
        let ([a, b, c], [x, y, z]) = (self.v4, self.v6);
        Addresses {
            v4: Ipv4Addr::new(a, b, c, number),
            v6: Ipv6Addr::new(x, y, z, 0, 0, 0, 0, number as u16),
        }
    }

    /// A host's addresses with their prefix lengths, as `ip address` takes them.
    pub fn host_cidrs(self, number: u8) -> [String; 2] {
        let Addresses { v4, v6 } = self.host(number);
        [format!("{v4}/24"), format!("{v6}/64")]
    }

    pub fn cidrs(self) -> [String; 2] {
        self.host_cidrs(0)
    }
}
