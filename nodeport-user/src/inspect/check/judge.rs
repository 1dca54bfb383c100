//! Decides what is wrong with each hard-coded port.

use std::collections::HashMap;

use super::{
    Input, Report, Surroundings, Survey,
    input::{Claim, Definition},
    report::{Entry, Problem, SERVICE},
};
use crate::{
    cluster::allocation::{KnownRange, LONGEST_REPAIR, Owner, PortRange, Probe},
    config::{invocation::program_name, ports::PortSet},
    inspect::rules::ports::PortUse,
    report::finding::{Finding, Kind, Severity},
};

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
    /// As if nothing on the nodes used a port.
    pub fn report(&self) -> Report {
        self.report_beside(&Surroundings::default())
    }

    pub(crate) fn report_beside(&self, around: &Surroundings) -> Report {
        let port_use = PortUse {
            range: self.range,
            reserved: self.reserved,
            owners: self.survey.map(|survey| &survey.owners),
            probes: self.survey.map(|survey| &survey.probes),
            pods: around.pods(),
            nodes: &around.nodes,
        };
        let (claimed, host_ports) = (self.input.ports(), self.input.host_ports());
        let mut findings = Vec::new();
        let mut earlier = Earlier::default();
        let mut spare_ports = port_use
            .spare_ports()
            .filter(|port| !claimed.contains(port) && !host_ports.contains(port));
        let mut suggestions = HashMap::new();
        for definition in &self.input.services {
            findings.extend(violations(definition));
            for (index, claim) in definition.claims.iter().enumerate() {
                for problem in self.problems(port_use, definition, index, &earlier) {
                    let suggestion = problem.needs_other_port.then(|| {
                        let key = (&definition.service, claim.port);
                        *suggestions.entry(key).or_insert_with(|| spare_ports.next())
                    });
                    let suggestion = suggestion.flatten();
                    findings.push(Entry {
                        file: definition.file.clone(),
                        line: claim.line,
                        object: SERVICE.to_owned(),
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
        findings.extend(self.host_port_entries(around));
        Report {
            host_ports: host_ports.len(),
            unread: self.input.unread().to_vec(),
            services: self.input.services.len(),
            ports: claimed.len(),
            range: self.range,
            cluster_checked: self.survey.is_some(),
            findings,
        }
    }

    fn problems(
        &self,
        port_use: PortUse,
        definition: &Definition,
        index: usize,
        earlier: &Earlier,
    ) -> Vec<Problem> {
        let claim = &definition.claims[index];
        if let Some(requirement) = claim.requires {
            return vec![
                Problem::error(Kind::WrongType, format!("needs {requirement}")).whatever_the_port(),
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
        if port_use.is_reserved(claim.port) {
            problems.push(Problem::error(
                Kind::Reserved,
                "is reserved for the node itself (--reserved-ports, or an agent's --listen)",
            ));
        }
        if let Some((first, first_claim)) = earlier.first_claims.get(&claim.port)
            && first.service != definition.service
        {
            let message = format!(
                "is also claimed by {} at {}:{}",
                first.service, first.file, first_claim.line
            );
            problems.push(Problem::error(Kind::Duplicate, message));
        }
        if let Some(own) = own {
            problems.extend(terminating(own));
            return problems;
        }
        if let Some(severity) = port_use.out_of_range(claim.port) {
            let message = format!("is out of range {}", self.range);
            problems.push(Finding::new(severity, Kind::OutOfRange, message).into());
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
            .all(|problem| problem.finding.severity == Severity::Warning)
        {
            problems.extend(port_use.safer_band(claim.port).map(in_automatic_band));
        }
        problems
    }
}

fn violations(definition: &Definition) -> impl Iterator<Item = Entry> {
    let violations = definition.violations.iter().map(|(line, violation)| {
        (
            *line,
            Problem::error(
                Kind::Invalid,
                format!("{}: {}", violation.field, violation.cause),
            ),
        )
    });
    let mistakes = (definition.mistakes.iter())
        .map(|(line, mistake)| (*line, Problem::error(Kind::Annotation, mistake)));
    violations.chain(mistakes).map(|(line, problem)| Entry {
        file: definition.file.clone(),
        line,
        object: SERVICE.to_owned(),
        service: definition.service.clone(),
        port: definition.claims.first().map_or(0, |claim| claim.port),
        problem,
        suggestion: None,
        suggestion_has_no_owner: false,
    })
}

fn in_automatic_band(fixed: PortRange) -> Problem {
    let message = format!(
        "is in the automatic band, where any new Service may get it first; the static band is {fixed}"
    );
    Problem::warning(Kind::AutomaticBand, message)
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
    Some(Problem::error(Kind::Duplicate, message).whatever_the_port())
}

fn terminating(own: &Owner) -> Option<Problem> {
    own.terminating_since.as_ref()?;
    let message = format!(
        "is this Service's own, but it {}; what is applied now goes with it",
        own.deletion()
    );
    Some(
        Problem::warning(Kind::Terminating, message)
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
        Problem::error(
            Kind::Taken,
            format!("{message}, which {}", owner.deletion()),
        )
    } else if moves_away {
        let message =
            format!("{message}, which gives it up earlier in this input; keep that order");
        Problem::warning(Kind::Handover, message).whatever_the_port()
    } else {
        Problem::error(Kind::Taken, message)
    }
    .owned_by(owner)
}

/// What the allocator's answer means for a port that no listed Service holds.
fn ownerless(survey: &Survey, definition: &Definition, port: u16) -> Option<Problem> {
    let unknown = |message: String| Problem::warning(Kind::Unknown, message).whatever_the_port();
    let unseen = |message: String| Problem {
        is_unseen: true,
        ..unknown(message)
    };
    Some(match (survey.probes.get(&port)?, &survey.listed_only) {
        (Probe::Free, _) => return None,
        (Probe::Taken, None) => Problem::error(
            Kind::Leaked,
            format!(
                "is probably leaked: it is allocated, but no Service holds it; `{} reclaim {port}` frees it, and the API server's repair takes up to {} minutes",
                program_name(),
                LONGEST_REPAIR.as_secs() / 60
            ),
        ),
        (Probe::Taken, Some(listed)) if listed.contains(&definition.namespace) => Problem::error(
            Kind::Taken,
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

impl From<Finding> for Problem {
    fn from(finding: Finding) -> Self {
        Self {
            finding,
            owner: None,
            needs_other_port: true,
            is_unseen: false,
        }
    }
}

impl Problem {
    fn error(kind: Kind, message: impl Into<String>) -> Self {
        Finding::error(kind, message).into()
    }

    fn warning(kind: Kind, message: impl Into<String>) -> Self {
        Finding::warning(kind, message).into()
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
