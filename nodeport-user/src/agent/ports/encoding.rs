//! A way in as the maps hold it.

use nodeport_common::{interest::Bit, *};

use crate::{
    cluster::services::{catalog, objects::Name, selection},
    dataplane::{
        frontends::{AddressTraits, PortEntry, PortKey},
        text::to_field,
    },
};

#[derive(PartialEq)]
pub(super) struct Installed {
    pub service: Service,
    pub traits: Option<AddressTraits>,
    pub backends: Box<[Endpoint]>,
    /// The set of source ranges that it was written with. With another, its UDP flows must ask again.
    pub guard: Option<u32>,
}

impl Installed {
    pub(super) fn entry(&self) -> PortEntry {
        PortEntry {
            service: self.service,
            traits: self.traits,
        }
    }

    pub(super) fn bits(&self, key: PortKey) -> impl Iterator<Item = Bit> {
        let backends = self.backends.iter();
        backends
            .flat_map(|backend| Bit::of_backend(&backend.address, backend.port))
            .chain(key.bits())
    }

    pub(super) fn backend_keys(&self, key: PortKey) -> impl Iterator<Item = BackendKey> {
        let (service, revision) = (key.service, self.service.frontend.revision);
        (0..self.backends.len() as u32).map(move |index| BackendKey {
            service,
            revision,
            index,
        })
    }
}

/// The slot and the revision are left for the caller.
pub(super) fn encode(
    key: PortKey,
    frontend: &catalog::Frontend,
    traits: Option<AddressTraits>,
    guard: Option<u32>,
) -> Installed {
    let selection = &frontend.backends;
    let runs = [&selection.cluster, &selection.local, &selection.draining];
    let backends: Box<[_]> = runs.into_iter().flat_map(|run| encode_run(run)).collect();
    let service = Service {
        owner: encode_owner(&frontend.service, &frontend.uid),
        frontend: Frontend {
            revision: 0,
            slot: 0,
            cluster_backends: selection.cluster.len() as u32,
            local_backends: selection.local.len() as u32,
            draining_backends: selection.draining.len() as u32,
            affinity_seconds: frontend
                .affinity
                .map_or(0, |timeout| timeout.as_secs() as u32),
            policy: frontend.policy,
            backend_on_node_port: backends
                .iter()
                .any(|backend| backend.port.number() == key.port()),
            masquerade_always: frontend.masquerades_always,
            reserved: 0,
        },
    };
    Installed {
        service,
        traits,
        backends,
        guard,
    }
}

pub(super) fn encode_owner(service: &Name, uid: &str) -> Owner {
    Owner {
        service: to_field(service.as_str()),
        uid: to_field(uid),
    }
}

fn encode_run(run: &[selection::Backend]) -> Vec<Endpoint> {
    let encode = |backend: &selection::Backend| Endpoint {
        address: backend.socket.ip().into(),
        port: WirePort::new(backend.socket.port()),
        on_this_node: backend.on_this_node,
        reserved: 0,
    };
    let mut endpoints: Vec<_> = run.iter().map(encode).collect();
    endpoints.sort_unstable_by_key(Endpoint::rank);
    endpoints
}
