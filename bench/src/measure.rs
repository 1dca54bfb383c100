//! What is measured, and one contender's run of it.

use std::time::Duration;

use anyhow::{Result, ensure};
use nodeport_lab::{
    Family::{self, V4, V6},
    Protocol::{self, Tcp, Udp},
};

use crate::{
    contender::Contender,
    flow::Flows,
    frame::Step::{self, Accept, Open, Reply, Request},
    rig::Rig,
    topology::Target,
};

const PACKETS_PER_SAMPLE: usize = 40_000;
const NEW_FLOWS_PER_SAMPLE: u32 = 2_000;

pub const MEASURES: &[Measure] = &[
    Measure::new("udp4", Udp, V4, Request),
    Measure::new("udp4-reply", Udp, V4, Reply),
    Measure::new("udp6", Udp, V6, Request),
    Measure::new("udp6-reply", Udp, V6, Reply),
    Measure::new("tcp4", Tcp, V4, Request),
    Measure::new("tcp4-reply", Tcp, V4, Reply),
    Measure::new("tcp6", Tcp, V6, Request),
    Measure::new("tcp6-reply", Tcp, V6, Reply),
    Measure::new("local", Tcp, V4, Request).towards(Target::LocalBackends),
    Measure::new("local-reply", Tcp, V4, Reply).towards(Target::LocalBackends),
    Measure::new("foreign", Udp, V4, Request).towards(Target::OtherPods),
    Measure::new("foreign-backend", Udp, V4, Request).towards(Target::BackendsDirectly),
    // Last, because it leaves many flows in the contenders' tables.
    Measure::new("first-packet", Tcp, V4, Open),
];

#[derive(Clone, Copy)]
pub struct Measure {
    pub name: &'static str,
    pub protocol: Protocol,
    pub family: Family,
    /// The packets that are timed.
    pub step: Step,
    pub target: Target,
}

impl Measure {
    const fn new(name: &'static str, protocol: Protocol, family: Family, step: Step) -> Self {
        Self {
            name,
            protocol,
            family,
            step,
            target: Target::RemoteBackends,
        }
    }

    const fn towards(self, target: Target) -> Self {
        Self { target, ..self }
    }

    fn new_flows(self, rig: &mut Rig, count: u32) -> Flows {
        Flows::new(rig, count, self.family, self.protocol, self.target)
    }
}

#[derive(Clone, Copy)]
pub struct Sample {
    pub node_time: Duration,
    pub sent: u64,
    /// Arrived and correct.
    pub delivered: u64,
}

pub struct Trial<'a> {
    measure: Measure,
    rig: &'a mut Rig,
    /// One for each established flow.
    frames: Vec<Vec<u8>>,
    pub samples: Vec<Sample>,
}

impl<'a> Trial<'a> {
    pub fn prepare(measure: Measure, rig: &'a mut Rig, flow_count: u32) -> Result<Self> {
        let frames = match measure.step {
            Open => Vec::new(),
            _ => establish(measure, rig, flow_count)?,
        };
        Ok(Self {
            measure,
            rig,
            frames,
            samples: Vec::new(),
        })
    }

    pub fn contender(&self) -> Contender {
        self.rig.contender
    }

    pub fn take_sample(&mut self) -> Result<()> {
        let sample = match self.measure.step {
            Open => {
                let mut flows = self.measure.new_flows(self.rig, NEW_FLOWS_PER_SAMPLE);
                let exchange = flows.exchange(self.rig, Open)?;
                Sample {
                    node_time: exchange.node_time,
                    sent: exchange.sent.len() as u64,
                    delivered: exchange.delivered.len() as u64,
                }
            }
            step => {
                let total = self.frames.len().max(PACKETS_PER_SAMPLE);
                let passage = self
                    .rig
                    .pass(self.measure.target.path(step), &self.frames, total)?;
                Sample {
                    node_time: passage.node_time,
                    sent: total as u64,
                    delivered: passage.counted,
                }
            }
        };
        let (measure, contender) = (self.measure.name, self.contender().name());
        ensure!(
            sample.delivered > 0,
            "{measure}: {contender} delivered no packet correctly"
        );
        self.samples.push(sample);
        Ok(())
    }
}

/// Opens the flows, shows the sink the correct form of each timed frame, and returns the
/// frames to send.
fn establish(measure: Measure, rig: &mut Rig, flow_count: u32) -> Result<Vec<Vec<u8>>> {
    let mut flows = measure.new_flows(rig, flow_count);
    let mut exchange = |step| {
        let exchange = flows.exchange(rig, step)?;
        ensure!(
            !exchange.delivered.is_empty(),
            "no {step:?} packet was delivered correctly"
        );
        Ok(exchange)
    };
    for step in [Open, Accept, Request] {
        exchange(step)?;
    }
    let timed = exchange(measure.step)?;
    let [_, receiver] = measure.target.path(measure.step);
    rig.wire(receiver).expect(&timed.delivered)?;
    Ok(timed.sent)
}
