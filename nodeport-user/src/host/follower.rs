//! Keeps the hooks and the network maps in step with the host.
//!
//! It has a thread to itself, since attaching waits for RCU grace periods and Services must not.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    os::fd::AsFd,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use futures::{FutureExt, StreamExt, TryStreamExt};
use nodeport_common::Network;
use rtnetlink::{
    Handle, MulticastGroup as Group,
    packet_core::{NetlinkMessage, NetlinkPayload},
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Message,
        neighbour::{NeighbourAttribute, NeighbourMessage},
    },
};
use tokio::sync::watch;

use super::{
    hooks::Hooks,
    ipsec::PolicyWatch,
    netlink,
    options::{Mode, NetworkOptions},
    plan::{self, Hook, Plan, Point},
    snapshot::{Device, Snapshot},
};
use crate::{
    dataplane::{maps::Maps, pins::Pins, programs::Programs, sys},
    services::objects::Node,
};

/// Nothing announces that a link was detached or a filter deleted.
const AUDIT_PERIOD: Duration = Duration::from_secs(5);

const GROUPS: &[Group] = &[
    Group::Link,
    Group::Neigh,
    Group::Ipv4Ifaddr,
    Group::Ipv6Ifaddr,
    Group::Ipv4Route,
    Group::Ipv6Route,
    Group::Ipv4Rule,
    Group::Ipv6Rule,
    Group::Ipv4Netconf,
    Group::Ipv6Netconf,
    Group::Nexthop,
];

/// How the last pass went.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostReport {
    /// Hooks that should be attached and are not, as device, hook and cause.
    pub missing_hooks: Vec<(String, Point, String)>,
    pub stack_only: Option<&'static str>,
    /// Why it failed, in which case the rest is of the last good pass.
    pub problem: Option<String>,
}

pub struct Follower {
    pins: Pins,
    maps: Arc<Maps>,
    programs: Programs,
    options: NetworkOptions,
    netlink: Handle,
    hooks: Hooks,
    /// What the maps hold, and what is attached; `None` until the first pass has looked.
    applied: Option<Plan>,
    chosen_for_xdp: BTreeSet<u32>,
    pinned_programs: BTreeSet<&'static str>,
    failures: BTreeMap<Hook, String>,
    /// The link address of each neighbour, by device and network address.
    neighbours: HashMap<(u32, String), Vec<u8>>,
}

impl Follower {
    pub fn new(
        pins: Pins,
        maps: Arc<Maps>,
        programs: Programs,
        options: NetworkOptions,
    ) -> Result<Self> {
        let netlink = netlink::connect()?;
        Ok(Self {
            hooks: Hooks::new(pins.clone(), netlink.clone()),
            pins,
            maps,
            programs,
            options,
            netlink,
            applied: None,
            chosen_for_xdp: BTreeSet::new(),
            pinned_programs: BTreeSet::new(),
            failures: BTreeMap::new(),
            neighbours: HashMap::new(),
        })
    }

    /// Starts once the Node is known. A failed pass is retried, unless it is the first.
    pub async fn run(
        mut self,
        mut node: watch::Receiver<Option<Node>>,
        report: watch::Sender<Option<HostReport>>,
    ) -> Result<()> {
        let (connection, _, mut events) = rtnetlink::new_multicast_connection(GROUPS)
            .context("cannot watch the host's network")?;
        tokio::spawn(connection);
        let ipsec = PolicyWatch::new()?;
        let mut audit = tokio::time::interval(AUDIT_PERIOD);
        audit.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        node.wait_for(Option::is_some).await?;
        self.load_neighbours().await?;

        let (mut is_audit, mut is_behind) = (true, true);
        let mut snapshot = Snapshot::default();
        loop {
            let facts = node.borrow_and_update().clone().unwrap_or_default();
            let pass = async {
                if is_behind {
                    snapshot = Snapshot {
                        chosen_for_xdp: self.chosen_for_xdp.clone(),
                        ..netlink::snapshot(&self.netlink).await?
                    };
                }
                self.apply(&snapshot, &facts, is_behind, is_audit).await
            };
            let outcome = match (pass.await, report.borrow().clone()) {
                (Ok(outcome), _) => outcome,
                (Err(error), None) => return Err(error),
                (Err(error), Some(last)) => {
                    let problem =
                        format!("cannot follow the host's network, and will retry: {error:#}");
                    if last.problem.is_none() {
                        tracing::warn!("{problem}");
                    }
                    HostReport {
                        problem: Some(problem),
                        ..last
                    }
                }
            };
            is_behind = outcome.problem.is_some();
            report.send_if_modified(|last| last.replace(outcome.clone()) != Some(outcome));

            is_audit = false;
            let mut has_news = false;
            while !has_news && !is_audit {
                tokio::select! {
                    event = events.next() => {
                        let (event, _) = event.context("the netlink socket has closed")?;
                        has_news = self.absorb(event).await?;
                    }
                    () = ipsec.changed() => has_news = true,
                    changed = node.changed() => has_news = changed.map(|()| true)?,
                    _ = audit.tick() => is_audit = true,
                }
            }
            // One pass serves a whole burst.
            while let Some(Some((event, _))) = events.next().now_or_never() {
                has_news |= self.absorb(event).await?;
            }
            while ipsec.changed().now_or_never().is_some() {
                has_news = true;
            }
            is_behind |= has_news;
        }
    }

