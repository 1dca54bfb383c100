//! What a caller finds at an address and a port, over both protocols and families.

use std::{net::SocketAddr, panic::Location, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use nodeport_lab::{network::UPLINK, rig::Rig, *};

/// With the Services' addresses routed to node-a, and no agent yet.
pub fn prepare(setup: Setup) -> Result<Rig> {
    let rig = setup.prepare()?;
    rig.announce()?;
    Ok(rig)
}

pub fn serving_all(setup: Setup) -> Result<Rig> {
    let rig = prepare(setup)?;
    rig.agent
        .start(&[setup.flags, &[Agent::SERVE_ALL]].concat())?;
    Ok(rig)
}

/// A Service with a node port and a port of its own that no other has.
pub fn fresh(rig: &Rig) -> Service {
    let node_port = rig.fresh_node_port();
    Service::new(&format!("s{node_port}"), node_port).own_port(node_port - 25_000)
}

/// As kube-vip does. They are deprecated, so that the host goes on sending from its first ones.
pub fn give(host: &Host, addresses: Addresses) -> Result<()> {
    let cidrs = [
        format!("{}/32", addresses.v4),
        format!("{}/128 preferred_lft 0", addresses.v6),
    ];
    host.namespace.device(UPLINK).add_addresses(cidrs)
}

/// Waits for an Event of ours, and returns its message.
pub fn event(rig: &Rig, service: &Service, reason: &str) -> Result<String> {
    let path = format!(
        "/api/v1/namespaces/default/events?fieldSelector=involvedObject.name={},reason={reason}",
        service.name
    );
    eventually(&format!("{} has the Event {reason}", service.name), || {
        let list = rig.control_plane()?.server.api.call("GET", &path, None)?;
        Ok(list["items"][0]["message"]
            .as_str()
            .context("it has none")?
            .to_owned())
    })
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    caller: &'a Host,
    addresses: Addresses,
    port: u16,
}

impl<'a> Call<'a> {
    /// From the outside client.
    pub fn at(rig: &'a Rig, addresses: Addresses, port: u16) -> Self {
        Self {
            caller: &rig.client,
            addresses,
            port,
        }
    }

    pub fn node_port(rig: &'a Rig, service: &Service) -> Self {
        Self::at(rig, rig.node().addresses, service.node_port)
    }

    pub fn by(self, caller: &'a Host) -> Self {
        Self { caller, ..self }
    }

    pub fn target(self, family: Family) -> SocketAddr {
        self.addresses.socket(family, self.port)
    }

    pub fn dial(self, protocol: Protocol, family: Family) -> Dial<'a> {
        Dial::new(&self.caller.namespace, protocol, self.target(family))
    }

    /// All four at once, since silence takes its time.
    #[track_caller]
    fn each<T: Send>(self, check: impl Fn(Dial, Protocol) -> Result<T> + Sync) -> Result<Vec<T>> {
        let (line, check) = (Location::caller(), &check);
        thread::scope(|scope| {
            let variants = Protocol::ALL
                .into_iter()
                .flat_map(|protocol| Family::ALL.map(|family| (protocol, family)));
            let start = |(protocol, family)| {
                let what = format!(
                    "{line}: {protocol:?} from {} to {}",
                    self.caller.name(),
                    self.target(family)
                );
                scope.spawn(move || check(self.dial(protocol, family), protocol).context(what))
            };
            let running: Vec<_> = variants.map(start).collect();
            running
                .into_iter()
                .map(|thread| thread.join().expect("it reports its errors"))
                .collect()
        })
    }

    /// Waits until `host` answers, and returns what it said.
    #[track_caller]
    pub fn reaches(self, host: &Host) -> Result<Vec<Answer>> {
        self.each(|dial, _| {
            eventually(&format!("{} answers", host.name()), || {
                let answer = dial.briefly().ask()?.answer()?;
                ensure!(answer.pod == host.name(), "{answer}");
                Ok(answer)
            })
        })
    }

    /// Opens flows, and moves data by them. TCP's come first.
    #[track_caller]
    pub fn open(self) -> Result<Vec<Connection>> {
        self.each(|dial, protocol| {
            let mut connection = dial.source_port(fresh_source_port()).connect()?;
            let first = connection.ask()?.answer()?;
            let later = match protocol {
                Protocol::Tcp => connection
                    .download(100_000)
                    .and_then(|_| connection.upload(100_000))?,
                Protocol::Udp => connection.echo(&[7; 1100])?,
            };
            ensure!(later == first, "the flow splits: {first}, and then {later}");
            Ok(connection)
        })
    }

    /// A socket that is still connecting ignores an ICMP error, and heeds that to its second SYN.
    #[track_caller]
    pub fn comes_to_be_refused(self) -> Result<()> {
        self.each(|dial, _| {
            eventually("it is refused", || {
                ends(dial.timeout(Duration::from_secs(2)), &Outcome::Refused)
            })
        })
        .map(drop)
    }

    #[track_caller]
    pub fn comes_to_be_dropped(self) -> Result<()> {
        self.each(|dial, _| {
            eventually("it is dropped", || ends(dial.briefly(), &Outcome::TimedOut))
        })
        .map(drop)
    }

    #[track_caller]
    pub fn is_dropped(self) -> Result<()> {
        self.each(|dial, _| ends(dial.briefly(), &Outcome::TimedOut))
            .map(drop)
    }
}

fn ends(dial: Dial, wanted: &Outcome) -> Result<()> {
    let outcome = dial.ask()?;
    ensure!(outcome == *wanted, "{outcome:?}, not {wanted:?}");
    Ok(())
}

pub fn all_answer(connections: &mut [Connection]) -> Result<()> {
    connections
        .iter_mut()
        .try_for_each(|connection| connection.ask()?.answer().map(drop))
}
