//! The kernel's side of an agent: loaded while it may still be standing by, started once it has the lock.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
    thread::Thread,
};

use anyhow::Result;
use nodeport_common::{Network, Settings};
use tokio::sync::{mpsc, watch};

use super::{
    flows::{
        accounts,
        foreign_ports::ForeignPorts,
        nat_use,
        sweeper::{Sweep, Sweeper},
    },
    host_route::{
        keeper::{Keeper, TableReport},
        offloader::Offloader,
        rules,
        stale_flows::{ChangedPorts, StaleFlows},
    },
    logging,
    options::{Masquerade, Options, Switch},
    ports::reconciler::HostRoute,
    shared_state::SharedState,
    threads::Threads,
};
use crate::{
    config::serve::Serve,
    dataplane::{
        flow_table::{self, FLOWS},
        frontends::FrontendMaps,
        host_route::HostMaps,
        maps::Maps,
        offloads::OffloadMaps,
        outcomes::OutcomeMaps,
        pins::Pins,
        programs::{self, Programs},
        room::RoomMaps,
    },
    host::{
        firewall::Watch,
        follower::{Follower, HostReport},
        node::Node,
        options::Mode,
    },
};

pub(super) struct Loaded {
    pins: Pins,
    maps: Arc<Maps>,
    programs: Programs,
}

/// The channels to and from the threads of a started installation.
pub(super) struct Channels {
    pub node: watch::Receiver<Option<Node>>,
    pub host_report: watch::Sender<Option<HostReport>>,
    pub sweeps: mpsc::Sender<Sweep>,
    pub table_report: watch::Sender<TableReport>,
    pub threads: Threads,
    pub shared: Arc<SharedState>,
}

pub(super) struct Started {
    pub maps: Arc<Maps>,
    pub host_route: HostRoute,
    /// Unparking it starts a sweep.
    pub sweeper: Thread,
}

impl Loaded {
    /// Verifies the programs over the pinned maps, and changes nothing that forwards.
    pub(super) fn new(pins: &Pins, options: &Options) -> Result<Self> {
        let mut with_frontends = options.served().has_addresses();
        if pins.is_installed()? {
            // aya would reuse a pin of any shape.
            Maps::check_those_present(pins)?;
            HostMaps::check_those_present(pins)?;
            RoomMaps::check_those_present(pins)?;
            OffloadMaps::check_those_present(pins)?;
            OutcomeMaps::check_those_present(pins)?;
            FrontendMaps::check_those_present(pins)?;
            // The last agent's flows to addresses must drain, although this one serves none.
            if let Some(maps) = FrontendMaps::open_if_present(pins)? {
                with_frontends |= maps.frontends.count()? > 0;
            }
        }
        pins.claim()?;
        let mut programs = Programs::open_for(
            pins,
            FLOWS,
            options.flow_entries(),
            options.wants_diagnostics(),
            with_frontends,
        )?;
        return_freed_memory();
        let replaces_l3 = pins.program_path(programs::INGRESS_L3).exists();
        programs.load_essentials(options.network.mode != Mode::Tc, replaces_l3)?;
        pins.mark_installed()?;
        Ok(Self {
            pins: pins.clone(),
            maps: Arc::new(Maps::open(pins)?),
            programs,
        })
    }

    /// False if the pins were removed while this agent stood by.
    pub(super) fn is_still_pinned(&self) -> bool {
        Maps::open(&self.pins).is_ok_and(|maps| maps.services.id() == self.maps.services.id())
    }

