//! The agent's life on a kernel: load, attach, forward, stop, restart, uninstall. All
//! of it runs with the capabilities of the shipped pods, and a container's limit on locked memory.

use std::{
    fs,
    io::{self, Write},
    net::{Ipv4Addr, Ipv6Addr},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use aya::programs::ProgramInfo;
use nodeport_lab::{
    Addresses, Agent, CommandExt, Connection, Dial, Family, Feed, Host, Lab, LabOptions, Mode,
    Network, Outcome, Pod, Protocol, Run, Sandbox, Service, eventually,
    network::{BALANCED, UPLINK},
    tools::kernel_version,
};

use crate::pod::Container;

const LOCAL_PORT: u16 = 30080;
const REMOTE_PORT: u16 = 30081;
const FIRST_WITH_TCX: (u32, u32) = (6, 6);
const FIRST_TO_COUNT: (u32, u32) = (5, 16);
const FIRST_WITHOUT_MEMLOCK: (u32, u32) = (5, 11);
const VERIFIER_LIMIT: u32 = 1_000_000;

#[test]
fn tc_mode_forwards_from_first_start_to_uninstall() -> Result<()> {
    forwards_from_first_start_to_uninstall(Mode::Tc)
}

#[test]
fn xdp_mode_forwards_from_first_start_to_uninstall() -> Result<()> {
    forwards_from_first_start_to_uninstall(Mode::Xdp)
}

fn serves_the_other_frontends(lab: &Lab, agent: &Agent) -> Result<()> {
    let ([node, other], address) = (&lab.nodes, BALANCED.host(1));
    lab.announce()?;
    let service = Service::new("balanced", lab.fresh_node_port()).load_balancer(address);
    let service = service
        .annotation("nodeport/source-ranges", "192.0.2.0/24")
        .pods([&other.pods[0]]);
    lab.cluster().apply(&service)?;
    let localhost = Addresses {
        v4: Ipv4Addr::LOCALHOST,
        v6: Ipv6Addr::LOCALHOST,
    };
    let calls: [(&Host, _, _); 4] = [
        (&lab.client, address, Service::PORT),
        (&node.pods[0], address, Service::PORT),
        (node, address, Service::PORT),
        (node, localhost, service.node_port),
    ];
    for (protocol, family) in Protocol::ALL.into_iter().zip(Family::ALL) {
        for (caller, addresses, port) in calls {
            let dial = Dial::new(&caller.namespace, protocol, addresses.socket(family, port));
            eventually(&format!("{} is answered", caller.name()), || {
                dial.briefly().ask()?.answer()
            })?;
        }
        let guarded = node.addresses.socket(family, service.node_port);
        assert_eq!(
            Dial::new(&lab.client.namespace, protocol, guarded)
                .briefly()
                .ask()?,
            Outcome::TimedOut
        );
    }
    ensure!(
        agent.status()?["reasons"]
            .to_string()
            .contains("source_range")
    );
    lab.cluster().delete(&service)
}

fn forwards_from_first_start_to_uninstall(mode: Mode) -> Result<()> {
    let lab = Lab::start(LabOptions {
        feed: Feed::Manifests,
        ..LabOptions::default()
    })?;
    let [node, other] = &lab.nodes;
    if mode == Mode::Xdp {
        lab.fabric.device(node.name()).face_xdp()?;
    }
    let backends = [(LOCAL_PORT, &node.pods[0]), (REMOTE_PORT, &other.pods[0])];
    for (port, pod) in backends {
        let service = Service::new(pod.name(), port).pods([pod]);
        lab.cluster().apply(&service)?;
    }
    let all_forward = || {
        backends
            .iter()
            .try_for_each(|&(port, pod)| forwards(&lab, port, pod))
    };

    let agent = lab.agent_for(node, mode);
    start(&lab, &agent, &Container::agent()?, &[])?;
    let attached = Hooks {
        clsact_filters: (kernel_version()? < FIRST_WITH_TCX).into(),
        native_xdp: mode == Mode::Xdp,
    };
    assert_eq!(Hooks::on_uplink(&lab)?, attached);
    if mode == Mode::Xdp && kernel_version()? >= FIRST_TO_COUNT {
        report_verifier_headroom(&lab, &agent)?;
    }
    all_forward().context("with the agent running")?;
    let rows = agent.list_port(REMOTE_PORT)?;
    assert_eq!(rows.len(), 4, "one for each protocol and family");
    for row in rows {
        assert_eq!(row.counters.xdp_packets > 0, mode == Mode::Xdp, "{row:?}");
    }

    let mut held = dials(&lab, REMOTE_PORT)
        .map(Dial::connect)
        .collect::<Result<Vec<_>>>()?;
    go_on(&mut held)?;
    assert!(agent.stop()?.success());
    all_forward().context("with no agent")?;
    go_on(&mut held).context("with no agent")?;

    let mut container = Container::agent()?.without("SYS_RESOURCE");
    if kernel_version()? < FIRST_WITHOUT_MEMLOCK {
        let mut refused = container.confine(agent.run_command(&[])?);
        Run::of(&mut refused, "")?.expect(2, &["RLIMIT_MEMLOCK", "raiseMemlock"])?;
        container = Container::agent()?;
    }
    // The verifier sees the programs' diagnostics, and the code for addresses, only when they are on.
    start(
        &lab,
        &agent,
        &container,
        &["--log-level", "debug", Agent::SERVE_ALL],
    )?;
    serves_the_other_frontends(&lab, &agent)?;
    assert_eq!(Hooks::on_uplink(&lab)?, attached);
    all_forward().context("after a restart")?;
    go_on(&mut held).context("after a restart")?;
    agent.wait_for_log("new flow to")?;

    agent.stop()?;
    let mut cleaner = Container::cleaner()?.confine(agent.command(&["uninstall"])?);
    cleaner.read()?;
    assert!(!lab.sandbox.outside(agent.pin_dir()).exists());
    // The kernel releases an unpinned link a moment later.
    eventually("nothing is attached", || {
        let hooks = Hooks::on_uplink(&lab)?;
        ensure!(hooks == Hooks::default(), "{hooks:?}");
        dials(&lab, LOCAL_PORT).try_for_each(|dial| {
            let outcome = dial.ask()?;
            ensure!(outcome == Outcome::Refused, "{outcome:?}");
            Ok(())
        })
    })
}

/// A failure carries the whole log, because a verifier's complaint is longer than a log's tail.
fn start(lab: &Lab, agent: &Agent, container: &Container, flags: &[&str]) -> Result<()> {
    let command = container.confine(agent.run_command(flags)?);
    agent.adopt(lab.nodes[0].namespace.spawn("nodeport", command)?);
    agent.wait_until_ready().with_context(|| {
        let log = Path::new(Sandbox::LOGS).join(format!("{}-nodeport", lab.nodes[0].name()));
        fs::read_to_string(lab.sandbox.outside(log)).unwrap_or_default()
    })
}

fn report_verifier_headroom(lab: &Lab, agent: &Agent) -> Result<()> {
    for name in ["nodeport_xdp", "nodeport_in", "nodeport_out"] {
        let pin = lab
            .sandbox
            .outside(agent.pin_dir().join("programs").join(name));
        let count = ProgramInfo::from_pin(pin)?.verified_instruction_count();
        let count = count.context("this kernel does not count")?;
        // Unlike `println!`, this shows when the test passes.
        writeln!(io::stdout(), "{name}: {count} instructions verified")?;
        ensure!(count < VERIFIER_LIMIT / 2, "little headroom is left");
    }
    Ok(())
}

/// From the client to the first node, in each protocol and family.
fn dials(network: &Network, port: u16) -> impl Iterator<Item = Dial<'_>> {
    Family::ALL.into_iter().flat_map(move |family| {
        let target = network.nodes[0].addresses.socket(family, port);
        Protocol::ALL.map(|protocol| Dial::new(&network.client.namespace, protocol, target))
    })
}

