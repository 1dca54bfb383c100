//! What the commands print, as text or as JSON.

use std::{
    fmt::Display,
    io::{self, Write},
};

use anyhow::{Context, Result};
use serde::Serialize;

use super::{progress, terminal};
use crate::text::{printable, steers_terminal};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
    Wide,
}

impl Format {
    /// Prints a report for people. `wide` asks its tables for every column, unwrapped.
    pub(crate) fn print_text(self, report: impl Display) -> Result<()> {
        let is_wide = self == Self::Wide;
        let text = if is_wide {
            format!("{report:#}")
        } else {
            report.to_string()
        };
        print(terminal::fit(text, is_wide))
    }
}

/// The `-o` flag of every command that reports.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct FormatFlag {
    /// How to print the result; `wide` has every column, and wraps no line
    #[arg(
        short = 'o',
        long = "output",
        env = "NODEPORT_OUTPUT",
        default_value = "table"
    )]
    pub format: Format,
}

impl FormatFlag {
    /// Prints `report` as JSON, or as the text that `text` makes of it.
    pub fn print<T: Serialize, D: Display>(
        self,
        report: &T,
        text: impl FnOnce(&T) -> D,
    ) -> Result<()> {
        match self.format {
            Format::Json => print_json(report),
            Format::Table | Format::Wide => self.format.print_text(text(report)),
        }
    }

    pub(crate) fn show(self, report: &(impl Serialize + Display)) -> Result<()> {
        self.print(report, |_| report)
    }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(escape_json(&serde_json::to_string_pretty(value)?) + "\n")
}

/// JSON escapes the C0 controls in strings, but not the other characters that terminals obey.
pub fn escape_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        match c >= ' ' && steers_terminal(c) {
            true => escaped.push_str(&format!("\\u{:04x}", c as u32)),
            false => escaped.push(c),
        }
    }
    escaped
}

/// A line on standard error. With that closed too, there is nowhere left to complain.
pub fn note(text: &str) {
    progress::erase();
    let _ = writeln!(io::stderr(), "nodeport: {}", printable(text));
}

/// A reader that has stopped reading, such as `head`, is not an error.
pub fn print(text: impl Display) -> Result<()> {
    print_while_read(text).map(drop)
}

/// As [`print()`], and tells whether anyone is still reading.
pub fn print_while_read(text: impl Display) -> Result<bool> {
    progress::erase();
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(text.to_string().as_bytes());
    match written.and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        other => other
            .map(|()| true)
            .context("cannot write to standard output"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_keeps_its_text_without_raw_controls() {
        let name = "a\u{9b}\u{1b}\u{202e}b";
        let json = escape_json(&serde_json::to_string(name).unwrap());
        assert!(json.is_ascii());
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), name);
    }
}
