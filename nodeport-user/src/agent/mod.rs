//! `nodeport run`: follows the cluster, and writes the maps once it holds the lock.

mod failover;
mod flows;
pub mod heartbeat;
pub(crate) mod host_route;
mod installation;
mod kube_proxy;
pub mod lock;
mod logging;
pub mod options;
pub(crate) mod ports;
mod readiness;
mod serve;
mod shared_state;
pub(crate) mod source;
mod startup;
mod threads;

use std::{
    fs,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{FutureExt, StreamExt};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot, watch},
    task::yield_now,
    time::{MissedTickBehavior, interval},
};

use self::{
    flows::sweeper::Sweep,
    heartbeat::Heartbeat,
    host_route::{keeper::TableReport, upkeep},
    installation::{Channels, Started},
    lock::Lock,
    options::Options,
    ports::{reconciler::Reconciler, writer::Writer},
    readiness::Readiness,
    serve::{observer, state_socket},
    shared_state::SharedState,
    source::{Knowledge, Update, outage::Outage},
    startup::Source,
    threads::Threads,
};
use crate::{
    cluster::services::catalog::{Catalog, Change},
    config::Common,
    dataplane::{clock, outcomes::OutcomeMaps, pins::Pins, programs},
    host::{follower::HostReport, node::Node, options::Mode, plan::Point},
    report::state::{AgentState, MissingHook},
};

#[doc(hidden)]
pub use crate::released::in_agent::*;

/// Its successor waits for this.
const LAST_WORK: Duration = Duration::from_secs(1);
const RETRY_PERIOD: Duration = Duration::from_secs(1);
/// Times what the last retry took: a full map can fail thousands of ports, and the others must not wait.
const RETRY_REST: u32 = 9;

struct Agent {
    reconciler: Reconciler,
    shared: Arc<SharedState>,
    outage: Outage,
    readiness: Readiness,
    /// `None` while standing by.
    heartbeat: Option<Heartbeat>,
    node: watch::Sender<Option<Node>>,
    /// The Node as last seen, so that an agent that starts during an API outage can follow the host.
    node_file: PathBuf,
    host_report: Option<HostReport>,
    table_report: TableReport,
    threads: Threads,
    sweeper: Option<std::thread::Thread>,
}

