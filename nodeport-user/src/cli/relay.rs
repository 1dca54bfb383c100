//! Commands that need nothing but the node: they run there whole, and their output is passed on.

use std::{fmt::Display, time::Duration};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::output::{self, Format};
use crate::{
    config::{Common, invocation::require_node},
    inspect::{
        Outcome,
        remote::{Agent, NodeFlags, ask_each, exec::Printed},
    },
    text::printable,
};

/// A command's own arguments, and the nodes to run it on.
#[derive(Debug, clap::Args)]
pub struct OnNodes<A: clap::Args> {
    #[command(flatten)]
    args: A,
    #[command(flatten)]
    nodes: NodeFlags,
}

/// The arguments of a command that can be repeated on a node.
pub trait Relayed: clap::Args {
    /// The command line, without `-o`.
    fn words(&self) -> Vec<String>;

    /// `None` for a command without `-o`.
    fn format(&self) -> Option<Format> {
        None
    }

    /// Whether `-n` narrows what it shows.
    fn filters_by_namespace(&self) -> bool {
        false
    }
}

/// `--NAME=VALUE`, if there is a value.
pub(crate) fn flag(name: &str, value: Option<impl Display>) -> Option<String> {
    value.map(|value| format!("--{name}={value}"))
}

impl<A: Relayed> OnNodes<A> {
    /// Runs `here` on this host, unless nodes were chosen.
    pub async fn run(
        self,
        common: &Common,
        here: impl AsyncFnOnce(&Common, A) -> Result<Outcome>,
    ) -> Result<Outcome> {
        if !self.nodes.is_remote() {
            require_node(common)?;
            return here(common, self.args).await;
        }
        let format = self.args.format();
        let flag = format.map(|format| match format {
            Format::Table => "--output=table",
            Format::Wide => "--output=wide",
            Format::Json => "--output=json",
        });
        let mut words = self.args.words();
        words.extend(flag.map(str::to_owned));
        let namespace = common
            .namespace
            .as_ref()
            .filter(|_| self.args.filters_by_namespace());
        words.extend(namespace.map(|namespace| format!("--namespace={namespace}")));
        let agents = self.nodes.agents(&common.cluster().await?).await?;
        let results = ask_each(&agents, async |agent| {
            agent.run(|| (words.clone(), Duration::ZERO)).await
        })
        .await;

        let (mut answers, mut unasked) = (Vec::new(), Vec::new());
        for (Agent { node, .. }, result) in agents.iter().zip(results) {
            match result {
                Ok(printed) => {
                    for line in printed.stderr.lines() {
                        output::note(&format!(
                            "{node}: {}",
                            line.trim_start_matches("nodeport: ")
                        ));
                    }
                    answers.push((node.as_str(), printed));
                }
                Err(error) => {
                    output::note(&format!("{node}: {error:#}"));
                    unasked.push(node.as_str());
                }
            }
        }
        match format {
            Some(Format::Json) => print_json(&answers, self.nodes.all_nodes)?,
            _ => format
                .unwrap_or_default()
                .print_text(text(&answers, self.nodes.all_nodes))?,
        }
        ensure!(unasked.is_empty(), "could not ask {}", unasked.join(", "));
        Ok(Outcome::finding_if(
            answers
                .iter()
                .any(|(_, printed)| printed.outcome == Outcome::Finding),
        ))
    }
}

fn text(answers: &[(&str, Printed)], has_headings: bool) -> String {
    let section = |(node, printed): &(&str, Printed)| -> String {
        let heading = has_headings.then(|| format!("== {node} =="));
        let lines = heading.as_deref().into_iter().chain(printed.stdout.lines());
        lines.map(|line| printable(line) + "\n").collect()
    };
    answers.iter().map(section).collect::<Vec<_>>().join("\n")
}

/// Each object gains a `node` field, and those of all nodes make one array.
fn print_json(answers: &[(&str, Printed)], as_one_array: bool) -> Result<()> {
    let mut merged = Vec::new();
    for (node, printed) in answers {
        let mut report: Value = serde_json::from_str(&printed.stdout)
            .with_context(|| format!("{node} did not answer in JSON"))?;
        let items = match &mut report {
            Value::Array(items) => items.as_mut_slice(),
            single => std::slice::from_mut(single),
        };
        for object in items.iter_mut().filter_map(Value::as_object_mut) {
            object.insert("node".to_owned(), (*node).into());
        }
        match as_one_array {
            true => merged.extend_from_slice(items),
            false => output::print_json(&report)?,
        }
    }
    match as_one_array {
        true => output::print_json(&merged),
        false => Ok(()),
    }
}
