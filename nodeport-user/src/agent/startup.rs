//! What an agent does before it may write: check the host, open its source, and wait for the lock.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream::LocalBoxStream};
use kube::Client;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nodeport_common::Family;
use tokio::sync::oneshot;

use super::{
    installation::Loaded,
    lock::Lock,
    options::Options,
    source::{self, Update, Viewpoint},
};
use crate::{
    cluster::client::address_of,
    config::Common,
    dataplane::{pins::Pins, programs},
    host::forwarding,
};

const INSTALLATION_POLL: Duration = Duration::from_millis(100);

pub(super) struct Source {
    pub updates: LocalBoxStream<'static, Result<Update>>,
    pub description: String,
    pub api: Option<Client>,
}

pub(super) fn check_host(pins: &Pins) -> Result<()> {
    programs::require_supported_kernel()?;
    pins.require_bpffs()?;
    pins.has_known_layout()?;
    // A network plugin that starts later may yet turn it on.
    if let [Some(problem), Some(_)] = Family::ALL.map(forwarding::problem) {
        tracing::warn!("{problem}");
    }
    // Each health check port takes descriptors.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}

pub(super) async fn open_source(common: &Common, options: &Options) -> Result<Source> {
    let selector = options.service_selector.as_deref().unwrap_or_default();
    let viewpoint = Viewpoint {
        node_name: options.node_name.clone(),
        selector: selector.parse()?,
    };
    if let Some(dir) = &options.manifests {
        return Ok(Source {
            updates: source::folder::watch(dir, viewpoint)?.boxed_local(),
            description: dir.display().to_string(),
            api: None,
        });
    }
    let config = common.kube_config().await?;
    let description = address_of(&config);
    let client = source::api::client(config)?;
    let server = description.clone();
    let with_address = move |mut update: Update| {
        update.problem =
            (update.problem).map(|problem| format!("the API server at {server}: {problem}"));
        update
    };
    let updates = source::api::watch(client.clone(), viewpoint).map_ok(with_address);
    Ok(Source {
        updates: updates.boxed_local(),
        description,
        api: Some(client),
    })
}

/// A second agent loads before it waits, so that a version that cannot load fails while the first
/// still runs. It then says so on `verified`.
pub(super) async fn prepare_takeover(
    lock: Lock,
    pins: Pins,
    options: Options,
    verified: oneshot::Sender<()>,
) -> Result<(Lock, Loaded)> {
    let load = async || {
        let (pins, options) = (pins.clone(), options.clone());
        tokio::task::spawn_blocking(move || Loaded::new(&pins, &options)).await?
    };
    // Not before the holder has made the maps, which only one may do.
    while !lock.try_take()? {
        if !pins.is_installed()? {
            tokio::time::sleep(INSTALLATION_POLL).await;
            continue;
        }
        let early = load().await?;
        let _ = verified.send(());
        tracing::info!("standing by: another agent holds the lock");
        let lock = lock.take().await?;
        return match early.is_still_pinned() {
            true => Ok((lock, early)),
            false => Ok((lock, load().await?)),
        };
    }
    Ok((lock, load().await?))
}
