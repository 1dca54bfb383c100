//! Text for people, made safe for a terminal.

mod table;

use std::{borrow::Cow, fmt::Display, time::Duration};

pub use self::table::Table;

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

pub(crate) fn steers_terminal(c: char) -> bool {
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

/// Quotes a user's text for an error message, cut to a length that fits one.
pub(crate) fn quoted(text: &str) -> String {
    match text.char_indices().nth(70) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Names and flags have hyphens, and stay whole.
pub(crate) fn wrap<'a>(text: &'a str, options: textwrap::Options) -> Vec<Cow<'a, str>> {
    textwrap::wrap(
        text,
        options.word_splitter(textwrap::WordSplitter::NoHyphenation),
    )
}

/// Such as `1.5 MiB`.
pub(crate) fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

/// Five digits at most, such as `99999` and then `100k`.
pub(crate) fn amount(count: u64) -> String {
    match count {
        ..100_000 => count.to_string(),
        100_000..10_000_000 => format!("{}k", count / 1_000),
        10_000_000..10_000_000_000 => format!("{}M", count / 1_000_000),
        _ => format!("{}G", count / 1_000_000_000),
    }
}

pub(crate) fn latency(micros: u64) -> String {
    format!("{:.1} ms", micros as f64 / 1e3)
}

/// Such as `a, b and 3 more`.
pub(crate) fn some_of(items: impl IntoIterator<Item = impl Display>, most: usize) -> String {
    let mut items = items.into_iter();
    let named: Vec<_> = (items.by_ref().take(most).map(|item| item.to_string())).collect();
    match items.count() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_as_people_read_them() {
        assert_eq!([size(999), size(3 << 19)], ["999 B", "1.5 MiB"]);
        assert_eq!(
            [99_999, 100_000, 12_345_678].map(amount),
            ["99999", "100k", "12M"]
        );
        assert_eq!(some_of(1..=5, 2), "1, 2 and 3 more");
    }
}
