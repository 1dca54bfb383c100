//! The pinned maps, by name and type.

use anyhow::Result;
use nodeport_common::*;

use super::{
    frontends::FrontendMaps,
    host_route::HostMaps,
    offloads::{OffloadMaps, REQUEST_RING, TUNNEL_PATHS},
    outcomes::OutcomeMaps,
    pins::Pins,
    room::RoomMaps,
    table::Table,
};
use crate::config::Common;

pub type FlowTable = Table<Tuple, Flow>;

macro_rules! maps {
    ($visibility:vis $maps:ident; $($name:ident: $key:ty => $value:ty,)* $(; $later:ident: $later_maps:ty)?) => {
        $visibility struct $maps {
            $(pub $name: Table<$key, $value>,)*
            $(pub(crate) $later: Option<$later_maps>,)?
        }

        impl $maps {
            pub(super) const TYPED_NAMES: &[&str] = &[$(stringify!($name)),*];

            /// Fails unless an agent has installed the maps, in a layout that this version knows.
            $visibility fn open(pins: &Pins) -> Result<Self> {
                pins.require_installed()?;
                Ok(Self {
                    $($name: Table::open(&pins.path(stringify!($name)))?,)*
                    $($later: <$later_maps>::open_if_present(pins)?,)?
                })
            }

            /// `None` where the pins are of a release that lacks these.
            #[allow(dead_code, reason = "only some sets are read by commands")]
            pub(crate) fn open_if_present(pins: &Pins) -> Result<Option<Self>> {
                let is_present = pins.has_all(Self::TYPED_NAMES);
                is_present.then(|| Self::open(pins)).transpose()
            }

            /// An earlier release of this layout may have had fewer maps.
            $visibility fn check_those_present(pins: &Pins) -> Result<()> {
                $(
                    let path = pins.path(stringify!($name));
                    if path.exists() {
                        Table::<$key, $value>::open(&path)?;
                    }
                )*
                Ok(())
            }
        }
    };
}

pub(super) use maps;

maps! {
    pub Maps;
    settings: u32 => Settings,
    bypass: u32 => u32,
    services: ServiceKey => Service,
    backends: BackendKey => Backend,
    released: ServiceKey => Release,
    revisions: u32 => u32,
    interest: u32 => u64,
    network: u32 => Network,
    interfaces: u32 => Interface,
    addresses: Address => HostAddress,
    prefixes: PrefixKey => PrefixKind,
    sources: PrefixKey => Address,
    flows: Tuple => Flow,
    flow_tables: u32 => u32,
    flows_full: u32 => u32,
    pending: Tuple => Flow,
    shortcuts: u32 => Shortcut,
    foreign: Tuple => ForeignFlow,
    affinity: AffinityKey => Affinity,
    fragments: DatagramKey => Datagram,
    probes: u32 => Tick,
    counters: u32 => Counters,
    reasons: u32 => u64,
    tracing: u32 => Tracing,
    ; at_addresses: FrontendMaps
}

/// The ring buffer of trace events.
pub const TRACE_RING: &str = "trace";

impl Maps {
    /// Every map that outlives the agent.
    pub fn pinned_names() -> impl Iterator<Item = &'static str> {
        Self::TYPED_NAMES
            .iter()
            .chain(HostMaps::TYPED_NAMES)
            .chain(RoomMaps::TYPED_NAMES)
            .chain(OffloadMaps::TYPED_NAMES)
            .chain(OutcomeMaps::TYPED_NAMES)
            .chain(FrontendMaps::TYPED_NAMES)
            .copied()
            .chain([TRACE_RING, REQUEST_RING, TUNNEL_PATHS])
    }

    /// The slot's counters, added up over the CPUs.
    pub fn counters_of(&self, slot: u32) -> Result<Counters> {
        let per_cpu = self.counters.get_all(&slot)?.into_iter();
        Ok(per_cpu.fold(Counters::default(), |sum, cpu| Counters {
            packets: sum.packets + cpu.packets,
            bytes: sum.bytes + cpu.bytes,
            flows: sum.flows + cpu.flows,
            xdp_packets: sum.xdp_packets + cpu.xdp_packets,
        }))
    }

    pub fn count_of(&self, reason: Reason) -> Result<u64> {
        Ok(self.reasons.get_all(&(reason as u32))?.iter().sum())
    }

    pub(crate) fn served_families(&self) -> Result<Vec<Family>> {
        let ports = self.ports()?.into_iter();
        let families: std::collections::BTreeSet<_> =
            ports.map(|(key, _)| key.service.family).collect();
        Ok(families.into_iter().collect())
    }

    /// Has every flow look up its hop again, and empties the flow cache.
    pub(crate) fn next_generation(&self, edit: impl FnOnce(&mut Network)) -> Result<()> {
        let mut network = self.network.value()?;
        network.generation = network.generation.wrapping_add(1).max(1);
        edit(&mut network);
        self.network.set_value(&network)
    }

    pub fn is_bypassed(&self) -> Result<bool> {
        Ok(self.bypass.value()? != 0)
    }
}

impl Common {
    pub fn maps(&self) -> Result<Maps> {
        Maps::open(&Pins::new(&self.pin_dir))
    }
}
