//! The unix sockets on which an agent tells its state.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::{
    io::AsyncWriteExt,
    net::{UnixListener, UnixStream},
};

use super::http::ACCEPT_PAUSE;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// Replaces the socket of an earlier agent, with one for this user alone.
pub(crate) fn listen(path: &Path) -> Result<UnixListener> {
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
pub(crate) async fn next_asker(listener: Option<&UnixListener>) -> UnixStream {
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
pub(crate) fn answer(mut asker: UnixStream, state: impl Serialize + Send + 'static) {
    tokio::spawn(async move {
        let json = serde_json::to_vec(&state);
        drop(state);
        if let Ok(json) = json {
            let _ = tokio::time::timeout(ANSWER_TIMEOUT, asker.write_all(&json)).await;
        }
    });
}
