//! Dumps sockets over sock_diag netlink.

use std::io;
use std::net::SocketAddr;

use anyhow::{Context, Result};
use netlink_packet_sock_diag::SockDiagMessage;
use netlink_packet_sock_diag::constants::{
    AF_INET, AF_INET6, TCP_CLOSE, TCP_ESTABLISHED, TCP_LISTEN, TCP_SYN_RECV, TCP_SYN_SENT,
    TCP_TIME_WAIT,
};
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{
    ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags,
};
use nodeport_common::Protocol;
use rtnetlink::packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload, Nla as _};
use rtnetlink::sys;

use super::{Socket, State};

const INET_DIAG_CGROUP_ID: u16 = 21;
/// The kernel fills no more than this into one datagram of a dump.
const DATAGRAM_BYTES: usize = 32 * 1024;

#[derive(Clone, Copy)]
pub(super) enum Selection {
    Listeners,
    Port(u16),
}

pub(super) fn dump(protocol: Protocol, selection: Selection) -> Result<Vec<Socket>> {
    let (states, source_port) = match (selection, protocol) {
        (Selection::Listeners, Protocol::UDP) => (StateFlags::CLOSE, 0),
        (Selection::Listeners, _) => (StateFlags::LISTEN, 0),
        // Every bit, to include states that are newer than the crate.
        (Selection::Port(port), _) => (StateFlags::from_bits_retain(u32::MAX), port),
    };
    let mut sockets = Vec::new();
    for (family, any) in [
        (AF_INET, SocketId::new_v4()),
        (AF_INET6, SocketId::new_v6()),
    ] {
        let request = InetRequest {
            family,
            protocol: protocol as u8,
            extensions: ExtensionFlags::empty(),
            states: states.clone(),
            socket_id: SocketId { source_port, ..any },
        };
        match exchange(request, |response| sockets.push(socket(protocol, response))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let module = format!("{protocol:?}_diag").to_lowercase();
                anyhow::bail!("cannot list {protocol:?} sockets: the kernel lacks {module}");
            }
            outcome => outcome.with_context(|| format!("cannot list {protocol:?} sockets"))?,
        }
    }
    // The kernel's own port filter passes some sockets, such as those that are only bound.
    sockets.retain(|socket| source_port == 0 || socket.address.port() == source_port);
    Ok(sockets)
}

fn exchange(request: InetRequest, mut visit: impl FnMut(&InetResponse)) -> io::Result<()> {
    let mut message = NetlinkMessage::from(SockDiagMessage::InetRequest(request));
    message.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    message.finalize();
    let mut buffer = vec![0; message.buffer_len()];
    message.serialize(&mut buffer);
    let netlink = sys::Socket::new(sys::protocols::NETLINK_SOCK_DIAG)?;
    netlink.send(&buffer, 0)?;

    let mut datagram = Vec::with_capacity(DATAGRAM_BYTES);
    loop {
        datagram.clear();
        netlink.recv(&mut datagram, 0)?;
        let mut rest = &datagram[..];
        while !rest.is_empty() {
            let reply = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
            let length = (reply.header.length as usize).next_multiple_of(4);
            rest = rest.get(length..).unwrap_or_default();
            match reply.payload {
                NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(found)) => visit(&found),
                NetlinkPayload::Done(done) if done.code == 0 => return Ok(()),
                NetlinkPayload::Done(done) => return Err(io::Error::from_raw_os_error(-done.code)),
                NetlinkPayload::Error(error) => return Err(error.to_io()),
                _ => {}
            }
        }
    }
}

fn socket(protocol: Protocol, response: &InetResponse) -> Socket {
    let (header, id) = (&response.header, &response.header.socket_id);
    let state = match (protocol, header.state) {
        (Protocol::UDP, TCP_CLOSE) | (_, TCP_LISTEN) => State::Listening,
        (_, TCP_CLOSE) => State::Bound,
        // An association's state is numbered differently from TCP's.
        (Protocol::SCTP, _) | (_, TCP_ESTABLISHED | TCP_SYN_SENT | TCP_SYN_RECV) => {
            State::Connected
        }
        (_, TCP_TIME_WAIT) => State::TimeWait,
        _ => State::Closing,
    };
    let inode = (header.inode != 0).then_some(header.inode);
    Socket {
        protocol,
        address: SocketAddr::new(id.source_address, id.source_port),
        state,
        ipv6_only: response.nlas.contains(&Nla::SkV6Only(true)),
        uid: inode.map(|_| header.uid),
        inode,
        cgroup_id: response.nlas.iter().find_map(cgroup_id),
    }
}

fn cgroup_id(attribute: &Nla) -> Option<u64> {
    let mut id = [0; 8];
    (attribute.kind() == INET_DIAG_CGROUP_ID && attribute.value_len() == id.len()).then(|| {
        attribute.emit_value(&mut id);
        u64::from_ne_bytes(id)
    })
}
