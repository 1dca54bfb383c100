//! The tables of legacy iptables, which the kernel hands out whole through a socket option.

use std::{fs, io, iter::successors, os::fd::AsRawFd};

use socket2::{Domain, Socket, Type};

use super::{
    ClosedChain, Path, PortRule, c_string, is_kubernetes_chain,
    matches::{self, native_u16},
};

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const CHAIN_OF_HOOK: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
// Offsets in `struct ipt_getinfo`, which starts with the table's name.
const INFO_HOOKS: usize = 32;
const INFO_FIRST_RULES: usize = 36;
const INFO_POLICIES: usize = 56;
const INFO_SIZE: usize = 80;
const INFO_LENGTH: usize = 84;
/// `struct ipt_get_entries` is the table's name, its size, and then the rules.
const ENTRIES_SIZE: usize = 32;
const ENTRIES_START: usize = 40;
/// A match or a target is its size, its name, and then its data.
const EXTENSION_HEADER: usize = 32;
/// Lies between a rule's selectors and its offsets.
const CACHE_FIELD: usize = 4;
const DROP_VERDICT: u32 = (-libc::NF_DROP - 1) as u32;
const ACCEPT_VERDICT: u32 = (-libc::NF_ACCEPT - 1) as u32;

struct Flavour {
    command: &'static str,
    names_file: &'static str,
    domain: Domain,
    level: i32,
    /// Where a rule has the offsets of its target and of the next rule.
    offsets_at: usize,
    first_match: usize,
}

const FLAVOURS: [Flavour; 2] = [
    Flavour {
        command: "iptables-legacy",
        names_file: "/proc/thread-self/net/ip_tables_names",
        domain: Domain::IPV4,
        level: libc::SOL_IP,
        offsets_at: 88,
        first_match: 112,
    },
    Flavour {
        command: "ip6tables-legacy",
        names_file: "/proc/thread-self/net/ip6_tables_names",
        domain: Domain::IPV6,
        level: libc::SOL_IPV6,
        offsets_at: 140,
        first_match: 168,
    },
];

struct Table {
    flavour: &'static Flavour,
    name: String,
    info: Vec<u8>,
    rules: Vec<u8>,
}

struct Rule<'a> {
    /// Its addresses, devices and protocol.
    selectors: &'a [u8],
    matches: &'a [u8],
    target: &'a [u8],
    next: usize,
}

pub fn closed_chains() -> io::Result<Vec<ClosedChain>> {
    let mut closed = Vec::new();
    for table in filtering_tables()? {
        for path in [Path::Input, Path::Forward] {
            if table.is_closed(path as usize) {
                let name = table.describe(CHAIN_OF_HOOK[path as usize]);
                closed.push(ClosedChain { path, name });
            }
        }
    }
    Ok(closed)
}

pub fn port_rules() -> io::Result<Vec<PortRule>> {
    let mut found = Vec::new();
    for table in filtering_tables()? {
        let (mut at, mut chain) = (0, String::new());
        while let Some(rule) = table.rule(at) {
            let mut hooks = 0..CHAIN_OF_HOOK.len();
            if let Some(hook) =
                hooks.find(|&hook| table.offset_for(INFO_FIRST_RULES, hook) == Some(at))
            {
                chain = CHAIN_OF_HOOK[hook].to_owned();
            }
            for (name, data) in extensions(rule.matches).filter(|_| !is_kubernetes_chain(&chain)) {
                let ports = matches::destination_ports(&name, data).into_iter();
                found.extend(ports.map(|ports| PortRule {
                    chain: table.describe(&chain),
                    ports,
                }));
            }
            // A user's chain starts with a rule of this kind, which holds its name.
            if let Some((_, name)) = extensions(rule.target).find(|(name, _)| name == "ERROR") {
                chain = c_string(name);
            }
            at = rule.next;
        }
    }
    Ok(found)
}

