//! The thread on which the lock's holder answers questions and looks round the host, so that neither
//! delays a write to the maps.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::{endpoints::Endpoints, events::Announcer, state_socket};
use crate::{
    agent::{failover::Failover, options::Options, shared_state::SharedState, threads::Threads},
    config::Common,
    dataplane::{maps::Maps, outcomes::OutcomeMaps, pins::Pins},
    host::firewall,
    report::{
        collisions::{self, Overlap},
        directory, host_sockets, state,
    },
};

/// Nothing announces a new listener.
const SCAN_PERIOD: Duration = Duration::from_secs(2);
/// However fast Services change.
const SCAN_PAUSE: Duration = Duration::from_millis(250);
const KUBE_PROXY_PERIOD: Duration = Duration::from_secs(5);
const KNOWN_KUBE_PROXY_PERIOD: Duration = Duration::from_secs(60);

pub(crate) fn start(
    common: &Common,
    options: &Options,
    shared: Arc<SharedState>,
    maps: Arc<Maps>,
    threads: &Threads,
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let listen = |path: PathBuf, loss: &str| {
        let _inside = runtime.enter();
        let listener = state_socket::listen(&path);
        listener
            .inspect_err(|error| tracing::warn!("{loss}: {error:#}"))
            .ok()
    };
    let listener = listen(
        state::socket_path(&common.run_dir),
        "`nodeport status` will not find this agent",
    );
    let directory = listen(
        directory::socket_path(&common.run_dir),
        "the commands will name no pods",
    );
    let outcomes = OutcomeMaps::open(&Pins::new(&common.pin_dir))?;
    let failover = Failover::new(maps.clone(), outcomes, shared.clone());
    let endpoints = Endpoints::new(
        shared.clone(),
        Pins::new(&common.pin_dir),
        maps.clone(),
        options.metrics_ports,
    );
    let announcer = Announcer::new(
        shared.clone(),
        options.manifests.is_none().then(|| common.clone()),
    );
    let (address, needs_kube_proxy) = (options.listen, options.stale_after.is_none());
    let observe = async move {
        let answer = async {
            loop {
                let asker = state_socket::next_asker(listener.as_ref()).await;
                state_socket::answer(asker, shared.state());
            }
        };
        let tell_names = async {
            loop {
                let asker = state_socket::next_asker(directory.as_ref()).await;
                state_socket::answer(asker, shared.directory.listing(|_| true));
            }
        };
        let find_kube_proxy = async {
            if !needs_kube_proxy {
                return;
            }
            loop {
                let is_found = spawn_blocking(firewall::has_kube_proxy)
                    .await
                    .unwrap_or(false);
                if is_found {
                    shared.note_kube_proxy();
                }
                sleep(if is_found {
                    KNOWN_KUBE_PROXY_PERIOD
                } else {
                    KUBE_PROXY_PERIOD
                })
                .await;
            }
        };
        tokio::join!(
            endpoints.serve(address),
            answer,
            tell_names,
            failover.run(),
            find_kube_proxy,
            find_collisions(&shared, maps),
            announcer.run(),
        );
    };
    let observe = move || {
        runtime.block_on(observe);
        Ok(())
    };
    threads.start("observer", observe).map(drop)
}

async fn find_collisions(shared: &Arc<SharedState>, maps: Arc<Maps>) {
    let (mut known, mut is_failing) = (Vec::new(), false);
    loop {
        let started = Instant::now();
        let scan = {
            let (shared, maps, known) = (shared.clone(), maps.clone(), known.clone());
            spawn_blocking(move || publish_collisions(&shared, &maps, &known))
        };
        match scan.await.unwrap_or_else(|panic| Err(panic.into())) {
            Ok(overlaps) => (known, is_failing) = (overlaps, false),
            Err(_) if is_failing => {}
            Err(error) => {
                tracing::warn!("cannot look for collisions, and will retry: {error:#}");
                is_failing = true;
            }
        }
        // A host with very many sockets is scanned less often.
        sleep(SCAN_PAUSE.max(started.elapsed() * 4)).await;
        let _ = timeout(SCAN_PERIOD - SCAN_PAUSE, shared.ports_changed.notified()).await;
    }
}

fn publish_collisions(
    shared: &SharedState,
    maps: &Maps,
    known: &[Overlap],
) -> Result<Vec<Overlap>> {
    let backend_ports = shared.lock().state.backend_ports.clone();
    let overlaps = collisions::scan(maps, &backend_ports)?;
    if overlaps != known {
        let collisions = collisions::name_holders(&overlaps);
        shared.lock().state.collisions = collisions;
    }
    let host_sockets = host_sockets::scan(maps)?;
    shared.lock().host_sockets = host_sockets;
    Ok(overlaps)
}
