//! Steady traffic, kept up while something is done to the lab, of which nothing may fail.

use std::{
    fmt,
    net::SocketAddr,
    panic::{self, AssertUnwindSafe},
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};

use super::{Answer, Connection, Dial, Outcome, fresh_source_port};
use crate::{Addresses, Family, Host, Pod, Protocol, eventually, rig::Path, wait::PATIENCE};

const PAUSE: Duration = Duration::from_millis(4);
/// Enough for a flow to become established, and to be used as such.
const EXCHANGES: usize = 3;
const FAILURES_SHOWN: usize = 10;

/// A caller, what it dials, and the pods that may answer.
#[derive(Clone)]
pub struct Target<'a> {
    caller: &'a Host,
    protocol: Protocol,
    address: SocketAddr,
    pods: Vec<&'a str>,
    may_move: bool,
    may_repeat: bool,
}

impl<'a> Target<'a> {
    /// One for each protocol and family.
    pub fn all(
        caller: &'a Host,
        node: &Host,
        port: u16,
        pods: impl IntoIterator<Item = &'a Pod>,
    ) -> Vec<Self> {
        let pods: Vec<_> = pods.into_iter().map(|pod| pod.name()).collect();
        let of_family = |family| {
            Protocol::ALL.map(|protocol| Self {
                caller,
                protocol,
                address: node.addresses.socket(family, port),
                pods: pods.clone(),
                may_move: false,
                may_repeat: false,
            })
        };
        Family::ALL.into_iter().flat_map(of_family).collect()
    }

    /// The same, at a Service's own address and port.
    pub fn at(self, addresses: Addresses, port: u16) -> Self {
        let family = if self.address.is_ipv4() {
            Family::V4
        } else {
            Family::V6
        };
        Self {
            address: addresses.socket(family, port),
            ..self
        }
    }

    /// A UDP flow may change its pod, or the source that the pod sees.
    pub fn movable(self) -> Self {
        Self {
            may_move: self.protocol == Protocol::Udp,
            ..self
        }
    }

    /// Its backends come and go. A UDP flow then also asks again, if the reply that was on its way
    /// came from the pod that left.
    pub fn with_churn(self) -> Self {
        Self {
            may_repeat: self.protocol == Protocol::Udp,
            ..self.movable()
        }
    }

    fn dial(&self) -> Dial<'a> {
        Dial::new(&self.caller.namespace, self.protocol, self.address)
    }
}

impl<'a> From<Path<'a>> for Target<'a> {
    fn from(path: Path<'a>) -> Self {
        Self {
            caller: path.caller,
            protocol: path.protocol,
            address: path.target,
            pods: vec![path.pod.name()],
            may_move: false,
            may_repeat: false,
        }
    }
}

impl fmt::Display for Target<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (protocol, caller, address) = (self.protocol, self.caller.name(), self.address);
        write!(formatter, "{protocol:?} from {caller} to {address}")
    }
}

/// What became of the traffic.
#[derive(Debug, Default)]
pub struct Tally {
    pub new_flows: u64,
    /// On the flows that were open throughout.
    pub held_exchanges: u64,
    /// See [`Target::with_churn`].
    pub repeated_datagrams: u64,
    pub failures: Vec<String>,
}

impl Tally {
    pub fn ensure_no_failure(&self) -> Result<()> {
        ensure!(self.failures.is_empty(), "{self}");
        Ok(())
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "{} new flows, {} exchanges on held flows, {} datagrams repeated, {} failures",
            self.new_flows,
            self.held_exchanges,
            self.repeated_datagrams,
            self.failures.len()
        )?;
        let mut shown = self.failures.iter().take(FAILURES_SHOWN);
        shown.try_for_each(|failure| write!(formatter, "\n  {failure}"))
    }
}

/// No datagram is sent twice, so one lost packet is a failure.
#[derive(Default)]
pub struct Load<'a> {
    opened: Vec<Target<'a>>,
    held: Vec<Target<'a>>,
    new_flows: AtomicU64,
    held_exchanges: AtomicU64,
    repeated_datagrams: AtomicU64,
    failures: Mutex<Vec<String>>,
    is_over: AtomicBool,
}

impl<'a> Load<'a> {
    /// Keeps one flow to each target in use, and opens new ones all the time.
    pub fn on(targets: impl IntoIterator<Item = impl Into<Target<'a>>>) -> Self {
        let targets: Vec<_> = targets.into_iter().map(Into::into).collect();
        Self {
            opened: targets.clone(),
            held: targets,
            ..Self::default()
        }
    }

    pub fn only_new_flows(mut self) -> Self {
        self.held.clear();
        self
    }

    pub fn only_held_flows(mut self) -> Self {
        self.opened.clear();
        self
    }

