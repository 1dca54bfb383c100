//! The ports in this node's maps, with their backends' names and outcomes.

use std::net::SocketAddr;

use anyhow::Result;
use serde::Serialize;

use crate::{
    config::{Common, ports::Dialled},
    dataplane::{
        frontends::kind_name,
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
    pub frontend: &'static str,
    /// With its port, where that is no node port.
    pub address: Option<SocketAddr>,
    /// The node itself can dial it at its loopback addresses too.
    pub localhost: bool,
    /// Only some clients may use it.
    #[serde(rename = "hasSourceRanges")]
    pub has_source_ranges: bool,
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
    only: Option<Dialled>,
) -> Result<Vec<ListedPort>> {
    let prefix = common
        .namespace
        .as_ref()
        .map(|namespace| format!("{namespace}/"));
    let served = ports::served(maps, |key, service| {
        only.is_none_or(|only| key.is_among(only))
            && (prefix.as_ref())
                .is_none_or(|prefix| from_field(&service.owner.service).starts_with(prefix))
    })?;
    let outcomes = OutcomeMaps::open_if_present(&Pins::new(&common.pin_dir))?;
    let reader = HealthReader::new(outcomes.as_ref(), directory)?;
    let network = maps.network.value()?;
    let listed = served.into_iter().map(|served| {
        Ok(ListedPort {
            health: reader.read(&served)?,
            label: served.key.to_string(),
            frontend: match served.traits {
                None if network.leaves_node_ports => "localhost",
                traits => kind_name(traits),
            },
            address: served.key.socket(),
            localhost: network.serves_localhost && served.traits.is_none(),
            has_source_ranges: maps.guard(served.key)?.is_some(),
            port: served.port,
        })
    });
    listed.collect()
}
