//! Questions to nftables over netlink, and the attributes of its answers.

use std::io;

use rtnetlink::{
    packet_core::{
        DefaultNla, Emitable, NLA_HEADER_SIZE, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE,
        NLMSG_ERROR, NetlinkBuffer, NlasIterator,
    },
    sys::{Socket, protocols::NETLINK_NETFILTER},
};

use super::c_string;

const NETLINK_HEADER: usize = 16;
/// The family, a version and a generation.
const NETFILTER_HEADER: usize = 4;

#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    fn iter(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        let attributes = NlasIterator::new(self.0).map_while(Result::ok);
        attributes.map(|attribute| {
            let (kind, length) = (attribute.kind(), attribute.length().into());
            (kind, &attribute.into_inner()[NLA_HEADER_SIZE..length])
        })
    }

    /// Empty where there is no such attribute.
    pub fn bytes(self, kind: u16) -> &'a [u8] {
        let found = self.iter().find(|&(other, _)| other == kind);
        found.map_or(&[], |(_, value)| value)
    }

    pub fn nested(self, kind: u16) -> Self {
        Self(self.bytes(kind))
    }

    pub fn list(self, kind: u16) -> impl Iterator<Item = Self> {
        self.nested(kind).iter().map(|(_, value)| Self(value))
    }

    pub fn number(self, kind: u16) -> Option<i32> {
        Some(i32::from_be_bytes(*self.bytes(kind).first_chunk()?))
    }

    pub fn text(self, kind: u16) -> String {
        c_string(self.bytes(kind))
    }
}

pub struct Query<'a> {
    pub message: i32,
    pub family: i32,
    pub names: &'a [(u16, &'a str)],
}

impl Query<'_> {
    /// Visits the family and attributes of every match. A kernel without nftables has none.
    pub fn dump(&self, visit: impl FnMut(i32, Attributes)) -> io::Result<()> {
        let nothing_there = [
            libc::EPROTONOSUPPORT,
            libc::EOPNOTSUPP,
            libc::EINVAL,
            libc::ENOENT,
        ];
        match self.exchange(NLM_F_DUMP, visit) {
            Err(error) if nothing_there.map(Some).contains(&error.raw_os_error()) => Ok(()),
            other => other,
        }
    }

    pub fn exists(&self) -> bool {
        self.exchange(NLM_F_ACK, |_, _| {}).is_ok()
    }

    fn request(&self, flags: u16) -> Vec<u8> {
        let name = |&(kind, name): &(u16, &str)| DefaultNla::new(kind, format!("{name}\0").into());
        let names: Vec<_> = self.names.iter().map(name).collect();
        let length = NETLINK_HEADER + NETFILTER_HEADER + names.as_slice().buffer_len();
        let mut bytes = vec![0; length];
        bytes[NETLINK_HEADER] = self.family as u8;
        names
            .as_slice()
            .emit(&mut bytes[NETLINK_HEADER + NETFILTER_HEADER..]);
        let mut header = NetlinkBuffer::new(&mut bytes);
        header.set_length(length as u32);
        header.set_message_type((libc::NFNL_SUBSYS_NFTABLES << 8 | self.message) as u16);
        header.set_flags(NLM_F_REQUEST | flags);
        bytes
    }

    fn exchange(&self, flags: u16, mut visit: impl FnMut(i32, Attributes)) -> io::Result<()> {
        let socket = Socket::new(NETLINK_NETFILTER)?;
        socket.send(&self.request(flags), 0)?;
        loop {
            let (datagram, _) = socket.recv_from_full()?;
            let mut rest = datagram.as_slice();
            while !rest.is_empty() {
                let message = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
                rest = rest
                    .get((message.length() as usize).next_multiple_of(4)..)
                    .unwrap_or_default();
                let (&head, attributes) = message
                    .payload()
                    .split_first_chunk()
                    .unwrap_or((&[0; 4], &[]));
                match (message.message_type(), i32::from_ne_bytes(head)) {
                    (NLMSG_DONE | NLMSG_ERROR, 0) => return Ok(()),
                    (NLMSG_DONE | NLMSG_ERROR, code) => {
                        return Err(io::Error::from_raw_os_error(-code));
                    }
                    _ => visit(head[0].into(), Attributes(attributes)),
                }
            }
        }
    }
}