    /// Fails if `fault` does, or any flow.
    pub fn survives(self, fault: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let tally = self.during(fault)?;
        println!("{tally}");
        tally.ensure_no_failure()
    }

    /// Every target is also used before and after `fault`.
    pub fn during(self, fault: impl FnOnce(&Self) -> Result<()>) -> Result<Tally> {
        let open = |target| self.open(target, target.dial());
        let held = self.held.iter().map(open).collect::<Result<_>>()?;
        let outcome = thread::scope(|scope| {
            scope.spawn(|| self.open_new_flows());
            scope.spawn(|| self.use_held_flows(held));
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
                self.round()?;
                fault(&self)?;
                self.round()
            }));
            self.is_over.store(true, Relaxed);
            outcome.unwrap_or_else(|cause| panic::resume_unwind(cause))
        });
        let tally = Tally {
            new_flows: self.new_flows.into_inner(),
            held_exchanges: self.held_exchanges.into_inner(),
            repeated_datagrams: self.repeated_datagrams.into_inner(),
            failures: self.failures.into_inner()?,
        };
        outcome.with_context(|| format!("after {tally}"))?;
        Ok(tally)
    }

    /// Waits until every target has been used again, or something has failed.
    pub fn round(&self) -> Result<()> {
        let goals = [
            (&self.new_flows, self.opened.len() as u64),
            (&self.held_exchanges, self.held.len() as u64),
        ];
        // The one in progress began too early to count.
        let goals = goals.map(|(done, each)| (done, done.load(Relaxed) + each + each.min(1)));
        eventually("the load has been round its targets", || {
            let is_done = goals.iter().all(|(done, goal)| done.load(Relaxed) >= *goal);
            let has_failed = self.failures.lock().is_ok_and(|all| !all.is_empty());
            ensure!(is_done || has_failed, "it has not");
            Ok(())
        })
    }

    fn open_new_flows(&self) {
        let targets = self.opened.iter().cycle();
        for target in targets.take_while(|_| self.goes_on()) {
            let dial = match target.protocol {
                Protocol::Tcp => target.dial(),
                Protocol::Udp => target.dial().source_port(fresh_source_port()),
            };
            if let Err(error) = self.open(target, dial) {
                self.fail("new", &error);
            }
            self.new_flows.fetch_add(1, Relaxed);
        }
    }

    fn use_held_flows(&self, mut flows: Vec<Flow>) {
        while !flows.is_empty() && self.goes_on() {
            flows.retain_mut(|flow| {
                thread::sleep(PAUSE / 4);
                let outcome = self.ask_again(flow);
                self.held_exchanges.fetch_add(1, Relaxed);
                outcome.map_err(|error| self.fail("held", &error)).is_ok()
            });
        }
    }

    fn goes_on(&self) -> bool {
        thread::sleep(PAUSE);
        !self.is_over.load(Relaxed)
    }

    fn fail(&self, kind: &str, error: &anyhow::Error) {
        let mut failures = self.failures.lock().unwrap_or_else(PoisonError::into_inner);
        failures.push(format!("{kind} flow, {error:#}"));
    }

    fn open<'t>(&self, target: &'t Target<'a>, dial: Dial) -> Result<Flow<'t>> {
        let name = || target.to_string();
        let mut connection = dial.connect().with_context(name)?;
        let mut flow = Flow {
            first: self.ask(target, &mut connection).with_context(name)?,
            target,
            connection,
        };
        (1..EXCHANGES).try_for_each(|_| self.ask_again(&mut flow))?;
        Ok(flow)
    }

    fn ask_again(&self, flow: &mut Flow) -> Result<()> {
        let (target, first) = (flow.target, &flow.first);
        let answer = self.ask(target, &mut flow.connection);
        let answer = answer.with_context(|| format!("{target}, after {first}"))?;
        ensure!(
            target.may_move || answer == *first,
            "{target}: first {first}, then {answer}"
        );
        Ok(())
    }

    fn ask(&self, target: &Target, connection: &mut Connection) -> Result<Answer> {
        let answer = match target.may_repeat {
            true => self.insist(connection)?,
            false => connection.ask()?.answer()?,
        };
        ensure!(
            target.pods.contains(&answer.pod.as_str()),
            "the wrong pod: {answer}"
        );
        Ok(answer)
    }

    fn insist(&self, connection: &mut Connection) -> Result<Answer> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            match connection.ask_briefly()? {
                Outcome::TimedOut => self.repeated_datagrams.fetch_add(1, Relaxed),
                outcome => return outcome.answer(),
            };
        }
        bail!("no answer in {PATIENCE:?}")
    }
}

struct Flow<'a> {
    target: &'a Target<'a>,
    connection: Connection,
    first: Answer,
}
