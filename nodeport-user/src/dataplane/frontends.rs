//! Every way in under one key, whether it is a node port or a Service's own port at an address.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr, SocketAddr},
};

use anyhow::{Context, Result};
use nodeport_common::{interest::Bit, *};

use super::{
    maps::{Maps, maps},
    pins::Pins,
    table::Table,
    text::to_field,
};
use crate::config::ports::Dialled;

maps! {
    pub(crate) FrontendMaps;
    frontends: AddressKey => AddressFrontend,
    frontend_backends: BackendKey => Backend,
    frontend_affinity: SlotAffinityKey => Affinity,
    guards: AddressKey => Guard,
    source_ranges: PrefixKey => u8,
}

/// Node ports sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct PortKey {
    /// `None` for a node port.
    pub address: Option<IpAddr>,
    /// Its `node_port` is whichever port is dialled.
    pub service: ServiceKey,
}

/// What only a port at an address has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AddressTraits {
    pub kind: AddressKind,
    pub is_reserved: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct PortEntry {
    pub service: Service,
    pub traits: Option<AddressTraits>,
}

impl From<ServiceKey> for PortKey {
    fn from(service: ServiceKey) -> Self {
        Self {
            address: None,
            service,
        }
    }
}

impl From<AddressKey> for PortKey {
    fn from(key: AddressKey) -> Self {
        Self {
            address: (key.address != ANY_NODE_ADDRESS).then(|| key.address.ip()),
            service: key.service(),
        }
    }
}

impl From<AddressFrontend> for PortEntry {
    fn from(
        AddressFrontend {
            owner,
            frontend,
            kind,
            is_reserved,
            ..
        }: AddressFrontend,
    ) -> Self {
        Self {
            service: Service { owner, frontend },
            traits: Some(AddressTraits { kind, is_reserved }),
        }
    }
}

impl From<Service> for PortEntry {
    fn from(service: Service) -> Self {
        Self {
            service,
            traits: None,
        }
    }
}

impl PortKey {
    /// At the very address that a client's packet has.
    pub(crate) fn of_request(request: &Tuple) -> Self {
        Self {
            address: Some(request.destination.ip()),
            service: ServiceKey {
                node_port: request.destination_port.number(),
                protocol: request.protocol,
                family: request.family,
            },
        }
    }

    pub(crate) fn port(self) -> u16 {
        self.service.node_port
    }

    /// Zero, as in every report, for a port that is none.
    pub(crate) fn node_port(self) -> u16 {
        if self.address.is_some() {
            0
        } else {
            self.port()
        }
    }

    pub(crate) fn socket(self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.address?, self.port()))
    }

    pub(crate) fn dialled(self) -> Dialled {
        Dialled {
            address: self.address,
            port: self.port(),
        }
    }

    /// A number alone stands for the port at every address.
    pub(crate) fn is_among(self, wanted: Dialled) -> bool {
        self.port() == wanted.port && (wanted.address.is_none() || wanted.address == self.address)
    }

    pub(crate) fn stored(self) -> AddressKey {
        AddressKey::new(
            self.address.map_or(ANY_NODE_ADDRESS, Into::into),
            self.service,
        )
    }

    /// Those by which the programs notice its packets.
    pub(crate) fn bits(self) -> Vec<Bit> {
        let port = WirePort::new(self.port());
        match self.address {
            Some(address) => Bit::of_frontend(&address.into(), port).into(),
            None => vec![Bit::of_node_port(port)],
        }
    }
}

/// Such as `30080/TCP`, `30080/TCP6` or `203.0.113.5:80/TCP`.
impl fmt::Display for PortKey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let ServiceKey {
            protocol, family, ..
        } = self.service;
        out.write_str(&label(self.dialled(), protocol.name(), family.name()))
    }
}

pub(crate) fn label(dialled: Dialled, protocol: &str, family: &str) -> String {
    let needs_family = dialled.address.is_none() && family == Family::IPv6.name();
    format!(
        "{dialled}/{protocol}{}",
        if needs_family { "6" } else { "" }
    )
}

