//! What in an agent's state needs somebody's attention.

use super::{AgentState, PortProblem};
use crate::report::finding::{Finding, Kind};

impl AgentState {
    /// What `status` lists and Events announce.
    pub(crate) fn port_problems(&self) -> impl Iterator<Item = (Kind, &PortProblem)> {
        let lists = [
            (Kind::WriteFailure, &self.write_failures),
            (Kind::ReservedPort, &self.reserved_claims),
            (Kind::ContestedPort, &self.lost_claims),
            (Kind::Annotation, &self.annotation_mistakes),
        ];
        lists
            .into_iter()
            .flat_map(|(kind, problems)| problems.iter().map(move |problem| (kind, problem)))
    }

    /// Hooks and collisions are left to `status`, which looks for itself.
    pub(crate) fn findings(&self) -> Vec<Finding> {
        let not_ready = self
            .not_ready
            .as_ref()
            .map(|why| format!("the agent is not ready; {why}"));
        let of_agent = [
            (Kind::NotReady, not_ready.as_slice()),
            (Kind::Source, self.source_problem.as_slice()),
            (Kind::Host, self.host_problem.as_slice()),
            (Kind::HostRoute, &self.host_route_problems),
            (Kind::Listen, self.listen_problem.as_slice()),
        ];
        let of_agent = of_agent.into_iter().flat_map(|(kind, problems)| {
            problems
                .iter()
                .map(move |problem| Finding::error(kind, problem))
        });
        let of_ports = self
            .port_problems()
            .map(|(kind, problem)| problem.finding(kind));
        of_agent.chain(of_ports).collect()
    }
}

impl PortProblem {
    pub(crate) fn finding(&self, kind: Kind) -> Finding {
        let Self {
            protocol,
            family,
            cause,
            ..
        } = self;
        let service = self.service.as_deref().unwrap_or("a deleted Service");
        Finding::error(
            kind,
            format!(
                "{}/{protocol} ({family}) of {service}: {cause}",
                self.dialled()
            ),
        )
    }
}
