//! Backends that stop answering before Kubernetes notices.

use std::{collections::BTreeSet, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use nodeport_lab::{
    blockage::Blockage,
    rig::Rig,
    wire::{Header, Packet, SYN, Tap, statistic},
    *,
};
use serde_json::Value;

cases!([tc, xdp, stack, bridged = Setup::tc().on(PodNetwork::Bridged)]: no_connection_fails_and_few_wait);
cases!([tc, stack]: a_flood_gets_no_backend_passed_over, what_must_not_move_stays);

/// So many connections wait for their second SYN.
const FIRST_FEW: u64 = 3;
/// With one backend of three, these all miss it once in 10^10 runs.
const ENOUGH: usize = 60;

/// A Service of three pods, on a target port of its own. The first pod is node-a's.
struct Trio<'a> {
    rig: &'a Rig,
    service: Service,
    pods: [&'a Pod; 3],
    servers: Vec<Server>,
}

impl<'a> Trio<'a> {
    fn new(rig: &'a Rig, edit: impl FnOnce(Service) -> Service) -> Result<Self> {
        let port = rig.fresh_node_port();
        let pods = [rig.local_pod(), rig.remote_pod(), &rig.nodes[1].pods[1]];
        let service = Service::new(&format!("s{port}"), port)
            .target_port(port - 21_000)
            .pods(pods);
        let servers = pods.iter().map(|pod| pod.serve(service.target_port));
        let trio = Self {
            servers: servers.collect::<Result<_>>()?,
            service: edit(service),
            rig,
            pods,
        };
        rig.cluster().apply(&trio.service)?;
        // A connection would count.
        eventually("the host route knows the backends", || {
            let row = trio.row(Protocol::Udp, Family::V6)?;
            ensure!(row["backends"][0].is_object() || row["otherBackends"][0].is_object());
            let ports = rig.agent.dump("port_ids")?;
            ensure!(ports.iter().any(|id| id["key"] == trio.service.target_port));
            Ok(())
        })?;
        Ok(trio)
    }

    fn dial(&self, caller: &'a Host, protocol: Protocol, family: Family) -> Dial<'a> {
        let target = self
            .rig
            .node()
            .addresses
            .socket(family, self.service.node_port);
        Dial::new(&caller.namespace, protocol, target)
    }

    fn black_hole(&self, pod: usize) -> Result<Blockage> {
        Blockage::black_hole(self.pods[pod], self.service.target_port)
    }

    fn row(&self, protocol: Protocol, family: Family) -> Result<Value> {
        self.rig.listed(self.service.node_port, protocol, family)
    }

    fn failovers(&self, family: Family) -> Result<u64> {
        let row = self.row(Protocol::Tcp, family)?;
        row["outcomes"]["failovers"]
            .as_u64()
            .with_context(|| row.to_string())
    }

    fn passed_over(&self, protocol: Protocol, family: Family) -> Result<Vec<String>> {
        let row = self.row(protocol, family)?;
        let backends = row["backendOutcomes"].as_array().into_iter().flatten();
        let resting = backends.filter(|backend| backend["passedOver"] == true);
        Ok(resting
            .filter_map(|backend| Some(backend["address"].as_str()?.to_owned()))
            .collect())
    }

    /// Kills a pod under calls that must all be answered, and returns the blockage.
    fn lose(&self, pod: usize, dial: Dial, family: Family) -> Result<Blockage> {
        let blockage = self.black_hole(pod)?;
        let answering = who_answers(dial, 2 * ENOUGH)?;
        ensure!(
            answering.len() == 2 && !answering.contains(self.pods[pod].name()),
            "{answering:?}"
        );
        let moved = self.failovers(family)?;
        ensure!(moved == FIRST_FEW, "{moved} connections were moved");
        ensure!(
            self.passed_over(Protocol::Tcp, family)?
                == [self.pods[pod].addresses.of(family).to_string()]
        );
        Ok(blockage)
    }

    /// A child of this process holds a copy of each listener until it has started its program.
    fn close_from(&mut self, first: usize) -> Result<()> {
        self.servers.truncate(first);
        self.pods[first..].iter().try_for_each(|pod| {
            let target = pod.addresses.socket(Family::V4, self.service.target_port);
            eventually("the port is closed", || {
                ensure!(
                    Dial::new(&pod.namespace, Protocol::Tcp, target)
                        .connect()
                        .is_err()
                );
                ensure!(
                    Dial::new(&pod.namespace, Protocol::Udp, target)
                        .briefly()
                        .ask()?
                        == Outcome::Refused
                );
                Ok(())
            })
        })
    }

    fn wait_for_return(&self, pod: usize, dial: Dial) -> Result<()> {
        eventually("the backend is back", || {
            let answering = who_answers(dial, 5).expect("no connection fails");
            ensure!(answering.contains(self.pods[pod].name()));
            Ok(())
        })
    }
}

fn who_answers(dial: Dial, calls: usize) -> Result<BTreeSet<String>> {
    (0..calls).map(|_| Ok(dial.ask()?.answer()?.pod)).collect()
}

/// These mostly wait, so they run side by side.
fn side_by_side<T: Send>(
    cases: impl IntoIterator<Item = T>,
    run: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    thread::scope(|scope| {
        let running: Vec<_> = cases
            .into_iter()
            .map(|case| scope.spawn(|| run(case)))
            .collect();
        running
            .into_iter()
            .try_for_each(|case| case.join().expect("no panic"))
    })
}

fn no_connection_fails_and_few_wait(setup: Setup) -> Result<()> {
    let rig = setup.share()?;
    let callers: [&Host; 3] = [&rig.client, rig.node(), &rig.node().pods[1]];
    let cases = callers.into_iter().flat_map(|caller| {
        [
            (0, Family::V4),
            (1, Family::V4),
            (0, Family::V6),
            (1, Family::V6),
        ]
        .map(|case| (caller, case))
    });
    side_by_side(cases, |(caller, (pod, family))| {
        let trio = Trio::new(&rig, |service| service)?;
        let dial = trio.dial(caller, Protocol::Tcp, family);
        let case = || {
            format!(
                "{family:?} from {} without {}",
                caller.name(),
                trio.pods[pod].name()
            )
        };
        drop(trio.lose(pod, dial, family).with_context(case)?);
        trio.wait_for_return(pod, dial).with_context(case)?;
        ensure!(
            trio.failovers(family)? == FIRST_FEW,
            "{}: a client had to try it",
            case()
        );
        Ok(())
    })
}

/// Calico's rules put every flow on the host route.
#[test]
fn it_works_without_the_agent_where_kube_proxy_loses_connections() -> Result<()> {
    let rig = Setup::iptables().on_real(Cni::Calico).start()?;
    let trios = [
        Trio::new(&rig, |service| service)?,
        Trio::new(&rig, |service| service)?,
    ];
    let dial = |pod: usize| trios[pod].dial(&rig.client, Protocol::Tcp, Family::V4);

    rig.ask("bypass on")?.expect(0, &[])?;
    eventually("kube-proxy serves", || who_answers(dial(1).briefly(), 1))?;
    let blockage = trios[1].black_hole(1)?;
    let lost = (0..ENOUGH).find(|_| {
        matches!(
            dial(1).timeout(Duration::from_millis(2_500)).ask(),
            Ok(Outcome::TimedOut)
        )
    });
    ensure!(lost.is_some(), "kube-proxy lost no connection");
    drop(blockage);
    rig.ask("bypass off")?.expect(0, &[])?;

    rig.agent.stop()?;
    side_by_side([0, 1], |pod| {
        drop(trios[pod].lose(pod, dial(pod), Family::V4)?);
        trios[pod].wait_for_return(pod, dial(pod))
    })?;

    rig.agent.start(&[])?;
    let told = rig.agent.findings("passed-over")?;
    for (trio, pod) in trios.iter().zip(trios[0].pods) {
        let is_about_it =
            |text: &str| text.contains(pod.name()) && text.contains(&pod.addresses.v4.to_string());
        ensure!(
            told.iter()
                .any(|text| is_about_it(text) && text.contains(&trio.service.name)),
            "{told:?}"
        );
        eventually("an Event says so", || {
            let path =
                "/api/v1/namespaces/default/events?fieldSelector=reason=NodePortBackendPassedOver";
            let events = rig.control_plane()?.server.api.call("GET", path, None)?;
            ensure!(is_about_it(&events.to_string()), "{events}");
            Ok(())
        })?;
    }
    Ok(())
}

/// Half of the SYNs have a wrong checksum, so that every backend is silent.
fn a_flood_gets_no_backend_passed_over(setup: Setup) -> Result<()> {
    let rig = setup.share()?;
    let trio = Trio::new(&rig, |service| service)?;
    let (tap, target) = (Tap::on_client(&rig)?, rig.address(trio.service.node_port));
    // Nobody has this address, so nothing finishes or resets.
    let stranger = |port| network::OUTSIDE.host(77).socket(Family::V4, port);
    let frames: Vec<_> = (20_000..20_200)
        .map(|port| {
            let mut packet =
                Packet::with_header(Header::tcp(SYN, 7, 0), stranger(port), target).bytes();
            packet[36] ^= (port & 1) as u8;
            tap.frame(&packet)
        })
        .collect();
    eventually("each has been moved often enough to be passed over", || {
        frames.iter().try_for_each(|frame| tap.send_frame(frame))?;
        ensure!(trio.failovers(Family::V4)? >= 200);
        Ok(())
    })?;
    ensure!(trio.passed_over(Protocol::Tcp, Family::V4)?.is_empty());
    let answering = who_answers(trio.dial(&rig.client, Protocol::Tcp, Family::V4), ENOUGH)?;
    ensure!(answering.len() == 3, "{answering:?}");
    Ok(())
}

fn what_must_not_move_stays(setup: Setup) -> Result<()> {
    let rig = setup.share()?;
    let cases: [fn(&Rig) -> Result<()>; 6] = [
        an_open_connection_stays,
        silent_udp_is_no_failure,
        the_policy_and_the_hints_hold,
        refusing_backends_are_passed_over_but_never_all,
        a_sticky_client_moves_once,
        refusals_by_this_host_count_against_nobody,
    ];
    side_by_side(cases, |case| case(&rig))
}

fn an_open_connection_stays(rig: &Rig) -> Result<()> {
    let trio = Trio::new(rig, |service| service)?;
    let dial = trio.dial(&rig.client, Protocol::Tcp, Family::V4);
    let mut connection = dial.connect()?;
    let first = connection.ask()?.answer()?;
    let pod = trio
        .pods
        .iter()
        .position(|pod| pod.name() == first.pod)
        .context("a stranger")?;
    let blockage = trio.lose(pod, dial, Family::V4)?;
    let syn = Packet::new(
        Protocol::Tcp,
        connection.local_address()?,
        rig.address(trio.service.node_port),
    );
    Tap::on_client(rig)?.send(&syn)?;
    drop(blockage);
    ensure!(connection.ask()?.answer()? == first && trio.failovers(Family::V4)? == FIRST_FEW);
    Ok(())
}

fn silent_udp_is_no_failure(rig: &Rig) -> Result<()> {
    let trio = Trio::new(rig, |service| service)?;
    let _silent = [trio.black_hole(0)?, trio.black_hole(1)?];
    let dial = trio.dial(&rig.client, Protocol::Udp, Family::V4);
    let flows: Vec<_> = (0..ENOUGH)
        .map(|_| dial.source_port(fresh_source_port()).connect())
        .collect::<Result<_>>()?;
    let row = eventually("the flows count as unanswered", || {
        flows
            .iter()
            .try_for_each(|flow| flow.socket().send(b"again").map(drop))?;
        let row = trio.row(Protocol::Udp, Family::V4)?;
        let count = |name: &str| row["outcomes"][name].as_u64().unwrap_or(0) as usize;
        ensure!(
            count("unanswered") > 0 && count("answered") + count("unanswered") == ENOUGH,
            "{row}"
        );
        Ok(row)
    })?;
    ensure!(
        row["outcomes"]["opened"] == ENOUGH && row["outcomes"]["failovers"] == 0,
        "{row}"
    );
    ensure!(trio.passed_over(Protocol::Udp, Family::V4)?.is_empty());
    let explained = rig
        .ask(&format!("explain {} -o json", trio.service.node_port))?
        .json();
    ensure!(explained["verdict"]["state"] == "held", "{explained}");
    Ok(())
}

fn the_policy_and_the_hints_hold(rig: &Rig) -> Result<()> {
    let hinted = |service: Service| {
        let mut endpoints = service.endpoints.clone().into_iter();
        let own = endpoints.next().map(|endpoint| endpoint.for_node("node-a"));
        service.endpoints(
            own.into_iter()
                .chain(endpoints.map(|endpoint| endpoint.for_node("node-b"))),
        )
    };
    side_by_side(
        [
            Trio::new(rig, Service::local_policy)?,
            Trio::new(rig, hinted)?,
        ],
        |trio| {
            let _dead = trio.black_hole(0)?;
            let dial = trio.dial(&rig.client, Protocol::Tcp, Family::V4);
            ensure!(dial.timeout(Duration::from_millis(3_500)).ask()? == Outcome::TimedOut);
            ensure!(trio.failovers(Family::V4)? == 0);
            Ok(())
        },
    )
}

fn refusing_backends_are_passed_over_but_never_all(rig: &Rig) -> Result<()> {
    let mut trio = Trio::new(rig, |service| service)?;
    trio.close_from(2)?;
    for protocol in Protocol::ALL {
        let dial = trio.dial(&rig.client, protocol, Family::V4);
        let outcomes: Vec<_> = (0..2 * ENOUGH).map(|_| dial.ask()).collect::<Result<_>>()?;
        let refused = outcomes
            .iter()
            .filter(|outcome| outcome.pod().is_none())
            .count();
        ensure!(
            refused as u64 == FIRST_FEW,
            "{outcomes:?} {}",
            trio.row(protocol, Family::V4)?
        );
    }
    trio.close_from(0)?;
    let dial = trio.dial(&rig.client, Protocol::Tcp, Family::V4);
    let resets = || {
        trio.pods
            .map(|pod| statistic(&pod.namespace, &["TcpOutRsts"]).ok())
    };
    for _ in 0..ENOUGH {
        ensure!(dial.ask()? == Outcome::Refused);
    }
    let before = resets();
    for _ in 0..ENOUGH {
        ensure!(dial.ask()? == Outcome::Refused);
    }
    ensure!(
        before
            .iter()
            .zip(resets())
            .all(|(&before, now)| before < now),
        "one is not tried"
    );
    ensure!(trio.passed_over(Protocol::Tcp, Family::V4)?.is_empty());
    let _back = trio.pods[2].serve(trio.service.target_port)?;
    eventually("the one that is back answers", || dial.ask()?.answer()).map(drop)
}

fn a_sticky_client_moves_once(rig: &Rig) -> Result<()> {
    let trio = Trio::new(rig, |service| service.spec("sessionAffinity", "ClientIP"))?;
    let dial = trio.dial(&rig.client, Protocol::Tcp, Family::V6);
    let first = dial.ask()?.answer()?.pod;
    let _dead = trio.black_hole(
        trio.pods
            .iter()
            .position(|pod| pod.name() == first)
            .context("a stranger")?,
    )?;
    let answering = who_answers(dial, ENOUGH)?;
    ensure!(
        answering.len() == 1 && !answering.contains(&first),
        "{answering:?}"
    );
    ensure!(trio.failovers(Family::V6)? == 1);
    Ok(())
}

/// A rule may refuse some clients only, and they could then take a backend from the others.
fn refusals_by_this_host_count_against_nobody(rig: &Rig) -> Result<()> {
    let trio = Trio::new(rig, |service| service)?;
    let rule = format!(
        "oifname {} tcp dport {} reject with tcp reset",
        trio.pods[0].veth, trio.service.target_port
    );
    let _rule = Blockage::new(&rig.node().namespace, "forward", &rule)?;
    let dial = trio.dial(&rig.client, Protocol::Tcp, Family::V4);
    let outcomes: Vec<_> = (0..2 * ENOUGH).map(|_| dial.ask()).collect::<Result<_>>()?;
    let refused = outcomes
        .iter()
        .filter(|&outcome| *outcome == Outcome::Refused)
        .count();
    ensure!(refused as u64 > FIRST_FEW && trio.passed_over(Protocol::Tcp, Family::V4)?.is_empty());
    Ok(())
}

#[test]
fn with_failover_off_a_connection_stays_with_its_backend() -> Result<()> {
    let rig = Setup {
        flags: &["--failover", "off"],
        ..Setup::tc()
    }
    .start()?;
    let trio = Trio::new(&rig, |service| service)?;
    let _dead = [trio.black_hole(0)?, trio.black_hole(1)?];
    let dial = trio
        .dial(&rig.client, Protocol::Tcp, Family::V4)
        .timeout(Duration::from_millis(1_500));
    ensure!((0..ENOUGH).any(|_| matches!(dial.ask(), Ok(Outcome::TimedOut))));
    ensure!(trio.failovers(Family::V4)? == 0);
    rig.ask(&format!("explain {}", trio.service.node_port))?
        .expect(1, &["is failing"])
}