    /// Tells whether the event calls for a new snapshot.
    async fn absorb(&mut self, event: NetlinkMessage<Message>) -> Result<bool> {
        let has_moved = match event.payload {
            NetlinkPayload::InnerMessage(Message::NewNeighbour(neighbour)) => {
                self.note_neighbour(&neighbour, true)
            }
            NetlinkPayload::InnerMessage(Message::DelNeighbour(neighbour)) => {
                self.note_neighbour(&neighbour, false)
            }
            NetlinkPayload::InnerMessage(Message::GetNeighbour(_)) => false,
            NetlinkPayload::Overrun(_) => return self.load_neighbours().await.map(|()| true),
            _ => return Ok(true),
        };
        if has_moved {
            self.invalidate_hops(|_| {})?;
        }
        Ok(false)
    }

    async fn load_neighbours(&mut self) -> Result<()> {
        let neighbours: Vec<_> = self
            .netlink
            .neighbours()
            .get()
            .execute()
            .try_collect()
            .await?;
        self.neighbours.clear();
        for neighbour in &neighbours {
            self.note_neighbour(neighbour, true);
        }
        Ok(())
    }

    /// Tells whether a link address that flows may have cached is no longer right.
    fn note_neighbour(&mut self, neighbour: &NeighbourMessage, exists: bool) -> bool {
        if !matches!(
            neighbour.header.family,
            AddressFamily::Inet | AddressFamily::Inet6
        ) {
            return false;
        }
        let (mut key, mut link_address) = ((neighbour.header.ifindex, String::new()), None);
        for attribute in &neighbour.attributes {
            match attribute {
                NeighbourAttribute::Destination(address) => key.1 = format!("{address:?}"),
                NeighbourAttribute::LinkLayerAddress(address) if exists => {
                    link_address = Some(address)
                }
                _ => {}
            }
        }
        let old = match link_address {
            Some(address) => self.neighbours.insert(key, address.clone()),
            None => self.neighbours.remove(&key),
        };
        old.is_some_and(|old| Some(&old) != link_address)
    }

    fn invalidate_hops(&self, edit: impl FnOnce(&mut Network)) -> Result<()> {
        let mut network = self.maps.network.value()?;
        network.generation = network.generation.wrapping_add(1).max(1);
        edit(&mut network);
        self.maps.network.set_value(&network)
    }

