//! Room for one packet's state. It is a per-CPU map: the BPF stack is too small for it, and the
//! verifier does not follow values through map memory, which keeps its work small too.
//!
//! A program borrows it once, and lends each function the parts that it reads or fills in. Nothing is
//! cleared between packets, so every field is written before it is read.

use core::mem::MaybeUninit;

use aya_ebpf::{btf_maps::PerCpuArray, macros::btf_map};
use nodeport_common::*;

use crate::decision::Decision;

#[btf_map(name = "scratch")]
static SCRATCH: PerCpuArray<Scratch, 2> = PerCpuArray::new();
#[btf_map(name = "port_search")]
static PORT_SEARCH: PerCpuArray<PortSearch, 1> = PerCpuArray::new();

#[repr(C)]
pub struct Scratch {
    pub packet: Packet,
    /// When `packet.now` was read.
    pub jiffies: u64,
    /// From the flow cache, and a flow only once its seal has been checked.
    pub cached: MaybeUninit<Flow>,
    pub connection: Connection,
    pub choice: Choice,
    pub fib: Fib,
    pub headers: Headers,
    /// For header words that cannot be read in place.
    pub words: [u32; 10],
    pub event: TraceEvent,
    /// One that is being learnt.
    pub tunnel_path: TunnelPath,
}

/// What is known of a packet before any decision. Only the parser writes it.
#[repr(C)]
pub struct Packet {
    pub tuple: Tuple,
    /// The words of the IPv4 header, added up.
    pub header_sum: u64,
    /// From the network header on.
    pub length: u32,
    /// The same, of each packet that an offloaded one becomes on the wire.
    pub wire_length: u32,
    /// The same, up to the payload.
    pub headers_length: u32,
    pub transport_offset: u32,
    /// For SCTP both are the verification tag.
    pub sequence: u32,
    pub acknowledgement: u32,
    /// The first word of the network header, which has the traffic class.
    pub first_word: u32,
    pub second_word: u32,
    /// What a tunnel has put before the network header, which the other offsets leave out.
    pub outer_length: u32,
    /// The word that has the TTL or hop limit.
    pub hop_word: u32,
    pub hops_left: u8,
    pub kind: PacketKind,
    pub signal: Signal,
    /// IPv4 options or IPv6 extension headers, which a router may have to act on.
    pub has_options: bool,
    pub now: Tick,
    /// The device that it came in by; zero for one that this host sends.
    pub arrival: u32,
    /// As it was when the packet came.
    pub network: Network,
    pub fragment_id: u32,
    /// A later fragment whose first crossed the stack.
    pub follows_detour: bool,
    /// Of one that could not be parsed: the host may yet find a port in it.
    pub may_hide_port: bool,
    /// Of TCP or UDP.
    pub checksum: u16,
    /// Of an ICMP error: who sent it, and where the quoted headers start.
    pub reporter: Address,
    pub quoted_network_offset: u32,
    pub quoted_transport_offset: u32,
    /// And what it would mean as a flow's first answer.
    pub icmp_outcome: Outcome,
}

/// Copies of a flow's two entries.
#[repr(C)]
pub struct Connection {
    /// Of the packet's own direction, whose key is the packet's tuple.
    pub flow: Flow,
    pub reverse: Flow,
    pub reverse_key: Tuple,
    /// In their place, for a flow on the host route.
    pub host: HostFlow,
    /// Where each entry came from.
    pub table: Table,
    pub reverse_table: Table,
    /// Its summary in the flow cache has had many packets.
    pub is_busy: bool,
    /// For [`Decision::blurred`].
    pub decision: Decision,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Table {
    None,
    Pending,
    /// The established table that a resize is emptying.
    Previous,
    Established,
}

/// A way in, and the backend that was chosen from it.
#[repr(C)]
pub struct Choice {
    /// What was dialled, and by whom.
    pub dialled: AddressKey,
    pub client: Address,
    /// It is in `frontends`, if anywhere, and not in `services`.
    pub is_at_address: bool,
    pub frontend: Frontend,
    pub backend: Endpoint,
    /// The backend that was drawn first, while failover looks for another.
    pub drawn: Endpoint,
    pub attempt: Attempt,
    /// Never written, and so all zero: what a backend's entry in `outcomes` starts as.
    pub no_outcomes: BackendOutcomes,
}

/// A flow that has been given a backend, for the count of outcomes.
#[repr(C)]
pub struct Attempt {
    pub backend: BackendId,
    /// As its client sends it.
    pub client: Tuple,
    pub opened: Tick,
}

#[repr(C)]
pub struct Fib {
    /// The device that the packet came in by, once it has been loaded.
    pub arrival: Interface,
    pub query: FibQuery,
    /// Of the packet's own next hop, once that has been looked up.
    pub gateway: Gateway,
}

/// `struct bpf_fib_lookup`, without its unions. The answer overwrites the question.
#[repr(C)]
pub struct FibQuery {
    pub family: u8,
    pub protocol: u8,
    pub source_port: WirePort,
    pub destination_port: WirePort,
    pub length_then_mtu: u16,
    pub ifindex: u32,
    pub traffic_class: u32,
    pub source: [u32; 4],
    pub destination_then_gateway: [u32; 4],
    pub vlan: u32,
    pub source_mac: [u16; 3],
    pub destination_mac: [u16; 3],
}

/// `struct bpf_redir_neigh`.
#[repr(C)]
pub struct Gateway {
    pub family: u32,
    pub address: [u32; 4],
}

/// A frame as far as its ports, or all of a tunnel's headers, placed so that the network header is aligned.
#[repr(C)]
pub struct Headers {
    lead: u16,
    pub link: [u16; 7],
    pub network: [u32; 18],
}

/// The arguments of the search for a source port, whose functions can take no pointers.
#[repr(C)]
pub struct PortSearch {
    pub key: Tuple,
    pub entry: Flow,
    pub table: Table,
}

#[derive(Clone, Copy)]
pub enum User {
    Packet,
    /// A program that the agent runs, which a packet can interrupt before Linux 6.3.
    Agent,
}

/// # Safety
/// At most once in a run of a program. Two runs for the same user never overlap on one CPU, since
/// packets are handled with soft interrupts off, and the agent has one thread for this.
#[inline(always)]
pub unsafe fn borrow<'run>(user: User) -> Option<&'run mut Scratch> {
    // SAFETY: the value is this CPU's own, and the caller is its only user.
    SCRATCH
        .get_ptr_mut(user as u32)
        .map(|scratch| unsafe { &mut *scratch })
}

/// # Safety
/// Only for a packet, and the reference must end before the next call.
#[inline(always)]
pub unsafe fn port_search<'call>() -> Option<&'call mut PortSearch> {
    // SAFETY: as for `borrow`.
    PORT_SEARCH
        .get_ptr_mut(0)
        .map(|search| unsafe { &mut *search })
}
