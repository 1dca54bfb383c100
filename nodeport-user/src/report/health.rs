//! What has become of a port's flows, backend by backend. It holds what was seen, and infers nothing.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::Result;
use nodeport_common::*;
use serde::{Deserialize, Serialize};

use super::directory::{Directory, with_names};
use crate::{
    dataplane::{
        clock,
        outcomes::{OutcomeMaps, id_of},
        ports::{Served, ServedBackend},
    },
    text::{age, amount, latency},
};

/// A failure that is older says nothing of the present.
pub(crate) const RECENT: Duration = Duration::from_secs(60);
/// Long enough for somebody who got an alert to ask.
pub(crate) const REMEMBERED: Duration = Duration::from_secs(5 * 60);
/// By then a client has sent its SYN again.
const SILENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Outcomes {
    pub opened: u64,
    pub answered: u64,
    pub refused: u64,
    pub unanswered: u64,
    pub failovers: u64,
    /// The mean.
    pub first_answer_micros: Option<u64>,
}

/// How a backend's latest flows have ended, where that was not with an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Trouble {
    Silent,
    Refused,
    /// With a reset or a port unreachable that this host made.
    RefusedHere,
    Unreachable,
    Prohibited,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct BackendHealth {
    pub address: IpAddr,
    pub port: u16,
    pub pod: Option<String>,
    pub node: Option<String>,
    #[serde(flatten)]
    pub outcomes: Outcomes,
    pub trouble: Option<Trouble>,
    /// The port has had an answer, from another backend, since that began.
    pub is_stood_in_for: bool,
    pub passed_over: bool,
    pub passed_over_seconds_ago: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TurnedAway {
    pub reason: String,
    pub packets: u64,
    pub seconds_ago: u64,
    /// No flow has been let in since.
    pub is_latest: bool,
    pub last_backend: SocketAddr,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct PortHealth {
    pub outcomes: Outcomes,
    pub last_flow_seconds_ago: Option<u64>,
    /// Those for outside clients, and any other that has had a flow.
    pub backend_outcomes: Vec<BackendHealth>,
    pub turned_away: Vec<TurnedAway>,
}

pub(crate) struct HealthReader<'a> {
    /// `None` for the pins of a release that counts no outcomes.
    maps: Option<&'a OutcomeMaps>,
    directory: &'a Directory,
    rejections: HashMap<u32, Vec<(Reason, Rejection)>>,
}

impl<'a> HealthReader<'a> {
    pub(crate) fn new(maps: Option<&'a OutcomeMaps>, directory: &'a Directory) -> Result<Self> {
        let mut rejections = HashMap::<_, Vec<_>>::new();
        if let Some(maps) = maps {
            maps.rejections.for_each(|key, rejection| {
                rejections
                    .entry(key.slot)
                    .or_default()
                    .push((key.reason, rejection));
            })?;
        }
        Ok(Self {
            maps,
            directory,
            rejections,
        })
    }

    pub(crate) fn read(&self, served: &Served) -> Result<PortHealth> {
        let port = self
            .maps
            .map_or(Ok(None), |maps| maps.port_outcomes.get(&served.slot))?;
        let port = port.filter(|port| port.flows.opened > 0);
        let mut backends = Vec::new();
        for backend in &served.port.backends {
            backends.push(self.backend(served, port.as_ref(), backend)?);
        }
        for backend in served.port.other_backends.iter().filter(|_| port.is_some()) {
            let backend = self.backend(served, port.as_ref(), backend)?;
            backends.extend((backend.outcomes.opened > 0).then_some(backend));
        }
        if backends.iter().all(|backend| backend.passed_over) {
            backends
                .iter_mut()
                .for_each(|backend| backend.passed_over = false);
        }
        let turned_away = self.rejections.get(&served.slot).into_iter().flatten();
        let turned_away = turned_away.map(|(reason, rejection)| TurnedAway {
            reason: reason.name().to_owned(),
            packets: rejection.packets as u64,
            seconds_ago: clock::elapsed(rejection.last_at).as_secs(),
            is_latest: port.is_none_or(|port| port.flows.opened == rejection.opened_before),
            last_backend: SocketAddr::new(
                rejection.last_backend.address.ip(),
                rejection.last_backend.port.number(),
            ),
        });
        Ok(PortHealth {
            outcomes: port
                .map(|port| Outcomes::of(&port.flows))
                .unwrap_or_default(),
            last_flow_seconds_ago: port.map(|port| clock::elapsed(port.last_opened).as_secs()),
            backend_outcomes: backends,
            turned_away: turned_away.collect(),
        })
    }

    fn backend(
        &self,
        served: &Served,
        port: Option<&PortOutcomes>,
        backend: &ServedBackend,
    ) -> Result<BackendHealth> {
        let pod = self
            .directory
            .pod(Some(&served.port.service), backend.address);
        let mut health = BackendHealth {
            address: backend.address,
            port: backend.port,
            pod: pod.and_then(|pod| pod.name.as_deref()).map(Into::into),
            node: pod.and_then(|pod| pod.node.as_deref()).map(Into::into),
            outcomes: Outcomes::default(),
            trouble: None,
            is_stood_in_for: false,
            passed_over: false,
            passed_over_seconds_ago: None,
        };
        let id = id_of(served.slot, served.key.port(), backend.socket());
        if let Some((maps, port)) = self.maps.zip(port)
            && let Some(seen) = maps.outcomes.get(&id)?
        {
            let trouble = trouble_of(&seen, served.port.is_udp());
            let suspect = port
                .has_failed
                .then(|| maps.suspects.get(&id))
                .transpose()?;
            health.outcomes = Outcomes::of(&seen.flows);
            health.trouble = trouble.map(|(trouble, _)| trouble);
            health.is_stood_in_for = port.flows.answered > 0
                && trouble.is_some_and(|(_, since)| !is_later(since, port.last_answered));
            health.passed_over = suspect
                .flatten()
                .is_some_and(|suspect| suspect.is_resting(clock::now()));
            health.passed_over_seconds_ago =
                (seen.was_passed_over).then(|| clock::elapsed(seen.last_passed_over).as_secs());
        }
        Ok(health)
    }
}

fn is_later(one: Tick, other: Tick) -> bool {
    one.since(other).0 > 0
}

/// With the time that it was first, or for refusals last, seen.
fn trouble_of(seen: &BackendOutcomes, is_udp: bool) -> Option<(Trouble, Tick)> {
    if seen.is_waiting && clock::elapsed(seen.waiting_since) >= SILENCE {
        let is_trouble = !is_udp && clock::elapsed(seen.last_tried) < RECENT;
        // ICMP errors are rate-limited, so for UDP only a longer silence ends the refusals.
        if !is_udp || clock::elapsed(seen.waiting_since) >= 2 * SILENCE {
            return is_trouble.then_some((Trouble::Silent, seen.waiting_since));
        }
    }
    let trouble = match seen.last_outcome {
        _ if clock::elapsed(seen.last_outcome_at) >= RECENT => return None,
        Outcome::None | Outcome::Answered => return None,
        Outcome::Refused if seen.came_from_this_host => Trouble::RefusedHere,
        Outcome::Refused => Trouble::Refused,
        Outcome::Unreachable => Trouble::Unreachable,
        Outcome::Prohibited => Trouble::Prohibited,
    };
    Some((trouble, seen.last_outcome_at))
}

/// The slots of the ports that may have anything to report.
pub(crate) fn troubled_slots(maps: &OutcomeMaps) -> Result<HashSet<u32>> {
    let mut slots = HashSet::new();
    let is_remembered = |time| clock::elapsed(time) < REMEMBERED;
    maps.outcomes.for_each(|id, seen| {
        let was_passed_over = seen.was_passed_over && is_remembered(seen.last_passed_over);
        let has_trouble = [true, false]
            .iter()
            .any(|&is_udp| trouble_of(&seen, is_udp).is_some());
        slots.extend((was_passed_over || has_trouble).then_some(id.slot));
    })?;
    (maps.rejections).for_each(|key, rejection| {
        slots.extend(is_remembered(rejection.last_at).then_some(key.slot))
    })?;
    Ok(slots)
}

impl Outcomes {
    pub(crate) fn of(tally: &Tally) -> Self {
        let answered = tally.answered as u64;
        Self {
            opened: tally.opened as u64,
            answered,
            refused: tally.refused as u64,
            unanswered: tally.overdue(clock::now()),
            failovers: tally.failovers as u64,
            first_answer_micros: (tally.first_answer_micros as u64).checked_div(answered),
        }
    }

    /// UDP need not be answered.
    pub(crate) fn failed(&self, is_udp: bool) -> u64 {
        self.refused + if is_udp { 0 } else { self.unanswered }
    }
}

impl fmt::Display for Outcomes {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [opened, answered, refused, unanswered] =
            [self.opened, self.answered, self.refused, self.unanswered].map(amount);
        let wait = self
            .first_answer_micros
            .map(|micros| format!(" in {}", latency(micros)));
        let wait = wait.unwrap_or_default();
        write!(
            out,
            "{opened} opened, {answered} answered{wait}, {refused} refused, {unanswered} unanswered"
        )
    }
}