/// What the reports call a way in.
pub(crate) fn kind_name(traits: Option<AddressTraits>) -> &'static str {
    match traits.map(|traits| traits.kind) {
        None => "node-port",
        Some(AddressKind::LoadBalancer) => "load-balancer",
        Some(AddressKind::ExternalIp) => "external-ip",
    }
}

impl Maps {
    pub(crate) fn frontend_maps(&self) -> Result<&FrontendMaps> {
        let maps = self.at_addresses.as_ref();
        maps.context("these pins are of a release that has only node ports")
    }

    pub(crate) fn port(&self, key: PortKey) -> Result<Option<PortEntry>> {
        Ok(match (key.address, &self.at_addresses) {
            (None, _) => self.services.get(&key.service)?.map(Into::into),
            (Some(_), Some(maps)) => maps.frontends.get(&key.stored())?.map(Into::into),
            (Some(_), None) => None,
        })
    }

    /// In the order of their keys.
    pub(crate) fn ports(&self) -> Result<Vec<(PortKey, PortEntry)>> {
        let mut ports = self.ports_at_addresses()?;
        self.services
            .for_each(|key, service| ports.push((key.into(), service.into())))?;
        ports.sort_unstable_by_key(|&(key, _)| key);
        Ok(ports)
    }

    /// In no order.
    pub(crate) fn ports_at_addresses(&self) -> Result<Vec<(PortKey, PortEntry)>> {
        let mut ports = Vec::new();
        if let Some(maps) = &self.at_addresses {
            maps.frontends
                .for_each(|key, entry| ports.push((key.into(), entry.into())))?;
        }
        Ok(ports)
    }

    /// The way in that a client's packet is for, as the programs find it.
    pub(crate) fn key_of(&self, request: &Tuple) -> Result<PortKey> {
        let key = PortKey::of_request(request);
        let is_at_address = self.port(key)?.is_some()
            && !(self.services.get(&key.service)?.is_some()
                && self.is_of_host(&request.destination)?);
        Ok(if is_at_address {
            key
        } else {
            key.service.into()
        })
    }

    /// Whether the host has the address, by a device or a route.
    pub(crate) fn is_of_host(&self, address: &Address) -> Result<bool> {
        let by_route = PrefixKey::new(SCOPE_LOCAL, address, Ipv6Addr::BITS);
        Ok(self.addresses.get(address)?.is_some() || self.prefixes.get(&by_route)?.is_some())
    }

    pub(crate) fn guard(&self, key: PortKey) -> Result<Option<Guard>> {
        (self.at_addresses.as_ref()).map_or(Ok(None), |maps| maps.guards.get(&key.stored()))
    }

    pub(crate) fn put_port(&self, key: PortKey, entry: &PortEntry) -> Result<()> {
        let Some((socket, AddressTraits { kind, is_reserved })) = key.socket().zip(entry.traits)
        else {
            return self.services.insert(&key.service, &entry.service);
        };
        let stored = AddressFrontend {
            address: to_field(&socket.to_string()),
            owner: entry.service.owner,
            frontend: entry.service.frontend,
            kind,
            is_reserved,
            reserved: [0; 2],
        };
        self.frontend_maps()?
            .frontends
            .insert(&key.stored(), &stored)
    }

    pub(crate) fn remove_port(&self, key: PortKey) -> Result<()> {
        match key.address {
            Some(_) => self.frontend_maps()?.frontends.remove(&key.stored()),
            None => self.services.remove(&key.service),
        }
    }

    pub(crate) fn backends_of(&self, key: PortKey) -> Result<&Table<BackendKey, Backend>> {
        match key.address {
            Some(_) => Ok(&self.frontend_maps()?.frontend_backends),
            None => Ok(&self.backends),
        }
    }

    pub(crate) fn backend_tables(&self) -> impl Iterator<Item = &Table<BackendKey, Backend>> {
        let at_addresses = self.at_addresses.iter().map(|maps| &maps.frontend_backends);
        [&self.backends].into_iter().chain(at_addresses)
    }
}
