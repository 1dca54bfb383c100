//! What is measured. Within a suite the contenders take turns, so that whatever else the machine
//! does weighs on all alike.

mod frontends;
mod many_flows;
mod map_writes;
pub mod networks;
pub mod packets;
mod scale;
mod sockets;
mod stream;
mod two_cpus;
mod verifier;
mod web;

use anyhow::Result;

use self::scale::Fleet;
use crate::{
    lab::{cluster::Cluster, contender::Contender, rig::Rig, wire::Equipment},
    options::Options,
    report::{Row, Section, target::Verdict},
};

type Findings = (Vec<Row>, Vec<Option<Verdict>>);

/// Measures that share their rigs, and make one table.
#[derive(Clone, Copy)]
pub struct Suite {
    pub name: &'static str,
    pub admits: fn(Contender) -> bool,
    run: fn(&mut Bench) -> Result<Findings>,
}

const fn suite(
    name: &'static str,
    admits: fn(Contender) -> bool,
    run: fn(&mut Bench) -> Result<Findings>,
) -> Suite {
    Suite { name, admits, run }
}

pub const SUITES: &[Suite] = &[
    suite(packets::NAME, |_| true, packets::run),
    suite(
        networks::NAME,
        |contender| contender.serves_node_ports() || contender == Contender::Control,
        networks::run,
    ),
    suite("frontends", Contender::serves_node_ports, frontends::run),
    suite("many-flows", Contender::serves_node_ports, many_flows::run),
    suite(
        "two-cpus",
        |contender| contender.serves_node_ports() || contender == Contender::BareRedirect,
        two_cpus::run,
    ),
    suite("map-writes", Contender::is_nodeport, map_writes::run),
    suite(
        "sockets",
        |contender| contender.serves_node_ports() || contender == Contender::Routing,
        sockets::run,
    ),
    suite("verifier", Contender::is_nodeport, verifier::run),
    // These share a fleet, and each needs it as those before leave it.
    suite(
        "cold-start",
        Contender::serves_node_ports,
        scale::cold_start::run,
    ),
    suite("memory", Contender::serves_node_ports, scale::memory::run),
    suite(
        "api-to-wire",
        Contender::serves_node_ports,
        scale::api_to_wire::run,
    ),
    suite(
        "many-ports",
        Contender::serves_node_ports,
        scale::many_ports::run,
    ),
    suite(
        "event-to-map",
        Contender::is_nodeport,
        scale::event_to_map::run,
    ),
    suite("commands", Contender::is_nodeport, scale::commands::run),
    suite("takeover", Contender::is_nodeport, scale::takeover::run),
    suite("churn", Contender::is_nodeport, scale::churn::run),
    suite("beside", Contender::is_on_host_route, scale::beside::run),
];

pub struct Bench<'a> {
    options: &'a Options,
    equipment: Equipment<'a>,
    /// Those of the chosen that the current suite admits.
    contenders: Vec<Contender>,
    cluster: Option<Cluster>,
    fleet: Fleet,
}

impl<'a> Bench<'a> {
    pub fn new(options: &'a Options, wire_object: &'a [u8]) -> Self {
        Self {
            options,
            equipment: Equipment {
                object: wire_object,
                capacity: options.flows,
                has_kube_proxy: false,
                agent_flags: &[],
            },
            contenders: Vec::new(),
            cluster: None,
            fleet: Fleet::default(),
        }
    }

    pub fn run(&mut self, suite: &Suite) -> Result<Section> {
        self.contenders = self.options.contenders();
        self.contenders
            .retain(|&contender| (suite.admits)(contender));
        let (mut rows, targets) = (suite.run)(self)?;
        rows.retain(|row| !row.figures.is_empty());
        Ok(Section {
            name: suite.name.to_owned(),
            rows,
            targets: targets.into_iter().flatten().collect(),
        })
    }

    fn cluster(&mut self) -> Result<&Cluster> {
        let cluster = self
            .cluster
            .take()
            .map_or_else(Cluster::with_two_services, Ok)?;
        Ok(self.cluster.insert(cluster))
    }

    /// A fresh one for each contender, whose sinks can expect `capacity` frames.
    fn rigs(&mut self, capacity: u32) -> Result<Vec<Rig>> {
        let equipment = Equipment {
            capacity,
            ..self.equipment.beside_kube_proxy()
        };
        let contenders = self.contenders.clone().into_iter();
        contenders
            .map(|contender| Rig::running(self.cluster()?, contender, &equipment))
            .collect()
    }

    /// Where the hook makes no difference, only one of nodeport's modes takes part.
    fn keep_one_agent(&mut self) {
        if self.contenders.contains(&Contender::XDP) {
            self.contenders
                .retain(|&contender| contender != Contender::TC);
        }
    }
}
