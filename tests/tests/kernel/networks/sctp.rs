//! Real SCTP associations.

use std::{
    io::{Read, Write},
    net::SocketAddr,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nodeport_lab::{Host, Pod, Protocol, Service, eventually, rig::Path};
use serde_json::Value;
use socket2::{Domain, Socket, Type};

use super::with_rig;

const TIMEOUT: Duration = Duration::from_secs(10);

/// The virtio NIC has no SCTP offload, so each end checks the CRC32c of what has crossed it.
#[test]
fn single_homed_associations_are_forwarded() -> Result<()> {
    with_rig(|rig| {
        rig.each(&[Protocol::Tcp], |path| {
            let port = rig.fresh_node_port();
            let service = Service::new(&format!("sctp-{port}"), port).pods([path.pod]);
            let service = service.protocols(&[Protocol::Tcp]).families(&[path.family]);
            for object in [service.object()].into_iter().chain(service.slices()) {
                let object: Value =
                    serde_json::from_str(&object.to_string().replace("TCP", "SCTP"))?;
                rig.cluster().apply_object(&object)?;
            }
            let path = path.port(port);
            let listener = bound(path.pod, path.pod.addresses.socket(path.family, Pod::PORT))?;
            listener.listen(8)?;
            let node = rig.node();
            let outcome = [&rig.client, &node.pods[1], node]
                .into_iter()
                .try_for_each(|caller| {
                    converse(path.by(caller), &listener)
                        .with_context(|| format!("from {}", caller.name()))
                });
            rig.cluster().delete(&service)?;
            outcome
        })
    })
}

/// Bound to one address, a socket announces no others to its peer.
fn bound(host: &Host, address: SocketAddr) -> Result<Socket> {
    let open = || {
        Ok(Socket::new(
            Domain::for_address(address),
            Type::STREAM,
            Some(libc::IPPROTO_SCTP.into()),
        )?)
    };
    let socket = host.namespace.enter(open)?;
    socket.bind(&address.into())?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.set_write_timeout(Some(TIMEOUT))?;
    Ok(socket)
}

fn converse(path: Path, listener: &Socket) -> Result<()> {
    let near = eventually("an association is made", || {
        let socket = bound(path.caller, path.caller.addresses.socket(path.family, 0))?;
        socket.connect(&path.target.into())?;
        Ok(socket)
    })?;
    let (far, _) = listener.accept()?;
    // The node sizes its own packets for `lo`, and those larger than the path are dropped.
    let is_from_node = path.caller.addresses.socket(path.family, 0).ip() == path.target.ip();
    for length in [10, 1000, if is_from_node { 1200 } else { 20_000 }] {
        let message: Vec<_> = (0..length).map(|at| (at % 251) as u8).collect();
        for (mut sender, mut receiver) in [(&near, &far), (&far, &near)] {
            let mut received = vec![0; length];
            sender.write_all(&message)?;
            receiver
                .read_exact(&mut received)
                .with_context(|| format!("{length} bytes"))?;
            ensure!(received == message);
        }
    }
    drop(near);
    ensure!((&far).read(&mut [0])? == 0, "the shutdown did not arrive");
    Ok(())
}
