//! The server in every pod.

use std::{
    io::{self, BufRead, BufReader, PipeReader, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket},
    os::fd::AsFd,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
    thread,
};

use anyhow::{Context, Result, bail};
use socket2::SockRef;

use super::{
    Answer, bulk,
    worker::{Worker, readable},
};
use crate::{Addresses, Family, Namespace};

const BACKLOG: i32 = 4096;

/// Serves TCP and UDP in both families on one port. Dropping it closes its connections.
pub struct Server {
    arrivals: Arc<AtomicU64>,
    _worker: Worker,
}

impl Server {
    pub fn start(namespace: &Namespace, addresses: Addresses, port: u16) -> Result<Self> {
        let [v4, v6] = Family::ALL.map(|family| addresses.socket(family, port));
        let bind = || {
            Ok(Sockets {
                name: namespace.name().to_owned(),
                port,
                listeners: [TcpListener::bind(v4)?, TcpListener::bind(v6)?],
                datagrams: [UdpSocket::bind(v4)?, UdpSocket::bind(v6)?],
                arrivals: Arc::default(),
                connections: Vec::new(),
            })
        };
        let mut sockets = namespace
            .enter(bind)
            .with_context(|| format!("cannot serve port {port} in {}", namespace.name()))?;
        for listener in &sockets.listeners {
            listener.set_nonblocking(true)?;
            SockRef::from(listener).listen(BACKLOG)?;
        }
        for socket in &sockets.datagrams {
            socket.set_nonblocking(true)?;
        }
        Ok(Self {
            arrivals: Arc::clone(&sockets.arrivals),
            _worker: Worker::start(move |stop| sockets.serve(stop))?,
        })
    }

    /// How many connections and datagrams have reached it.
    pub fn arrivals(&self) -> u64 {
        self.arrivals.load(Ordering::SeqCst)
    }
}

struct Sockets {
    name: String,
    port: u16,
    listeners: [TcpListener; 2],
    datagrams: [UdpSocket; 2],
    arrivals: Arc<AtomicU64>,
    connections: Vec<Weak<TcpStream>>,
}

impl Sockets {
    fn serve(&mut self, stop: &PipeReader) -> io::Result<()> {
        let mut buffer = vec![0; usize::from(u16::MAX)];
        loop {
            let listeners = self.listeners.iter().map(AsFd::as_fd);
            let sources: Vec<_> = listeners
                .chain(self.datagrams.iter().map(AsFd::as_fd))
                .collect();
            let Some(ready) = readable(&sources, stop)? else {
                return Ok(());
            };
            for position in ready {
                // One client's failure is that client's to report.
                let _ = match position.checked_sub(self.listeners.len()) {
                    None => self.accept(position),
                    Some(position) => self.echo(&self.datagrams[position], &mut buffer),
                };
            }
        }
    }

    fn greet(&self, peer: SocketAddr) -> String {
        self.arrivals.fetch_add(1, Ordering::SeqCst);
        let (pod, port) = (self.name.clone(), self.port);
        format!("{}\n", Answer { pod, port, peer })
    }

    fn accept(&mut self, position: usize) -> io::Result<()> {
        let (stream, peer) = self.listeners[position].accept()?;
        stream.set_nodelay(true)?;
        let (stream, answer) = (Arc::new(stream), self.greet(peer));
        self.connections.retain(|open| open.strong_count() > 0);
        self.connections.push(Arc::downgrade(&stream));
        thread::Builder::new().spawn(move || converse(&stream, &answer))?;
        Ok(())
    }

    fn echo(&self, socket: &UdpSocket, buffer: &mut [u8]) -> io::Result<()> {
        let (length, peer) = socket.recv_from(buffer)?;
        let reply = [self.greet(peer).as_bytes(), &buffer[..length]].concat();
        socket.send_to(&reply, peer).map(drop)
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        for stream in self.connections.iter().filter_map(Weak::upgrade) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

fn converse(mut stream: &TcpStream, answer: &str) -> Result<()> {
    let mut reader = BufReader::new(stream);
    loop {
        let mut request = String::new();
        reader.read_line(&mut request)?;
        match request.trim_end().split_once(' ') {
            Some(("echo", length)) => {
                let mut reply = answer.as_bytes().to_vec();
                (&mut reader)
                    .take(length.parse()?)
                    .read_to_end(&mut reply)?;
                stream.write_all(&reply)?;
            }
            Some(("upload", length)) => {
                let verdict = match bulk::receive(&mut reader, length.parse()?) {
                    Ok(()) => answer.to_owned(),
                    Err(error) => format!("{error}\n"),
                };
                stream.write_all(verdict.as_bytes())?;
            }
            Some(("download", length)) => {
                stream.write_all(answer.as_bytes())?;
                bulk::send(stream, length.parse()?)?;
            }
            Some(("GET", _)) => {
                // Closing with headers unread would reset the connection.
                let headers = reader.lines().map_while(io::Result::ok);
                headers.take_while(|line| !line.is_empty()).for_each(drop);
                let length = answer.len();
                let reply = format!("HTTP/1.0 200 OK\r\nContent-Length: {length}\r\n\r\n{answer}");
                return Ok(stream.write_all(reply.as_bytes())?);
            }
            _ => bail!("the client has left, or asked for {request:?}"),
        }
    }
}
