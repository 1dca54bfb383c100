//! Finds the BPF toolchain and compiles `nodeport-ebpf` with it, on stable Rust.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

pub const BPF_LINKER_VERSION: &str = "0.13.0";
const TARGET: &str = "bpfel-unknown-none";
const PROFILE: &str = "bpf";

pub fn workspace_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("this crate is a folder of the workspace")
}

/// Where set-up keeps tools, outside `target/` so that `cargo clean` spares them.
pub fn cache_dir() -> Result<PathBuf> {
    if let Some(dir) = env::var_os("NODEPORT_CACHE") {
        return Ok(dir.into());
    }
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("no home folder to keep tools in; set NODEPORT_CACHE")?;
    Ok(base.join("nodeport"))
}

pub fn find_on_path(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|dir| dir.join(program))
        .find(|path| path.is_file())
}

/// The `cargo install --root` of the linker that set-up installs.
pub fn linker_prefix() -> Result<PathBuf> {
    Ok(cache_dir()?.join(format!("bpf-linker-{BPF_LINKER_VERSION}")))
}

pub fn find_linker() -> Result<Option<PathBuf>> {
    let cached = linker_prefix()?.join("bin/bpf-linker");
    Ok(cached
        .is_file()
        .then_some(cached)
        .or_else(|| find_on_path("bpf-linker")))
}

pub fn rustc_version() -> Result<String> {
    let banner = ask_rustc(&["--version"])?;
    let version = banner.split(' ').nth(1);
    Ok(version.context("rustc printed no version")?.to_owned())
}

/// The prefix that holds `core`'s sources where rustup cannot add them.
pub fn core_sources_prefix() -> Result<PathBuf> {
    Ok(cache_dir()?.join(format!("rust-src-{}", rustc_version()?)))
}

pub fn find_core_sources() -> Result<Option<PathBuf>> {
    Ok([sysroot()?, core_sources_prefix()?]
        .into_iter()
        .map(|prefix| prefix.join("lib/rustlib/src/rust/library"))
        .find(|library| library.join("core").is_dir()))
}

/// `cargo SUBCOMMAND` for `nodeport-ebpf` on the BPF target.
pub fn bpf_cargo(subcommand: &str, target_dir: &Path) -> Result<Command> {
    let linker = find_linker()?.context(
        "bpf-linker is missing: run `cargo binstall bpf-linker`, or `cargo xtask setup` in a checkout",
    )?;
    let arch = env::var("CARGO_CFG_TARGET_ARCH").unwrap_or_else(|_| env::consts::ARCH.to_owned());
    let flags = [
        format!("--cfg=bpf_target_arch=\"{arch}\""),
        format!("-Clinker={}", linker.display()),
        "-Clink-arg=--btf".to_owned(),
        // Otherwise small copies and fills become calls to byte-by-byte loops.
        "-Clink-arg=--disable-expand-memcpy-in-order".to_owned(),
        "-Ctarget-cpu=v3".to_owned(),
    ];

    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo
        .current_dir(workspace_root())
        .args([subcommand, "--package", "nodeport-ebpf", "-Zbuild-std=core"])
        .args(["--target", TARGET, "--profile", PROFILE, "--target-dir"])
        .arg(target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        // Under `cargo clippy` the outer wrapper would lint where it should build.
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    use_core_sources(&mut cargo)?;
    Ok(cargo)
}

/// Lets `-Zbuild-std` work, for a target that has no prebuilt standard library.
pub fn use_core_sources(cargo: &mut Command) -> Result<()> {
    let sources = find_core_sources()?.context(
        "Rust's sources are missing: run `rustup component add rust-src`, or `cargo xtask setup` in a checkout",
    )?;
    cargo.env("RUSTC_BOOTSTRAP", "1");
    // Cargo has no public way to name sources outside the toolchain, where they are only if rustup
    // could not add them.
    if !sources.starts_with(sysroot()?) {
        cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", sources);
    }
    Ok(())
}

/// Builds one binary of `nodeport-ebpf` and returns the path of its object.
pub fn compile(binary: &str, target_dir: &Path) -> Result<PathBuf> {
    let status = bpf_cargo("build", target_dir)?
        .args(["--bin", binary])
        .status()
        .context("cannot start cargo")?;
    ensure!(status.success(), "the BPF object `{binary}` did not build");
    Ok(target_dir.join(TARGET).join(PROFILE).join(binary))
}

fn sysroot() -> Result<PathBuf> {
    ask_rustc(&["--print", "sysroot"]).map(PathBuf::from)
}

fn ask_rustc(arguments: &[&str]) -> Result<String> {
    let output = Command::new(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()))
        .args(arguments)
        .output()
        .context("cannot start rustc")?;
    ensure!(output.status.success(), "rustc {arguments:?} failed");
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}
