//! The kernel's side of an agent: loaded while it may still be standing by, started once it has the lock.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
    thread,
};

use anyhow::Result;
use nodeport_common::Settings;
use tokio::sync::{mpsc, oneshot, watch};

use super::{
    logging,
    options::{Masquerade, Options},
    sweeper::{Sweep, Sweeper},
};
use crate::{
    dataplane::{
        flow_table::{self, FLOWS},
        maps::Maps,
        pins::Pins,
        programs::{self, Programs},
    },
    host::{
        follower::{Follower, HostReport},
        options::Mode,
    },
    services::objects::Node,
};

pub struct Loaded {
    pins: Pins,
    maps: Arc<Maps>,
    programs: Programs,
}

/// The channels to and from the threads of a started installation.
pub struct Channels {
    pub node: watch::Receiver<Option<Node>>,
    pub host_report: watch::Sender<Option<HostReport>>,
    pub sweeps: mpsc::Sender<Sweep>,
    pub failure: oneshot::Sender<anyhow::Error>,
}

impl Loaded {
    /// Verifies the programs over the pinned maps, and changes nothing that forwards.
    pub fn new(pins: &Pins, options: &Options) -> Result<Self> {
        if pins.is_installed()? {
            // aya would reuse a pin of any shape.
            Maps::check_those_present(pins)?;
        }
        pins.claim()?;
        let mut programs = Programs::open(
            pins,
            FLOWS,
            options.flow_entries(),
            options.wants_diagnostics(),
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
    pub fn is_still_pinned(&self) -> bool {
        Maps::open(&self.pins).is_ok_and(|maps| maps.services.id() == self.maps.services.id())
    }

    /// Only for the holder of the lock.
    pub fn start(self, options: &Options, channels: Channels) -> Result<Arc<Maps>> {
        let Self {
            pins,
            maps,
            mut programs,
        } = self;
        write_settings(&maps, options)?;
        flow_table::ensure_in_place(&maps)?;
        let sweeper = Sweeper {
            pins: pins.clone(),
            maps: maps.clone(),
            expire_program: programs.load(programs::EXPIRE)?,
            flow_entries: options.flow_entries(),
        };
        let Channels {
            node,
            host_report,
            sweeps,
            failure,
        } = channels;
        let sweep = move || sweeper.run(|sweep| sweeps.blocking_send(sweep).is_ok());
        thread::Builder::new()
            .name("sweeper".to_owned())
            .spawn(sweep)?;

        let (network, shared_maps) = (options.network.clone(), maps.clone());
        let wants_diagnostics = options.wants_diagnostics();
        let follow = move || {
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?
                .block_on(async {
                    if wants_diagnostics {
                        logging::relay_diagnostics(&mut programs)?;
                    }
                    Follower::new(pins, shared_maps, programs, network)?
                        .run(node, host_report)
                        .await
                })
        };
        thread::Builder::new()
            .name("network".to_owned())
            .spawn(move || follow().map_err(|error| failure.send(error)))?;
        Ok(maps)
    }
}

fn write_settings(maps: &Maps, options: &Options) -> Result<()> {
    let old = maps.settings.value()?;
    maps.settings.set_value(&Settings {
        timeouts: options.timeouts.in_ticks(),
        // Packets in flight carry stamps made with the old secret.
        stamp_secret: match old.stamp_secret {
            0 => RandomState::new().hash_one(()) as u32 | 1,
            secret => secret,
        },
        masquerade_always: options.masquerade == Masquerade::Always,
        ..old
    })
}

/// Parsing the object takes megabytes, which glibc would keep in a heap that no other thread uses.
fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointers.
    unsafe {
        libc::malloc_trim(0);
    }
}
