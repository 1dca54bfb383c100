//! Which devices' flows may take the direct route, and what decided that. Pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use serde::{Deserialize, Serialize};

use super::{
    firewall::{Concerns, MAY_DROP, Ports, Rules, Ruleset},
    options::Forward,
    plan::Plan,
    snapshot::{Device, Framing, Kind, Snapshot},
    traffic_control::Presence,
};

/// Every pair is judged, so of more devices than this the rest take the host route.
const MOST_DEVICES: usize = 16;
const MOST_OBSTACLES: usize = 200;
pub(crate) const COST: &str =
    "until a flow is offloaded, it costs about what it does under kube-proxy";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RouteReport {
    /// Of flows from outside to other nodes: `direct`, `host`, or `mixed` where that depends on the device.
    pub outside: String,
    /// What keeps flows off the direct route, the deciding one first.
    pub obstacles: Vec<Obstacle>,
    /// What `--forward direct` has them skip.
    pub skipped: Vec<Obstacle>,
    /// The host's NAT rules that come before kube-proxy's.
    pub nat_rules: Vec<NatRule>,
    /// Rules that overwrite the priority, by which the programs name a backend to their table.
    pub priority_rules: Vec<String>,
    /// What keeps flows on the host route from being offloaded.
    pub offload_obstacles: Vec<Obstacle>,
    /// What leaves a tunnel's headers to its device.
    pub tunnel_obstacles: Vec<Obstacle>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Obstacle {
    pub cause: String,
    /// None where it is the whole host's.
    pub devices: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NatRule {
    pub rule: String,
    /// These are left to the host. None where the rule names no port.
    pub ports: Vec<Ports>,
}

impl Obstacle {
    /// Where it is a rule that drops or rejects, that rule.
    pub(crate) fn dropping_rule(&self) -> Option<&str> {
        self.cause.strip_suffix(MAY_DROP)?.strip_suffix(" may ")
    }
}

impl RouteReport {
    /// Which route flows from outside take, and why.
    pub(crate) fn summary(&self) -> String {
        let Some(Obstacle { cause, devices }) = self.obstacles.first() else {
            return "flows from outside to other nodes take the direct route".to_owned();
        };
        let others = match self.obstacles.len() - 1 {
            0 => String::new(),
            more => format!(" (and {more} more, which -o json lists)"),
        };
        let which = match self.outside == "host" {
            true => "flows from outside".to_owned(),
            false => format!("flows that cross {}", devices.join(", ")),
        };
        format!("{which} take the host route: {cause}{others}; {COST}")
    }
}

/// Those that a direct flow could cross, uplinks first.
pub(crate) fn candidates<'a>(snapshot: &'a Snapshot, plan: &Plan) -> Vec<&'a Device> {
    let routed: BTreeSet<_> = snapshot.routes.iter().filter(|route| !matches!(route.destination.addr(), IpAddr::V6(ip) if ip.is_unicast_link_local())).map(|route| route.device).collect();
    let is_candidate = |device: &&Device| {
        let interface = &plan.interfaces[&device.index];
        let is_in_use = routed.contains(&device.index) || plan.uplinks.contains(&device.index);
        is_in_use
            && !interface.faces_workloads
            && device.kind != Kind::Loopback
            && device.framing != Framing::Unsupported
    };
    let mut devices: Vec<_> = snapshot.devices.iter().filter(is_candidate).collect();
    devices.sort_by_key(|device| !plan.uplinks.contains(&device.index));
    devices
}

/// The devices that each cause bars, in the order found.
#[derive(Default)]
struct Findings {
    causes: Vec<(String, BTreeSet<u32>)>,
    positions: BTreeMap<String, usize>,
    barred: BTreeSet<u32>,
    others: Concerns,
}

impl Findings {
    fn bar(&mut self, device: u32, cause: String) {
        self.barred.insert(device);
        let position = *self
            .positions
            .entry(cause.clone())
            .or_insert(self.causes.len());
        match self.causes.get_mut(position) {
            Some((_, devices)) => devices.extend([device]),
            None => self.causes.push((cause, [device].into())),
        }
    }

