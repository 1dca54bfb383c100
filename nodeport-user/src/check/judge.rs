//! Decides what is wrong with each hard-coded port.

use std::collections::HashMap;

use super::input::{Claim, Definition};
use super::report::{Finding, Problem};
use super::{Input, Report, Survey};
use crate::allocation::{KnownRange, LONGEST_REPAIR, Owner, Probe};
use crate::output::Severity;
use crate::ports::PortSet;

pub struct Judge<'a> {
    pub input: &'a Input,
    pub range: KnownRange,
    pub reserved: &'a PortSet,
    /// `None` without a cluster.
    pub survey: Option<&'a Survey>,
}

/// What the input has said before the Service at hand.
#[derive(Default)]
struct Earlier<'a> {
    first_claims: HashMap<u16, (&'a Definition, &'a Claim)>,
    definitions: HashMap<&'a str, &'a Definition>,
}

impl Judge<'_> {
    pub fn report(&self) -> Report {
        let mut findings = Vec::new();
        let mut earlier = Earlier::default();
        let mut spare_ports = self.spare_ports();
        let mut suggestions = HashMap::new();
        for definition in &self.input.services {
            for (index, claim) in definition.claims.iter().enumerate() {
                for problem in self.problems(definition, index, &earlier) {
                    let suggestion = problem.needs_other_port.then(|| {
                        let key = (&definition.service, claim.port);
                        *suggestions.entry(key).or_insert_with(|| spare_ports.next())
                    });
                    let suggestion = suggestion.flatten();
                    findings.push(Finding {
                        file: definition.file.clone(),
                        line: claim.line,
                        service: definition.service.clone(),
                        port: claim.port,
                        problem,
                        suggestion,
                        suggestion_has_no_owner: self
                            .survey
                            .zip(suggestion)
                            .is_some_and(|(survey, port)| survey.rules_out_an_owner(port)),
                    });
                }
                if claim.requires.is_none() {
                    earlier
                        .first_claims
                        .entry(claim.port)
                        .or_insert((definition, claim));
                }
            }
            earlier.definitions.insert(&definition.service, definition);
        }
        Report {
            services: self.input.services.len(),
            ports: self.input.ports().len(),
            range: self.range,
            cluster_checked: self.survey.is_some(),
            findings,
        }
    }

    fn problems(&self, definition: &Definition, index: usize, earlier: &Earlier) -> Vec<Problem> {
        let claim = &definition.claims[index];
        if let Some(requirement) = claim.requires {
            return vec![
                Problem::error("wrong-type", format!("needs {requirement}")).whatever_the_port(),
            ];
        }
        let owners = self
            .survey
            .map_or(&[][..], |survey| survey.owners.of(claim.port));
        let is_own =
            |owner: &&Owner| owner.service == definition.service && owner.role == claim.role;
        let own = owners.iter().find(is_own);

        // A second mention in one Service has nothing new to say about the number itself.
        let mut twins = definition.claims[..index]
            .iter()
            .filter(|twin| twin.port == claim.port)
            .peekable();
        if twins.peek().is_some() {
            return twins
                .find_map(|twin| repeated(twin, claim, own.is_some()))
                .into_iter()
                .collect();
        }

        let mut problems = Vec::new();
        if self.reserved.contains(claim.port) {
            problems.push(Problem::error(
                "reserved",
                "is reserved for the node itself (--reserved-ports)",
            ));
        }
        if let Some((first, first_claim)) = earlier.first_claims.get(&claim.port)
            && first.service != definition.service
        {
            let message = format!(
                "is also claimed by {} at {}:{}",
                first.service, first.file, first_claim.line
            );
            problems.push(Problem::error("duplicate", message));
        }
        if let Some(own) = own {
            problems.extend(terminating(own));
            return problems;
        }
        if !self.range.range.contains(claim.port) {
            problems.push(Problem::error(
                "out-of-range",
                format!("is out of range {}", self.range),
            ));
        }
        problems.extend(owners.iter().map(|owner| taken(owner, earlier)));
        if owners.is_empty() {
            problems.extend(
                self.survey
                    .and_then(|survey| ownerless(survey, definition, claim.port)),
            );
        }
        if problems
            .iter()
            .all(|problem| problem.severity == Severity::Warning)
        {
            problems.extend(self.in_automatic_band(claim.port));
        }
        problems
    }

    fn in_automatic_band(&self, port: u16) -> Option<Problem> {
        let (fixed, automatic) = (
            self.range.range.static_band()?,
            self.range.range.automatic_band()?,
        );
        automatic.contains(port).then(|| {
            let message = format!(
                "is in the automatic band, where any new Service may get it first; the static band is {fixed}"
            );
            Problem::warning("automatic-band", message)
        })
    }

    /// The static band's ports that nothing is known to use.
    fn spare_ports(&self) -> impl Iterator<Item = u16> {
        let claimed = self.input.ports();
        let is_held = |port| {
            self.survey.is_some_and(|survey| {
                !survey.owners.of(port).is_empty()
                    || survey.probes.get(&port) == Some(&Probe::Taken)
            })
        };
        let band = self
            .range
            .range
            .static_band()
            .into_iter()
            .flat_map(|band| band.ports());
        band.filter(move |&port| {
            !claimed.contains(&port) && !self.reserved.contains(port) && !is_held(port)
        })
    }
}

