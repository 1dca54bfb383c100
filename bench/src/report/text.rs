//! The results for a terminal.

use super::{Report, Row, Section, number::rounded};
use crate::lab::contender::Contender;

pub fn section(section: &Section) -> String {
    let rows = section.rows.iter().map(row);
    let targets = section.targets.iter().map(|verdict| {
        let (result, subject) = (verdict.result().to_uppercase(), &verdict.subject);
        format!(
            "{result:<7}{subject}: {} (target: {})\n",
            verdict.measured, verdict.target
        )
    });
    let parts = rows
        .chain([targets.collect()])
        .filter(|part| !part.is_empty());
    parts.collect::<Vec<_>>().join("\n")
}

fn row(row: &Row) -> String {
    let line = |[name, median, spread, lost, ratio]: [&str; 5]| {
        format!("  {name:<20}{median:>10}{spread:>17}{lost:>7}{ratio:>15}\n")
    };
    let mut text = format!(
        "{}: {} ({})\n",
        row.measure,
        row.description,
        row.unit.symbol()
    );
    text += &line(["CONTENDER", "MEDIAN", "SPREAD", "LOST", "VS KUBE-PROXY"]);
    for contender in Contender::ALL {
        if let Some(figure) = row.figure(contender) {
            let ratio = row.advantage(contender).map(|ratio| rounded(ratio) + "×");
            text += &line([
                contender.name(),
                &rounded(figure.median),
                figure.spread().as_deref().unwrap_or("-"),
                &figure.lost.to_string(),
                ratio.as_deref().unwrap_or("-"),
            ]);
        }
    }
    text
}

pub fn closing(report: &Report) -> String {
    let targets = || report.sections.iter().flat_map(|section| &section.targets);
    format!(
        "{} of {} targets met. {}\n\
         MEDIAN is that of interleaved rounds on veth, and SPREAD their middle half. VS KUBE-PROXY is\n\
         how many times better than its better mode. The bare redirect and plain routing do no NAT.",
        targets().filter(|verdict| verdict.met).count(),
        targets().count(),
        report.machine,
    )
}
