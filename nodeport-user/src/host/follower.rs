//! Keeps the hooks and the network maps in step with the host.
//!
//! It has a thread to itself, since attaching waits for RCU grace periods and Services must not.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use nodeport_common::{WirePort, interest::Bit};
use rtnetlink::Handle;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{
    attacher::Attacher,
    changes::{Changes, News},
    firewall::{self, Rules},
    grants::Grants,
    hooks::Hooks,
    links::Links,
    neighbours::Neighbours,
    netlink,
    node::Node,
    options::NetworkOptions,
    plan::{self, Hook, Plan, Point},
    route::{self, NatRule, RouteReport},
    routes::RouteChange,
    snapshot::Snapshot,
    sources, traffic_control,
};
use crate::dataplane::{host_route::HostMaps, maps::Maps, pins::Pins, programs::Programs};

/// Nothing announces that a link was attached or detached.
const AUDIT_PERIOD: Duration = Duration::from_secs(5);

/// How the last pass went.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostReport {
    /// Hooks that should be attached and are not, as device, hook and cause.
    pub missing_hooks: Vec<(String, Point, String)>,
    pub stack_only: Option<&'static str>,
    pub route: RouteReport,
    /// The NICs that `--mode auto` leaves to TC, and why.
    pub spared_from_xdp: Vec<(String, String)>,
    /// Why it failed, in which case the rest is of the last good pass.
    pub problem: Option<String>,
}

pub struct Follower {
    maps: Arc<Maps>,
    host_maps: HostMaps,
    grants: Grants,
    options: NetworkOptions,
    netlink: Handle,
    attacher: Attacher,
    /// What the maps hold, and what is attached; `None` until the first pass has looked.
    applied: Option<Plan>,
    chosen_for_xdp: BTreeSet<u32>,
    nat_rules: Option<Vec<NatRule>>,
}

impl Follower {
    pub fn new(
        pins: Pins,
        maps: Arc<Maps>,
        programs: Programs,
        options: NetworkOptions,
    ) -> Result<Self> {
        let netlink = netlink::connect()?;
        let hooks = Hooks::new(pins.clone(), netlink.clone());
        Ok(Self {
            chosen_for_xdp: hooks.with_xdp().filter(|_| options.keeps_xdp()).collect(),
            host_maps: HostMaps::open(&pins)?,
            grants: Grants::new(&pins, options.forward)?,
            attacher: Attacher::new(pins, hooks, programs, options.mode),
            maps,
            options,
            netlink,
            applied: None,
            nat_rules: None,
        })
    }

    pub(crate) fn offloading(mut self, is_wanted: bool) -> Self {
        self.grants.is_wanted = is_wanted;
        self
    }

    /// With the host's rules as they are now.
    pub async fn run(
        self,
        node: watch::Receiver<Option<Node>>,
        report: watch::Sender<Option<HostReport>>,
    ) -> Result<()> {
        let (_sender, rules) = watch::channel(Some(firewall::read_once()));
        self.follow(node, rules, report).await
    }

