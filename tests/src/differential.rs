//! The same seeded traffic and churn in two clusters: one with kube-proxy alone, and one with us beside it.

use std::{
    fmt,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde_json::Value;

use crate::{
    Addresses, Agent, Cni, CommandExt, Connection, Dial, Family, Host, Lab, LabOptions, Load,
    PodNetwork, Protocol, ProxyMode, Service, Target,
    churn::Churn,
    eventually, fresh_source_port,
    network::BALANCED,
    soak::{Plan, keep_killing},
    traffic::{Deliveries, Sinks, Tally},
    wait::within,
};

const FLAGS: &[&str] = &[Agent::SERVE_ALL];
const LOAD_BALANCER: Addresses = BALANCED.host(1);
const STEP: Duration = Duration::from_millis(50);
/// On average.
const STEPS_BETWEEN_SWITCHES: u32 = 60;
const IDLE_EACH: usize = 25;
const SINK_PORT: u16 = 9000;
const LAST_DATAGRAMS: Duration = Duration::from_secs(5);

/// What one cluster made of the mix.
pub struct Side {
    /// Long and short flows, to a node port and a load balancer that never change.
    pub steady: Tally,
    /// The same, to Services whose backends come and go.
    pub churned: Tally,
    pub idle: usize,
    pub idle_broken: usize,
    pub one_way: u64,
    pub one_way_lost: u64,
    /// Senders whose datagrams reached more than one pod.
    pub one_way_moved: usize,
    pub changes: u64,
    pub kills: u64,
    pub bypass_switches: u64,
    /// Those whose backends we chose, by our counters.
    pub our_flows: u64,
    pub route: String,
    /// What `status` has counted.
    pub reasons: String,
}

pub struct Report {
    pub oracle: Side,
    pub ours: Side,
}

/// The two run at once, so that whatever else the machine does weighs on both.
pub fn run(plan: Plan, network: Option<Cni>, proxy: ProxyMode) -> Result<Report> {
    let side = |has_agents: bool| {
        let lab = Lab::start(LabOptions {
            pods: network.map_or(PodNetwork::Routed, PodNetwork::Real),
            kube_proxy: Some(proxy),
            agents: has_agents.then_some(plan.mode),
            agent_flags: FLAGS,
            ..LabOptions::default()
        })?;
        play(&lab, plan).inspect_err(|_| lab.sandbox.print_logs())
    };
    thread::scope(|scope| {
        let oracle = scope.spawn(|| side(false));
        let ours = side(true);
        Ok(Report {
            oracle: oracle.join().expect("it reports its errors")?,
            ours: ours?,
        })
    })
}

fn play(lab: &Lab, plan: Plan) -> Result<Side> {
    let (node, agent) = (&lab.nodes[0], lab.agents.first());
    let mut churn = Churn::new(lab, plan.seed)?;
    let [sink_port, port] = [(); 2].map(|()| lab.fresh_node_port());
    let sinks = Sinks::open(lab.pods(), SINK_PORT)?;
    let sink = Service::new("sink", sink_port).target_port(SINK_PORT);
    lab.cluster().apply(&sink.pods(lab.pods()))?;
    lab.announce()?;
    let balanced = Service::new("balanced", lab.fresh_node_port()).load_balancer(LOAD_BALANCER);
    lab.cluster().apply(&balanced.pods(lab.pods()))?;
    lab.cluster()
        .apply(&Service::new("steady", port).pods(lab.pods()))?;
    let dial = |caller, protocol, family, port| {
        let caller: &Host = caller;
        Dial::new(
            &caller.namespace,
            protocol,
            node.addresses.socket(family, port),
        )
    };
    // kube-proxy alone serves the node itself, and watches deliver in order.
    let callers: [&Host; 2] = [&lab.client, node];
    for (caller, family) in callers
        .into_iter()
        .flat_map(|caller| Family::ALL.map(|family| (caller, family)))
    {
        eventually("the Services answer", || {
            dial(caller, Protocol::Tcp, family, port)
                .briefly()
                .ask()?
                .answer()
        })?;
    }

    let (mut idle, mut senders) = (Vec::new(), Vec::new());
    for family in Family::ALL.into_iter().cycle().take(2 * IDLE_EACH) {
        let mut connection = dial(&lab.client, Protocol::Tcp, family, port).connect()?;
        idle.push((connection.ask()?, connection));
        let sender = dial(&lab.client, Protocol::Udp, family, sink_port);
        senders.push(sender.source_port(fresh_source_port()).connect()?);
    }
    // A UDP flow that kube-proxy has may change its backend when bypass ends.
    let steady = Target::all(&lab.client, node, port, lab.pods()).into_iter();
    let balanced = steady
        .clone()
        .map(|target| target.at(LOAD_BALANCER, Service::PORT));
    let (steady, churned) = (
        Load::on(steady.chain(balanced).map(Target::movable)),
        Load::on(
            churn
                .targets(node)
                .into_iter()
                .chain(churn.external_targets()),
        ),
    );

    let (mut random, is_over) = (Rng::with_seed(plan.seed), AtomicBool::new(false));
    let (mut deliveries, mut one_way) = (Deliveries::new(), 0);
    let (mut kills, mut bypass_switches) = (0, 0);
    let mut step = || {
        thread::sleep(STEP);
        let sender: &Connection = &senders[one_way as usize % senders.len()];
        // One that fails counts as lost.
        let _ = sender
            .socket()
            .send(sender.local_address()?.to_string().as_bytes());
        one_way += 1;
        sinks.collect(&mut deliveries);
        if let (0, Some(agent)) = (random.u32(..STEPS_BETWEEN_SWITCHES), agent) {
            // A new sender would be kube-proxy's.
            bypass_switches += u64::from(one_way >= senders.len() as u64);
            let state = ["off", "on"][bypass_switches as usize % 2];
            agent.command(&["bypass", state])?.read()?;
        }
        churn.step()
    };
    let mut disturb = || {
        thread::scope(|scope| {
            let killer =
                agent.map(|agent| scope.spawn(|| keep_killing(agent, FLAGS, plan.seed, &is_over)));
            let started = Instant::now();
            let mut steps =
                std::iter::repeat(()).take_while(|()| started.elapsed() < plan.duration);
            let outcome = steps.try_for_each(|()| step());
            is_over.store(true, Ordering::Relaxed);
            kills = killer.map_or(Ok(0), |killer| {
                killer.join().expect("it reports its errors")
            })?;
            outcome
        })
    };
    let mut of_churned = Tally::default();
    let steady = steady.during(|_| {
        churned
            .during(|_| disturb())
            .map(|tally| of_churned = tally)
    })?;

    let mut one_way_lost = 0;
    let _ = within(LAST_DATAGRAMS, "every datagram has come", || {
        sinks.collect(&mut deliveries);
        one_way_lost = one_way - deliveries.values().map(|(count, _)| count).sum::<u64>();
        ensure!(one_way_lost == 0);
        Ok(())
    });
    let idle_count = idle.len();
    idle.retain_mut(|(first, connection)| connection.ask().ok().as_ref() != Some(first));
    let (our_flows, route, reasons) = agent.map(account).transpose()?.unwrap_or_default();
    Ok(Side {
        steady,
        churned: of_churned,
        idle: idle_count,
        idle_broken: idle.len(),
        one_way,
        one_way_lost,
        one_way_moved: deliveries
            .values()
            .filter(|(_, pods)| pods.len() > 1)
            .count(),
        changes: churn.changes(),
        kills,
        bypass_switches,
        our_flows,
        route,
        reasons,
    })
}

fn account(agent: &Agent) -> Result<(u64, String, String)> {
    agent.wait_until_ready()?;
    let flows = agent.list()?.iter().map(|row| row.counters.flows).sum();
    let status = agent.status()?;
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let reasons = status["reasons"].as_array().into_iter().flatten();
    let reasons = reasons.map(|count| format!("{} {}", count["packets"], text(&count["reason"])));
    let route = text(&status["agent"]["route"]["outside"]);
    Ok((flows, route, reasons.collect::<Vec<_>>().join(", ")))
}

impl Side {
    fn losses(&self) -> [(&'static str, u64); 5] {
        [
            ("steady flows failed", self.steady.failures.len() as u64),
            ("churned flows failed", self.churned.failures.len() as u64),
            ("idle connections broke", self.idle_broken as u64),
            ("one-way datagrams were lost", self.one_way_lost),
            ("one-way senders changed backend", self.one_way_moved as u64),
        ]
    }
}

impl Report {
    pub fn verdict(&self) -> Result<()> {
        ensure!(self.ours.our_flows > 0, "we forwarded nothing");
        for ((what, ours), (_, theirs)) in self.ours.losses().into_iter().zip(self.oracle.losses())
        {
            ensure!(
                ours <= theirs,
                "{ours} {what}, and {theirs} under kube-proxy alone"
            );
        }
        Ok(())
    }
}

impl fmt::Display for Side {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        writeln!(formatter, "  Steady:  {}", self.steady)?;
        writeln!(
            formatter,
            "  Churned: {}, in {} changes",
            self.churned, self.changes
        )?;
        writeln!(
            formatter,
            "  Idle:    {} connections, {} broken",
            self.idle, self.idle_broken
        )?;
        write!(
            formatter,
            "  One way: {} datagrams, {} lost, {} senders moved",
            self.one_way, self.one_way_lost, self.one_way_moved
        )
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { oracle, ours } = self;
        writeln!(formatter, "kube-proxy alone:\n{oracle}")?;
        write!(
            formatter,
            "With nodeport ({} route, {} flows, {} kills, {} switches of bypass):\n{ours}\n  Counted: {}",
            ours.route, ours.our_flows, ours.kills, ours.bypass_switches, ours.reasons
        )
    }
}