    fn read_rules(
        &mut self,
        rules: &Ruleset,
        snapshot: &Snapshot,
        frontends: &BTreeSet<IpAddr>,
        devices: &[&Device],
    ) {
        let addresses: Vec<_> = snapshot
            .addresses
            .iter()
            .map(|address| address.net.addr())
            .chain(frontends.iter().copied())
            .collect();
        let addresses = snapshot.local_routes.is_empty().then_some(&addresses[..]);
        // What stops a pair is blamed on its later device, unless the earlier is barred by itself.
        for (position, &device) in devices.iter().enumerate() {
            let earlier = devices[..position]
                .iter()
                .filter(|other| !self.barred.contains(&other.index));
            let pairs: Vec<_> = earlier
                .flat_map(|&other| [(other, device), (device, other)])
                .collect();
            for (client_side, backend_side) in [(device, device)].into_iter().chain(pairs) {
                let concerns = rules.concerns(client_side, backend_side, addresses);
                concerns
                    .obstacles
                    .into_iter()
                    .for_each(|cause| self.bar(device.index, cause));
                self.others.sets_marks |= concerns.sets_marks;
                self.others.rivals.extend(concerns.rivals);
                self.others.tag_erasers.extend(concerns.tag_erasers);
            }
        }
    }
}

/// Closes the plan's direct route where it must be. `traffic_control` has what is on the candidates,
/// and `frontends` the addresses that are dialled beside the host's.
pub(crate) fn choose(
    plan: &mut Plan,
    snapshot: &Snapshot,
    frontends: &BTreeSet<IpAddr>,
    forward: Forward,
    rules: &Rules,
    traffic_control: &[Presence],
) -> RouteReport {
    let all = candidates(snapshot, plan);
    let (judged, rest) = all.split_at(all.len().min(MOST_DEVICES));
    let mut found = Findings::default();
    let host_wide = [
        rules.as_ref().err().cloned(),
        snapshot
            .assigns_helpers
            .then(|| "net.netfilter.nf_conntrack_helper gives them helpers".to_owned()),
    ];
    if let Ok(rules) = rules {
        found.read_rules(rules, snapshot, frontends, judged);
    }
    for device in &all {
        host_wide
            .iter()
            .flatten()
            .for_each(|cause| found.bar(device.index, cause.clone()));
        for Presence { what, .. } in traffic_control
            .iter()
            .filter(|found| found.device == device.index)
        {
            found.bar(
                device.index,
                format!("{what} of {} may act on them", device.name),
            );
        }
    }
    for device in rest {
        found.bar(
            device.index,
            format!("only {MOST_DEVICES} devices' rules are read"),
        );
    }
    if snapshot.has_mark_rules && found.others.sets_marks {
        plan.stack_only
            .get_or_insert("the host routes by firewall mark");
    }

    let name = |&index: &u32| Some(snapshot.device(index)?.name.clone());
    let describe = |(cause, devices): (String, BTreeSet<u32>)| Obstacle {
        cause,
        devices: devices.iter().filter_map(name).collect(),
    };
    let mut obstacles: Vec<_> = found
        .causes
        .into_iter()
        .take(MOST_OBSTACLES)
        .map(describe)
        .collect();
    let mut report = RouteReport {
        priority_rules: found.others.tag_erasers.into_iter().collect(),
        ..RouteReport::default()
    };
    let rivals: BTreeMap<_, _> = found.others.rivals.into_iter().collect();
    report.nat_rules = rivals
        .into_iter()
        .map(|(rule, ports)| NatRule {
            rule,
            ports: ports.unwrap_or_default(),
        })
        .collect();

    match plan.stack_only {
        Some(cause) => obstacles.insert(
            0,
            Obstacle {
                cause: cause.to_owned(),
                devices: Vec::new(),
            },
        ),
        None if forward == Forward::Direct => {
            (report.skipped, found.barred) = (std::mem::take(&mut obstacles), BTreeSet::new())
        }
        None if !all.is_empty() && found.barred.len() == all.len() => {
            plan.stack_only = Some("the host's rules may act on them")
        }
        None => {}
    }
    // A device that was not judged, such as a pod's, may have any rule.
    let open: BTreeSet<_> = all
        .iter()
        .map(|device| device.index)
        .filter(|index| !found.barred.contains(index))
        .collect();
    for interface in plan.interfaces.values_mut() {
        interface.host_route_only =
            forward != Forward::Direct && !open.contains(&interface.routed_ifindex);
    }
    let is_barred = |uplink| found.barred.contains(uplink);
    report.outside = match () {
        () if obstacles.is_empty() => "direct",
        () if plan.stack_only.is_some() || plan.uplinks.iter().all(is_barred) => "host",
        () => "mixed",
    }
    .to_owned();
    RouteReport {
        obstacles,
        ..report
    }
}
