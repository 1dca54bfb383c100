//! Everything about a Service's own port at one address. The allocator has no say there.

use std::fmt;

use anyhow::Result;
use serde::Serialize;

use super::{
    failing, text,
    verdict::{Answer, State, Verdict},
};
use crate::{
    config::{ports::Dialled, serve::Served},
    inspect::survey::{Survey, nodes::NodeReport},
    report::{
        finding::{Finding, Kind, Severity},
        state::PortProblem,
    },
};

#[derive(Serialize)]
pub(crate) struct AddressExplanation<'a> {
    address: String,
    port: u16,
    nodes: &'a [NodeReport],
    findings: Vec<Finding>,
    verdict: Verdict,
}

impl<'a> AddressExplanation<'a> {
    pub(crate) fn of(survey: &'a Survey, dialled: Dialled) -> Self {
        let (failing, of_traffic) = failing::find(dialled, &survey.nodes);
        let mut findings = survey.risks(Some(dialled.port));
        findings.retain(|finding| finding.address == dialled.address);
        findings.extend(of_traffic);
        let is_this = |claim: &&PortProblem| claim.dialled() == dialled;
        for node in &survey.nodes {
            let claims = node
                .view
                .traffic
                .known()
                .into_iter()
                .flat_map(|traffic| &traffic.host_sockets);
            findings.extend(claims.filter(is_this).take(1).map(|claim| {
                let predicate = format!("on {}: {}", node.place(), claim.cause);
                let next = "Give the Service another address or port.";
                Finding::at(dialled, Severity::Error, Kind::Collision, predicate, next)
                    .on(node.name.clone())
            }));
        }
        Self {
            address: dialled.to_string(),
            port: dialled.port,
            nodes: &survey.nodes,
            verdict: Verdict::of(dialled, &findings, failing, || answer(&survey.nodes)),
            findings,
        }
    }

    pub(crate) fn has_finding(&self) -> Result<bool> {
        self.verdict.has_finding(&self.address, &self.findings)
    }
}

fn answer(nodes: &[NodeReport]) -> Answer {
    if let Some((node, entry)) = nodes
        .iter()
        .find_map(|node| Some((node, node.view.at_addresses().first()?)))
    {
        let predicate = format!("is served for Service {}", entry.service);
        let (remark, next) = match failing::foreseen(node) {
            Some(failure) => (
                format!(
                    ", which has no backends for {}: {}",
                    node.place(),
                    failure.cause
                ),
                Some(failure.next),
            ),
            None => failing::activity(nodes)
                .map(|(activity, next)| (format!("; {activity}"), next))
                .unwrap_or_default(),
        };
        return (
            State::Held,
            predicate + &remark,
            next.unwrap_or("Nothing needs doing.".to_owned()),
        );
    }
    if nodes.iter().any(|node| node.view.maps.known().is_none()) {
        let next = "Ask on a node, or pass --node NAME or --all-nodes.";
        return (
            State::Unknown,
            "may be served: only a node can tell".to_owned(),
            next.to_owned(),
        );
    }
    let mut agents = nodes.iter().filter_map(|node| node.view.agent.known());
    let next = match agents.any(|agent| Served::parse(&agent.serve).has_addresses()) {
        true => {
            "If a Service should have it, look at its ports, its externalIPs and its status, and at the agent's --serve."
        }
        false => {
            "The agent serves no such address unless it has --serve load-balancers or external-ips."
        }
    };
    (
        State::Free,
        "is not served by nodeport".to_owned(),
        next.to_owned(),
    )
}

impl fmt::Display for AddressExplanation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        text::section(f, "Address", std::slice::from_ref(&self.address))?;
        text::conclusion(f, self.nodes, &self.findings, &self.verdict)
    }
}
