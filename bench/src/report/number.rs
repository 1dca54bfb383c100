//! Units, and numbers as people read them.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Unit {
    Nanoseconds,
    Microseconds,
    Milliseconds,
    Seconds,
    PerSecond,
    GigabitsPerSecond,
    Mebibytes,
    Entries,
    Instructions,
}

impl Unit {
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Nanoseconds => "ns",
            Self::Microseconds => "µs",
            Self::Milliseconds => "ms",
            Self::Seconds => "s",
            Self::PerSecond => "per second",
            Self::GigabitsPerSecond => "Gbit/s",
            Self::Mebibytes => "MiB",
            Self::Entries => "entries",
            Self::Instructions => "instructions",
        }
    }

    /// Whether more is better.
    pub fn is_rate(self) -> bool {
        matches!(self, Self::PerSecond | Self::GigabitsPerSecond)
    }
}

/// Decimals only as far as the third digit.
pub fn rounded(value: f64) -> String {
    match value {
        _ if value >= 100.0 || value.fract() == 0.0 => grouped(value.round() as u64),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

pub fn grouped(number: impl Into<u64>) -> String {
    match number.into() {
        number @ ..1000 => number.to_string(),
        number => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn small_numbers_get_decimals_and_large_ones_commas() {
        let written = [0.256, 12.34, 7.0, 999.6, 1_002_003.0].map(super::rounded);
        assert_eq!(written, ["0.26", "12.3", "7", "1,000", "1,002,003"]);
    }
}
