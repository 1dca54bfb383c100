//! A relay before the API server, which stands for the network between it and an agent.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use anyhow::Result;
use nodeport_lab::kubernetes::ApiServer;
use socket2::SockRef;

/// What new connections meet.
#[derive(Clone, Copy, PartialEq)]
pub enum Condition {
    Open,
    Closed,
    /// Each piece of an answer comes this late.
    Slow(Duration),
    /// After this many bytes of answer the connection is silent for ever, and is never closed.
    Stalling(usize),
}

pub struct Gateway {
    pub address: SocketAddr,
    listener: TcpListener,
    state: Arc<Mutex<State>>,
}

struct State {
    condition: Condition,
    attempts: usize,
    stalled: usize,
    clients: Vec<TcpStream>,
}

impl Gateway {
    pub fn start(server: &ApiServer, condition: Condition) -> Result<Self> {
        let (namespace, upstream) = (server.namespace.clone(), server.address);
        let listener = namespace.enter(|| Ok(TcpListener::bind((upstream.ip(), 0))?))?;
        let state = Arc::new(Mutex::new(State {
            condition,
            attempts: 0,
            stalled: 0,
            clients: Vec::new(),
        }));
        let gateway = Self {
            address: listener.local_addr()?,
            listener: listener.try_clone()?,
            state: state.clone(),
        };
        let serve = move || {
            for client in listener.incoming().map_while(Result::ok) {
                let state = state.clone();
                thread::spawn(move || relay(&client, upstream, &state));
            }
            Ok(())
        };
        thread::spawn(move || namespace.enter(serve));
        Ok(gateway)
    }

    pub fn set(&self, condition: Condition) {
        lock(&self.state).condition = condition;
    }

    /// Ends the connections that there are.
    pub fn cut(&self) {
        for client in lock(&self.state).clients.drain(..) {
            let _ = client.shutdown(Shutdown::Both);
        }
    }

    pub fn attempts(&self) -> usize {
        lock(&self.state).attempts
    }

    pub fn stalled(&self) -> usize {
        lock(&self.state).stalled
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
        self.cut();
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().expect("nothing panics with the lock")
}

fn relay(mut client: &TcpStream, upstream: SocketAddr, state: &Mutex<State>) -> io::Result<()> {
    let condition = {
        let mut state = lock(state);
        state.attempts += 1;
        state.clients.push(client.try_clone()?);
        state.condition
    };
    let server = TcpStream::connect(upstream).ok();
    let Some(mut server) = server.filter(|_| condition != Condition::Closed) else {
        return client.shutdown(Shutdown::Both);
    };
    let (mut from, mut to) = (client.try_clone()?, server.try_clone()?);
    thread::spawn(move || {
        let _ = io::copy(&mut from, &mut to);
        to.shutdown(Shutdown::Both)
    });
    let (mut piece, mut total) = ([0; 1 << 14], 0);
    while let Ok(length @ 1..) = server.read(&mut piece) {
        total += length;
        match condition {
            Condition::Slow(delay) => thread::sleep(delay),
            Condition::Stalling(limit) if total > limit => {
                lock(state).stalled += 1;
                return Ok(());
            }
            _ => {}
        }
        client.write_all(&piece[..length])?;
    }
    client.shutdown(Shutdown::Both)
}
