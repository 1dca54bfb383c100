//! Asks an agent for its state, on a unix socket.

use std::{
    io::{self, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};

use super::AgentState;

const QUERY_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) fn socket_path(run_dir: &Path) -> PathBuf {
    run_dir.join("agent.sock")
}

/// The state of the agent that holds the lock, or `None` if none runs. Blocks for half a second at most.
pub fn query(run_dir: &Path) -> Result<Option<AgentState>> {
    query_socket(&socket_path(run_dir), QUERY_TIMEOUT)
}

pub fn query_socket(path: &Path, timeout: Duration) -> Result<Option<AgentState>> {
    ask(path, timeout)
}

/// What an agent says on one of its sockets.
pub(crate) fn ask<T: DeserializeOwned>(path: &Path, timeout: Duration) -> Result<Option<T>> {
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