impl PortHealth {
    /// The flows that backends failed, and the first packets that were turned away.
    pub(crate) fn failed(&self, is_udp: bool) -> u64 {
        let turned_away: u64 = self.turned_away.iter().map(|turned| turned.packets).sum();
        self.outcomes.failed(is_udp) + turned_away
    }
}

impl BackendHealth {
    pub(crate) fn socket(&self) -> SocketAddr {
        SocketAddr::new(self.address, self.port)
    }

    pub(crate) fn name(&self) -> String {
        with_names(self.socket(), self.pod.as_deref(), self.node.as_deref())
    }

    pub(crate) fn state(&self) -> &'static str {
        match self.trouble {
            _ if self.passed_over => "passed over",
            None => "ok",
            Some(Trouble::Silent) => "silent",
            Some(Trouble::Refused | Trouble::RefusedHere) => "refusing",
            Some(Trouble::Unreachable | Trouble::Prohibited) => "unreachable",
        }
    }

    /// Its name, and its counts indented below.
    pub(crate) fn lines(&self) -> [String; 2] {
        let name = match self.state() {
            "ok" => self.name(),
            state => format!("{}: {state}", self.name()),
        };
        [name, format!("  {}", self.outcomes)]
    }

    /// For `status` and the Event, if it has lately lost a flow to another backend.
    pub(crate) fn passing_over(&self) -> Option<String> {
        let since = Duration::from_secs(self.passed_over_seconds_ago?);
        let (name, outcomes) = (self.name(), self.outcomes);
        let state = match self.passed_over || self.trouble.is_some() {
            true => "keeps failing, so new flows go to other backends".to_owned(),
            false => format!("kept failing and was passed over until {} ago", age(since)),
        };
        (since < REMEMBERED).then(|| format!("the backend {name} {state}; {outcomes}"))
    }
}
