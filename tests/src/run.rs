//! Commands whose exit status is part of their answer.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use serde_json::Value;

/// How a run of `nodeport` ended.
#[derive(Debug)]
pub struct Run {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    pub fn of(command: &mut Command, input: impl AsRef<[u8]>) -> Result<Self> {
        let piped = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = piped.spawn()?;
        // A command that does not read its input says why in its status.
        _ = child
            .stdin
            .take()
            .context("no pipe")?
            .write_all(input.as_ref());
        let output = child.wait_with_output()?;
        Ok(Self {
            status: output.status.code().context("killed by a signal")?,
            stdout: String::from_utf8(output.stdout)?,
            stderr: String::from_utf8(output.stderr)?,
        })
    }

    pub fn line(mut command: Command, line: &str) -> Result<Self> {
        Self::of(command.args(line.split_whitespace()), "")
    }

    /// Fails unless it ended with `status`, and printed each of `texts` on either stream.
    pub fn expect(&self, status: i32, texts: &[&str]) -> Result<()> {
        let Self { stdout, stderr, .. } = self;
        let missing: Vec<_> = texts
            .iter()
            .filter(|text| !stdout.contains(**text) && !stderr.contains(**text))
            .collect();
        anyhow::ensure!(
            self.status == status && missing.is_empty(),
            "wanted status {status} and {missing:?}, but got {}:\n{stdout}{stderr}",
            self.status
        );
        Ok(())
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// The exit status and each finding of a JSON report, as `1: 30080 taken, 30081 leaked`.
    pub fn verdict(&self) -> String {
        let report = self.json();
        let findings = report["findings"].as_array().into_iter().flatten();
        let describe = |finding: &Value| {
            format!(
                " {} {}",
                finding["port"],
                finding["kind"].as_str().unwrap_or("?")
            )
        };
        format!(
            "{}:{}",
            self.status,
            findings.map(describe).collect::<Vec<_>>().join(",")
        )
    }
}
