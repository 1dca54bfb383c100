//! What a node can see of its ports' clients. It travels to the plugin as JSON.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
};

use anyhow::Result;
use nodeport_common::{ANSWER_PATIENCE, ANY_NODE_ADDRESS, NO_DEVICE, Protocol, Tuple};
use serde::{Deserialize, Serialize};

use crate::{
    cluster::services::lack::Lack,
    config::{Common, ports::Dialled},
    dataplane::{
        clock,
        frontends::PortKey,
        host_route::HostMaps,
        maps::Maps,
        outcomes::OutcomeMaps,
        pins::Pins,
        ports::{self, Served},
    },
    host::{
        conntrack::Conntrack,
        firewall,
        path::{self, Path},
    },
    inspect::rules::conntrack,
    report::{
        directory::Directory,
        health::{self, HealthReader, PortHealth, RECENT, Trouble},
        host_sockets,
        state::{AgentState, PortProblem},
    },
};

/// Each costs a few netlink requests, and a verdict names fewer.
const MOST_PROBES: usize = 8;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Evidence {
    pub ports: Vec<PortEvidence>,
    pub host: HostEvidence,
    /// Gathered only for a port at an address.
    #[serde(rename = "hostSockets")]
    pub host_sockets: Vec<PortProblem>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct HostEvidence {
    pub has_kube_proxy: bool,
    /// New flows are left to the host, by bypass or for want of an agent.
    pub is_abstaining: bool,
    /// Those that may drop or reject flows.
    pub rules: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct PortEvidence {
    /// Such as `30080/TCP`.
    pub label: String,
    pub service: String,
    pub is_served: bool,
    /// For outside clients.
    pub has_backends: bool,
    /// Failover is on, and the protocol is TCP.
    pub moves_connections: bool,
    pub lack: Option<Lack>,
    #[serde(flatten)]
    pub health: PortHealth,
    /// Of the backends in trouble.
    pub probes: Vec<Probe>,
    pub conntrack_shortage: Option<String>,
    /// The last client that its source ranges kept out, and how many seconds ago.
    pub kept_out: Option<(IpAddr, u64)>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Probe {
    pub backend: SocketAddr,
    pub path: Path,
    /// Its last unanswered flow took the host route, and conntrack did not keep it.
    pub was_dropped_here: bool,
}

impl PortEvidence {
    pub(super) fn probe_of(&self, backend: SocketAddr) -> Option<&Probe> {
        self.probes.iter().find(|probe| probe.backend == backend)
    }

    pub(super) fn name_of(&self, socket: SocketAddr) -> String {
        let mut backends = self.health.backend_outcomes.iter();
        (backends.find(|backend| backend.socket() == socket))
            .map_or(socket.to_string(), |backend| backend.name())
    }
}

impl Evidence {
    /// Of one node port or port at an address, or of every port that may be in trouble.
    pub(crate) fn gather(
        common: &Common,
        maps: &Maps,
        agent: Option<&AgentState>,
        only: Option<Dialled>,
    ) -> Result<Self> {
        let pins = Pins::new(&common.pin_dir);
        let Some(outcomes) = OutcomeMaps::open_if_present(&pins)? else {
            anyhow::ensure!(
                only.is_none(),
                "this node's agent is too old to count outcomes"
            );
            return Ok(Self::default());
        };
        let served = match only {
            Some(port) => ports::served_at(maps, port)?,
            None => {
                let slots = health::troubled_slots(&outcomes)?;
                if slots.is_empty() {
                    return Ok(Self::default());
                }
                ports::served(maps, |_, service| slots.contains(&service.frontend.slot))?
            }
        };
        let (directory, settings) = (Directory::ask(&common.run_dir), maps.settings.value()?);
        let reader = HealthReader::new(Some(&outcomes), &directory)?;
        let mut prober = Prober {
            pins: &pins,
            maps,
            host_route: None,
        };
        let mut found = Vec::new();
        for served in &served {
            let mut port = PortEvidence {
                label: served.key.to_string(),
                service: served.port.service.clone(),
                is_served: true,
                has_backends: !served.port.backends.is_empty(),
                moves_connections: settings.fails_over
                    && served.key.service.protocol == Protocol::TCP,
                lack: directory.lack(served.key).map(|(_, lack)| lack.clone()),
                health: reader.read(served)?,
                kept_out: (maps.guard(served.key)?)
                    .filter(|guard| guard.last_dropped != ANY_NODE_ADDRESS)
                    .map(|guard| {
                        (
                            guard.last_dropped.ip(),
                            clock::elapsed(guard.last_dropped_at).as_secs(),
                        )
                    }),
                ..PortEvidence::default()
            };
            prober.probe(served, &mut port)?;
            found.push(port);
        }
        found.extend(only.into_iter().flat_map(ports::keys_at).filter_map(|key| {
            let (service, lack) = directory
                .lack(key)
                .filter(|(_, lack)| *lack == Lack::OutsideSelector)?;
            Some(PortEvidence {
                label: key.to_string(),
                service: service.clone(),
                lack: Some(lack.clone()),
                ..PortEvidence::default()
            })
        }));
        let obstacles = agent
            .iter()
            .flat_map(|agent| &agent.route)
            .flat_map(|route| &route.obstacles);
        let host = HostEvidence {
            has_kube_proxy: !found.is_empty() && firewall::has_kube_proxy(),
            is_abstaining: maps.is_bypassed()? || settings.is_stale(clock::now()),
            rules: obstacles
                .filter_map(|obstacle| obstacle.dropping_rule())
                .map(Into::into)
                .collect(),
        };
        let is_at_address = only.is_some_and(|only| only.address.is_some());
        let host_sockets = if is_at_address {
            host_sockets::scan(maps)?
        } else {
            Vec::new()
        };
        Ok(Self {
            ports: found,
            host,
            host_sockets,
        })
    }
}

struct Prober<'a> {
    pins: &'a Pins,
    maps: &'a Maps,
    /// Read for the first silent backend.
    host_route: Option<HostRoute>,
}

struct HostRoute {
    /// The client of the latest unanswered connection, by slot and backend.
    unanswered: HashMap<(u32, SocketAddr), (std::time::Duration, Tuple)>,
    shortages: Vec<conntrack::Shortage>,
}

impl Prober<'_> {
    fn probe(&mut self, served: &Served, port: &mut PortEvidence) -> Result<()> {
        let troubled = port
            .health
            .backend_outcomes
            .iter()
            .filter(|backend| backend.trouble.is_some());
        for backend in troubled.take(MOST_PROBES) {
            let mut was_dropped_here = false;
            if backend.trouble == Some(Trouble::Silent) {
                let host_route = self.host_route()?;
                if let Some((_, client)) =
                    host_route.unanswered.get(&(served.slot, backend.socket()))
                {
                    was_dropped_here = Conntrack::open()?.find(client)?.is_none();
                    port.conntrack_shortage = host_route.shortage_of(served.key);
                }
            }
            port.probes.push(Probe {
                backend: backend.socket(),
                path: path::towards(backend.address)?,
                was_dropped_here,
            });
        }
        Ok(())
    }

    fn host_route(&mut self) -> Result<&HostRoute> {
        let read = self
            .host_route
            .take()
            .map_or_else(|| HostRoute::read(self.pins, self.maps), Ok)?;
        Ok(self.host_route.insert(read))
    }
}

impl HostRoute {
    fn read(pins: &Pins, maps: &Maps) -> Result<Self> {
        let mut unanswered = HashMap::new();
        // Conntrack forgets a SYN after two minutes, and takes it in only once it has passed.
        let ages = clock::duration(ANSWER_PATIENCE) / 10..RECENT + RECENT / 2;
        HostMaps::open(pins)?
            .host_flows
            .for_each(|client, record| {
                let age = clock::elapsed(record.created);
                if record.reply_arrival == NO_DEVICE
                    && !record.client_finished
                    && ages.contains(&age)
                {
                    let backend =
                        SocketAddr::new(record.backend.address.ip(), record.backend.port.number());
                    let latest = unanswered
                        .entry((record.slot, backend))
                        .or_insert((age, client));
                    *latest = (*latest).min((age, client));
                }
            })?;
        Ok(Self {
            unanswered,
            shortages: conntrack::shortages(maps)?,
        })
    }

    fn shortage_of(&self, key: PortKey) -> Option<String> {
        let mut shortages = self.shortages.iter();
        let own = shortages.find(|shortage| shortage.only_of.is_none_or(|own| own == key));
        own.map(|shortage| shortage.finding.message.clone())
    }
}
