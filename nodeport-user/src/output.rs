//! Tables and JSON on standard output.

use std::{
    borrow::Cow,
    fmt::{self, Display},
    io::{self, Write},
    time::Duration,
};

use anyhow::{Context, Result};
use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
}

/// The `-o` flag of every command that reports.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct FormatFlag {
    /// How to print the result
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
            Format::Table => print(text(report)),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Warning,
    Error,
}

impl Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Warning => "warning",
            Self::Error => "error",
        })
    }
}

/// Columns aligned as kubectl aligns them. Cells are made printable.
pub struct Table {
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<const N: usize>(headings: [&str; N]) -> Self {
        Self {
            rows: vec![headings.map(str::to_owned).into()],
        }
    }

    pub fn row<const N: usize>(&mut self, cells: [&dyn Display; N]) {
        let cells = cells.map(|cell| printable(&cell.to_string()).into_owned());
        self.rows.push(cells.into());
    }
}

impl Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let width = |column: usize| {
            let cells = self.rows.iter().filter_map(|row| row.get(column));
            cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
        };
        let widths: Vec<_> = (0..self.rows[0].len()).map(width).collect();
        for row in &self.rows {
            let padded = row.iter().zip(&widths);
            let line: String = padded
                .map(|(cell, &width)| format!("{cell:width$}  "))
                .collect();
            writeln!(formatter, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

/// Escapes whatever could steer a terminal or reorder a line.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(steers_terminal) {
        return text.into();
    }
    let escape = |c: char| match steers_terminal(c) {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    text.chars().map(escape).collect::<String>().into()
}

fn steers_terminal(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// An age in its largest whole units, such as `3m20s`.
pub fn age(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d{}h", seconds / 86_400, seconds % 86_400 / 3600),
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
    let _ = writeln!(io::stderr(), "nodeport: {}", printable(text));
}

/// A reader that has stopped reading, such as `head`, is not an error.
pub fn print(text: impl Display) -> Result<()> {
    print_while_read(text).map(drop)
}

/// As [`print`], and tells whether anyone is still reading.
pub fn print_while_read(text: impl Display) -> Result<bool> {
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
    fn aligns_columns_and_escapes_cells() {
        let mut table = Table::new(["PORT", "SERVICE"]);
        table.row([&30080, &"a\u{1b}[2Jb"]);
        assert_eq!(table.to_string(), "PORT   SERVICE\n30080  a\\u{1b}[2Jb\n");
    }

    #[test]
    fn json_keeps_its_text_without_raw_controls() {
        let name = "a\u{9b}\u{1b}\u{202e}b";
        let json = escape_json(&serde_json::to_string(name).unwrap());
        assert!(json.is_ascii());
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), name);
    }
}
