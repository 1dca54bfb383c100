//! A small HTTP server that no client can stall, and that two agents can run on one port.

use std::{convert::Infallible, io, net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{Request, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use nix::sys::socket::{setsockopt, sockopt::AttachReusePortCbpf};
use socket2::{Domain, Socket, Type};
use tokio::{net::TcpListener, task::JoinHandle};

pub type Response = hyper::Response<Full<Bytes>>;

/// For a whole exchange. Connections are not kept alive.
const DEADLINE: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// Past this the oldest is closed, so idle connections cannot keep a probe out.
const MAX_CONNECTIONS: usize = 64;

/// Stops accepting when dropped; requests in progress finish.
pub struct Server(JoinHandle<()>);

impl Drop for Server {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Server {
    /// `respond` gets the request's path.
    pub fn start<F>(
        listener: TcpListener,
        respond: impl Fn(String) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Response> + Send + 'static,
    {
        let respond = Arc::new(respond);
        Self(tokio::spawn(async move {
            let mut connections: Vec<JoinHandle<()>> = Vec::new();
            loop {
                let Ok((stream, _)) = listener.accept().await else {
                    // Out of descriptors, most likely, which passes.
                    tokio::time::sleep(Duration::from_millis(50)).await;
                    continue;
                };
                connections.retain(|connection| !connection.is_finished());
                if connections.len() >= MAX_CONNECTIONS {
                    connections.remove(0).abort();
                }
                let respond = respond.clone();
                let service = service_fn(move |request: Request<_>| {
                    let response = respond(request.uri().path().to_owned());
                    async move { Ok::<_, Infallible>(response.await) }
                });
                let mut http = http1::Builder::new();
                let exchange = http
                    .keep_alive(false)
                    .max_buf_size(MAX_REQUEST_BYTES)
                    .serve_connection(TokioIo::new(stream), service);
                connections.push(tokio::spawn(async {
                    drop(tokio::time::timeout(DEADLINE, exchange).await)
                }));
                // A burst of clients gets its turn before any of them counts as the oldest.
                tokio::task::yield_now().await;
            }
        }))
    }
}

/// Listens beside another agent, if there is one. The unspecified IPv6 address takes IPv4 too.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match Socket::new(Domain::for_address(address), Type::STREAM, None) {
        Err(_) if address.is_ipv6() && address.ip().is_unspecified() => {
            return listen(([0; 4], address.port()).into());
        }
        other => other?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    prefer_second_listener(&socket)?;
    TcpListener::from_std(socket.into())
}

/// While two agents listen, the newer gets every connection, so that none is waiting in the older
/// one's queue when it leaves. With one listener the index is out of range, and so ignored.
fn prefer_second_listener(socket: &Socket) -> io::Result<()> {
    let mut return_one = libc::sock_filter {
        code: (libc::BPF_RET | libc::BPF_K) as u16,
        jt: 0,
        jf: 0,
        k: 1,
    };
    let program = libc::sock_fprog {
        len: 1,
        filter: &raw mut return_one,
    };
    Ok(setsockopt(socket, AttachReusePortCbpf, &program)?)
}
