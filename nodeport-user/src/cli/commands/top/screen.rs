//! The live view.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::{
    signal::{SigSet, Signal},
    signalfd::{SfdFlags, SignalFd},
};
use ratatui::{
    DefaultTerminal, Frame,
    crossterm::event::{self, Event, KeyCode, KeyModifiers},
    layout::{Constraint, Layout, Rect},
    style::{Style, Stylize},
    text::Line,
    widgets::{Block, Borders, Row, Table},
};

use super::{
    Meter,
    tables::{self, Section},
};
use crate::{cli::terminal::wants_colour, inspect::rates::Rates, text::printable};

const SIGNAL_POLL: Duration = Duration::from_millis(100);
/// Times what a reading took: it walks every flow, and must not keep a CPU of a busy node busy.
const REST: u32 = 4;

pub(super) fn show(meter: &mut Meter, interval: Duration) -> Result<()> {
    // They would end the process with the terminal still raw.
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
    signals.thread_block()?;
    let signals = SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK)?;
    let mut terminal = ratatui::try_init().context("cannot take over the terminal")?;
    let outcome = refresh(&mut terminal, meter, interval, &signals);
    ratatui::restore();
    outcome
}

fn refresh(
    terminal: &mut DefaultTerminal,
    meter: &mut Meter,
    interval: Duration,
    signals: &SignalFd,
) -> Result<()> {
    let (mut rates, mut warning) = (Rates::default(), None);
    let mut due = Instant::now() + interval.min(Duration::from_millis(300));
    loop {
        terminal.draw(|frame| draw(frame, &rates, warning.as_deref()))?;
        while Instant::now() < due && !event::poll(SIGNAL_POLL)? {
            if signals.read_signal()?.is_some() {
                return Ok(());
            }
        }
        if event::poll(Duration::ZERO)? && asks_to_quit(&event::read()?) {
            return Ok(());
        }
        let started = Instant::now();
        if started >= due {
            (rates, warning) = meter.read()?;
            due = Instant::now() + interval.max(started.elapsed() * REST);
        }
    }
}

fn asks_to_quit(event: &Event) -> bool {
    matches!(event, Event::Key(key) if match key.code {
        KeyCode::Char('c') => key.modifiers.contains(KeyModifiers::CONTROL),
        code => matches!(code, KeyCode::Char('q') | KeyCode::Esc),
    })
}

fn alarm() -> Style {
    match wants_colour() {
        true => Style::new().red(),
        false => Style::new(),
    }
}

fn draw(frame: &mut Frame, rates: &Rates, warning: Option<&str>) {
    let heights = [
        Constraint::Fill(1),
        Constraint::Fill(1),
        Constraint::Fill(1),
        Constraint::Length(1),
    ];
    let [ports, backends, clients, footer] = Layout::vertical(heights).areas(frame.area());
    draw_section(frame, ports, "Ports", tables::ports(rates));
    draw_section(frame, backends, "Backends", tables::backends(rates));
    draw_section(frame, clients, "Clients", tables::clients(rates));
    let remark = match warning {
        Some(warning) => Line::styled(printable(warning), alarm()),
        None => Line::raw("q quits"),
    };
    frame.render_widget(remark, footer);
}

fn draw_section<const N: usize>(frame: &mut Frame, area: Rect, title: &str, section: Section<N>) {
    let shown = &section.rows[..section.rows.len().min(area.height.into())];
    let widths = (0..N).map(|column| {
        let cells = shown.iter().map(|(cells, _)| cells[column].len());
        match column == N - 1 {
            true => Constraint::Fill(1),
            false => {
                Constraint::Length(cells.fold(section.headings[column].len(), usize::max) as u16)
            }
        }
    });
    let rows = shown.iter().map(|(cells, is_failing)| {
        let row = Row::new(cells.iter().map(|cell| printable(cell)));
        row.style(if *is_failing { alarm() } else { Style::new() })
    });
    let title = format!("{title} ({}) ", section.rows.len());
    let table = Table::new(rows, widths)
        .header(Row::new(section.headings).bold())
        .column_spacing(2)
        .block(Block::new().borders(Borders::TOP).title(title));
    frame.render_widget(table, area);
}
