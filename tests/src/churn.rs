//! Seeded changes to Services, some of which must go on answering throughout.

use anyhow::Result;
use fastrand::Rng;

use crate::{Addresses, Endpoint, Lab, Node, Pod, Service, Subnet, Target, network::BALANCED};

/// The lasting Services share it.
const EXTERNAL: Addresses = BALANCED.host(200);

/// Nothing dials the Services that have these.
const ABSENT_PODS: Subnet = Subnet::new([10, 244, 200], [0xfd00, 0x244, 200]);
const MOST_ABSENT_PODS: u8 = 40;
const PASSING_PORTS: usize = 12;

pub struct Churn<'a> {
    lab: &'a Lab,
    random: Rng,
    /// These always have a ready pod, and no pod in common.
    lasting: Vec<(Service, [&'a Pod; 2])>,
    /// Ports that pass from one Service to the next.
    passing: Vec<(u16, Option<Service>)>,
    changes: u64,
}

impl<'a> Churn<'a> {
    /// Applies the lasting Services.
    pub fn new(lab: &'a Lab, seed: u64) -> Result<Self> {
        let mut lasting = Vec::new();
        for (position, name) in ["first", "second"].into_iter().enumerate() {
            let pods = lab.nodes.each_ref().map(|node| &node.pods[position]);
            let service = Service::new(name, lab.fresh_node_port()).pods(pods);
            let service = service
                .external_ips(EXTERNAL)
                .own_port(Service::PORT + position as u16);
            lab.cluster().apply(&service)?;
            lasting.push((service, pods));
        }
        let ports = (0..PASSING_PORTS).map(|_| (lab.fresh_node_port(), None));
        Ok(Self {
            lab,
            random: Rng::with_seed(seed),
            lasting,
            passing: ports.collect(),
            changes: 0,
        })
    }

    /// From the outside client to the lasting Services.
    pub fn targets(&self, node: &Node) -> Vec<Target<'a>> {
        let lasting = self.lasting.iter();
        lasting
            .flat_map(|(service, pods)| {
                Target::all(&self.lab.client, node, service.node_port, *pods)
            })
            .map(Target::with_churn)
            .collect()
    }

    /// The same, by the first one's external IPs.
    pub fn external_targets(&self) -> impl Iterator<Item = Target<'a>> {
        let (service, pods) = &self.lasting[0];
        let targets = Target::all(
            &self.lab.client,
            &self.lab.nodes[0],
            service.node_port,
            *pods,
        );
        targets
            .into_iter()
            .map(|target| target.at(EXTERNAL, service.own_port).with_churn())
    }

    /// Those that exist now.
    pub fn services(&self) -> impl Iterator<Item = &Service> {
        let lasting = self.lasting.iter().map(|(service, _)| service);
        lasting.chain(self.passing.iter().flat_map(|(_, service)| service))
    }

    pub fn changes(&self) -> u64 {
        self.changes
    }

    pub fn step(&mut self) -> Result<()> {
        self.changes += 1;
        match self.random.bool() {
            true => self.change_backends(),
            false => self.change_a_passing_service(),
        }
    }

    fn change_backends(&mut self) -> Result<()> {
        let position = self.random.usize(..self.lasting.len());
        let (service, pods) = &mut self.lasting[position];
        self.random.shuffle(pods);
        let [kept, other] = pods.map(Pod::endpoint);
        service.endpoints = match self.random.u8(..3) {
            0 => vec![kept],
            1 => vec![kept, other.unready()],
            _ => vec![kept, other],
        };
        self.lab.cluster().apply(service)
    }

    fn change_a_passing_service(&mut self) -> Result<()> {
        let (port, slot) = &mut self.passing[self.random.usize(..PASSING_PORTS)];
        let service = match slot.take() {
            Some(service) if self.random.bool() => return self.lab.cluster().delete(&service),
            Some(service) => service,
            None => Service::new(&format!("passing-{}", self.changes), *port),
        };
        let first = self.random.u8(1..u8::MAX - MOST_ABSENT_PODS);
        let numbers = first..first + self.random.u8(..=MOST_ABSENT_PODS);
        let endpoints = numbers.map(|number| Endpoint::new(ABSENT_PODS.host(number), "node-c"));
        let service = slot.insert(service.endpoints(endpoints));
        self.lab.cluster().apply(service)
    }
}