/// Asking for a table that is not listed would create it.
fn filtering_tables() -> io::Result<Vec<Table>> {
    let mut tables = Vec::new();
    for flavour in &FLAVOURS {
        let names = match fs::read_to_string(flavour.names_file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            other => other?,
        };
        for name in names.lines().filter(|&name| name != "nat") {
            tables.push(Table::read(flavour, name)?);
        }
    }
    Ok(tables)
}

impl Table {
    fn read(flavour: &'static Flavour, name: &str) -> io::Result<Self> {
        let socket = Socket::new(flavour.domain, Type::STREAM, None)?;
        let get = |option, mut buffer: Vec<u8>| {
            buffer[..name.len()].copy_from_slice(name.as_bytes());
            let (pointer, mut length) =
                (buffer.as_mut_ptr().cast(), buffer.len() as libc::socklen_t);
            // SAFETY: the kernel writes no more than `length` bytes, which the buffer has.
            match unsafe {
                libc::getsockopt(
                    socket.as_raw_fd(),
                    flavour.level,
                    option,
                    pointer,
                    &mut length,
                )
            } {
                0 => Ok(buffer),
                _ => Err(io::Error::last_os_error()),
            }
        };
        let info = get(GET_INFO, vec![0; INFO_LENGTH])?;
        let size = native_u32(&info, INFO_SIZE).unwrap_or(0);
        let mut request = vec![0; ENTRIES_START + size as usize];
        request[ENTRIES_SIZE..][..4].copy_from_slice(&size.to_ne_bytes());
        Ok(Self {
            flavour,
            name: name.to_owned(),
            info,
            rules: get(GET_ENTRIES, request)?.split_off(ENTRIES_START),
        })
    }

    fn describe(&self, chain: &str) -> String {
        format!("{} chain {} {chain}", self.flavour.command, self.name)
    }

    fn offset_for(&self, array: usize, hook: usize) -> Option<usize> {
        let has_hook = native_u32(&self.info, INFO_HOOKS)? & 1 << hook != 0;
        has_hook.then_some(native_u32(&self.info, array + 4 * hook)? as usize)
    }

    /// By its policy, or by a rule for every packet.
    fn is_closed(&self, hook: usize) -> bool {
        let first = self.offset_for(INFO_FIRST_RULES, hook);
        let rules = successors(first, |&at| Some(self.rule(at)?.next));
        let policy = self.offset_for(INFO_POLICIES, hook);
        let rules = rules.take_while(|&at| Some(at) <= policy);
        let mut for_all = rules
            .filter_map(|at| self.rule(at))
            .filter(Rule::is_unconditional);
        for_all.find_map(|rule| rule.refuses()).unwrap_or(false)
    }

    fn rule(&self, at: usize) -> Option<Rule<'_>> {
        let bytes = self.rules.get(at..)?;
        let target = native_u16(bytes, self.flavour.offsets_at)?.into();
        let length = native_u16(bytes, self.flavour.offsets_at + 2)?.into();
        Some(Rule {
            selectors: &bytes[..self.flavour.offsets_at - CACHE_FIELD],
            matches: bytes.get(self.flavour.first_match..target)?,
            target: bytes.get(target..length)?,
            next: at + length,
        })
    }
}

impl Rule<'_> {
    fn is_unconditional(&self) -> bool {
        self.selectors.iter().all(|&byte| byte == 0)
            && extensions(self.matches).all(|(name, _)| name == "comment")
    }

    /// `None` if later rules may yet decide.
    fn refuses(&self) -> Option<bool> {
        let (name, data) = extensions(self.target).next()?;
        match (name.as_str(), native_u32(data, 0)?) {
            ("REJECT", _) | ("", DROP_VERDICT) => Some(true),
            ("", ACCEPT_VERDICT) => Some(false),
            _ => None,
        }
    }
}

fn extensions(mut bytes: &[u8]) -> impl Iterator<Item = (String, &[u8])> {
    std::iter::from_fn(move || {
        let (extension, rest) = bytes.split_at_checked(native_u16(bytes, 0)?.into())?;
        let (header, data) = extension.split_at_checked(EXTENSION_HEADER)?;
        bytes = rest;
        Some((c_string(&header[2..]), data))
    })
}

fn native_u32(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}
