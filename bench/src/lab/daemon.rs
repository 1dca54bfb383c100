//! A contender's process, as `/proc` shows it.

use std::{collections::HashMap, fs};

use anyhow::{Context, Result};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

/// Valid for as long as the node that started it keeps it.
#[derive(Clone, Copy)]
pub struct Daemon(Pid);

impl Daemon {
    pub fn new(id: u32) -> Result<Self> {
        Ok(Self(Pid::from_raw(id.try_into()?)))
    }

    /// Keeps it from taking CPU time in another contender's turn.
    pub fn pause(self) -> Result<()> {
        Ok(kill(self.0, Signal::SIGSTOP)?)
    }

    pub fn resume(self) -> Result<()> {
        Ok(kill(self.0, Signal::SIGCONT)?)
    }

    /// kube-proxy has a child while it writes rules.
    pub fn has_children(self) -> bool {
        let is_child = |process| {
            let status = read(process, "status").unwrap_or_default();
            number_in(&status, "PPid") == Some(self.0.as_raw() as u64)
        };
        processes().any(is_child)
    }

    /// The most that it has had resident, without its children.
    pub fn peak_mebibytes(self) -> Result<f64> {
        let kibibytes = number_in(&read(self.0, "status")?, "VmHWM");
        Ok(kibibytes.context("the kernel reports no VmHWM")? as f64 / 1024.0)
    }

    /// What the kernel accounts to the BPF maps that it has open.
    pub fn map_mebibytes(self) -> Result<f64> {
        let size = |facts: String| number_in(&facts, "map_id").zip(number_in(&facts, "memlock"));
        let maps: HashMap<_, _> = self.descriptors()?.filter_map(size).collect();
        Ok(maps.values().sum::<u64>() as f64 / f64::from(1 << 20))
    }

    /// Those of the BPF programs that it has open.
    pub fn program_ids(self) -> Result<Vec<u64>> {
        Ok(self
            .descriptors()?
            .filter_map(|facts| number_in(&facts, "prog_id"))
            .collect())
    }

    /// What the kernel says of each; one that is closed meanwhile is left out.
    fn descriptors(self) -> Result<impl Iterator<Item = String>> {
        let entries = fs::read_dir(format!("/proc/{}/fdinfo", self.0))?.flatten();
        Ok(entries.flat_map(|entry| fs::read_to_string(entry.path())))
    }
}

pub fn processes() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .map(Pid::from_raw)
}

pub fn read(process: Pid, file: &str) -> Result<String> {
    let path = format!("/proc/{process}/{file}");
    fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))
}

/// Finds a line of the form `name: number`.
pub fn number_in(text: &str, name: &str) -> Option<u64> {
    let value = (text.lines()).find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next()?.parse().ok()
}