    /// Addresses come last, so that a port is served only once its replies can be translated.
    async fn apply(
        &mut self,
        snapshot: &Snapshot,
        node: &Node,
        has_changed: bool,
        is_audit: bool,
    ) -> Result<HostReport> {
        let plan = plan::plan(snapshot, &self.options, node);
        let xdp_hooks = plan.hooks.iter().filter(|hook| hook.point == Point::Xdp);
        self.chosen_for_xdp = xdp_hooks.map(|hook| hook.device).collect();
        let old = self.applied.take();
        let had_failures = self.failures.clone();
        if old
            .as_ref()
            .is_none_or(|old| old.prefixes != plan.prefixes || old.sources != plan.sources)
        {
            self.maps.prefixes.mirror(&plan.prefixes)?;
            self.maps.sources.mirror(&plan.sources)?;
        }
        if has_changed {
            self.publish(&plan).await?;
        }

        self.failures.retain(|hook, _| plan.hooks.contains(hook));
        let is_new = |hook: &Hook| old.as_ref().is_none_or(|old| !old.hooks.contains(hook));
        let mut has_attached_xdp = false;
        for &hook in plan.hooks.iter().filter(|hook| is_audit || is_new(hook)) {
            // Drivers may reset the link for each attempt at XDP, so a refusal is final.
            let is_refused = hook.point == Point::Xdp && had_failures.contains_key(&hook);
            if let Some(device) = snapshot.device(hook.device).filter(|_| !is_refused) {
                has_attached_xdp |= self.attach(hook, device).await? && hook.point == Point::Xdp;
            }
        }
        if old
            .as_ref()
            .is_none_or(|old| !old.hooks.is_subset(&plan.hooks))
        {
            self.hooks
                .detach_all_but(&snapshot.devices, |hook| plan.hooks.contains(hook))
                .await?;
        }
        if has_attached_xdp || self.failures != had_failures {
            self.publish(&plan).await?;
        }
        if old
            .as_ref()
            .is_none_or(|old| old.addresses != plan.addresses)
        {
            self.maps.addresses.mirror(&plan.addresses)?;
        }

        let describe = |(hook, cause): (&Hook, &String)| {
            Some((
                snapshot.device(hook.device)?.name.clone(),
                hook.point,
                cause.clone(),
            ))
        };
        let report = HostReport {
            missing_hooks: self.failures.iter().filter_map(describe).collect(),
            stack_only: plan.stack_only,
            problem: None,
        };
        self.applied = Some(plan);
        Ok(report)
    }

    /// Writes the devices and the host's traits, and has every flow find its hop again.
    async fn publish(&self, plan: &Plan) -> Result<()> {
        let mut interfaces = plan.interfaces.clone();
        for &device in &self.chosen_for_xdp {
            let point = Point::Xdp;
            let is_attached = self.hooks.inspect(Hook { point, device }).await?.is_some();
            interfaces
                .entry(device)
                .and_modify(|interface| interface.runs_our_xdp = is_attached);
        }
        self.maps.interfaces.mirror(&interfaces)?;
        self.invalidate_hops(|network| {
            network.stack_only = plan.stack_only.is_some();
            network.has_ipsec = plan.has_ipsec;
        })
    }

    /// Tells whether it attached where nothing of ours was. One device's refusal is recorded, not fatal.
    async fn attach(&mut self, hook: Hook, device: &Device) -> Result<bool> {
        let name = hook.point.program(device.framing);
        let program = match self.programs.load(name) {
            Ok(program) => program,
            Err(error) => {
                self.note_failure(hook, device, &error);
                return Ok(false);
            }
        };
        if self.pinned_programs.insert(name) {
            self.pins.pin_program(name, program.as_fd())?;
        }
        let present = self.hooks.inspect(hook).await.ok().flatten();
        if present.as_ref().map(|present| present.program_id)
            == Some(sys::program_id(program.as_fd())?)
        {
            return Ok(false);
        }
        match self.hooks.attach(hook, program.as_fd()).await {
            Ok(()) => {
                tracing::debug!(device = device.name, hook = hook.point.name(), "attached");
                self.failures.remove(&hook);
                return Ok(present.is_none());
            }
            // The device has gone since the snapshot, and the next pass will know.
            Err(_) if nix::net::if_::if_indextoname(hook.device).is_err() => {}
            Err(error) => self.note_failure(hook, device, &error),
        }
        Ok(false)
    }

    fn note_failure(&mut self, hook: Hook, device: &Device, error: &anyhow::Error) {
        let cause = match hook.point {
            Point::Xdp => format!("{error:#}; the next agent tries again"),
            _ => format!("{error:#}"),
        };
        if self.failures.insert(hook, cause.clone()).is_some() {
            return;
        }
        let device = device.name.as_str();
        if hook.point == Point::Xdp && self.options.mode == Mode::Auto {
            tracing::info!(device, "forwarding by TC, without XDP: {cause}");
        } else {
            tracing::warn!(device, hook = hook.point.name(), "cannot attach: {cause}");
        }
    }
}
