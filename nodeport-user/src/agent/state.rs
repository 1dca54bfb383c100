//! What an agent says about itself, and the unix sockets on which it says it.

use std::{
    fs::{self, Permissions},
    io::{self, Read},
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::{
    io::AsyncWriteExt,
    net::{UnixListener, UnixStream},
};

use crate::collisions::Collision;

const QUERY_TIMEOUT: Duration = Duration::from_millis(500);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// Every field has a default, so that a command can ask an agent of another version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct AgentState {
    /// In the agent's own PID namespace.
    pub pid: u32,
    pub version: String,
    pub node_name: String,
    /// It holds the lock. Otherwise it stands by.
    pub active: bool,
    /// The API server's URL, or the folder of manifests.
    pub source: String,
    pub reads_manifests: bool,
    /// Everything has been listed since the start.
    pub synced: bool,
    /// Why it is not ready, unless it is.
    pub not_ready: Option<String>,
    /// The last full list.
    pub last_sync_unix_time: Option<u64>,
    pub last_event_unix_time: Option<u64>,
    /// The latest, for as long as the trouble lasts.
    pub source_problem: Option<String>,
    pub service_selector: Option<String>,
    /// As `--reserved-ports` writes them, the agent's own included.
    pub reserved_ports: String,
    pub write_failures: Vec<PortProblem>,
    /// Services that ask for a reserved port.
    pub reserved_claims: Vec<PortProblem>,
    /// Services that lose their port to another.
    pub lost_claims: Vec<PortProblem>,
    pub missing_hooks: Vec<MissingHook>,
    /// Why every flow crosses the host's stack, if it does.
    pub stack_only: Option<String>,
    pub collisions: Vec<Collision>,
    /// Node ports on which a hostNetwork pod of the Service itself listens here, ready or not.
    pub backend_ports: Vec<u16>,
    pub listen: String,
    pub listen_problem: Option<String>,
    /// `None` is never.
    pub stale_after_seconds: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PortProblem {
    pub node_port: u16,
    pub protocol: String,
    pub family: String,
    /// `None` for a port that was to be removed.
    pub service: Option<String>,
    pub uid: String,
    pub cause: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MissingHook {
    pub device: String,
    pub hook: String,
    pub cause: String,
    /// XDP under `--mode auto`, which TC stands in for.
    pub optional: bool,
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs()
}

pub(super) fn socket_path(run_dir: &Path) -> PathBuf {
    run_dir.join("agent.sock")
}

/// The state of the agent that holds the lock, or `None` if none runs. Blocks for half a second at most.
pub fn query(run_dir: &Path) -> Result<Option<AgentState>> {
    query_socket(&socket_path(run_dir), QUERY_TIMEOUT)
}

pub fn query_socket(path: &Path, timeout: Duration) -> Result<Option<AgentState>> {
    let ask = || {
        let mut socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        // This one bounds the wait for room in a stuck agent's queue.
        socket.set_write_timeout(Some(timeout))?;
        socket.set_read_timeout(Some(timeout))?;
        socket.connect(&SockAddr::unix(path)?)?;
        let mut json = Vec::new();
        socket.read_to_end(&mut json).map(|_| json)
    };
    let path = path.display();
    match ask() {
        // It left while we waited.
        Ok(json) if json.is_empty() => Ok(None),
        Ok(json) => serde_json::from_slice(&json)
            .with_context(|| format!("cannot read the agent's answer on {path}")),
        Err(error) => match error.kind() {
            io::ErrorKind::NotFound
            | io::ErrorKind::ConnectionRefused
            | io::ErrorKind::ConnectionReset => Ok(None),
            io::ErrorKind::WouldBlock => {
                bail!("the agent did not answer on {path} within {timeout:?}")
            }
            io::ErrorKind::PermissionDenied => {
                bail!("no permission to ask the agent on {path}; run as root")
            }
            _ => Err(error).with_context(|| format!("cannot ask the agent on {path}")),
        },
    }
}

/// Replaces the socket of an earlier agent, with one for this user alone.
pub(super) fn listen(path: &Path) -> Result<UnixListener> {
    let bind = || {
        if let Ok(old) = fs::symlink_metadata(path) {
            ensure!(
                old.file_type().is_socket(),
                "a file that is not a socket has that name"
            );
            fs::remove_file(path)?;
        }
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.bind(&SockAddr::unix(path)?)?;
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        socket.listen(128)?;
        socket.set_nonblocking(true)?;
        Ok(UnixListener::from_std(socket.into())?)
    };
    bind().with_context(|| format!("cannot listen on {}", path.display()))
}

/// Waits for a question, and forever if there is no listener.
pub(super) async fn next_asker(listener: Option<&UnixListener>) -> UnixStream {
    let Some(listener) = listener else {
        return std::future::pending().await;
    };
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(_) => tokio::time::sleep(super::http::ACCEPT_PAUSE).await,
        }
    }
}

/// Returns at once, so that no asker can hold up the caller.
pub(super) fn answer(mut asker: UnixStream, state: AgentState) {
    tokio::spawn(async move {
        if let Ok(json) = serde_json::to_vec(&state) {
            let _ = tokio::time::timeout(ANSWER_TIMEOUT, asker.write_all(&json)).await;
        }
    });
}
