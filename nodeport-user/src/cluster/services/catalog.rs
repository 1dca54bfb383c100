//! The desired state. It depends only on the objects that exist, never on the order that they came in.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    time::Duration,
};

use nodeport_common::{AddressKind, ServiceKey, TrafficPolicy};

use super::{
    lack::Lack,
    objects::{Name, Service, Slice},
    selection::{self, Selection},
};
use crate::{
    config::{ports::PortSet, serve::Served},
    dataplane::frontends::PortKey,
    host::node::Node,
};

#[derive(Clone, Debug)]
pub enum Change {
    /// `None` when it is gone, or no longer of a kind that concerns us.
    Service(Name, Option<Service>),
    Slice(Name, Option<Slice>),
    /// A full list. What it lacks has been deleted.
    AllServices(HashMap<Name, Service>),
    AllSlices(HashMap<Name, Slice>),
    Node(Node),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frontend {
    pub service: Name,
    pub uid: Box<str>,
    pub policy: TrafficPolicy,
    pub affinity: Option<Duration>,
    pub masquerades_always: bool,
    pub backends: Selection,
}

/// What should become of a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wanted {
    Served(Frontend),
    /// A Service has it, but is not ours to serve.
    LeftAlone {
        service: Name,
        uid: Box<str>,
    },
    Unclaimed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub service: Name,
    pub local_endpoints: usize,
}

/// What some changes may have affected.
#[derive(Debug, Default)]
pub struct Affected {
    pub keys: BTreeSet<ServiceKey>,
    pub health_check_ports: BTreeSet<u16>,
    pub(crate) addresses: BTreeSet<PortKey>,
}

#[derive(Default)]
pub struct Catalog {
    reserved: PortSet,
    pub(super) served: Served,
    node: Node,
    pub(super) services: HashMap<Name, Service>,
    /// By the Service's name, which may not exist yet, and sorted by their own. Most Services have
    /// one, for which a tree would take ten times the room.
    slices: HashMap<Name, Vec<(Name, Slice)>>,
    service_of_slice: HashMap<Name, Name>,
    /// The Services that have each port number, as a node port or for health checks.
    claims: HashMap<u16, BTreeSet<Name>>,
    /// Empty unless addresses are served.
    pub(super) address_claims: HashMap<PortKey, BTreeSet<Name>>,
}

impl Affected {
    /// Leaves the health check ports.
    pub(crate) fn take_ports(&mut self) -> BTreeSet<PortKey> {
        let node_ports = std::mem::take(&mut self.keys).into_iter().map(Into::into);
        node_ports
            .chain(std::mem::take(&mut self.addresses))
            .collect()
    }

    fn add(&mut self, service: Option<&Service>, served: &Served) {
        let exposed = service.into_iter().filter(|_| served.has_addresses());
        self.addresses
            .extend(exposed.flat_map(Service::address_keys));
        self.keys
            .extend(service.into_iter().flat_map(Service::keys));
        self.health_check_ports
            .extend(service.and_then(|service| service.health_check_port));
    }
}

fn port_numbers(service: &Service) -> impl Iterator<Item = u16> {
    service
        .ports
        .iter()
        .map(|port| port.number)
        .chain(service.health_check_port)
}

impl Catalog {
    pub fn new(reserved: PortSet) -> Self {
        Self {
            reserved,
            ..Self::default()
        }
    }

