//! What a load balancer's address and source ranges cost, beside a plain node port.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::{Result, ensure};
use nodeport_lab::{Agent, Cluster as _, Service, Subnet};

use super::{
    Bench, Findings,
    packets::{NEW_FLOWS_PER_SAMPLE, cost, open},
    stream::Stream,
};
use crate::{
    lab::{
        cluster::{Cluster, numbered_service},
        contender::Contender,
        flow::{Flows, Kind},
        frame::Step,
        napi::Cpu,
        rig::Rig,
        topology::{Clients, SPACED_ADDRESSES, Target, spaced},
        wire::Equipment,
    },
    progress,
    report::{
        Row, Sample, Unit,
        target::{TOLERANCE, Verdict},
    },
};

const ROUNDS: usize = 15;
const BALANCED: Subnet = Subnet::new([198, 19, 0], [0x2001, 0xdb8, 0xb]);
const FIRST_CLIENT: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
/// Each stranger is between two clients, so its lookup goes as deep as theirs.
const FIRST_STRANGER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
const FIRST_PORT: u16 = 31_000;
/// Nothing comes out, so there is nothing to wait for.
const DROP_DELAY: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, PartialEq)]
enum Way {
    NodePort,
    NodePortAmongAll,
    LoadBalancer,
    OneRange,
    ManyRanges,
    OutsideOneRange,
    OutsideManyRanges,
}

use Way::*;

const WAYS: [(Way, &str); 7] = [
    (NodePort, "a node port"),
    (NodePortAmongAll, "a node port, with every kind served"),
    (LoadBalancer, "a load balancer's address"),
    (OneRange, "a node port with 1 source range"),
    (ManyRanges, "a node port with 10,000 source ranges"),
    (OutsideOneRange, "a node port, dropped by 1 source range"),
    (
        OutsideManyRanges,
        "a node port, dropped by 10,000 source ranges",
    ),
];

impl Way {
    fn node_port(self) -> u16 {
        FIRST_PORT + self as u16
    }

    fn is_dropped(self) -> bool {
        matches!(self, OutsideOneRange | OutsideManyRanges)
    }

    fn service(self) -> Service {
        let service =
            numbered_service(Target::RemoteBackends.frontend().at(None, self.node_port()));
        let ranges = match self {
            NodePort | NodePortAmongAll => return service,
            LoadBalancer => return service.load_balancer(BALANCED.host(1)),
            OneRange => format!("{FIRST_CLIENT}/16"),
            OutsideOneRange => FIRST_CLIENT.to_string(),
            ManyRanges | OutsideManyRanges => (0..SPACED_ADDRESSES)
                .map(|number| format!("{},", spaced(FIRST_CLIENT, number)))
                .collect(),
        };
        service.annotation("nodeport/source-ranges", &ranges)
    }

    fn rig(self, cluster: &Cluster, contender: Contender, equipment: Equipment) -> Result<Rig> {
        let agent_flags: &[&str] = match self {
            NodePortAmongAll | LoadBalancer => &[Agent::SERVE_ALL],
            _ => &[],
        };
        let mut rig = Rig::running(
            cluster,
            contender,
            &Equipment {
                agent_flags,
                ..equipment
            },
        )?;
        rig.layout.clients = Clients::Spaced(if self.is_dropped() {
            FIRST_STRANGER
        } else {
            FIRST_CLIENT
        });
        rig.layout.remote = match self {
            LoadBalancer => rig.layout.remote.at(Some(BALANCED.host(1)), Service::PORT),
            _ => rig.layout.remote.at(None, self.node_port()),
        };
        Ok(rig)
    }
}

pub(super) fn run(bench: &mut Bench) -> Result<Findings> {
    let cluster = Cluster::start()?;
    WAYS.iter()
        .try_for_each(|(way, _)| cluster.api().apply(&way.service()))?;
    let mut rigs = Vec::new();
    for (way, _) in WAYS {
        for &contender in &bench.contenders {
            if contender.is_nodeport() || matches!(way, NodePort | LoadBalancer) {
                rigs.push((
                    way,
                    way.rig(&cluster, contender, bench.equipment.beside_kube_proxy())?,
                ));
            }
        }
    }
    let (flows, rounds) = (bench.options.flows, bench.options.rounds(ROUNDS));
    let [later, first] = Cpu::Measured.run(|| compare(&rigs, flows, rounds))?;
    let mut targets = Vec::new();
    for own in [Contender::XDP, Contender::TC] {
        let against = |way: Way, reference: Way| {
            [&later, &first].map(|rows| [way, reference].map(|of| rows[of as usize].median(own)))
        };
        targets.extend([
            Verdict::within(
                "Load balancer",
                own,
                against(LoadBalancer, NodePort),
                1.1,
                "a node port",
            ),
            Verdict::within(
                "10,000 ranges",
                own,
                against(ManyRanges, OneRange),
                TOLERANCE,
                "one range",
            ),
        ]);
    }
    Ok((later.into_iter().chain(first).collect(), targets))
}

/// Established packets, and then first ones. Every way takes its turn in every round.
fn compare(rigs: &[(Way, Rig)], flows: u32, rounds: usize) -> Result<[Vec<Row>; 2]> {
    let rows = |packet| {
        let row = |(_, way)| {
            Row::new(
                "frontends",
                &format!("TCP {packet} to {way}"),
                Unit::Nanoseconds,
            )
        };
        Vec::from(WAYS.map(row))
    };
    let (mut later, mut first) = (rows("request"), rows("SYN"));
    let admitted = rigs.iter().filter(|(way, _)| !way.is_dropped());
    let (ways, admitted): (Vec<_>, Vec<_>) = admitted.map(|(way, rig)| (*way, rig)).unzip();
    let streams = Stream::warmed_up(&admitted, Kind::TCP4, Step::Request, flows)?;
    for round in 0..rounds {
        progress::count("established, round", round, rounds);
        for (&way, stream) in ways.iter().zip(&streams) {
            later[way as usize].record(stream.rig.contender(), stream.sample()?);
        }
    }
    for round in 0..rounds {
        progress::count("first packets, round", round, rounds);
        for (way, rig) in rigs {
            let flows = Flows::new(rig, Kind::TCP4, NEW_FLOWS_PER_SAMPLE);
            let sample = if way.is_dropped() {
                drop_all(flows)?
            } else {
                open(flows)?
            };
            first[*way as usize].record(rig.contender(), sample);
        }
    }
    Ok([later, first])
}

fn drop_all(mut flows: Flows) -> Result<Sample> {
    let (exchange, contender) = (
        flows.exchange_within(Step::Open, DROP_DELAY)?,
        flows.rig.contender(),
    );
    ensure!(
        exchange.delivered.is_empty(),
        "{} let a stranger in",
        contender.name()
    );
    cost(
        contender,
        exchange.node_time,
        exchange.sent.len(),
        exchange.sent.len() as u64,
    )
}
