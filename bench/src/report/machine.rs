//! What the figures were measured on.

use std::{fs, thread};

use anyhow::Result;
use nodeport_lab::tools::KUBERNETES_VERSION;

use crate::lab::daemon::number_in;

pub fn describe() -> Result<String> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = (cpus.lines())
        .find_map(|line| line.strip_prefix("model name")?.split_once(':'))
        .map_or(std::env::consts::ARCH, |(_, model)| model.trim());
    let kind = if cpus.contains(" hypervisor") {
        "virtual CPUs"
    } else {
        "CPUs"
    };
    let kibibytes = number_in(&fs::read_to_string("/proc/meminfo")?, "MemTotal");
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    Ok(format!(
        "Measured on {} {kind} ({model}) with {} GiB, Linux {} and Kubernetes {KUBERNETES_VERSION}.",
        thread::available_parallelism()?,
        kibibytes.unwrap_or_default() >> 20,
        release.trim().split('-').next().unwrap_or_default(),
    ))
}
