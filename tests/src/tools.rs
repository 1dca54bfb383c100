//! Finds the programs that the lab runs.

use std::{
    env, fs,
    path::{self, PathBuf},
};

use anyhow::{Context, Result, ensure};

pub const KUBERNETES_VERSION: &str = "1.34.3";
/// The oldest that `reclaim` is tested on.
pub const OLD_KUBERNETES_VERSION: &str = "1.24.3";
/// Its interfaces and its pins must work with every later version.
pub const RELEASED_COMMIT: &str = "2eba9336f7d232948e6c9b8c96bce9297a657c8b";

/// Administrators' tools live here, which an ordinary user's PATH may leave out.
const SYSTEM_DIRS: [&str; 3] = ["/usr/local/sbin", "/usr/sbin", "/sbin"];

/// The prefix whose `bin` holds the Kubernetes programs that set-up installs.
pub fn kubernetes_prefix() -> Result<PathBuf> {
    Ok(nodeport_build::cache_dir()?.join(format!("kubernetes-{KUBERNETES_VERSION}")))
}

pub fn old_api_server() -> Result<PathBuf> {
    Ok(unpacked_programs()?.join(format!("kube-apiserver-{OLD_KUBERNETES_VERSION}")))
}

/// The sources of [`RELEASED_COMMIT`], with its binary beside them.
pub fn release_dir() -> Result<PathBuf> {
    Ok(nodeport_build::cache_dir()?.join(format!("release-{RELEASED_COMMIT:.7}")))
}

pub fn released_nodeport() -> Result<PathBuf> {
    let binary = release_dir()?.join("nodeport");
    ensure!(
        binary.is_file(),
        "the release has not been built: run `cargo xtask setup`"
    );
    Ok(binary)
}

/// The programs that set-up takes out of packages without installing those.
pub fn unpacked_programs() -> Result<PathBuf> {
    Ok(nodeport_build::cache_dir()?.join("bin"))
}

/// Apart from the other programs, since one is called `bridge` too.
pub fn cni_plugins() -> Result<PathBuf> {
    Ok(nodeport_build::cache_dir()?.join("cni"))
}

/// Set-up's cache, whose versions are known, then PATH and the system folders.
pub fn search_path() -> Vec<PathBuf> {
    let kubernetes = kubernetes_prefix().map(|prefix| prefix.join("bin"));
    kubernetes
        .into_iter()
        .chain(unpacked_programs())
        .chain(env::split_paths(&env::var_os("PATH").unwrap_or_default()))
        .chain(SYSTEM_DIRS.map(PathBuf::from))
        .collect()
}

pub fn find(program: &str) -> Option<PathBuf> {
    search_path()
        .into_iter()
        .map(|dir| dir.join(program))
        .find(|path| path.is_file())
}

pub fn require(program: &str) -> Result<PathBuf> {
    find(program).with_context(|| format!("{program} is missing: run `cargo xtask setup`"))
}

/// The binary under test: `NODEPORT_BIN`, else the one built with the running executable.
pub fn nodeport() -> Result<PathBuf> {
    let binary = match env::var_os("NODEPORT_BIN") {
        Some(binary) => path::absolute(binary)?,
        None => {
            let mut dir = env::current_exe()?;
            dir.pop();
            if dir.ends_with("deps") {
                dir.pop();
            }
            dir.join("nodeport")
        }
    };
    ensure!(
        binary.is_file(),
        "{} is missing: run `cargo build -p nodeport`, or set NODEPORT_BIN",
        binary.display()
    );
    Ok(binary)
}

/// The binary for images: `NODEPORT_STATIC_BIN`, which `cargo xtask test` sets.
pub fn static_nodeport() -> Result<PathBuf> {
    let binary = env::var_os("NODEPORT_STATIC_BIN")
        .context("NODEPORT_STATIC_BIN is not set: run `cargo xtask test --kubelet`")?;
    Ok(path::absolute(binary)?)
}

/// This machine's, as its first two numbers.
pub fn kernel_version() -> Result<(u32, u32)> {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let mut numbers = release.split('.').map(str::parse);
    let mut next = || numbers.next().context("a short kernel release");
    Ok((next()??, next()??))
}
