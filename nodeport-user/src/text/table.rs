//! Tables that fit a narrow terminal.

use std::{
    borrow::Cow,
    fmt::{self, Display},
};

use super::printable;

const WIDTH: usize = 80;
const GAP: usize = 2;
/// The last column is wrapped down to this, and then the widest.
const NARROWEST_LAST: usize = 24;

/// Columns aligned as kubectl aligns them. Cells are made printable, and wrapped to fit 80 columns.
/// With `{:#}` every column is shown, and each row is one line.
pub struct Table {
    rows: Vec<Vec<String>>,
    wide_only: &'static [&'static str],
}

impl Table {
    pub fn new<const N: usize>(headings: [&str; N]) -> Self {
        Self {
            rows: vec![headings.map(str::to_owned).into()],
            wide_only: &[],
        }
    }

    pub(crate) fn wide_only(self, wide_only: &'static [&'static str]) -> Self {
        Self { wide_only, ..self }
    }

    pub fn row<const N: usize>(&mut self, cells: [&dyn Display; N]) {
        let cells = cells.map(|cell| printable(&cell.to_string()).into_owned());
        self.rows.push(cells.into());
    }

    fn width_of(&self, column: usize) -> usize {
        let cells = self.rows.iter().filter_map(|row| row.get(column));
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
    }
}

fn narrow(widths: &mut [usize]) {
    let room = WIDTH.saturating_sub(GAP * widths.len().saturating_sub(1));
    for _ in room..widths.iter().sum() {
        let victim = match &mut *widths {
            [.., last] if *last > NARROWEST_LAST => Some(last),
            all => all.iter_mut().max(),
        };
        victim.into_iter().for_each(|width| *width -= 1);
    }
}

impl Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (headings, is_wide) = (&self.rows[0], out.alternate());
        let columns: Vec<_> = (0..headings.len())
            .filter(|&column| is_wide || !self.wide_only.contains(&&*headings[column]))
            .collect();
        let mut widths: Vec<_> = columns.iter().map(|&at| self.width_of(at)).collect();
        if !is_wide {
            narrow(&mut widths);
        }
        for row in &self.rows {
            let cells: Vec<_> = (columns.iter().zip(&widths))
                .map(|(&column, &width)| {
                    let cell = row.get(column).map_or("", String::as_str);
                    match cell.chars().count() <= width {
                        true => vec![Cow::from(cell)],
                        false => super::wrap(cell, textwrap::Options::new(width)),
                    }
                })
                .collect();
            for depth in 0..cells.iter().map(Vec::len).max().unwrap_or(0) {
                let line: String = (cells.iter().zip(&widths))
                    .map(|(cell, width)| {
                        let (part, width) = (cell.get(depth).map_or("", |part| part), width + GAP);
                        format!("{part:width$}")
                    })
                    .collect();
                writeln!(out, "{}", line.trim_end())?;
            }
        }
        Ok(())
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
    fn any_cells_fit_and_lose_nothing() {
        let (name, words) = ("n".repeat(127), "word ".repeat(40));
        let mut table = Table::new(["NAME", "UID", "TEXT"]).wide_only(&["UID"]);
        table.row([&name, &"1234", &words.trim_end()]);
        let (narrow, wide) = (table.to_string(), format!("{table:#}"));
        assert!(narrow.lines().all(|line| line.len() <= WIDTH), "{narrow}");
        assert_eq!(narrow.matches('n').count(), 127);
        assert_eq!(narrow.matches("word").count(), 40);
        assert!(!narrow.contains("1234") && wide.contains("1234") && wide.lines().count() == 2);
    }
}
