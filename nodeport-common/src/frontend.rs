//! The ways in that are not node ports, and who may use a way in.

use crate::{Address, Family, Frontend, Owner, Protocol, ServiceKey, Text, Tick};

stored! {
    /// A Service's own port at one address.
    #[repr(C)]
    pub struct AddressKey {
        /// In `guards`, [`ANY_NODE_ADDRESS`] for a node port.
        pub address: Address,
        /// In host byte order.
        pub port: u16,
        pub protocol: Protocol,
        pub family: Family,
    }

    #[repr(u8)]
    pub enum AddressKind {
        LoadBalancer,
        ExternalIp,
    }

    /// Its backend set is in `frontend_backends`, under the port and the revision.
    #[repr(C)]
    pub struct AddressFrontend {
        /// `address:port` for readers of the map.
        pub address: Text<48>,
        pub owner: Owner,
        pub frontend: Frontend,
        pub kind: AddressKind,
        /// The port is in `--reserved-ports`, and so stays the host's on a node that has the address.
        pub is_reserved: bool,
        pub reserved: [u8; 2],
    }

    #[repr(C)]
    pub struct SlotAffinityKey {
        pub client: Address,
        pub slot: u32,
    }

    /// Only clients in one set of `source_ranges` may open flows.
    #[repr(C)]
    pub struct Guard {
        /// The scope of its ranges.
        pub set: u32,
        pub last_dropped_at: Tick,
        /// [`ANY_NODE_ADDRESS`] until a client has been.
        pub last_dropped: Address,
    }
}

pub const ANY_NODE_ADDRESS: Address = Address([0; 4]);

impl AddressKey {
    pub const fn new(address: Address, service: ServiceKey) -> Self {
        Self {
            address,
            port: service.node_port,
            protocol: service.protocol,
            family: service.family,
        }
    }

    pub const fn service(&self) -> ServiceKey {
        ServiceKey {
            node_port: self.port,
            protocol: self.protocol,
            family: self.family,
        }
    }
}