fn forwards(network: &Network, port: u16, pod: &Pod) -> Result<()> {
    for dial in dials(network, port) {
        let mut connection = dial.connect()?;
        // Enough exchanges for the flow to become established and take the fast path.
        for length in [1, 100, 1000, 1200] {
            let answer = connection.echo(&vec![0xa5; length])?;
            ensure!(answer.pod == pod.name(), "port {port}: {answer}");
        }
    }
    Ok(())
}

fn go_on(connections: &mut [Connection]) -> Result<()> {
    let mut outcomes = connections.iter_mut().map(Connection::ask);
    outcomes.try_for_each(|outcome| outcome?.answer().map(drop))
}

#[derive(Debug, Default, PartialEq)]
struct Hooks {
    /// At ingress. TCX links do not show as filters.
    clsact_filters: usize,
    native_xdp: bool,
}

impl Hooks {
    fn on_uplink(network: &Network) -> Result<Self> {
        let node = &network.nodes[0].namespace;
        let filters = node.run(&format!("tc filter show dev {UPLINK} ingress"))?;
        let link = node.run(&format!("ip link show dev {UPLINK}"))?;
        Ok(Self {
            clsact_filters: filters.matches("direct-action").count(),
            native_xdp: link.split_whitespace().any(|word| word == "xdp"),
        })
    }
}
