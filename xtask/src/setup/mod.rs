//! Looks for each tool, and installs the missing ones.

mod apt;
mod conda;
pub mod cross;
mod download;
mod foreign;
pub mod kernel;
mod kubernetes;
pub mod qemu;
pub mod release;
mod rust;
pub mod shipping;

use std::{fs, panic, path::Path, thread};

use anyhow::{Context, Result};
use nodeport_build::cache_dir;
use nodeport_lab::tools;

use self::kernel::{Kernel, Series};
pub use self::rust::{bpf_toolchain, linters};
use crate::process::step;

/// A program, and the Debian package that has it, with any that it needs beside.
type Tool = (&'static str, &'static str);

const NETWORK_TOOLS: &[Tool] = &[
    ("bpftool", "bpftool"),
    ("ethtool", "ethtool"),
    ("ip", "iproute2"),
    ("nft", "nftables"),
    ("tc", "iproute2"),
];
const LAB_TOOLS: &[Tool] = &[
    ("conntrack", "conntrack"),
    ("curl", "curl"),
    ("iptables", "iptables"),
    ("openssl", "openssl"),
    ("tmux", "tmux"),
];
const GUEST_TOOLS: &[Tool] = &[
    ("cpio", "cpio"),
    ("depmod", "kmod"),
    ("wg", "wireguard-tools"),
    ("xz", "xz-utils"),
];
const UNIT_CHECKERS: &[Tool] = &[("man", "man-db"), ("systemd-analyze", "systemd")];
/// These are unpacked into the cache: installing them would start a database on the user's
/// machine, and replace the busybox that it boots with.
const ETCD: &[Tool] = &[("etcd", "etcd-server"), ("etcdctl", "etcd-client")];
const BUSYBOX: &[Tool] = &[("busybox", "busybox-static")];

pub fn everything() -> Result<()> {
    bpf_toolchain()?;
    linters()?;
    shipping::linters()?;
    tests()?;
    release::provide()?;
    shipping::kubelets()?;
    guests(Series::USUAL)?;
    step("Everything is installed");
    Ok(())
}

/// What a cluster in namespaces needs.
pub fn lab() -> Result<()> {
    install(&[NETWORK_TOOLS, LAB_TOOLS].concat())?;
    unpack(ETCD)?;
    let plugins = tools::cni_plugins()?;
    if !plugins.is_dir() {
        keep(
            &apt::unpack("containernetworking-plugins")?
                .path()
                .join("usr/lib/cni"),
            &plugins,
        )?;
    }
    kubernetes::provide()
}

/// What the tests on this kernel need.
pub fn tests() -> Result<()> {
    lab()?;
    kubernetes::provide_old_api_server()?;
    install(UNIT_CHECKERS)?;
    shipping::prometheus()?;
    shipping::helm()
}

/// Installs while `build` runs, since the one waits for downloads and the other for the CPUs.
pub fn during<T>(
    install: impl FnOnce() -> Result<()> + Send,
    build: impl FnOnce() -> Result<T>,
) -> Result<T> {
    thread::scope(|scope| {
        let installing = scope.spawn(install);
        let built = build();
        let installed = installing.join();
        installed.unwrap_or_else(|cause| panic::resume_unwind(cause))?;
        built
    })
}

/// The lab, and a web server that is unpacked so that it does not start on the user's machine.
pub fn benchmark() -> Result<()> {
    lab()?;
    install(&[("wrk", "wrk libpcre2-8-0")])?;
    unpack(&[("nginx", "nginx")])
}

/// What booting these kernels needs.
pub fn guests(series: &[Series]) -> Result<Vec<Kernel>> {
    if !series.is_empty() {
        install(&[NETWORK_TOOLS, GUEST_TOOLS].concat())?;
        unpack(BUSYBOX)?;
    }
    for series in series {
        qemu::provide(series.arch())?;
    }
    series.iter().copied().map(Kernel::provide).collect()
}

fn missing(wanted: &[Tool]) -> impl Iterator<Item = Tool> {
    let absent = |(program, _): &Tool| tools::find(program).is_none();
    wanted.iter().copied().filter(absent)
}

fn install(wanted: &[Tool]) -> Result<()> {
    let mut packages: Vec<_> = missing(wanted)
        .flat_map(|(_, packages)| packages.split(' '))
        .collect();
    packages.sort_unstable();
    packages.dedup();
    if packages.is_empty() {
        return Ok(());
    }
    apt::install(&packages)
}

fn unpack(wanted: &[Tool]) -> Result<()> {
    let missing: Vec<_> = missing(wanted).collect();
    for tools in missing.chunk_by(|one, other| one.1 == other.1) {
        let programs: Vec<_> = tools.iter().map(|&(program, _)| program).collect();
        unpack_from(tools[0].1, &programs)?;
    }
    Ok(())
}

fn unpack_from(package: &str, programs: &[&str]) -> Result<()> {
    let files = apt::unpack(package)?;
    for program in programs {
        let source = ["usr/bin", "bin", "usr/sbin", "usr/lib/cni"]
            .map(|folder| files.path().join(folder).join(program))
            .into_iter()
            .find(|path| path.is_file())
            .with_context(|| format!("the package {package} has no {program}"))?;
        keep(
            &source.canonicalize()?,
            &tools::unpacked_programs()?.join(program),
        )?;
    }
    Ok(())
}

/// A folder to prepare things in, from which [`keep`] can move them in one step.
fn workbench() -> Result<tempfile::TempDir> {
    let cache = cache_dir()?;
    fs::create_dir_all(&cache)
        .and_then(|()| tempfile::tempdir_in(&cache))
        .with_context(|| format!("cannot write to {}; set NODEPORT_CACHE", cache.display()))
}

/// Moves a finished file or folder into place, so that an interrupted set-up leaves no half of one.
fn keep(finished: &Path, place: &Path) -> Result<()> {
    place
        .parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::rename(finished, place))
        .with_context(|| format!("cannot create {}", place.display()))
}
