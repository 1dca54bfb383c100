//! Keeps the nftables table in place, and teaches it the backends' addresses and ports.
//!
//! The programs learn an id only once the table has it.

use std::{
    collections::HashSet,
    net::IpAddr,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tokio::sync::watch;

use super::ids::Ids;
use crate::{
    agent::shared_state::SharedState,
    dataplane::{host_route::HostMaps, maps::Maps},
    host::nat_table::{Element, NEEDS, NatTable},
};

/// Transactions may come this far apart for ever, and closer for a short while.
const PACE: Duration = Duration::from_secs(2);
const BURST: u32 = 20;
/// After this many in a row, wider blocks are written ahead.
const BUSY: u32 = 4;
const LONGEST_WRITE: Duration = Duration::from_millis(500);
const USUAL_PORTS: [u16; 4] = [80, 443, 8080, 8443];

#[derive(Clone, Copy, Default)]
pub(crate) struct TableReport {
    /// The first attempt is over.
    pub(crate) has_started: bool,
    pub(crate) is_failing: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Doubt {
    None,
    MayBeChanged,
    IsChanged,
}

struct Wishes {
    addresses: Ids<IpAddr>,
    ports: Ids<u16>,
    doubt: Doubt,
}

impl Wishes {
    fn are_met(&self) -> bool {
        self.addresses.missing.is_empty() && self.ports.missing.is_empty()
    }

    fn elements(&self) -> Vec<Element> {
        let given = |(&value, &id)| (value, id);
        elements(
            self.addresses.given.iter().map(given),
            self.ports.given.iter().map(|(&port, &id)| (port, id)),
        )
    }
}

fn elements(
    addresses: impl Iterator<Item = (IpAddr, u32)>,
    ports: impl Iterator<Item = (u16, u32)>,
) -> Vec<Element> {
    let addresses = addresses.map(|(address, id)| Element::of_address(id, address));
    addresses
        .chain(ports.map(|(port, id)| Element::of_port(id, port)))
        .collect()
}

/// How other threads ask. The keeper never holds its lock across a transaction.
pub(crate) struct Orders {
    wishes: Mutex<Wishes>,
    has_work: Condvar,
}

impl Orders {
    fn lock(&self) -> MutexGuard<'_, Wishes> {
        self.wishes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn want(
        &self,
        addresses: impl IntoIterator<Item = IpAddr>,
        ports: impl IntoIterator<Item = u16>,
    ) {
        let mut wishes = self.lock();
        addresses
            .into_iter()
            .for_each(|address| wishes.addresses.want(address));
        ports.into_iter().for_each(|port| wishes.ports.want(port));
        if !wishes.are_met() {
            self.has_work.notify_one();
        }
    }

    pub(crate) fn are_met(&self) -> bool {
        self.lock().are_met()
    }

    pub(crate) fn doubt(&self, doubt: Doubt) {
        let mut wishes = self.lock();
        wishes.doubt = wishes.doubt.max(doubt);
        self.has_work.notify_one();
    }
}

pub(crate) struct Keeper {
    pub(crate) orders: Arc<Orders>,
    table: Result<NatTable, String>,
    maps: Arc<Maps>,
    host_maps: Arc<HostMaps>,
    /// When the transactions so far would have ended at the lasting pace.
    paid_until: Instant,
}

impl Keeper {
    pub(crate) fn new(maps: Arc<Maps>, host_maps: Arc<HostMaps>) -> Self {
        let wishes = Wishes {
            addresses: Ids::new(Default::default()),
            ports: Ids::new(Default::default()),
            doubt: Doubt::MayBeChanged,
        };
        Self {
            orders: Arc::new(Orders {
                wishes: Mutex::new(wishes),
                has_work: Condvar::new(),
            }),
            table: NatTable::open().map_err(|error| error.to_string()),
            maps,
            host_maps,
            paid_until: Instant::now(),
        }
    }

    pub(crate) fn netlink_port(&self) -> u32 {
        self.table.as_ref().map_or(0, NatTable::port)
    }

    pub(crate) fn run(
        mut self,
        report: &watch::Sender<TableReport>,
        shared: &SharedState,
    ) -> Result<()> {
        self.inherit()?;
        loop {
            let doubt = std::mem::replace(&mut self.orders.lock().doubt, Doubt::None);
            let outcome = self.work(doubt);
            let is_failing = outcome.is_err();
            shared.note_outcome("table", outcome);
            report.send_replace(TableReport {
                has_started: true,
                is_failing,
            });
            if is_failing {
                self.orders.doubt(Doubt::MayBeChanged);
                std::thread::sleep(PACE);
            }
            let is_idle = |wishes: &mut Wishes| wishes.are_met() && wishes.doubt == Doubt::None;
            drop(self.orders.has_work.wait_while(self.orders.lock(), is_idle));
        }
    }

    /// The backends that are being served may come from a release that had no ids.
    fn inherit(&self) -> Result<()> {
        let addresses = self
            .host_maps
            .address_ids
            .entries()?
            .into_iter()
            .map(|(address, id)| (address.ip(), id));
        let ports = self
            .host_maps
            .port_ids
            .entries()?
            .into_iter()
            .map(|(port, id)| (port as u16, id));
        let (mut addresses, mut ports) = (Ids::new(addresses.collect()), Ids::new(ports.collect()));
        let (served_addresses, served_ports) = self.served()?;
        let mut wishes = self.orders.lock();
        let Wishes {
            addresses: early_addresses,
            ports: early_ports,
            ..
        } = &*wishes;
        served_addresses
            .iter()
            .chain(&early_addresses.missing)
            .for_each(|&address| addresses.want(address));
        served_ports
            .iter()
            .chain(&early_ports.missing)
            .chain(&USUAL_PORTS)
            .for_each(|&port| ports.want(port));
        (wishes.addresses, wishes.ports) = (addresses, ports);
        Ok(())
    }

    fn served(&self) -> Result<(HashSet<IpAddr>, HashSet<u16>)> {
        let (mut addresses, mut ports) = (HashSet::new(), HashSet::new());
        for table in self.maps.backend_tables() {
            table.for_each(|_, backend| {
                addresses.insert(backend.wire.address.ip());
                ports.insert(backend.wire.port.number());
            })?;
        }
        Ok((addresses, ports))
    }

    fn work(&mut self, mut doubt: Doubt) -> Result<()> {
        if self.free_unused_ids()? {
            doubt = Doubt::IsChanged;
        }
        if doubt != Doubt::None {
            let restored = self.restore(doubt);
            self.host_maps
                .host_route
                .set_value(&restored.is_ok().into())?;
            restored.with_context(|| {
                format!("cannot set up the host route's table, so flows that need it are left to kube-proxy; {NEEDS}")
            })?;
        }
        self.add_missing()
            .context("cannot add backends to the host route's table, and will retry")
    }

    fn table(&mut self) -> Result<&mut NatTable> {
        self.table
            .as_mut()
            .map_err(|cause| anyhow::anyhow!("{cause}"))
    }

    fn restore(&mut self, doubt: Doubt) -> Result<()> {
        let elements = self.orders.lock().elements();
        if doubt == Doubt::MayBeChanged && self.table()?.holds(&elements).unwrap_or(false) {
            return Ok(());
        }
        self.keep_pace();
        Ok(self.table()?.rebuild(&elements)?)
    }

    /// Tells whether transactions have been frequent.
    fn keep_pace(&mut self) -> bool {
        let owed = self.paid_until.saturating_duration_since(Instant::now());
        self.paid_until = Instant::now() + owed + PACE;
        std::thread::sleep(owed.saturating_sub(PACE * BURST));
        owed > PACE * BUSY
    }

    fn add_missing(&mut self) -> Result<()> {
        if self.orders.are_met() {
            return Ok(());
        }
        let is_busy = self.keep_pace();
        let wishes = self.orders.lock();
        let (addresses, ports) = (
            wishes.addresses.propose(is_busy),
            wishes.ports.propose(is_busy),
        );
        drop(wishes);
        ensure!(
            addresses.len() + ports.len() > 0,
            "the backends have more addresses or target ports than it has ids"
        );
        self.table()?
            .add(&elements(addresses.iter().copied(), ports.iter().copied()))?;
        for (port, id) in ports {
            self.host_maps.port_ids.insert(&port.into(), &id)?;
            self.orders.lock().ports.give(port, id);
        }
        for (address, id) in addresses {
            self.host_maps.address_ids.insert(&address.into(), &id)?;
            self.orders.lock().addresses.give(address, id);
        }
        Ok(())
    }

    /// Only when they have run out. Tells whether it freed any, which the table still has.
    fn free_unused_ids(&mut self) -> Result<bool> {
        let is_crowded =
            |wishes: &Wishes| wishes.addresses.is_crowded() || wishes.ports.is_crowded();
        if !is_crowded(&self.orders.lock()) {
            return Ok(false);
        }
        let (addresses, ports) = self.served()?;
        let mut wishes = self.orders.lock();
        let (addresses, ports) = (
            wishes.addresses.free_all_but(&addresses),
            wishes.ports.free_all_but(&ports),
        );
        drop(wishes);
        addresses
            .iter()
            .try_for_each(|&address| self.host_maps.address_ids.remove(&address.into()))?;
        ports
            .iter()
            .try_for_each(|&port| self.host_maps.port_ids.remove(&port.into()))?;
        // A backend that was being written meanwhile has lost its id.
        std::thread::sleep(LONGEST_WRITE);
        let served = self.served()?;
        self.orders.want(served.0, served.1);
        Ok(addresses.len() + ports.len() > 0)
    }
}