/// One Service may use a number once for each protocol. On a create, the API server also wants
/// the entries to have the same `port`.
fn repeated(first: &Claim, second: &Claim, is_held: bool) -> Option<Problem> {
    let condition = match (&first.front, &second.front) {
        (Some((first_port, first_protocol)), Some((port, protocol)))
            if first_protocol != protocol =>
        {
            if first_port == port || is_held {
                return None;
            }
            "; two protocols can share it only with the same `port`"
        }
        _ => "",
    };
    let message = format!(
        "is already used by this Service on line {}{condition}",
        first.line
    );
    Some(Problem::error("duplicate", message).whatever_the_port())
}

fn terminating(own: &Owner) -> Option<Problem> {
    own.terminating_since.as_ref()?;
    let message = format!(
        "is this Service's own, but it {}; what is applied now goes with it",
        own.deletion()
    );
    Some(
        Problem::warning("terminating", message)
            .whatever_the_port()
            .owned_by(own),
    )
}

fn taken(owner: &Owner, earlier: &Earlier) -> Problem {
    let message = format!("is taken by {} ({})", owner.service, owner.usage());
    let moves_away = earlier
        .definitions
        .get(owner.service.as_str())
        .is_some_and(|update| {
            !update.has_automatic_ports
                && update.claims.iter().all(|claim| claim.port != owner.port)
        });
    if owner.terminating_since.is_some() {
        Problem::error("taken", format!("{message}, which {}", owner.deletion()))
    } else if moves_away {
        let message =
            format!("{message}, which gives it up earlier in this input; keep that order");
        Problem::warning("handover", message).whatever_the_port()
    } else {
        Problem::error("taken", message)
    }
    .owned_by(owner)
}

/// What the allocator's answer means for a port that no listed Service holds.
fn ownerless(survey: &Survey, definition: &Definition, port: u16) -> Option<Problem> {
    let unknown = |message: String| Problem::warning("unknown", message).whatever_the_port();
    let unseen = |message: String| Problem {
        is_unseen: true,
        ..unknown(message)
    };
    Some(match (survey.probes.get(&port)?, &survey.listed_only) {
        (Probe::Free, _) => return None,
        (Probe::Taken, None) => Problem::error(
            "leaked",
            format!(
                "is probably leaked: it is allocated, but no Service holds it; the API server's repair takes up to {} minutes",
                LONGEST_REPAIR.as_secs() / 60
            ),
        ),
        (Probe::Taken, Some(listed)) if listed.contains(&definition.namespace) => Problem::error(
            "taken",
            "is taken in a namespace whose Services you may not list, or leaked",
        ),
        (Probe::Taken, Some(_)) => unseen(format!(
            "is allocated, but to whom is unknown: you may not list Services in {}",
            definition.namespace
        )),
        (Probe::Refused(reason), None) => unknown(format!(
            "has no owner, but whether it is leaked is unknown: {reason}"
        )),
        (Probe::Refused(reason) | Probe::Unanswered(reason), _) => {
            unseen(format!("is in an unknown state: {reason}"))
        }
    })
}

impl Problem {
    fn error(kind: &'static str, message: impl Into<String>) -> Self {
        Self {
            severity: Severity::Error,
            kind,
            message: message.into(),
            owner: None,
            needs_other_port: true,
            is_unseen: false,
        }
    }

    fn warning(kind: &'static str, message: impl Into<String>) -> Self {
        Self {
            severity: Severity::Warning,
            ..Self::error(kind, message)
        }
    }

    fn whatever_the_port(self) -> Self {
        Self {
            needs_other_port: false,
            ..self
        }
    }

    fn owned_by(self, owner: &Owner) -> Self {
        Self {
            owner: Some(owner.clone()),
            ..self
        }
    }
}
