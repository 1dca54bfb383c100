//! Ports, backends and clients by rate, from two looks at this node.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    time::Instant,
};

use anyhow::Result;
use serde::Serialize;

use super::listing::{self, ListedPort};
use crate::{
    config::{Common, ports::Dialled},
    dataplane::{maps::Maps, pins::Pins},
    host::flows::{self, FlowState},
    report::directory::Directory,
};

/// Clients have no counters, so their rates are those of the flows that are younger than this.
const CLIENT_WINDOW_SECONDS: u64 = 5;

pub(crate) struct Sample {
    taken: Instant,
    ports: Vec<ListedPort>,
}

/// Each list has the busiest first.
#[derive(Default, Serialize)]
pub(crate) struct Rates {
    pub ports: Vec<PortRate>,
    pub backends: Vec<BackendRate>,
    pub clients: Vec<ClientRate>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PortRate {
    pub port: String,
    pub service: String,
    pub flows_per_second: f64,
    pub packets_per_second: f64,
    pub bytes_per_second: f64,
    pub failed_per_second: f64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct BackendRate {
    pub port: String,
    pub backend: String,
    pub state: &'static str,
    pub flows_per_second: f64,
    pub failed_per_second: f64,
    pub first_answer_micros: Option<u64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ClientRate {
    pub client: IpAddr,
    pub pod: Option<String>,
    pub flows_per_second: f64,
    pub failed_per_second: f64,
    pub open_flows: u64,
}

impl Sample {
    pub(crate) fn take(
        common: &Common,
        maps: &Maps,
        directory: &Directory,
        only: Option<Dialled>,
    ) -> Result<Self> {
        Ok(Self {
            ports: listing::read(common, maps, directory, only)?,
            taken: Instant::now(),
        })
    }

    pub(crate) fn rates_since(
        &self,
        earlier: &Self,
        common: &Common,
        maps: &Maps,
        directory: &Directory,
    ) -> Result<Rates> {
        let seconds = (self.taken - earlier.taken).as_secs_f64();
        let rate = |now: u64, before: Option<u64>| {
            now.saturating_sub(before.unwrap_or(0)) as f64 / seconds
        };
        let earlier: HashMap<_, _> = (earlier.ports.iter())
            .map(|old| ((&old.label, &old.port.uid), old))
            .collect();
        let mut rates = Rates {
            clients: self.clients(common, maps, directory)?,
            ..Rates::default()
        };
        for new in &self.ports {
            let old = earlier.get(&(&new.label, &new.port.uid)).copied();
            let of_port = |count: fn(&ListedPort) -> u64| rate(count(new), old.map(count));
            rates.ports.push(PortRate {
                port: new.label.clone(),
                service: new.port.service.clone(),
                flows_per_second: of_port(|listed| listed.port.counters.flows),
                packets_per_second: of_port(|listed| listed.port.counters.packets),
                bytes_per_second: of_port(|listed| listed.port.counters.bytes),
                failed_per_second: of_port(ListedPort::failed),
            });
            let old_backends = old.iter().flat_map(|old| &old.health.backend_outcomes);
            let before: HashMap<_, _> = old_backends
                .map(|old| (old.socket(), old.outcomes))
                .collect();
            let used = new
                .health
                .backend_outcomes
                .iter()
                .filter(|backend| backend.outcomes.opened > 0);
            rates.backends.extend(used.map(|backend| {
                let (now, before) = (backend.outcomes, before.get(&backend.socket()));
                BackendRate {
                    port: new.label.clone(),
                    backend: backend.name(),
                    state: backend.state(),
                    flows_per_second: rate(now.opened, before.map(|before| before.opened)),
                    failed_per_second: rate(
                        now.failed(new.port.is_udp()),
                        before.map(|before| before.failed(new.port.is_udp())),
                    ),
                    first_answer_micros: now.first_answer_micros,
                }
            }));
        }
        let busiest = |a: f64, b: f64| b.total_cmp(&a);
        rates.ports.sort_by(|a, b| {
            busiest(
                a.packets_per_second + a.failed_per_second,
                b.packets_per_second + b.failed_per_second,
            )
        });
        // One that is passed over gets no flows, and must not sink out of sight.
        rates.backends.sort_by(|a, b| {
            (a.state == "ok")
                .cmp(&(b.state == "ok"))
                .then(busiest(a.flows_per_second, b.flows_per_second))
        });
        rates.clients.sort_by(|a, b| {
            busiest(a.flows_per_second, b.flows_per_second)
                .then((b.open_flows, a.client).cmp(&(a.open_flows, b.client)))
        });
        Ok(rates)
    }

    fn clients(
        &self,
        common: &Common,
        maps: &Maps,
        directory: &Directory,
    ) -> Result<Vec<ClientRate>> {
        let shown: HashSet<_> = self
            .ports
            .iter()
            .map(|listed| listed.label.as_str())
            .collect();
        let mut clients = HashMap::new();
        flows::for_each(&Pins::new(&common.pin_dir), maps, None, &mut |flow| {
            let is_young = flow.age_seconds < CLIENT_WINDOW_SECONDS;
            if (is_young || flow.state.is_open()) && shown.contains(&*flow.port_label()) {
                let client = flow.client.ip();
                let rate = clients.entry(client).or_insert_with(|| ClientRate {
                    client,
                    pod: directory
                        .pod(None, client)
                        .and_then(|pod| pod.name.as_deref())
                        .map(Into::into),
                    flows_per_second: 0.0,
                    failed_per_second: 0.0,
                    open_flows: 0,
                });
                let share = f64::from(is_young) / CLIENT_WINDOW_SECONDS as f64;
                rate.flows_per_second += share;
                if matches!(flow.state, FlowState::Refused | FlowState::Unanswered) {
                    rate.failed_per_second += share;
                }
                rate.open_flows += u64::from(flow.state.is_open());
            }
            Ok(())
        })?;
        Ok(clients.into_values().collect())
    }
}
