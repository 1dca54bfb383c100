//! Chooses the wire tests that a guest runs.

use std::{path::PathBuf, process::Command};

use anyhow::{Result, ensure};

use crate::{process::Run, setup::kernel::Kernel};

/// Parts of a test's name, the first kernel that can run it, and what it needs.
const NEEDS: &[(&[&str], (u32, u32), &str)] = &[
    (&["_tcx_"], (6, 6), "TCX"),
    (
        &["filter_that_came_later"],
        (6, 6),
        "staying ahead of a later filter",
    ),
    (
        &["jumbo_frames_go_by_xdp"],
        (5, 18),
        "XDP on frames of several buffers",
    ),
    (&["nftables"], (5, 13), "kube-proxy's nftables mode"),
    (
        &["tunnels::", "::tc"],
        (5, 13),
        "adding VXLAN headers at TC",
    ),
];

#[derive(clap::Args)]
#[group(id = "wire_options")]
pub struct Options {
    /// In the guests, run the wire tests and the frontends' in place of their own; the filter may be a list with commas
    #[arg(long, requires = "kernel")]
    pub wire: bool,
    /// With --wire, run one variant of each case; another N picks other variants
    #[arg(long, value_name = "N", requires = "wire")]
    pub sample: Option<usize>,
}

/// Says which tests the kernel cannot run, and returns the others.
pub fn choose(
    executables: &[PathBuf],
    kernel: &Kernel,
    filter: Option<&str>,
    sample: Option<usize>,
) -> Result<Vec<String>> {
    let list = |executable| {
        Command::new(executable)
            .args(["--list", "--format=terse", "--"])
            .args(filter.into_iter().flat_map(|list| list.split(',')))
            .read()
    };
    let listings: Vec<_> = executables.iter().map(list).collect::<Result<_>>()?;
    let listed = listings
        .iter()
        .flat_map(|listing| listing.lines())
        .filter_map(|line| line.strip_suffix(": test"));
    let mut possible = Vec::new();
    for name in listed {
        let mut lacks = NEEDS.iter().filter(|(_, first, _)| kernel.version < *first);
        match lacks.find(|(parts, ..)| parts.iter().all(|part| name.contains(part))) {
            Some((_, (major, minor), need)) => println!(
                "[{}] NOT RUN {name}: {need} needs Linux {major}.{minor}",
                kernel.release
            ),
            None => possible.push(name),
        }
    }
    ensure!(!possible.is_empty(), "no wire test is left to run");
    let chosen = match sample {
        Some(offset) => one_of_each(&possible, offset),
        None => possible,
    };
    Ok(chosen.into_iter().map(str::to_owned).collect())
}

/// Takes the variants in turn. Variants are the tests of one module.
fn one_of_each<'a>(names: &[&'a str], offset: usize) -> Vec<&'a str> {
    let module = |name: &'a str| name.rsplit_once("::").map_or(name, |(module, _)| module);
    let cases = names.chunk_by(|one, other| module(one) == module(other));
    (cases.zip(offset..))
        .map(|(variants, turn)| variants[turn % variants.len()])
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_sample_has_every_case_and_varies_the_variant() {
        let names = ["a::x::tc", "a::x::xdp", "a::y::tc", "a::y::xdp", "b::z::tc"];
        let sample = |offset| super::one_of_each(&names, offset);
        assert_eq!(sample(0), ["a::x::tc", "a::y::xdp", "b::z::tc"]);
        assert_eq!(sample(1), ["a::x::xdp", "a::y::tc", "b::z::tc"]);
    }
}