    /// Only for the holder of the lock.
    pub(super) fn start(self, options: &Options, channels: Channels) -> Result<Started> {
        let Self {
            pins,
            maps,
            mut programs,
        } = self;
        let Channels {
            node,
            host_report,
            sweeps,
            table_report,
            threads,
            shared,
        } = channels;
        let host_maps = Arc::new(HostMaps::open(&pins)?);
        let room = Arc::new(RoomMaps::open(&pins)?);
        nat_use::reset(&host_maps, maps.settings.value()?.stamp_secret == 0)?;
        accounts::write_limit(&pins, &room)?;
        write_settings(&maps, options)?;
        flow_table::ensure_in_place(&maps)?;

        let keeper = Keeper::new(maps.clone(), host_maps.clone());
        let stale_flows = || StaleFlows::new(maps.clone(), host_maps.clone());
        let (changed_ports, changes) = ChangedPorts::new(stale_flows());
        let host_route = HostRoute {
            table: keeper.orders.clone(),
            changed_ports,
        };
        let (watch, orders, mut table) = (
            Watch::new(keeper.netlink_port()),
            keeper.orders.clone(),
            table_report.subscribe(),
        );
        let (rules_sender, rules) = watch::channel(None);
        threads.start("firewall", move || {
            rules::follow(watch, &orders, &rules_sender)
        })?;
        let own_board = shared.clone();
        threads.start("table", move || keeper.run(&table_report, &own_board))?;
        let (stale_flows, own_board) = (stale_flows(), shared.clone());
        threads.start("conntrack", move || {
            stale_flows.run(&changes, |outcome| {
                own_board.note_outcome("conntrack", outcome)
            })
        })?;

        let (own_pins, own_maps, own_board) = (
            pins.clone(),
            (maps.clone(), host_maps.clone()),
            shared.clone(),
        );
        threads.start("offload", move || {
            Offloader::new(&own_pins, own_maps.0, own_maps.1)?
                .run(|outcome| own_board.note_outcome("offload", outcome))
        })?;

        let foreign_ports = ForeignPorts {
            maps: maps.clone(),
            room: room.clone(),
            conntrack: None,
        };
        let ((ports_sender, mut knows_ports), own_board) = (watch::channel(false), shared.clone());
        threads.start("ports", move || {
            foreign_ports.run(|outcome| {
                own_board.note_outcome("ports", outcome);
                ports_sender.send_replace(true);
            })
        })?;

        let sweeper = Sweeper {
            pins: pins.clone(),
            maps: maps.clone(),
            host_maps,
            room,
            shared,
            host_report: host_report.subscribe(),
            expire_program: programs.load(programs::EXPIRE)?,
            flow_entries: options.flow_entries(),
        };
        let sweeper = threads.start("sweeper", move || {
            sweeper.run(|sweep| Ok(sweeps.blocking_send(sweep)?))
        })?;

        let (network, shared_maps) = (options.network.clone(), maps.clone());
        let (wants_diagnostics, offloads) =
            (options.wants_diagnostics(), options.offload == Switch::On);
        let follow = async move || {
            if wants_diagnostics {
                logging::relay_diagnostics(&mut programs)?;
            }
            // An earlier version's programs go on until this one's can translate.
            table.wait_for(|table| table.has_started).await?;
            knows_ports.wait_for(|&knows| knows).await?;
            Follower::new(pins, shared_maps, programs, network)?
                .offloading(offloads)
                .follow(node, rules, host_report)
                .await
        };
        threads.start("network", || {
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?
                .block_on(follow())
        })?;
        Ok(Started {
            maps,
            host_route,
            sweeper,
        })
    }
}

fn write_settings(maps: &Maps, options: &Options) -> Result<()> {
    let served = options.served();
    maps.network.set_value(&Network {
        serves_localhost: served.has(Serve::Localhost),
        leaves_node_ports: !served.has(Serve::NodePorts),
        ..maps.network.value()?
    })?;
    let old = maps.settings.value()?;
    maps.settings.set_value(&Settings {
        timeouts: options.timeouts.in_ticks(),
        // Packets in flight carry stamps made with the old secret.
        stamp_secret: match old.stamp_secret {
            0 => RandomState::new().hash_one(()) as u32 | 1,
            secret => secret,
        },
        masquerade_always: options.masquerade == Masquerade::Always,
        fails_over: options.failover == Switch::On,
        ..old
    })
}

/// Parsing the object or a whole list takes megabytes, which glibc would keep.
pub(crate) fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointers.
    unsafe {
        libc::malloc_trim(0);
    }
}
