//! `nodeport run`: follows the cluster, and writes the maps once it holds the lock.

mod health;
mod http;
mod installation;
pub mod lock;
mod logging;
pub mod options;
mod reconciler;
mod sweeper;

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures::{FutureExt, StreamExt, stream::LocalBoxStream};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nodeport_common::Settings;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot, watch},
};

use self::{
    installation::{Channels, Loaded},
    lock::Lock,
    options::Options,
    reconciler::Reconciler,
};
use crate::{
    commands::Common,
    dataplane::{clock, maps::Maps, pins::Pins, programs},
    host::follower::HostReport,
    output::printable,
    services::{
        catalog::{Catalog, Change},
        objects::Node,
        writer::Writer,
    },
    source::{self, Knowledge, Update, Viewpoint},
};

const TICK: Duration = Duration::from_secs(1);

struct Agent {
    reconciler: Reconciler,
    /// `None` while standing by.
    maps: Option<Arc<Maps>>,
    node: watch::Sender<Option<Node>>,
    /// The Node as last seen, so that an agent that starts during an API outage can follow the host.
    node_file: PathBuf,
    host_report: watch::Receiver<Option<HostReport>>,
    is_ready: bool,
}

/// Returns on SIGTERM or SIGINT. Forwarding goes on.
pub async fn run(common: &Common, options: Options) -> Result<()> {
    logging::start(&options)?;
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let pins = Pins::new(&common.pin_dir);
    check_host(&pins)?;
    let mut updates = open_source(common, &options).await?;
    let mut takeover = prepare_takeover(Lock::of_writer(&common.run_dir)?, pins, options.clone())
        .boxed_local()
        .fuse();

    let (host_report, host_reports) = watch::channel(None);
    let (sweep_sender, mut sweeps) = mpsc::channel(1);
    let (failure, mut failed) = oneshot::channel();
    let mut agent = Agent::new(common, &options, host_reports.clone());
    let mut channels = Some(Channels {
        node: agent.node.subscribe(),
        host_report,
        sweeps: sweep_sender,
        failure,
    });
    let (mut host_reports, mut tick) = (host_reports, tokio::time::interval(TICK));
    loop {
        tokio::select! {
            update = updates.next() => agent.update(update.context("the source of objects has ended")??),
            taken = &mut takeover => {
                let (lock, loaded) = taken?;
                // The lock must outlast every thread that writes, and so ends only with the process.
                std::mem::forget(lock);
                let maps = loaded.start(&options, channels.take().context("took over twice")?)?;
                agent.reconciler.start_writing(Writer::adopt(maps.clone())?);
                agent.maps = Some(maps);
            }
            Some(sweep) = sweeps.recv() => {
                if let Some(writer) = &mut agent.reconciler.writer {
                    writer.tidy(&sweep.needed_bits)?;
                }
            }
            _ = tick.tick() => agent.tick()?,
            Ok(()) = host_reports.changed() => {}
            error = &mut failed => return Err(error.context("the network thread has ended")?),
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
        agent.announce_readiness();
    }
    tracing::info!("stopping; forwarding goes on until `nodeport uninstall`");
    Ok(())
}

fn check_host(pins: &Pins) -> Result<()> {
    programs::require_supported_kernel()?;
    pins.require_bpffs()?;
    pins.has_known_layout()?;
    // A network plugin that starts later may yet turn it on.
    if fs::read_to_string("/proc/sys/net/ipv4/ip_forward").is_ok_and(|value| value.trim() == "0") {
        tracing::warn!(
            "forwarding is off, so no pod can be reached; run `sysctl -w net.ipv4.ip_forward=1`"
        );
    }
    // Each health check port takes descriptors.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}

async fn open_source(
    common: &Common,
    options: &Options,
) -> Result<LocalBoxStream<'static, Result<Update>>> {
    let viewpoint = Viewpoint {
        node_name: options.node_name.clone(),
        selector: options.service_selector.clone().unwrap_or_default(),
    };
    Ok(match &options.manifests {
        Some(dir) => source::folder::watch(dir, viewpoint)?.boxed_local(),
        None => source::api::watch(common.client().await?, viewpoint).boxed_local(),
    })
}

/// A second agent loads before it waits, so that a version that cannot load fails while the first still runs.
async fn prepare_takeover(lock: Lock, pins: Pins, options: Options) -> Result<(Lock, Loaded)> {
    let load = async || {
        let (pins, options) = (pins.clone(), options.clone());
        tokio::task::spawn_blocking(move || Loaded::new(&pins, &options)).await?
    };
    if lock.try_take()? {
        return Ok((lock, load().await?));
    }
    let early = if pins.is_installed()? {
        Some(load().await?)
    } else {
        None
    };
    tracing::info!("standing by: another agent holds the lock");
    let lock = lock.take().await?;
    match early.filter(Loaded::is_still_pinned) {
        Some(loaded) => Ok((lock, loaded)),
        None => Ok((lock, load().await?)),
    }
}

impl Agent {
    fn new(
        common: &Common,
        options: &Options,
        host_report: watch::Receiver<Option<HostReport>>,
    ) -> Self {
        let node_file = common.run_dir.join("node.json");
        let last_seen = fs::read(&node_file)
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok());
        Self {
            reconciler: Reconciler::new(Catalog::new(options.all_reserved_ports())),
            maps: None,
            node: watch::Sender::new(last_seen.filter(|_| options.manifests.is_none())),
            node_file,
            host_report,
            is_ready: false,
        }
    }

    fn update(&mut self, update: Update) {
        if let Some(problem) = &update.problem {
            tracing::warn!("{}", printable(problem));
        }
        let has_node = update
            .changes
            .iter()
            .any(|change| matches!(change, Change::Node(_)));
        self.reconciler.update(update.changes, update.knowledge);
        let node = self.reconciler.catalog.node();
        if has_node && self.node.borrow().as_ref() != Some(node) {
            self.node.send_replace(Some(node.clone()));
            if let Err(error) = serde_json::to_vec(node)
                .map_err(Into::into)
                .and_then(|json| fs::write(&self.node_file, json))
            {
                tracing::warn!("cannot write {}: {error}", self.node_file.display());
            }
        }
    }

    fn tick(&mut self) -> Result<()> {
        self.reconciler.retry();
        let Some(maps) = &self.maps else {
            return Ok(());
        };
        let settings = maps.settings.value()?;
        maps.settings.set_value(&Settings {
            heartbeat: clock::now(),
            ..settings
        })
    }

    fn announce_readiness(&mut self) {
        let writer = self
            .reconciler
            .writer
            .as_ref()
            .filter(|_| self.reconciler.knowledge != Knowledge::Incomplete);
        if let (false, Some(writer), Some(host)) =
            (self.is_ready, writer, &*self.host_report.borrow())
        {
            if let Some(why) = host.stack_only {
                tracing::info!("every flow crosses the host's stack: {why}");
            }
            tracing::info!(
                ports = writer.installed_keys().count(),
                backends = writer.backend_count(),
                "ready"
            );
            self.is_ready = true;
        }
    }
}
