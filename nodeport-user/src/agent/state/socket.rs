//! The unix sockets on which an agent tells its state.

use std::{
    fs::{self, Permissions},
    io::{self, Read},
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::{
    io::AsyncWriteExt,
    net::{UnixListener, UnixStream},
};

use super::AgentState;
use crate::agent::http::ACCEPT_PAUSE;

const QUERY_TIMEOUT: Duration = Duration::from_millis(500);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

pub fn socket_path(run_dir: &Path) -> PathBuf {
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
pub fn listen(path: &Path) -> Result<UnixListener> {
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
pub async fn next_asker(listener: Option<&UnixListener>) -> UnixStream {
    let Some(listener) = listener else {
        return std::future::pending().await;
    };
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

/// Returns at once, so that no asker can hold up the caller.
pub fn answer(mut asker: UnixStream, state: AgentState) {
    tokio::spawn(async move {
        if let Ok(json) = serde_json::to_vec(&state) {
            let _ = tokio::time::timeout(ANSWER_TIMEOUT, asker.write_all(&json)).await;
        }
    });
}