/// Returns on SIGTERM or SIGINT. Forwarding goes on.
pub async fn run(common: &Common, options: Options) -> Result<()> {
    programs::prepare_loader()?;
    logging::start(&options)?;
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let pins = Pins::new(&common.pin_dir);
    startup::check_host(&pins)?;
    let lock = Lock::of_writer(&common.run_dir)?;
    let probes = options
        .probe_socket
        .as_deref()
        .map(state_socket::listen)
        .transpose()?;
    let mut source = startup::open_source(common, &options).await?;
    let (verified_sender, verified) = oneshot::channel();
    let mut verified = verified.fuse();
    let mut takeover = startup::prepare_takeover(lock, pins, options.clone(), verified_sender)
        .boxed_local()
        .fuse();

    let (host_report, mut host_reports) = watch::channel(None);
    let (sweep_sender, mut sweeps) = mpsc::channel(1);
    let (table_report, mut table_reports) = watch::channel(TableReport::default());
    let (threads, mut failures) = Threads::new();
    let mut agent = Agent::new(common, &options, &source, threads.clone());
    let mut kube_proxy = agent.reconciler.health_checks.watch_kube_proxy().await;
    let mut channels = Some(Channels {
        node: agent.node.subscribe(),
        host_report,
        sweeps: sweep_sender,
        table_report,
        threads,
        shared: agent.shared.clone(),
    });
    let [mut retry, mut beat] = [RETRY_PERIOD, heartbeat::PERIOD].map(|period| {
        let mut timer = interval(period);
        timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        timer
    });
    loop {
        agent.publish()?;
        tokio::select! {
            update = source.updates.next() => agent.update(update.context("the source of objects has ended")??),
            Ok(()) = &mut verified => agent.stand_by(),
            taken = &mut takeover => {
                let (lock, loaded) = taken?;
                // The lock must outlast every thread that writes, and so ends only with the process.
                std::mem::forget(lock);
                let started = loaded.start(&options, channels.take().context("took over twice")?)?;
                agent.take_over(common, &options, started)?;
            }
            () = yield_now(), if agent.reconciler.is_catching_up() => agent.catch_up()?,
            () = agent.reconciler.deferred.next_turn() => agent.write_deferred(),
            Some(sweep) = sweeps.recv() => agent.tidy(&sweep)?,
            _ = retry.tick() => {
                let started = Instant::now();
                agent.reconciler.retry();
                retry.reset_after(RETRY_PERIOD.max(started.elapsed() * RETRY_REST));
            }
            _ = beat.tick() => agent.beat()?,
            () = agent.outage.ended() => {}
            asker = state_socket::next_asker(probes.as_ref()) => state_socket::answer(asker, agent.shared.state()),
            Ok(()) = host_reports.changed() => agent.note_host(host_reports.borrow_and_update().clone(), options.network.mode),
            Ok(()) = table_reports.changed() => agent.table_report = *table_reports.borrow_and_update(),
            Ok(()) = kube_proxy.changed() => agent.reconciler.health_checks.leave_to_kube_proxy(*kube_proxy.borrow_and_update()),
            Some(error) = failures.recv() => return Err(error),
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    tracing::info!("stopping; forwarding goes on until `nodeport uninstall`");
    if agent.heartbeat.is_none() {
        agent.reconciler.health_checks.hand_back().await;
    } else {
        // The next agent may be of the first release, which knows of no offload.
        let deadline = Some(Instant::now() + LAST_WORK);
        if let Err(error) = upkeep::end_all(&Pins::new(&common.pin_dir), deadline) {
            tracing::warn!("cannot settle the offloaded connections: {error:#}");
        }
    }
    Ok(())
}

impl Agent {
    fn new(common: &Common, options: &Options, source: &Source, threads: Threads) -> Self {
        let node_file = common.run_dir.join("node.json");
        let last_seen = fs::read(&node_file)
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok());
        let state = AgentState {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            node_name: options.node_name.clone(),
            source: source.description.clone(),
            reads_manifests: options.manifests.is_some(),
            service_selector: options.service_selector.clone(),
            serve: options.served().to_string(),
            reserved_ports: options.all_reserved_ports().to_string(),
            listen: options.listen.to_string(),
            ..AgentState::default()
        };
        let shared = Arc::new(SharedState::new(state));
        let catalog = Catalog::new(options.all_reserved_ports()).serving(options.served());
        Self {
            reconciler: Reconciler::new(catalog, shared.directory.clone()),
            shared,
            outage: Outage::new(source.api.clone()),
            readiness: Readiness::default(),
            heartbeat: None,
            node: watch::Sender::new(last_seen.filter(|_| options.manifests.is_none())),
            node_file,
            host_report: None,
            table_report: TableReport::default(),
            threads,
            sweeper: None,
        }
    }

    fn stand_by(&mut self) {
        self.readiness.is_verified = true;
        self.reconciler.health_checks.open();
    }

    fn take_over(&mut self, common: &Common, options: &Options, started: Started) -> Result<()> {
        let Started {
            maps,
            host_route,
            sweeper,
        } = started;
        self.sweeper = Some(sweeper);
        self.readiness.was_predecessor_ready = maps.settings.value()?.has_been_ready;
        let outcomes = OutcomeMaps::open(&Pins::new(&common.pin_dir))?;
        let writer = Writer::adopt(maps.clone())?.keeping(outcomes);
        self.reconciler.start_writing(writer, host_route);
        self.heartbeat = Some(Heartbeat::new(
            maps.clone(),
            self.shared.clone(),
            options.stale_after,
        )?);
        self.catch_up()?;
        self.publish()?;
        observer::start(common, options, self.shared.clone(), maps, &self.threads)
    }

    fn catch_up(&mut self) -> Result<()> {
        self.reconciler.catch_up()?;
        self.beat()
    }

    fn has_synced(&self) -> bool {
        self.reconciler.knowledge != Knowledge::Incomplete
    }

    fn update(&mut self, update: Update) {
        let has = |test: fn(&Change) -> bool| update.changes.iter().any(test);
        let has_node = has(|change| matches!(change, Change::Node(_)));
        let has_list =
            has(|change| matches!(change, Change::AllServices(_) | Change::AllSlices(_)));
        let (has_changes, had_synced) = (!update.changes.is_empty(), self.has_synced());

        let has_written = self.reconciler.update(update.changes, update.knowledge);
        let instruments = &self.shared.instruments;
        if has_written && had_synced && !has_list {
            instruments
                .event_to_map
                .observe(update.received.elapsed().as_secs_f64());
        }
        if has_written {
            self.shared.ports_changed.notify_one();
        }
        if self.outage.note(update.problem, update.is_behind) {
            instruments.source_errors.inc();
        }
        if has_changes {
            let (state, now) = (&mut self.shared.lock().state, Some(clock::unix_time()));
            state.last_event_unix_time = now;
            if self.has_synced() && (has_list || !had_synced) {
                state.last_sync_unix_time = now;
            }
        }
        if has_node {
            self.share_node();
        }
        if self.has_synced() && !had_synced {
            installation::return_freed_memory();
        }
    }

    fn write_deferred(&mut self) {
        for wait in self.reconciler.write_deferred() {
            (self.shared.instruments.event_to_map).observe(wait.as_secs_f64());
        }
        self.shared.ports_changed.notify_one();
    }

    fn share_node(&self) {
        let node = self.reconciler.catalog.node();
        self.shared.lock().state.is_node_leaving = node.is_leaving;
        if self.node.borrow().as_ref() == Some(node) {
            return;
        }
        self.node.send_replace(Some(node.clone()));
        let json = serde_json::to_vec(node).map_err(Into::into);
        if let Err(error) = json.and_then(|json| fs::write(&self.node_file, json)) {
            tracing::warn!("cannot write {}: {error}", self.node_file.display());
        }
    }

    fn note_host(&mut self, report: Option<HostReport>, mode: Mode) {
        if let Some(report) = &report {
            let describe = |(device, point, cause): &(String, Point, String)| MissingHook {
                device: device.clone(),
                hook: point.name().to_owned(),
                cause: cause.clone(),
                optional: *point == Point::Xdp && mode == Mode::Auto,
            };
            let spare = |(device, why): &(String, String)| {
                describe(&(device.clone(), Point::Xdp, why.clone()))
            };
            let state = &mut self.shared.lock().state;
            state.missing_hooks = report
                .missing_hooks
                .iter()
                .map(describe)
                .chain(report.spared_from_xdp.iter().map(spare))
                .collect();
            let last = state.route.replace(report.route.clone());
            if last.clone().unwrap_or_default().summary() != report.route.summary() {
                tracing::info!("{}", crate::text::printable(&report.route.summary()));
            }
            // Open flows are moved off the direct route as they are swept.
            if !report.route.obstacles.is_empty()
                && last.is_none_or(|last| last.obstacles != report.route.obstacles)
            {
                self.sweeper.iter().for_each(std::thread::Thread::unpark);
            }
            state.host_problem.clone_from(&report.problem);
            state.stack_only = report.stack_only.map(str::to_owned);
        }
        self.host_report = report;
        self.shared.ports_changed.notify_one();
    }

    fn tidy(&mut self, sweep: &Sweep) -> Result<()> {
        self.shared.lock().flow_entries = sweep.entries;
        let mut writer = self.reconciler.writer.iter_mut();
        writer.try_for_each(|writer| writer.tidy(&sweep.needed_bits))
    }

    fn beat(&self) -> Result<()> {
        let is_current = self.has_synced() && !self.reconciler.is_catching_up();
        let mut heartbeat = self.heartbeat.iter();
        heartbeat
            .try_for_each(|heartbeat| heartbeat.beat(is_current, self.readiness.has_been_ready()))
    }

    /// After each turn of the loop.
    fn publish(&mut self) -> Result<()> {
        let host_route = self.reconciler.host_route.iter_mut();
        host_route.for_each(|host_route| host_route.changed_ports.move_flows());
        if std::mem::take(&mut self.reconciler.has_new_address) {
            // That has the host's rules judged again.
            self.node.send_modify(|_| {});
        }
        let has_synced = self.has_synced();
        // Stale maps are in force again before anybody hears that the agent is ready.
        if has_synced && !self.shared.lock().state.synced {
            self.beat()?;
        }
        let not_ready = self.readiness.judge(
            &self.reconciler,
            self.host_report.as_ref(),
            self.table_report,
        );
        let mut current = self.shared.lock();
        current.last_turn = Instant::now();
        let state = &mut current.state;
        state.active = self.heartbeat.is_some();
        state.synced = has_synced;
        state.not_ready = not_ready;
        state.source_problem.clone_from(self.outage.latest());
        self.reconciler.problems.publish(state);
        Ok(())
    }
}
