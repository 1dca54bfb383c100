//! What node-a's agent, commands and counters say.

use anyhow::{Context, Result, ensure};
use nodeport_common::Reason;
use serde_json::{Value, json};

use super::Rig;
use crate::{Agent, Family, Protocol, Run, eventually, traffic::http};

impl Rig {
    /// The status and body of an HTTP answer.
    pub fn get(&self, port: u16, path: &str) -> Result<(u16, String)> {
        http::get(&self.client.namespace, self.address(port), path)
    }

    pub fn wait_for_code(&self, path: &str, wanted: u16) -> Result<String> {
        eventually(&format!("{path} answers {wanted}"), || {
            let (code, body) = self.get(Agent::LISTEN_PORT, path)?;
            ensure!(code == wanted, "{code} {body}");
            Ok(body)
        })
    }

    /// `series` is the name, without `nodeport_`, and the labels.
    pub fn wait_for_metric(&self, series: &str, is_right: impl Fn(f64) -> bool) -> Result<()> {
        eventually(&format!("{series} is right"), || {
            let value = self.agent.metric(series)?;
            ensure!(is_right(value), "it is {value}");
            Ok(())
        })
    }

    /// The exit status and the JSON of a command.
    pub fn report(&self, arguments: &[&str]) -> Result<(i32, Value)> {
        let run = Run::of(self.agent.command(arguments)?.args(["-o", "json"]), "")?;
        ensure!(run.stderr.is_empty(), "{run:?}");
        Ok((run.status, run.json()))
    }

    /// `nodeport LINE` on node-a.
    pub fn ask(&self, line: &str) -> Result<Run> {
        Run::line(self.agent.command(&[])?, line)
    }

    /// The row of `list` for one protocol and family of a port.
    pub fn listed(&self, port: u16, protocol: Protocol, family: Family) -> Result<Value> {
        let rows = self.ask(&format!("list --port {port} -o json"))?.json();
        let is_it =
            |row: &&Value| row["protocol"] == json!(protocol) && row["family"] == json!(family);
        let row = rows.as_array().into_iter().flatten().find(is_it);
        row.cloned()
            .with_context(|| format!("no such row in {rows}"))
    }

    /// Waits until `status` finds exactly these kinds, and returns its report.
    pub fn wait_for_findings(&self, wanted: &[&str]) -> Result<Value> {
        eventually(&format!("status finds {wanted:?}"), || {
            let (code, status) = self.report(&["status"])?;
            let findings = status["findings"].as_array().context("no findings")?;
            let mut kinds: Vec<_> = findings
                .iter()
                .filter_map(|finding| finding["kind"].as_str())
                .collect();
            kinds.dedup();
            ensure!(kinds == wanted, "{:#}", status["findings"]);
            assert_eq!(code, i32::from(!wanted.is_empty()));
            Ok(status)
        })
    }

    /// How many packets node-a has counted for this reason.
    pub fn count(&self, reason: Reason) -> Result<u64> {
        let entries = self.agent.dump("reasons")?;
        let cpus = entries[reason as usize]["values"].as_array();
        let counts = cpus.into_iter().flatten().map(|cpu| cpu["value"].as_u64());
        let total: Option<u64> = counts.sum();
        total.context("the reasons map does not hold numbers")
    }

    /// Runs `action`, and waits until node-a has counted this many more packets for the reason.
    pub fn counting(
        &self,
        reason: Reason,
        packets: u64,
        action: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let before = self.count(reason)?;
        action()?;
        eventually(&format!("{packets} count as {}", reason.name()), || {
            let counted = self.count(reason)? - before;
            ensure!(counted >= packets, "{counted} did");
            Ok(())
        })
    }
}
