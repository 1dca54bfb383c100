//! What a node's maps should hold, what they do hold, and whether the two agree.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::{Agent, Api, Family, Protocol, Service};

/// The Service and the backends of each port. It knows only the Cluster policy.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Ledger(BTreeMap<(u16, Protocol, Family), (String, BTreeSet<SocketAddr>)>);

impl Ledger {
    pub fn of_api(api: &Api) -> Result<Self> {
        let services = api.call("GET", "/api/v1/services", None)?;
        let slices = api.call("GET", "/apis/discovery.k8s.io/v1/endpointslices", None)?;
        Self::of_objects(&[items(&services["items"]), items(&slices["items"])].concat())
    }

    pub fn of_services<'a>(services: impl IntoIterator<Item = &'a Service>) -> Result<Self> {
        let objects = services.into_iter().flat_map(Service::objects);
        Self::of_objects(&objects.collect::<Vec<_>>())
    }

    pub fn of_objects(objects: &[Value]) -> Result<Self> {
        let is_slice = |object: &&Value| object.get("addressType").is_some();
        let (slices, services): (Vec<_>, Vec<_>) = objects.iter().partition(is_slice);
        let mut ledger = Self::default();
        for service in services {
            let (name, spec) = (&service["metadata"]["name"], &service["spec"]);
            let owner = format!("default/{}", name.as_str().context("no name")?);
            let ports = items(&spec["ports"]).iter();
            for port in ports.filter(|port| !port["nodePort"].is_null()) {
                for family in items(&spec["ipFamilies"]) {
                    let own = slices.iter().copied().filter(|slice| {
                        slice["metadata"]["labels"][Service::SLICE_LABEL] == *name
                            && slice["addressType"] == *family
                    });
                    let key = (
                        u16::deserialize(&port["nodePort"])?,
                        Protocol::deserialize(&port["protocol"])?,
                        Family::deserialize(family)?,
                    );
                    let backends = ready_backends(own, &port["name"])?;
                    ledger.0.insert(key, (owner.clone(), backends));
                }
            }
        }
        Ok(ledger)
    }

    pub fn of_maps(agent: &Agent) -> Result<Self> {
        let rows = agent.list()?.into_iter().map(|row| {
            let backends = row.backends.iter();
            let backends = backends.map(|backend| (backend.address, backend.port).into());
            let key = (row.node_port, row.protocol, row.family);
            (key, (row.service, backends.collect()))
        });
        Ok(Self(rows.collect()))
    }

    pub fn ports(&self) -> usize {
        self.0.len()
    }

    pub fn backends(&self) -> usize {
        self.0.values().map(|(_, backends)| backends.len()).sum()
    }

    /// Fails unless the agent's maps hold this, and not an entry more.
    pub fn ensure_held_by(&self, agent: &Agent) -> Result<()> {
        let held = Self::of_maps(agent)?;
        for key in self.0.keys().chain(held.0.keys()) {
            let (wanted, found) = (self.0.get(key), held.0.get(key));
            ensure!(wanted == found, "{key:?} is {found:?}, not {wanted:?}");
        }
        let (found, wanted) = (agent.dump("backends")?.len(), self.backends());
        ensure!(
            found == wanted,
            "the backends map has {found} entries, not {wanted}"
        );
        Ok(())
    }
}

fn ready_backends<'a>(
    slices: impl Iterator<Item = &'a Value>,
    port_name: &Value,
) -> Result<BTreeSet<SocketAddr>> {
    let mut backends = BTreeSet::new();
    for slice in slices {
        let mut ports = items(&slice["ports"]).iter();
        let port = ports.find(|port| port["name"] == *port_name);
        let port = u16::deserialize(&port.context("a slice lacks the port")?["port"])?;
        for endpoint in items(&slice["endpoints"]) {
            if endpoint["conditions"]["ready"] == true {
                let address = Deserialize::deserialize(&endpoint["addresses"][0])?;
                backends.insert(SocketAddr::new(address, port));
            }
        }
    }
    Ok(backends)
}

fn items(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}
