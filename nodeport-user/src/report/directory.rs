//! What the agent knows of the Services beyond the maps: names, and why a port has no backend.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::state;
use crate::{
    cluster::services::{lack::Lack, objects::Pod},
    dataplane::frontends::PortKey,
};

/// It has every endpoint of the cluster.
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

/// As it travels on the agent's socket.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Listing {
    /// Each slice's, after its Service.
    pub pods: Vec<(String, Vec<Pod>)>,
    /// By the port's label, with its Service.
    pub lacks: HashMap<String, (String, Lack)>,
}

#[derive(Default)]
pub(crate) struct Directory {
    /// Pods of the host's network share an address, and are told apart by their Services.
    pods: HashMap<IpAddr, Vec<(Arc<str>, Pod)>>,
    lacks: HashMap<String, (String, Lack)>,
}

pub(crate) fn socket_path(run_dir: &Path) -> PathBuf {
    run_dir.join("directory.sock")
}

impl Directory {
    /// Empty where no agent answers. The commands that use it say so themselves.
    pub(crate) fn ask(run_dir: &Path) -> Self {
        let listing = state::ask::<Listing>(&socket_path(run_dir), QUERY_TIMEOUT);
        Self::of(listing.ok().flatten().unwrap_or_default())
    }

    pub(crate) fn of(Listing { pods, lacks }: Listing) -> Self {
        let mut directory = Self {
            lacks,
            ..Self::default()
        };
        for (service, pods) in pods {
            let service = Arc::<str>::from(service);
            for pod in pods {
                let known = directory.pods.entry(pod.address).or_default();
                known.push((service.clone(), pod));
            }
        }
        directory
    }

    /// Without a Service, only a pod that has its address to itself.
    pub(crate) fn pod(&self, service: Option<&str>, address: IpAddr) -> Option<&Pod> {
        let known = self.pods.get(&address)?;
        let of_service = known.iter().find(|(own, _)| Some(&**own) == service);
        let alone = known
            .first()
            .filter(|(_, first)| known.iter().all(|(_, pod)| pod == first));
        of_service.or(alone).map(|(_, pod)| pod)
    }

    /// With the port's Service.
    pub(crate) fn lack(&self, key: PortKey) -> Option<&(String, Lack)> {
        self.lacks.get(&key.to_string())
    }
}

/// Such as `10.244.2.7:8080 (web-0 on node-b)`.
pub(crate) fn with_names(socket: SocketAddr, pod: Option<&str>, node: Option<&str>) -> String {
    match (pod, node) {
        (Some(pod), Some(node)) => format!("{socket} ({pod} on {node})"),
        (Some(pod), None) => format!("{socket} ({pod})"),
        (None, Some(node)) => format!("{socket} (on {node})"),
        (None, None) => socket.to_string(),
    }
}
