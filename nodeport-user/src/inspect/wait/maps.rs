//! Watches one node's maps.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Progress, State};
use crate::{
    config::{Common, ports::Dialled},
    dataplane::ports,
    inspect::{survey::node::Entry, view::View},
    report::{liveness::Doubt, state},
    text::counted,
};

/// The kernel does not announce changes to a map.
const POLL_PERIOD: Duration = Duration::from_millis(2);
/// After an uninstall and a new start, the maps that are open are no longer the pinned ones.
const REOPEN_PERIOD: Duration = Duration::from_millis(500);

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Goal {
    pub(crate) port: u16,
    /// `None` for a node port.
    #[serde(default)]
    pub(crate) address: Option<IpAddr>,
    /// Programmed, or else removed.
    pub(crate) is_programmed: bool,
    /// `namespace/name`
    pub(crate) service: Option<String>,
    /// What the API says about that Service now; `None` inside if there is none.
    pub(crate) current: View<Option<Current>>,
    pub(crate) min_backends: usize,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Current {
    pub(crate) uid: String,
    /// Each protocol and family in which it has the port, such as `TCP/IPv4`.
    pub(crate) entries: Vec<String>,
}

impl Goal {
    pub fn new(
        port: u16,
        is_programmed: bool,
        service: Option<String>,
        min_backends: usize,
    ) -> Self {
        Self {
            port,
            address: None,
            is_programmed,
            service,
            current: View::Known(None),
            min_backends,
        }
    }

    pub(crate) fn dialled(&self) -> Dialled {
        Dialled {
            address: self.address,
            port: self.port,
        }
    }

    pub async fn wait_here(&self, common: &Common, timeout: Duration) -> Result<Progress> {
        let started = Instant::now();
        let (mut maps, mut opened) = (common.maps()?, started);
        let reads_manifests = self.service.is_some()
            && matches!(state::query(&common.run_dir), Ok(Some(agent)) if agent.reads_manifests);
        loop {
            let entries: Vec<_> = ports::served_at(&maps, self.dialled())?
                .into_iter()
                .map(Entry::from)
                .collect();
            let mut progress = self.judge(&entries, reads_manifests);
            if progress.state == State::Reached
                && let Some(doubt) = Doubt::about(&maps, &common.run_dir)?
            {
                progress.detail += &format!(", but {doubt}");
                if self.is_programmed && matches!(doubt, Doubt::Unattended(_)) {
                    progress.state = State::TimedOut;
                }
            }
            if progress.state != State::TimedOut || started.elapsed() >= timeout {
                if self.is_programmed && maps.is_bypassed()? {
                    progress.detail += ", but bypass is on";
                }
                return Ok(progress);
            }
            tokio::time::sleep(POLL_PERIOD).await;
            if opened.elapsed() > REOPEN_PERIOD {
                (maps, opened) = (common.maps()?, Instant::now());
            }
        }
    }

    /// How a wait that ended now would end.
    fn judge(&self, entries: &[Entry], reads_manifests: bool) -> Progress {
        let is_meant = |entry: &&Entry| {
            self.service
                .as_ref()
                .is_none_or(|name| *name == entry.service)
        };
        let mut meant: Vec<_> = entries.iter().filter(is_meant).collect();
        let not_yet = |detail: String| Progress::new(State::TimedOut, detail);
        let Some(Entry { service, .. }) = meant.first().copied() else {
            return match (self.is_programmed, entries.first()) {
                (false, None) => Progress::new(State::Reached, "is not in the maps"),
                (false, Some(other)) => {
                    Progress::new(State::Reached, format!("has passed to {}", other.service))
                }
                (true, Some(other)) => {
                    not_yet(format!("is programmed for {} instead", other.service))
                }
                (true, None) => not_yet(format!("is not in the maps{}", self.objection())),
            };
        };
        if !self.is_programmed {
            return not_yet(format!("is still programmed for {service}"));
        }
        // A Service from a folder of manifests has no API to compare it with, and seldom a UID.
        if self.service.is_some()
            && !reads_manifests
            && meant.iter().any(|entry| !entry.uid.is_empty())
        {
            let current = match &self.current {
                View::Known(current) => current.as_ref(),
                View::Unknown(reason) => {
                    return Progress::new(
                        State::Unknown,
                        format!("cannot learn the current UID of {service}: {reason}"),
                    );
                }
            };
            let is_current = |current: &&Current| {
                meant.iter().all(|entry| {
                    entry.uid == current.uid && current.entries.contains(&entry.label())
                })
            };
            let Some(current) = current.filter(is_current) else {
                return not_yet(format!(
                    "is programmed for an earlier {service}{}",
                    self.objection()
                ));
            };
            if meant.len() < current.entries.len() {
                return not_yet(format!(
                    "is programmed for only some protocols or families of {service}"
                ));
            }
        }
        meant.sort_by_key(|entry| entry.backends.len());
        let poorest = meant[0];
        let detail = format!(
            "is programmed for {service} with {}",
            counted(poorest.backends.len(), "backend")
        );
        match poorest.backends.len() >= self.min_backends {
            true => Progress::new(State::Reached, detail),
            false => not_yet(format!(
                "{detail} for {}, short of {}",
                poorest.label(),
                self.min_backends
            )),
        }
    }

    /// Why the API would never let the goal be reached as things are.
    fn objection(&self) -> String {
        match (&self.service, &self.current) {
            (Some(name), View::Known(None)) => format!("; there is no Service {name}"),
            (Some(name), View::Known(Some(current))) if current.entries.is_empty() => {
                let kind = self.address.map_or("a nodePort", |_| "an address and port");
                format!("; it is not {kind} of {name}")
            }
            _ => String::new(),
        }
    }
}
