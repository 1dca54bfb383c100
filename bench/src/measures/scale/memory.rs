//! The memory that a contender has needed, from its start until all node ports have forwarded.

use std::{thread, time::Duration};

use anyhow::Result;

use crate::{
    measures::{Bench, Findings},
    report::{Row, Unit, target::Verdict},
};

/// For what a process does once it is ready, such as the agent's first look round the host.
const AFTERMATH: Duration = Duration::from_secs(3);

pub fn run(bench: &mut Bench) -> Result<Findings> {
    bench.keep_one_agent();
    let (sizes, own) = (bench.sizes().split_off(1), bench.agent());
    let sites = bench.running_sites(&sizes)?;
    let rigs = || sites.iter().flat_map(|site| &site.rigs);
    rigs().try_for_each(|rig| rig.forwarder.daemon()?.resume())?;
    thread::sleep(AFTERMATH);
    rigs().try_for_each(|rig| rig.forwarder.daemon()?.pause())?;

    let mut rows = Vec::new();
    for site in &sites {
        let row = |name, of| Row::new(name, &format!("{of}, {}", site.describe()), Unit::Mebibytes);
        let (mut peak, mut maps) = (
            row("peak-memory", "Peak resident"),
            row("map-memory", "BPF maps"),
        );
        for rig in &site.rigs {
            let daemon = rig.forwarder.daemon()?;
            peak.record(rig.contender(), daemon.peak_mebibytes()?);
            if rig.contender().is_nodeport() {
                maps.record(rig.contender(), daemon.map_mebibytes()?);
            }
        }
        rows.extend([peak, maps]);
    }
    let targets = vec![
        Verdict::ahead(&rows[0].description, &rows[..1], own, 4.0),
        Verdict::under(&rows[1].description, &rows[1..2], own, 128.0),
    ];
    Ok((rows, targets))
}
