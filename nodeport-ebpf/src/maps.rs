//! The maps, under the names that they are pinned by.

use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC},
    btf_maps::{Array, ArrayOfMaps, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf},
    macros::btf_map,
};
use nodeport_common::*;

/// A hash map that takes memory only for the entries that it holds.
type Sparse<K, V, const N: usize> = HashMap<K, V, N, { BPF_F_NO_PREALLOC as usize }>;
/// The agent sets the size.
pub type FlowTable = Sparse<Tuple, Flow, 1>;
pub type Prefixes<V, const N: usize = 65_536> = LpmTrie<ScopedAddress, V, N>;

const FRONTENDS: usize = MAX_FRONTENDS as usize;
pub const PROBE_CELLS_LOG2: u32 = 12;
pub const FLOW_CACHE_LOG2: u32 = 13;
pub const PASSING_LOG2: u32 = 14;

#[btf_map(name = "settings")]
pub static SETTINGS: Array<Settings, 1> = Array::new();
#[btf_map(name = "bypass")]
pub static BYPASS: Array<u32, 1> = Array::new();

#[btf_map(name = "services")]
pub static SERVICES: Sparse<ServiceKey, Service, FRONTENDS> = Sparse::new();
#[btf_map(name = "backends")]
pub static BACKENDS: Sparse<BackendKey, Backend, { MAX_BACKENDS as usize }> = Sparse::new();
#[btf_map(name = "released")]
pub static RELEASED: Sparse<ServiceKey, Release, FRONTENDS> = Sparse::new();
/// Each slot's current revision, for UDP flows to compare with theirs at the price of an array lookup.
#[btf_map(name = "revisions")]
pub static REVISIONS: Array<u32, FRONTENDS> = Array::new();
#[btf_map(name = "interest")]
pub static INTEREST: Array<u64, { interest::WORDS as usize }> = Array::new();

/// Load balancers' addresses and external IPs. They share the slots with `services`.
#[btf_map(name = "frontends")]
pub static ADDRESS_FRONTENDS: Sparse<AddressKey, AddressFrontend, FRONTENDS> = Sparse::new();
#[btf_map(name = "frontend_backends")]
pub static FRONTEND_BACKENDS: Sparse<BackendKey, Backend, 262_144> = Sparse::new();
#[btf_map(name = "frontend_affinity")]
pub static FRONTEND_AFFINITY: LruHashMap<SlotAffinityKey, Affinity, 16_384> = LruHashMap::new();
#[btf_map(name = "guards")]
pub static GUARDS: Sparse<AddressKey, Guard, 65_536> = Sparse::new();
#[btf_map(name = "source_ranges")]
pub static SOURCE_RANGES: Prefixes<u8, 262_144> = Prefixes::new();

#[btf_map(name = "network")]
pub static NETWORK: Array<Network, 1> = Array::new();
#[btf_map(name = "interfaces")]
pub static INTERFACES: Sparse<u32, Interface, 16_384> = Sparse::new();
#[btf_map(name = "addresses")]
pub static ADDRESSES: Sparse<Address, HostAddress, 65_536> = Sparse::new();
/// The Ethernet device that has each address.
#[btf_map(name = "address_devices")]
pub static ADDRESS_DEVICES: Sparse<Address, u32, 65_536> = Sparse::new();
#[btf_map(name = "prefixes")]
pub static PREFIXES: Prefixes<PrefixKind> = Prefixes::new();
#[btf_map(name = "sources")]
pub static SOURCES: Prefixes<Address> = Prefixes::new();

/// Established flows, and all of UDP. The programs reach it through `flow_tables`, so that it can be replaced.
#[btf_map(name = "flows")]
static FLOWS: FlowTable = FlowTable::new();
#[btf_map(name = "flow_tables")]
pub static FLOW_TABLES: ArrayOfMaps<FlowTable, 2> = ArrayOfMaps::new();
/// Non-zero since an established flow last found no room.
#[btf_map(name = "flows_full")]
pub static FLOWS_FULL: Array<u32, 1> = Array::new();
/// Its flows, by Service and in all.
#[btf_map(name = "flow_counts")]
pub static FLOW_COUNTS: Array<i64, { FRONTENDS + 1 }> = Array::new();
#[btf_map(name = "flow_accounts")]
pub static FLOW_ACCOUNTS: Array<FlowAccount, { FRONTENDS + 1 }> = Array::new();
/// How many it has room for.
#[btf_map(name = "flow_limit")]
pub static FLOW_LIMIT: Array<u32, 1> = Array::new();
/// Handshakes and closed connections, which a flood can evict but which cannot evict the others.
#[btf_map(name = "pending")]
pub static PENDING: LruHashMap<Tuple, Flow, 131_072> = LruHashMap::new();
/// The flag makes the values start on a page, so that no two share a cache line.
#[btf_map(name = "shortcuts")]
pub static FLOW_CACHE: Array<Shortcut, { 1 << FLOW_CACHE_LOG2 }, { BPF_F_MMAPABLE as usize }> =
    Array::new();
