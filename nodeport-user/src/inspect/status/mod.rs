//! The state of this node: from the pins and the host, and from the agent if one runs.

mod findings;
mod interfaces;
mod ports;
mod text;

use anyhow::Result;
use serde::Serialize;

use self::interfaces::Interface;
use super::{failure::evidence::Evidence, rules::conntrack};
use crate::{
    config::Common,
    dataplane::{
        clock,
        host_route::HostMaps,
        offloads::{LaneCount, OffloadMaps},
        pins::Pins,
        usage::{self, FlowEntries, ReasonCount, TableUse},
    },
    host::firewall,
    report::{
        collisions::{self, Collision},
        finding::{Finding, Kind},
        host_sockets, liveness,
        state::{self, AgentState},
    },
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub findings: Vec<FindingRow>,
    /// What clients suffer from, though nothing is wrong with the node.
    notices: Vec<String>,
    /// What could not be looked at.
    unknown: Vec<String>,
    agent: Option<AgentState>,
    heartbeat_age_seconds: u64,
    stale_after_seconds: Option<u64>,
    stale: bool,
    bypass: bool,
    interfaces: Vec<Interface>,
    tables: Vec<TableUse>,
    /// The share of the packets forwarded since the install that skipped the host's stack.
    fast_path_share: Option<f64>,
    paths: Vec<LaneCount>,
    /// Those that have been counted.
    reasons: Vec<ReasonCount>,
    collisions: Vec<Collision>,
}

/// A finding as `status` prints it.
#[derive(Serialize)]
pub struct FindingRow {
    pub kind: &'static str,
    pub message: String,
}

impl From<Finding> for FindingRow {
    fn from(Finding { kind, message, .. }: Finding) -> Self {
        Self {
            kind: kind.into(),
            message,
        }
    }
}

impl Status {
    pub async fn gather(common: &Common) -> Result<Self> {
        let (pins, maps) = (Pins::new(&common.pin_dir), common.maps()?);
        let answer = state::query(&common.run_dir);
        let absence = findings::of_absent_agent(&answer);
        let agent = answer.unwrap_or_default();

        let mut unknown = Vec::new();
        let backend_ports = agent.as_ref().map_or(&[][..], |agent| &agent.backend_ports);
        let overlaps = or_unknown(collisions::scan(&maps, backend_ports), &mut unknown);
        let families = maps.served_families()?;
        let rules = firewall::Reader::default().read();
        let closed_chains = or_unknown(
            rules.map(|rules| rules.impassable_chains(&families)),
            &mut unknown,
        );
        let mut reasons = usage::reasons(&maps)?;
        reasons.retain(|reason| reason.packets != 0);
        let settings = maps.settings.value()?;
        let paths = OffloadMaps::open_if_present(&pins)?
            .map_or(Ok(Vec::new()), |maps| maps.lane_counts())?;
        let sum = |only_fast: bool| {
            paths
                .iter()
                .filter(|path| path.fast || !only_fast)
                .map(|path| path.packets as f64)
                .sum::<f64>()
        };
        let mut status = Self {
            fast_path_share: (sum(false) > 0.0).then(|| sum(true) / sum(false)),
            paths,
            findings: Vec::new(),
            notices: Vec::new(),
            unknown,
            agent,
            heartbeat_age_seconds: clock::elapsed(settings.heartbeat).as_secs(),
            stale_after_seconds: liveness::stale_after_seconds(&settings),
            stale: settings.is_stale(clock::now()),
            bypass: maps.is_bypassed()?,
            interfaces: interfaces::inspect(&pins).await?,
            tables: usage::tables(&pins, &maps, FlowEntries::count(&pins, &maps)?)?,
            reasons,
            collisions: collisions::name_holders(&overlaps),
        };
        let numbers: Vec<_> = maps.ports()?.iter().map(|(key, _)| key.port()).collect();
        let mut found = Vec::from_iter(absence);
        found.extend(findings::of_node(
            &status,
            &families,
            &numbers,
            &closed_chains,
        ));
        let evidence = Evidence::gather(common, &maps, status.agent.as_ref(), None);
        status.notices = evidence.iter().flat_map(ports::notices).collect();
        let of_ports = evidence.map(|evidence| ports::findings(&evidence));
        found.extend(or_unknown(of_ports, &mut status.unknown));
        let claims = or_unknown(host_sockets::scan(&maps), &mut status.unknown);
        found.extend(claims.iter().map(|claim| claim.finding(Kind::HostSocket)));
        let shortages = or_unknown(conntrack::shortages(&maps), &mut status.unknown);
        found.extend(shortages.into_iter().map(|shortage| shortage.finding));
        if let Some(finding) = findings::of_later_programs(&status)
            && let Some(host_maps) = HostMaps::open_if_present(&pins)?
            && host_maps.gets_no_answers(&settings.timeouts)?
        {
            found.push(finding);
        }
        status.findings = found.into_iter().map(FindingRow::from).collect();
        Ok(status)
    }
}

fn or_unknown<T>(view: Result<Vec<T>>, unknown: &mut Vec<String>) -> Vec<T> {
    view.map_err(|error| unknown.push(format!("{error:#}")))
        .unwrap_or_default()
}
