//! The kernel threads that receive for a device, and the CPU that they are measured on.

use std::{fs, time::Duration};

use anyhow::{Context, Result, ensure};
use nix::{
    errno::Errno,
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};
use nodeport_lab::{CommandExt, link::Device};

pub const THIS_THREAD: Pid = Pid::from_raw(0);

/// With threaded NAPI, all the work on a device's packets is done by threads that do nothing else.
pub struct Receivers(Vec<Pid>);

impl Receivers {
    /// The threads are found by name, so no other device on the machine may have this one's.
    pub fn start(device: Device) -> Result<Self> {
        let switch = format!("/sys/class/net/{}/threaded", device.name);
        device.namespace.command("tee")?.arg(switch).feed("1")?;

        let prefix = format!("napi/{}-", device.name);
        let threads: Vec<_> = fs::read_dir("/proc")?
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .map(Pid::from_raw)
            .filter(|&thread| read(thread, "comm").is_ok_and(|name| name.starts_with(&prefix)))
            .collect();
        ensure!(
            !threads.is_empty(),
            "no kernel thread {prefix}* is visible; the benchmark cannot run in a PID namespace"
        );
        threads.iter().copied().try_for_each(join_measured_cpu)?;
        Ok(Self(threads))
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        let of_thread = |&thread| {
            let statistics = read(thread, "schedstat")?;
            let running = statistics.split(' ').next().unwrap_or_default();
            Ok(Duration::from_nanos(running.parse()?))
        };
        self.0.iter().map(of_thread).sum()
    }

    pub fn are_idle(&self) -> bool {
        let runs = |&thread| read(thread, "stat").is_ok_and(|stat| stat.contains(") R "));
        !self.0.iter().any(runs)
    }
}

/// The sender, the node and the sink share one CPU as batch threads, which do not preempt each
/// other on waking. So the node finds a whole burst queued, as it would on a busy NIC.
pub fn join_measured_cpu(thread: Pid) -> Result<()> {
    let allowed = sched_getaffinity(THIS_THREAD)?;
    let last = (0..CpuSet::count()).rfind(|&cpu| allowed.is_set(cpu) == Ok(true));
    let mut only = CpuSet::new();
    only.set(last.context("this process may run on no CPU")?)?;
    sched_setaffinity(thread, &only).context("cannot pin a thread to a CPU")?;

    let priority = libc::sched_param { sched_priority: 0 };
    // SAFETY: the call only reads `priority`, which outlives it.
    let outcome =
        unsafe { libc::sched_setscheduler(thread.as_raw(), libc::SCHED_BATCH, &priority) };
    Errno::result(outcome).context("cannot make a batch thread")?;
    Ok(())
}

fn read(thread: Pid, file: &str) -> Result<String> {
    let path = format!("/proc/{thread}/{file}");
    fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))
}