/// Not pinned, since its words last for less than a second.
#[btf_map(name = "passing")]
pub static PASSING: Array<u32, { 1 << PASSING_LOG2 }> = Array::new();
#[btf_map(name = "foreign")]
pub static FOREIGN: LruHashMap<Tuple, ForeignFlow, 65_536> = LruHashMap::new();
/// The same for flows with this host's address, which must not be evicted. The agent adds conntrack's.
#[btf_map(name = "foreign_ports")]
pub static FOREIGN_PORTS: Sparse<Tuple, ForeignFlow, 262_144> = Sparse::new();
#[btf_map(name = "affinity")]
pub static AFFINITY: LruHashMap<AffinityKey, Affinity, 65_536> = LruHashMap::new();
#[btf_map(name = "fragments")]
pub static FRAGMENTS: LruHashMap<DatagramKey, Datagram, 8_192> = LruHashMap::new();
/// When a packet last went through the kernel's neighbour code, by a hash of the neighbour.
#[btf_map(name = "probes")]
pub static PROBES: Array<Tick, { 1 << PROBE_CELLS_LOG2 }> = Array::new();

/// By [`nat_cell`].
#[btf_map(name = "nat_use")]
pub static NAT_USE: Array<u32, { NAT_CELLS as usize }> = Array::new();
/// The same way: when somebody else's flow was last recorded.
#[btf_map(name = "foreign_use")]
pub static FOREIGN_USE: Array<Tick, { NAT_CELLS as usize }> = Array::new();
/// By [`port_cell`]: non-zero once there has been a record in `host_flows`.
#[btf_map(name = "host_use")]
pub static HOST_USE: Array<u32, { NAT_CELLS as usize }> = Array::new();
#[btf_map(name = "nat_epochs")]
pub static NAT_EPOCHS: Array<NatEpochs, 1> = Array::new();

/// Non-zero while the nftables table is in place.
#[btf_map(name = "host_route")]
pub static HOST_ROUTE: Array<u32, 1> = Array::new();
#[btf_map(name = "host_flows")]
pub static HOST_FLOWS: LruHashMap<Tuple, HostFlow, 131_072> = LruHashMap::new();
/// What the table can translate.
#[btf_map(name = "address_ids")]
pub static ADDRESS_IDS: Sparse<Address, u32, { 1 << Tag::ADDRESS_BITS.count_ones() }> =
    Sparse::new();
#[btf_map(name = "port_ids")]
pub static PORT_IDS: Sparse<u32, u32, { 1 << Tag::PORT_BITS.count_ones() }> = Sparse::new();
/// A bit for each port that is left to the host's own NAT rules.
#[btf_map(name = "yielded_ports")]
pub static YIELDED_PORTS: Array<u64, 1024> = Array::new();

/// Only the agent adds to it.
#[btf_map(name = "offloads")]
pub static OFFLOADS: Sparse<Tuple, Flow, 131_072> = Sparse::new();
/// By [`offload_bit`].
#[btf_map(name = "offload_filter")]
pub static OFFLOAD_FILTER: Array<u64, { OFFLOAD_FILTER_WORDS as usize }> = Array::new();
/// The flows that the agent is to look at, each by its client's tuple.
#[btf_map(name = "offload_requests")]
pub static OFFLOAD_REQUESTS: RingBuf<Tuple, { 1 << 18 }> = RingBuf::new();
#[btf_map(name = "device_rights")]
pub static DEVICE_RIGHTS: Sparse<u32, DeviceRights, 16_384> = Sparse::new();
#[btf_map(name = "tunnels")]
pub static TUNNELS: Array<Tunnel, { TUNNEL_CELLS as usize }> = Array::new();
#[btf_map(name = "tunnel_paths")]
pub static TUNNEL_PATHS: LruHashMap<Address, TunnelPath, 16_384> = LruHashMap::new();

#[btf_map(name = "port_outcomes")]
pub static PORT_OUTCOMES: Array<PortOutcomes, FRONTENDS> = Array::new();
/// The programs add a backend with its first flow, and the agent removes it.
#[btf_map(name = "outcomes")]
pub static OUTCOMES: Sparse<BackendId, BackendOutcomes, 131_072> = Sparse::new();
#[btf_map(name = "suspects")]
pub static SUSPECTS: Sparse<BackendId, Suspect, 16_384> = Sparse::new();
#[btf_map(name = "retries")]
pub static RETRIES: LruHashMap<Tuple, Retry, 8_192> = LruHashMap::new();
#[btf_map(name = "rejections")]
pub static REJECTIONS: LruHashMap<RejectionKey, Rejection, 4_096> = LruHashMap::new();

/// Packets, by [`Lane`].
#[btf_map(name = "lanes")]
pub static LANES: PerCpuArray<u64, { MAX_LANES as usize }> = PerCpuArray::new();
#[btf_map(name = "counters")]
pub static COUNTERS: PerCpuArray<Counters, FRONTENDS> = PerCpuArray::new();
#[btf_map(name = "reasons")]
pub static REASONS: PerCpuArray<u64, { MAX_REASONS as usize }> = PerCpuArray::new();
#[btf_map(name = "tracing")]
pub static TRACING: Array<Tracing, 1> = Array::new();
#[btf_map(name = "trace")]
pub static TRACE: RingBuf<TraceEvent, { 1 << 20 }> = RingBuf::new();

#[inline(always)]
pub fn longest_match<V: Copy, const N: usize>(
    map: &Prefixes<V, N>,
    scope: u32,
    address: &Address,
) -> Option<V> {
    let key = PrefixKey::new(scope, address, 128);
    // SAFETY: aya's key is the same length followed by the same data. The kernel replaces a trie's
    // values, and never writes one in place.
    map.get(unsafe { &*core::ptr::from_ref(&key).cast() })
        .copied()
}
