//! The three tables of `top`, for the screen and for the snapshot.

use std::fmt::{self, Display};

use crate::{
    inspect::rates::Rates,
    text::{Table, amount, latency, size},
};

const ROWS_IN_A_SNAPSHOT: usize = 20;

/// The last column has names, and takes what room is left.
pub(super) struct Section<const N: usize> {
    pub headings: [&'static str; N],
    /// Each with whether it shows failures.
    pub rows: Vec<([String; N], bool)>,
}

fn rate(per_second: f64) -> String {
    match per_second {
        0.0 => "0".to_owned(),
        ..10.0 => format!("{per_second:.1}"),
        _ => amount(per_second.round() as u64),
    }
}

pub(super) fn ports(rates: &Rates) -> Section<6> {
    let rows = rates.ports.iter().map(|port| {
        let cells = [
            port.port.clone(),
            rate(port.flows_per_second),
            rate(port.failed_per_second),
            rate(port.packets_per_second),
            size(port.bytes_per_second as u64),
            port.service.clone(),
        ];
        (cells, port.failed_per_second > 0.0)
    });
    Section {
        headings: [
            "PORT",
            "FLOWS/S",
            "FAILED/S",
            "PACKETS/S",
            "BYTES/S",
            "SERVICE",
        ],
        rows: rows.collect(),
    }
}

pub(super) fn backends(rates: &Rates) -> Section<5> {
    let rows = rates.backends.iter().map(|backend| {
        let is_ok = backend.state == "ok";
        let cells = [
            backend.port.clone(),
            rate(backend.flows_per_second),
            rate(backend.failed_per_second),
            match backend.first_answer_micros.filter(|_| is_ok) {
                Some(micros) => latency(micros),
                None => backend.state.to_owned(),
            },
            backend.backend.clone(),
        ];
        (cells, !is_ok || backend.failed_per_second > 0.0)
    });
    Section {
        headings: ["PORT", "FLOWS/S", "FAILED/S", "ANSWER", "BACKEND"],
        rows: rows.collect(),
    }
}

pub(super) fn clients(rates: &Rates) -> Section<4> {
    let rows = rates.clients.iter().map(|client| {
        let cells = [
            amount(client.open_flows),
            rate(client.flows_per_second),
            rate(client.failed_per_second),
            match &client.pod {
                Some(pod) => format!("{} ({pod})", client.client),
                None => client.client.to_string(),
            },
        ];
        (cells, client.failed_per_second > 0.0)
    });
    Section {
        headings: ["OPEN", "FLOWS/S", "FAILED/S", "CLIENT"],
        rows: rows.collect(),
    }
}

/// The busiest rows, or with `{:#}` all.
impl<const N: usize> Display for Section<N> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let most = if out.alternate() {
            usize::MAX
        } else {
            ROWS_IN_A_SNAPSHOT
        };
        let mut table = Table::new(self.headings);
        for (cells, _) in self.rows.iter().take(most) {
            table.row(cells.each_ref().map(|cell| cell as &dyn Display));
        }
        table.fmt(out)?;
        match self.rows.len().saturating_sub(most) {
            0 => Ok(()),
            more => writeln!(out, "and {more} more, which -o wide lists"),
        }
    }
}

pub(super) struct Snapshot<'a>(pub &'a Rates);

impl Display for Snapshot<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        ports(self.0).fmt(out)?;
        writeln!(out)?;
        backends(self.0).fmt(out)?;
        writeln!(out)?;
        clients(self.0).fmt(out)
    }
}