    /// Starts once the Node and the rules are known. A failed pass is retried, unless it is the first.
    pub(crate) async fn follow(
        mut self,
        mut node: watch::Receiver<Option<Node>>,
        mut rules: watch::Receiver<Option<Rules>>,
        report: watch::Sender<Option<HostReport>>,
    ) -> Result<()> {
        let changes = Changes::watch()?;
        let mut audit = tokio::time::interval(AUDIT_PERIOD);
        audit.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        node.wait_for(Option::is_some).await?;
        rules.wait_for(Option::is_some).await?;
        let mut neighbours = Neighbours::follow()?;

        let (mut is_audit, mut is_behind) = (true, true);
        let (mut snapshot, mut wanted) = (Snapshot::default(), Plan::default());
        loop {
            let facts = node.borrow_and_update().clone().unwrap_or_default();
            let current_rules = rules
                .borrow_and_update()
                .clone()
                .unwrap_or(Ok(Arc::default()));
            let pass = async {
                if is_behind {
                    snapshot = Snapshot {
                        chosen_for_xdp: self.chosen_for_xdp.clone(),
                        ..netlink::snapshot(&self.netlink).await?
                    };
                    self.grants.links = Links::read().context("cannot list the tunnels")?;
                    wanted = plan::plan(&snapshot, &self.options, &facts);
                    tracing::debug!(routes = snapshot.routes.len(), "listed the host's network");
                }
                self.apply(
                    &snapshot,
                    wanted.clone(),
                    &current_rules,
                    is_behind,
                    is_audit,
                )
                .await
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
            let next_pod = self.attacher.next_pod().filter(|_| !is_behind);
            let mut needs_pass = false;
            while !needs_pass {
                let mut news = News::default();
                tokio::select! {
                    event = neighbours.next_event() => {
                        if neighbours.absorb(event?, &self.grants.links)? {
                            self.maps.next_generation(|_| {})?;
                        }
                        continue;
                    }
                    () = changes.next(&mut news) => {}
                    changed = node.changed() => news.needs_dump = changed.map(|()| true)?,
                    changed = rules.changed() => needs_pass = changed.map(|()| true)?,
                    () = sleep_until(next_pod.unwrap_or_else(Instant::now)), if next_pod.is_some() => needs_pass = true,
                    _ = audit.tick() => (is_audit, needs_pass) = (true, true),
                }
                // One pass serves a whole burst.
                changes.drain(&mut news);
                is_behind |= news.needs_dump;
                if !is_behind && !news.routes.is_empty() {
                    // The pass reports what fails.
                    let outcome =
                        self.follow_routes(&news.routes, &mut snapshot, &mut wanted, &facts);
                    is_behind = outcome.unwrap_or(true);
                }
                needs_pass |= is_behind;
            }
        }
    }

    /// Writes what the changes mean for source addresses, and tells whether they may mean more.
    fn follow_routes(
        &mut self,
        changes: &[RouteChange],
        snapshot: &mut Snapshot,
        wanted: &mut Plan,
        node: &Node,
    ) -> Result<bool> {
        // After a failure the next pass writes everything.
        let mut applied = self.applied.take().unwrap_or_default();
        let mut has_other_devices = false;
        for change in changes {
            let old = sources::within(snapshot, &node.addresses, change.destination());
            has_other_devices |= change.apply(&mut snapshot.routes);
            let new = sources::within(snapshot, &node.addresses, change.destination());
            for (&(device, net), &source) in &new {
                let key = plan::prefix_key(device, net);
                if wanted.sources.insert(key, source.into()) != Some(source.into()) {
                    self.maps.sources.insert(&key, &source.into())?;
                    applied.sources.insert(key, source.into());
                }
            }
            for (device, net) in old.into_keys().filter(|key| !new.contains_key(key)) {
                let key = plan::prefix_key(device, net);
                self.maps.sources.remove(&key)?;
                wanted.sources.remove(&key);
                applied.sources.remove(&key);
            }
        }
        self.applied = Some(applied);
        self.maps.next_generation(|_| {})?;
        Ok(has_other_devices)
    }

    /// Addresses come last, so that a port is served only once its replies can be translated.
    async fn apply(
        &mut self,
        snapshot: &Snapshot,
        mut plan: Plan,
        rules: &Rules,
        has_changed: bool,
        is_audit: bool,
    ) -> Result<HostReport> {
        if let Some(old) = &self.applied {
            self.attacher.spare_new_pods(snapshot, old, &mut plan);
        }
        let candidates = route::candidates(snapshot, &plan);
        let traffic_control =
            traffic_control::obstacles(&self.attacher.hooks, &self.netlink, &candidates).await?;
        let frontends = self.maps.ports_at_addresses()?;
        let mut route = route::choose(
            &mut plan,
            snapshot,
            &frontends
                .iter()
                .filter_map(|(key, _)| key.address)
                .collect(),
            self.options.forward,
            rules,
            &traffic_control,
        );
        self.yield_ports(&route.nat_rules)?;
        let xdp_hooks = plan.hooks.iter().filter(|hook| hook.point == Point::Xdp);
        self.chosen_for_xdp
            .extend(xdp_hooks.map(|hook| hook.device));
        self.chosen_for_xdp
            .retain(|&index| snapshot.device(index).is_some());
        let old = self.applied.take();
        if old
            .as_ref()
            .is_none_or(|old| old.prefixes != plan.prefixes || old.sources != plan.sources)
        {
            self.maps.prefixes.mirror(&plan.prefixes)?;
            self.maps.sources.mirror(&plan.sources)?;
        }
        if has_changed
            || old.as_ref().is_none_or(|old| {
                (&old.interfaces, old.stack_only) != (&plan.interfaces, plan.stack_only)
            })
        {
            self.publish(&plan).await?;
        }

        let old_hooks = old.as_ref().map(|old| &old.hooks);
        let attaching = self
            .attacher
            .apply(snapshot, &plan.hooks, old_hooks, is_audit);
        if attaching.await? {
            self.publish(&plan).await?;
        }
        if old.as_ref().is_none_or(|old| {
            old.addresses != plan.addresses || old.address_devices != plan.address_devices
        }) {
            self.host_maps
                .address_devices
                .mirror(&plan.address_devices)?;
            self.maps.addresses.mirror(&plan.addresses)?;
            // For the flows whose source address has gone.
            self.maps.next_generation(|_| {})?;
        }
        if has_changed || is_audit {
            let devices: Vec<_> = snapshot.devices.iter().collect();
            self.grants.traffic_control =
                traffic_control::obstacles(&self.attacher.hooks, &self.netlink, &devices).await?;
        }
        let has_xdp = !self.chosen_for_xdp.is_empty();
        if self.grants.update(snapshot, rules, has_xdp, &mut route)? {
            // A flow that has lost a right finds out by its next sample.
            self.maps.next_generation(|_| {})?;
        }

        let report = HostReport {
            missing_hooks: self.attacher.missing(snapshot),
            stack_only: plan.stack_only,
            route,
            spared_from_xdp: plan.spared_from_xdp.clone(),
            problem: None,
        };
        self.applied = Some(plan);
        Ok(report)
    }

    fn yield_ports(&mut self, rules: &[NatRule]) -> Result<()> {
        if self.nat_rules.as_deref() == Some(rules) {
            return Ok(());
        }
        let mut words = vec![0; self.host_maps.yielded_ports.capacity() as usize];
        for port in rules.iter().flat_map(|rule| rule.ports.clone()).flatten() {
            let bit = Bit::of_node_port(WirePort::new(port));
            words[bit.word() as usize] |= bit.mask();
        }
        (0..)
            .zip(words)
            .try_for_each(|(index, word)| self.host_maps.yielded_ports.insert(&index, &word))?;
        self.nat_rules = Some(rules.into());
        Ok(())
    }

    /// Writes the devices and the host's traits, and has every flow find its hop again.
    async fn publish(&self, plan: &Plan) -> Result<()> {
        let mut interfaces = plan.interfaces.clone();
        for &device in &self.chosen_for_xdp {
            let point = Point::Xdp;
            let is_attached = self
                .attacher
                .hooks
                .inspect(Hook { point, device })
                .await?
                .is_some();
            interfaces
                .entry(device)
                .and_modify(|interface| interface.runs_our_xdp = is_attached);
        }
        self.maps.interfaces.mirror(&interfaces)?;
        self.maps.next_generation(|network| {
            network.stack_only = plan.stack_only.is_some();
            network.has_ipsec = plan.has_ipsec;
        })
    }
}
