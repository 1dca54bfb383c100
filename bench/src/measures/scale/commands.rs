//! How long the commands take in the usual cluster.

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::{
    lab::cluster::{node_port_range, numbered_service},
    measures::{Bench, Findings},
    progress,
    report::{Row, Unit, target::Verdict},
};

const ROUNDS: usize = 7;

pub fn run(bench: &mut Bench) -> Result<Findings> {
    bench.keep_one_agent();
    let (size, own) = (bench.options.services, bench.agent());
    let rounds = bench.options.rounds(ROUNDS);
    let sites = bench.running_sites(&[size])?;
    let (site, rig) = (&sites[0], &sites[0].rigs[0]);
    rig.forwarder.daemon()?.resume()?;

    let service = numbered_service(site.frontends[0]);
    let sandbox = rig.node.namespace.sandbox();
    let manifest = sandbox.write("checked.json", service.object().to_string())?;
    let (port, manifest) = (service.node_port.to_string(), manifest.to_string_lossy());
    let range = format!("--node-port-range={}", node_port_range());
    let commands: [&[&str]; 8] = [
        &["list"],
        &["flows"],
        &["status"],
        &["preflight", &range],
        &["wait", &port, "--for=programmed"],
        &["explain", &port, &range],
        &["check", "-f", &manifest, &range],
        &["audit", &range],
    ];
    let row = |words: &[&str]| {
        let description = format!("`{}`, {}", words[0], site.describe());
        Row::new(words[0], &description, Unit::Milliseconds)
    };
    let mut rows = commands.map(row);
    for round in 0..rounds {
        progress::count("round", round, rounds);
        for (words, row) in commands.iter().zip(&mut rows) {
            let mut command = rig.forwarder.agent()?.command(words)?;
            let start = Instant::now();
            let output = command.output()?;
            row.record(own, start.elapsed().as_secs_f64() * 1e3);
            ensure!(
                matches!(output.status.code(), Some(0 | 1)),
                "{}: {}",
                words[0],
                String::from_utf8_lossy(&output.stderr)
            );
        }
    }
    let targets = vec![Verdict::under("Every command", &rows, own, 1000.0)];
    Ok((rows.into(), targets))
}
