//! A status, for people.

use std::{
    fmt::{self, Display, Formatter},
    time::Duration,
};

use super::Status;
use crate::{
    config::serve::Served,
    dataplane::clock::unix_time,
    host::{plan::Point, route::Obstacle},
    report::state::AgentState,
    text::{Table, age, amount, printable},
};

/// A full table can fail thousands of ports. JSON has them all.
const FINDINGS_OF_A_KIND: usize = 10;

fn span(seconds: u64) -> String {
    age(Duration::from_secs(seconds))
}

fn ago(time: Option<u64>) -> String {
    time.map_or("never".to_owned(), |time| {
        format!("{} ago", span(unix_time().saturating_sub(time)))
    })
}

fn field(out: &mut Formatter, name: &str, value: &str) -> fmt::Result {
    writeln!(out, "{name:13}{}", printable(value))
}

fn table(out: &mut Formatter, table: Table) -> fmt::Result {
    writeln!(out)?;
    table.fmt(out)
}

impl Display for Status {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match &self.agent {
            Some(agent) => describe_agent(out, agent)?,
            None => field(
                out,
                "Agent",
                &format!(
                    "none answers; last seen {} ago",
                    span(self.heartbeat_age_seconds)
                ),
            )?,
        }
        let new_flows = match (self.bypass, self.stale) {
            (true, _) => "left to the host (bypass)",
            (false, true) => "left to the host (stale)",
            (false, false) => "forwarded",
        };
        field(out, "New flows", new_flows)?;
        field(
            out,
            "Stale after",
            &self.stale_after_seconds.map_or("never".to_owned(), span),
        )?;
        if let Some(share) = self.fast_path_share {
            field(
                out,
                "Fast path",
                &format!("{:.1}% of the packets since the install", 100.0 * share),
            )?;
            table(out, self.path_table())?;
        }
        table(out, self.interface_table())?;
        table(out, self.use_table())?;
        if !self.reasons.is_empty() {
            table(out, self.reason_table())?;
        }
        writeln!(out)?;
        self.list_findings(out)
    }
}

fn describe_agent(out: &mut Formatter, agent: &AgentState) -> fmt::Result {
    let readiness = if agent.not_ready.is_some() {
        "not ready"
    } else {
        "ready"
    };
    let AgentState {
        version,
        node_name,
        pid,
        listen,
        ..
    } = agent;
    field(
        out,
        "Agent",
        &format!("{readiness}; version {version} on {node_name}, pid {pid}, metrics on {listen}"),
    )?;
    let (sync, event) = (
        ago(agent.last_sync_unix_time),
        ago(agent.last_event_unix_time),
    );
    field(
        out,
        "Source",
        &format!(
            "{}; last full sync {sync}, last change {event}",
            agent.source
        ),
    )?;
    if let Some(selector) = &agent.service_selector {
        field(out, "Selector", selector)?;
    }
    field(out, "Serves", &Served::parse(&agent.serve).to_string())?;
    field(out, "Reserved", &agent.reserved_ports)?;
    match (&agent.route, &agent.stack_only) {
        (Some(route), _) => field(out, "Route", &route.summary())?,
        // An agent of the first release.
        (None, Some(why)) => field(
            out,
            "Route",
            &format!("every flow crosses the host's stack: {why}"),
        )?,
        (None, None) => {}
    }
    if let Some(route) = &agent.route {
        for (name, obstacles) in [
            ("No offload", &route.offload_obstacles),
            ("Slow tunnel", &route.tunnel_obstacles),
        ] {
            for Obstacle { cause, devices } in obstacles.iter().take(FINDINGS_OF_A_KIND) {
                match devices.is_empty() {
                    true => field(out, name, cause)?,
                    false => field(out, name, &format!("on {}: {cause}", devices.join(", ")))?,
                }
            }
        }
    }
    let mut without_xdp = agent
        .missing_hooks
        .iter()
        .filter(|missing| missing.optional);
    without_xdp.try_for_each(|missing| {
        field(
            out,
            "No XDP",
            &format!("on {}: {}", missing.device, missing.cause),
        )
    })
}

impl Status {
    fn interface_table(&self) -> Table {
        let mut table = Table::new(["INTERFACE", "XDP", "INGRESS", "EGRESS"]);
        for interface in &self.interfaces {
            let [xdp, ingress, egress] = Point::ALL.map(|point| {
                let Some(state) = interface
                    .hooks
                    .iter()
                    .find(|state| state.hook == point.name())
                else {
                    return "-".to_owned();
                };
                let remark = if state.preceded_by.is_empty() {
                    ""
                } else {
                    " (shadowed)"
                };
                format!("{}{remark}", state.mechanism.unwrap_or("MISSING"))
            });
            table.row([&interface.name, &xdp, &ingress, &egress]);
        }
        table
    }

    fn use_table(&self) -> Table {
        let mut table = Table::new(["TABLE", "USED", "CAPACITY"]);
        for usage in &self.tables {
            table.row([&usage.table, &usage.used, &usage.capacity]);
        }
        table
    }

    fn path_table(&self) -> Table {
        let mut table = Table::new(["PATH", "PACKETS", "MEANING"]);
        for count in self.paths.iter().filter(|count| count.packets != 0) {
            table.row([&count.path, &amount(count.packets), &count.meaning]);
        }
        table
    }

    fn reason_table(&self) -> Table {
        let mut table = Table::new(["REASON", "EFFECT", "PACKETS", "MEANING"]);
        for count in &self.reasons {
            table.row([
                &count.reason,
                &count.effect,
                &amount(count.packets),
                &count.meaning,
            ]);
        }
        table
    }

    fn list_findings(&self, out: &mut Formatter) -> fmt::Result {
        for view in &self.unknown {
            writeln!(out, "unknown: {}", printable(view))?;
        }
        for notice in self.notices.iter().take(FINDINGS_OF_A_KIND) {
            writeln!(out, "notice: {}", printable(notice))?;
        }
        for run in self.findings.chunk_by(|a, b| a.kind == b.kind) {
            for finding in run.iter().take(FINDINGS_OF_A_KIND) {
                writeln!(out, "{}: {}", finding.kind, printable(&finding.message))?;
            }
            if run.len() > FINDINGS_OF_A_KIND {
                writeln!(
                    out,
                    "{}: and {} more, which -o json lists",
                    run[0].kind,
                    run.len() - FINDINGS_OF_A_KIND
                )?;
            }
        }
        if self.findings.is_empty() {
            writeln!(out, "No findings.")?;
        }
        Ok(())
    }
}
