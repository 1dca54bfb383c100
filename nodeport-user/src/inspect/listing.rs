//! The ports in this node's maps, with their backends' names and outcomes.

use anyhow::Result;
use serde::Serialize;

use crate::{
    config::Common,
    dataplane::{
        maps::Maps,
        outcomes::OutcomeMaps,
        pins::Pins,
        ports::{self, ServedPort},
        text::from_field,
    },
    report::{
        directory::Directory,
        health::{HealthReader, PortHealth},
    },
};

#[derive(Serialize)]
pub(crate) struct ListedPort {
    #[serde(flatten)]
    pub port: ServedPort,
    #[serde(flatten)]
    pub health: PortHealth,
    /// Such as `30080/TCP`.
    #[serde(skip)]
    pub label: String,
}

impl ListedPort {
    pub(crate) fn failed(&self) -> u64 {
        self.health.failed(self.port.is_udp())
    }
}

/// Those of one port number or of all, in the namespace of `-n` or in all.
pub(crate) fn read(
    common: &Common,
    maps: &Maps,
    directory: &Directory,
    only: Option<u16>,
) -> Result<Vec<ListedPort>> {
    let prefix = common
        .namespace
        .as_ref()
        .map(|namespace| format!("{namespace}/"));
    let served = ports::served(maps, |key, service| {
        only.is_none_or(|port| port == key.node_port)
            && (prefix.as_ref())
                .is_none_or(|prefix| from_field(&service.owner.service).starts_with(prefix))
    })?;
    let outcomes = OutcomeMaps::open_if_present(&Pins::new(&common.pin_dir))?;
    let reader = HealthReader::new(outcomes.as_ref(), directory)?;
    let listed = served.into_iter().map(|served| {
        Ok(ListedPort {
            health: reader.read(&served)?,
            label: served.label(),
            port: served.port,
        })
    });
    listed.collect()
}
