//! The catalog's part for ports at addresses: who gets one, and who may use a way in.

use std::net::IpAddr;

use ipnet::IpNet;
use nodeport_common::{AddressKind, Family};

use super::{
    catalog::Catalog,
    exposure::Ranges,
    objects::{Name, Service},
};
use crate::dataplane::frontends::{AddressTraits, PortKey};

fn kinds_at(service: &Service, address: Option<IpAddr>) -> impl Iterator<Item = AddressKind> {
    let addresses = service
        .exposure
        .iter()
        .flat_map(|exposure| &exposure.addresses);
    addresses
        .filter(move |&&(own, _)| Some(own) == address)
        .map(|&(_, kind)| kind)
}

impl Catalog {
    pub(super) fn move_address_claims(
        &mut self,
        name: &Name,
        old: Option<&Service>,
        new: Option<&Service>,
    ) {
        if !self.served.has_addresses() {
            return;
        }
        for key in old.into_iter().flat_map(Service::address_keys) {
            let claimants = self.address_claims.entry(key).or_default();
            claimants.remove(name);
            if claimants.is_empty() {
                self.address_claims.remove(&key);
            }
        }
        for key in new.into_iter().flat_map(Service::address_keys) {
            self.address_claims
                .entry(key)
                .or_default()
                .insert(name.clone());
        }
    }

    /// Anybody can write an external IP, so a load balancer's word counts first. Then the older Service
    /// wins, so that no newcomer takes an address away.
    pub(super) fn owner_at_address(&self, key: PortKey) -> Option<(&Name, &Service)> {
        let claimants = self.claimants_of(key);
        claimants.min_by_key(|&(name, service)| {
            (
                kinds_at(service, key.address).min(),
                service.created_unix_time,
                name,
            )
        })
    }

    /// `None` for a node port, and for a kind that is not served.
    pub(super) fn kind_of(&self, key: PortKey, service: &Service) -> Option<AddressKind> {
        kinds_at(service, key.address)
            .filter(|&kind| self.served.has_addresses_of(kind))
            .min()
    }

    pub(crate) fn traits(&self, key: PortKey) -> Option<AddressTraits> {
        Some(AddressTraits {
            kind: self.kind_of(key, self.owner_of(key)?.1)?,
            is_reserved: self.is_reserved(key.port()),
        })
    }

    /// The clients that may use it, where not all may. A node port's hold whoever serves it.
    pub(crate) fn ranges(&self, key: PortKey) -> Option<Ranges> {
        let (_, service) = self.owner_of(key)?;
        let exposure = service
            .exposure
            .as_ref()
            .filter(|_| !self.withholds(key, service))?;
        let Some(address) = key.address else {
            return exposure.node_port_ranges.clone();
        };
        let is_guarded = service.is_ours
            && self.is_of_served_kind(key, service)
            && kinds_at(service, key.address).any(|kind| kind == AddressKind::LoadBalancer);
        // As under kube-proxy, a family that no range is of is open to all.
        let all = exposure
            .load_balancer_ranges
            .iter()
            .copied()
            .filter(|_| is_guarded);
        let mut ranges: Vec<_> = all
            .filter(|range| Family::of(range.addr()) == key.service.family)
            .collect();
        // A node that has the address calls it from that very address.
        let admits = |own: &IpAddr| ranges.iter().any(|range| range.contains(own));
        if self.node().addresses.iter().any(admits) {
            ranges.push(address.into());
        }
        (!ranges.is_empty()).then(|| IpNet::aggregate(&ranges).into())
    }
}
