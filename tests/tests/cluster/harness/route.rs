//! What a caller finds at an address.

use std::{collections::BTreeSet, net::SocketAddr, panic::Location};

use anyhow::{Context, Result, bail, ensure};
use nodeport_lab::{
    Answer, Connection, Dial, Family, Host, Outcome, Protocol, eventually, fresh_source_port,
};

/// One backend too many among four goes unnoticed once in 100,000 times.
const FEWEST_FLOWS: usize = 40;
/// One backend among four is never chosen in this many only if it cannot be.
const MOST_FLOWS: usize = 200;

#[derive(Clone, Copy)]
pub struct Route<'a> {
    pub caller: &'a Host,
    pub protocol: Protocol,
    pub target: SocketAddr,
}

impl<'a> Route<'a> {
    pub fn new(
        caller: &'a Host,
        protocol: Protocol,
        family: Family,
        host: &Host,
        port: u16,
    ) -> Self {
        Self {
            caller,
            protocol,
            target: host.addresses.socket(family, port),
        }
    }

    /// TCP and then UDP, each in both families.
    pub fn all(caller: &'a Host, host: &Host, port: u16) -> [Self; 4] {
        let [[a, b], [c, d]] = Protocol::ALL.map(|protocol| {
            Family::ALL.map(|family| Self::new(caller, protocol, family, host, port))
        });
        [a, b, c, d]
    }

    pub fn by(self, caller: &'a Host) -> Self {
        Self { caller, ..self }
    }

    pub fn port(mut self, port: u16) -> Self {
        self.target.set_port(port);
        self
    }

    /// A flow on a tuple of its own.
    pub fn dial(self) -> Dial<'a> {
        Dial::new(&self.caller.namespace, self.protocol, self.target)
            .source_port(fresh_source_port())
    }

    #[track_caller]
    pub fn answer(self) -> Result<Answer> {
        self.explain(self.dial().ask().and_then(Outcome::answer))
    }

    /// A flow that has been answered twice, so that every dataplane counts it as established.
    #[track_caller]
    pub fn establish(self) -> Result<(Connection, Answer)> {
        self.explain(self.dial().connect().and_then(|mut connection| {
            let answer = connection.ask()?.answer()?;
            ensure_eq!(connection.ask()?.answer()?, answer);
            Ok((connection, answer))
        }))
    }

    /// New flows are all answered, and by each of these and nobody else.
    #[track_caller]
    pub fn reaches(self, hosts: &[&Host]) -> Result<()> {
        let wanted: BTreeSet<_> = hosts.iter().map(|host| host.name()).collect();
        let sample = || {
            let mut unseen = wanted.clone();
            for flows in 1..=MOST_FLOWS {
                let outcome = self.dial().ask()?;
                let pod = outcome.pod().filter(|pod| wanted.contains(pod));
                unseen.remove(
                    pod.with_context(|| format!("flow {flows} for {wanted:?}: {outcome:?}"))?,
                );
                if unseen.is_empty() && flows >= FEWEST_FLOWS {
                    return Ok(());
                }
            }
            bail!("{unseen:?} never answered")
        };
        self.explain(sample())
    }

    #[track_caller]
    pub fn is_refused(self) -> Result<()> {
        self.ends(self.dial(), &Outcome::Refused)
    }

    #[track_caller]
    pub fn is_dropped(self) -> Result<()> {
        self.ends(self.dial().briefly(), &Outcome::TimedOut)
    }

    #[track_caller]
    fn ends(self, dial: Dial, wanted: &Outcome) -> Result<()> {
        self.explain(dial.ask().and_then(|outcome| {
            ensure!(outcome == *wanted, "{outcome:?}, not {wanted:?}");
            Ok(())
        }))
    }

    #[track_caller]
    pub fn wait_for_answer(self) -> Result<Answer> {
        self.explain(eventually("it is answered", || {
            self.dial().briefly().ask()?.answer()
        }))
    }

    #[track_caller]
    pub fn wait_for(self, host: &Host) -> Result<()> {
        self.explain(eventually(&format!("{} answers", host.name()), || {
            ensure_eq!(self.dial().briefly().ask()?.pod(), Some(host.name()));
            Ok(())
        }))
    }

    #[track_caller]
    pub fn wait_for_refusal(self) -> Result<()> {
        self.explain(eventually("it is refused", || {
            ensure_eq!(self.dial().briefly().ask()?, Outcome::Refused);
            Ok(())
        }))
    }

    #[track_caller]
    fn explain<T>(self, result: Result<T>) -> Result<T> {
        let line = Location::caller();
        result.with_context(|| format!("{line}: {} to {}", self.caller.name(), self.target))
    }
}
