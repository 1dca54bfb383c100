//! Everything that holds or held one port.

pub(crate) mod address;
mod failing;
mod text;
mod verdict;

use anyhow::Result;
use serde::Serialize;
use verdict::Verdict;

use super::{
    survey::{Survey, nodes::NodeReport},
    view::View,
};
use crate::{
    cluster::allocation::{Claims, HostPort, KnownRange, Owner, Probe},
    config::ports::Dialled,
    report::finding::Finding,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation<'a> {
    port: u16,
    range: KnownRange,
    services: View<&'a [Owner]>,
    /// Set where the Services of other namespaces are unknown.
    services_only_in: Option<String>,
    /// Absent where the range is known to exclude the port.
    allocator: Option<&'a Probe>,
    host_ports: View<Vec<&'a HostPort>>,
    nodes: &'a [NodeReport],
    findings: Vec<Finding>,
    verdict: Verdict,
}

impl<'a> Explanation<'a> {
    pub fn of(survey: &'a Survey, port: u16) -> Self {
        let (failing, of_traffic) = failing::find(Dialled::of(port, None), &survey.nodes);
        let mut findings = survey.risks(Some(port));
        findings.extend(of_traffic);
        let on_port = survey.host_ports().filter(|declared| declared.port == port);
        Self {
            port,
            range: survey.range,
            services: survey.claims.map(|claims| claims.owners.of(port)),
            services_only_in: survey.claims.known().and_then(Claims::scope),
            allocator: survey
                .probes
                .get(&port)
                .filter(|&probe| *probe == Probe::Taken || !survey.range.rules_out(port)),
            host_ports: survey.pods.map(|_| on_port.collect()),
            nodes: &survey.nodes,
            verdict: Verdict::reach(survey, port, &findings, failing),
            findings,
        }
    }

    /// Fails if too little was in reach to say anything.
    pub fn has_finding(&self) -> Result<bool> {
        self.verdict.has_finding(self.port, &self.findings)
    }
}