    pub(crate) fn serving(self, served: Served) -> Self {
        Self { served, ..self }
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn services(&self) -> impl Iterator<Item = (&Name, &Service)> {
        self.services.iter()
    }

    pub fn apply(&mut self, change: Change, affected: &mut Affected) {
        match change {
            Change::Service(name, service) => self.set_service(name, service, affected),
            Change::Slice(name, slice) => self.set_slice(name, slice, affected),
            Change::AllServices(listed) => {
                for (name, service) in with_deletions(self.services.keys(), listed) {
                    self.set_service(name, service, affected);
                }
            }
            Change::AllSlices(listed) => {
                for (name, slice) in with_deletions(self.service_of_slice.keys(), listed) {
                    self.set_slice(name, slice, affected);
                }
            }
            Change::Node(node) => {
                if node.zone != self.node.zone
                    || (node.addresses != self.node.addresses && self.served.has_addresses())
                {
                    self.services
                        .values()
                        .for_each(|service| affected.add(Some(service), &self.served));
                }
                self.node = node;
            }
        }
    }

    fn set_service(&mut self, name: Name, service: Option<Service>, affected: &mut Affected) {
        if self.services.get(&name) == service.as_ref() {
            return;
        }
        let old = self.services.remove(&name);
        affected.add(old.as_ref(), &self.served);
        affected.add(service.as_ref(), &self.served);
        self.move_address_claims(&name, old.as_ref(), service.as_ref());
        for port in old.iter().flat_map(port_numbers) {
            let claimants = self.claims.entry(port).or_default();
            claimants.remove(&name);
            if claimants.is_empty() {
                self.claims.remove(&port);
            }
        }
        if let Some(service) = service {
            for port in port_numbers(&service) {
                self.claims.entry(port).or_default().insert(name.clone());
            }
            self.services.insert(name, service);
        }
    }

    fn set_slice(&mut self, name: Name, slice: Option<Slice>, affected: &mut Affected) {
        if let Some(service) = self.service_of_slice.remove(&name) {
            affected.add(self.services.get(&service), &self.served);
            let siblings = self.slices.entry(service.clone()).or_default();
            siblings.retain(|(sibling, _)| *sibling != name);
            if siblings.is_empty() {
                self.slices.remove(&service);
            }
        }
        if let Some(slice) = slice {
            affected.add(self.services.get(&slice.service), &self.served);
            self.service_of_slice
                .insert(name.clone(), slice.service.clone());
            let siblings = self.slices.entry(slice.service.clone()).or_default();
            let place = siblings.partition_point(|(sibling, _)| *sibling < name);
            siblings.reserve_exact(1);
            siblings.insert(place, (name, slice));
        }
    }

    /// The Services that claim a port number in some way. There is more than one only for a moment,
    /// or by mistake in manifests.
    pub fn claimants(&self, port: u16) -> impl Iterator<Item = (&Name, &Service)> {
        let names = self.claims.get(&port).into_iter().flatten();
        names.filter_map(|name| self.services.get_key_value(name))
    }

    /// Of two claimants the newer wins: the API server gave it the port, so the older is on its way out.
    fn owner(&self, port: u16, claims: impl Fn(&Service) -> bool) -> Option<(&Name, &Service)> {
        let claimants = self.claimants(port).filter(|(_, service)| claims(service));
        claimants.min_by_key(|&(name, service)| (-service.created_unix_time, name))
    }

    fn slices_of(&self, name: &Name, service: &Service) -> impl Iterator<Item = &Slice> {
        let named = self.slices.get(name).into_iter().flatten();
        let slices = named.map(|(_, slice)| slice);
        slices.filter(|slice| slice.belongs_to(service))
    }

    pub fn is_reserved(&self, port: u16) -> bool {
        self.reserved.contains(port)
    }

    pub(crate) fn owner_of(&self, key: PortKey) -> Option<(&Name, &Service)> {
        match key.address {
            Some(_) => self.owner_at_address(key),
            None => self.owner(key.port(), |service| {
                service.keys().any(|own| own == key.service)
            }),
        }
    }

    /// Those that have this very key.
    pub(crate) fn claimants_of(&self, key: PortKey) -> impl Iterator<Item = (&Name, &Service)> {
        let names = match key.address {
            Some(_) => self.address_claims.get(&key),
            None => self.claims.get(&key.port()),
        };
        let claimants = names
            .into_iter()
            .flatten()
            .filter_map(|name| self.services.get_key_value(name));
        claimants.filter(move |(_, service)| {
            key.address.is_some() || service.keys().any(|own| own == key.service)
        })
    }

    /// The keys of every Service, served or not, of the kinds that the catalog follows.
    pub(crate) fn keys(&self) -> impl Iterator<Item = PortKey> {
        let node_ports = self
            .services
            .values()
            .flat_map(Service::keys)
            .map(Into::into);
        node_ports.chain(self.address_claims.keys().copied())
    }

    pub fn is_claimed(&self, key: ServiceKey) -> bool {
        self.owner_of(key.into()).is_some()
    }

    /// Whether `--serve` has the kind that the Service claims the key as.
    pub(crate) fn is_of_served_kind(&self, key: PortKey, service: &Service) -> bool {
        match key.address {
            Some(_) => self.kind_of(key, service).is_some(),
            None => self.served.has_node_ports(),
        }
    }

    /// A load balancer may well have such a port, and the programs keep it only from the node's own addresses.
    pub(crate) fn withholds(&self, key: PortKey, service: &Service) -> bool {
        self.is_reserved(key.port())
            && self.kind_of(key, service) != Some(AddressKind::LoadBalancer)
    }

    pub fn wanted(&self, key: ServiceKey) -> Wanted {
        self.wanted_at(key.into())
    }

    pub(crate) fn wanted_at(&self, key: PortKey) -> Wanted {
        let Some((name, service)) = self.owner_of(key) else {
            return Wanted::Unclaimed;
        };
        let is_served = service.is_ours
            && self.is_of_served_kind(key, service)
            && !self.withholds(key, service);
        let Some(port) = service.port(key).filter(|_| is_served) else {
            return Wanted::LeftAlone {
                service: name.clone(),
                uid: service.uid.clone(),
            };
        };
        let (slices, zone) = (self.slices_of(name, service), self.node.zone.as_deref());
        Wanted::Served(Frontend {
            service: name.clone(),
            uid: service.uid.clone(),
            policy: service.policy,
            affinity: service.affinity,
            masquerades_always: service.masquerades_always(),
            backends: selection::select(slices, port, key.service.family, service.policy, zone),
        })
    }

    /// `wanted` is what [`Self::wanted`] says of the key.
    pub(crate) fn lack(&self, key: PortKey, wanted: &Wanted) -> Option<Lack> {
        let (name, service) = self.owner_of(key)?;
        let Wanted::Served(frontend) = wanted else {
            return (!service.is_ours
                && !service.has_other_proxy
                && self.is_of_served_kind(key, service))
            .then_some(Lack::OutsideSelector);
        };
        let (port, slices) = (service.port(key)?, self.slices_of(name, service));
        Lack::of(
            service,
            port,
            key.service.family,
            slices,
            &frontend.backends,
        )
    }

    /// Those of a port that we serve, with the endpoints that are not ready yet.
    pub(crate) fn slices_for(&self, key: PortKey) -> impl Iterator<Item = &Slice> {
        let owner = self.owner_of(key).filter(|(_, service)| service.is_ours);
        let slices = owner
            .into_iter()
            .flat_map(|(name, service)| self.slices_of(name, service));
        slices.filter(move |slice| slice.family == key.service.family)
    }

    /// Whether the port's Service has an endpoint, ready or not, on that very port of this host.
    pub fn has_host_endpoint_on(&self, key: ServiceKey) -> bool {
        let targets_node_port = |slice: &&Slice| {
            let mut ports = slice.ports.iter();
            ports.any(|port| port.number == key.node_port && port.protocol == key.protocol)
        };
        self.owner_of(key.into()).is_some_and(|(name, service)| {
            let slices = self.slices_of(name, service).filter(targets_node_port);
            let mut endpoints = slices.flat_map(|slice| &slice.endpoints);
            endpoints.any(|endpoint| self.node.addresses.contains(&endpoint.address))
        })
    }

    pub fn health_check(&self, port: u16) -> Option<HealthCheck> {
        let (name, service) =
            self.owner(port, |service| service.health_check_port == Some(port))?;
        // A dual-stack pod has an endpoint in each family, and counts once.
        let ready_here = |&family| {
            let slices = self
                .slices_of(name, service)
                .filter(|slice| slice.family == family);
            let endpoints = slices.flat_map(|slice| &slice.endpoints);
            let ready = endpoints.filter(|endpoint| endpoint.ready && endpoint.on_this_node);
            ready
                .map(|endpoint| endpoint.address)
                .collect::<HashSet<_>>()
                .len()
        };
        (service.is_ours && !self.is_reserved(port)).then(|| HealthCheck {
            service: name.clone(),
            local_endpoints: service.families.iter().map(ready_here).max().unwrap_or(0),
        })
    }
}

/// The listed objects, after a deletion for each known one that the list lacks.
fn with_deletions<'a, T>(
    known: impl Iterator<Item = &'a Name>,
    listed: HashMap<Name, T>,
) -> Vec<(Name, Option<T>)> {
    let deleted = known.filter(|name| !listed.contains_key(name));
    let mut changes: Vec<_> = deleted.map(|name| (name.clone(), None)).collect();
    changes.extend(
        listed
            .into_iter()
            .map(|(name, object)| (name, Some(object))),
    );
    changes
}
