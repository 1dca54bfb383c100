//! Fits a report to a terminal: long lines are wrapped, and the words that matter get a colour. Piped
//! text stays as it is.

use std::{
    env,
    io::{self, IsTerminal},
};

use clap::builder::styling::{AnsiColor, Style};

use crate::text::wrap;

/// A label and the gap behind it are no wider.
const LONGEST_LABEL: usize = 14;
const ALARMS: [&str; 9] = [
    "error:",
    "FAILED",
    "MISSING",
    "failing",
    "refusing",
    "refused",
    "silent",
    "unanswered",
    "unreachable",
];

pub(super) fn is_dumb() -> bool {
    env::var_os("TERM").is_some_and(|name| name == "dumb")
}

pub(super) fn wants_colour() -> bool {
    io::stdout().is_terminal()
        && !is_dumb()
        && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

pub(super) fn fit(text: String, is_wide: bool) -> String {
    if !io::stdout().is_terminal() {
        return text;
    }
    let columns = ratatui::crossterm::terminal::size().map(|(columns, _)| usize::from(columns));
    // Tables are made for 80 columns.
    let width = columns
        .ok()
        .filter(|_| !is_wide)
        .map_or(usize::MAX, |columns| columns.max(80));
    let (mut fitted, has_colour) = (String::new(), wants_colour());
    for line in text.lines() {
        let indent = " ".repeat(indent_of(line));
        for part in wrap(
            line,
            textwrap::Options::new(width).subsequent_indent(&indent),
        ) {
            fitted += &if has_colour {
                paint(&part)
            } else {
                part.into_owned()
            };
            fitted.push('\n');
        }
    }
    fitted
}

/// Where a line's text starts, behind any label.
fn indent_of(line: &str) -> usize {
    let gap = line.find("  ").filter(|&at| at < LONGEST_LABEL);
    gap.map_or(2, |at| line.len() - line[at..].trim_start().len())
}

fn paint(line: &str) -> String {
    let is_heading =
        line.contains("  ") && !line.contains(|c: char| c.is_lowercase() || c.is_numeric());
    if is_heading {
        return format!("{0}{line}{0:#}", Style::new().bold());
    }
    let mut previous = "";
    let words = line.split(' ').map(|word| {
        let is_counted = std::mem::replace(&mut previous, word) == "0";
        let style = match word.trim_end_matches([',', ';', '.']) {
            "warning:" | "warning" => AnsiColor::Yellow.on_default(),
            "Verdict" | "Next" => Style::new().bold(),
            bare if ALARMS.contains(&bare) && !is_counted => AnsiColor::Red.on_default(),
            _ => return word.to_owned(),
        };
        format!("{style}{word}{style:#}")
    });
    words.collect::<Vec<_>>().join(" ")
}
