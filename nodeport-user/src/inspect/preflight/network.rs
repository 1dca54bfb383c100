//! What the agent would do on this node's network, and whom it would meet there.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Result;
use nodeport_common::Family;
use rtnetlink::Handle;
use serde::Serialize;

use super::{Preflight, enumerate, unknown};
use crate::{
    dataplane::pins::Pins,
    host::{
        clsact, firewall,
        hooks::{self, Hooks},
        nat_table::{NEEDS, NatTable},
        netlink,
        node::Node,
        options::NetworkOptions,
        plan::{self, Hook, Plan, Point},
        route,
        snapshot::{Device, Snapshot},
        traffic_control,
    },
    inspect::rules::host::forwarding_off,
    report::finding::{Finding, Kind, Severity},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct PlannedInterface {
    pub name: String,
    pub hooks: Vec<&'static str>,
    pub node_port_addresses: Vec<IpAddr>,
}

impl Preflight {
    pub async fn check_network(
        &mut self,
        pins: &Pins,
        options: &NetworkOptions,
        node: &Node,
    ) -> Result<()> {
        let netlink = netlink::connect()?;
        let snapshot = match netlink::snapshot(&netlink).await {
            Ok(snapshot) => Snapshot {
                chosen_for_xdp: Hooks::new(pins.clone(), netlink.clone())
                    .with_xdp()
                    .filter(|_| options.keeps_xdp())
                    .collect(),
                ..snapshot
            },
            Err(error) => {
                self.add("network", Finding::error(Kind::Setup, format!("{error:#}")));
                return Ok(());
            }
        };
        let mut plan = plan::plan(&snapshot, options, node);
        self.interfaces = snapshot
            .devices
            .iter()
            .map(|device| planned(device, &snapshot, &plan))
            .collect();

        self.check_forwarding();
        let is_absent =
            |name: &&String| snapshot.devices.iter().all(|device| device.name != **name);
        if let Some(absent) = enumerate(options.uplinks.iter().filter(is_absent)) {
            self.add(
                "uplinks",
                Finding::warning(
                    Kind::Setup,
                    format!("--uplinks names no device in {absent}"),
                ),
            );
        }
        self.check_pods(options, node);
        let installed = Hooks::new(pins.clone(), netlink.clone());
        match traffic_control::obstacles(&installed, &netlink, &route::candidates(&snapshot, &plan))
            .await
        {
            Ok(found) => {
                let route = route::choose(
                    &mut plan,
                    &snapshot,
                    &BTreeSet::new(),
                    options.forward,
                    &firewall::read_once(),
                    &found,
                );
                self.pass("route", route.summary());
                self.route = Some(route);
            }
            Err(error) => self.add("route", unknown(&error)),
        }
        let table = NatTable::try_out().err().map(|error| {
            format!("the kernel refuses the host route's table ({error}), so flows that need it would be left to kube-proxy; {NEEDS}")
        });
        self.warn(
            "host-route",
            Ok(Vec::from_iter(
                table.map(|message| Finding::warning(Kind::HostRoute, message)),
            )),
            "the kernel accepts its table",
        );
        for (device, why) in &plan.spared_from_xdp {
            self.pass("xdp", format!("none on {device}: {why}"));
        }
        let neighbours = other_programs(pins, netlink, &snapshot, &plan).await;
        self.warn("hooks", neighbours, "no other program is on them");
        Ok(())
    }

    fn check_forwarding(&mut self) {
        let served = self
            .interfaces
            .iter()
            .flat_map(|interface| &interface.node_port_addresses);
        let mut families: Vec<_> = served.map(|&ip| Family::of(ip)).collect();
        families.sort();
        families.dedup();
        if families.is_empty() {
            self.add(
                "addresses",
                Finding::error(
                    Kind::Setup,
                    "no address would serve node ports; see --nodeport-addresses",
                ),
            );
        }
        // A dual-stack host may carry a single-stack cluster.
        let is_any_on = families
            .iter()
            .any(|&family| forwarding_off(family).is_none());
        for family in families {
            match forwarding_off(family) {
                Some(off) if is_any_on => self.add(
                    "forwarding",
                    Finding {
                        severity: Severity::Warning,
                        ..off
                    },
                ),
                Some(off) => self.add("forwarding", off),
                None => self.pass("forwarding", format!("on for {}", family.name())),
            }
        }
    }

    fn check_pods(&mut self, options: &NetworkOptions, node: &Node) {
        let cidrs = enumerate(&options.pod_cidrs).or(enumerate(&node.pod_cidrs));
        let devices = enumerate(&options.pod_interfaces);
        let is_guessing = cidrs.is_some() && options.pod_cidrs.is_empty() && devices.is_none();
        let ways = [
            cidrs.map(|cidrs| format!("in {cidrs}")),
            devices.map(|prefixes| format!("behind devices whose names start with {prefixes}")),
            is_guessing.then(|| "behind a container's device".to_owned()),
        ];
        match enumerate(ways.into_iter().flatten()) {
            Some(ways) => self.pass("pods", format!("this node's are the clients {ways}")),
            None => self.add(
                "pods",
                Finding::warning(Kind::Setup, "no pod range is known, so every client behind a container's device counts as this node's pod; \
                 pass --node-name, --pod-cidrs or --pod-interfaces"),
            ),
        }
    }
}

fn planned(device: &Device, snapshot: &Snapshot, plan: &Plan) -> PlannedInterface {
    let is_hooked = |&point: &Point| {
        plan.hooks.contains(&Hook {
            point,
            device: device.index,
        })
    };
    let is_served = |&ip: &IpAddr| {
        plan.addresses
            .get(&ip.into())
            .is_some_and(|address| address.serves_node_ports)
    };
    let addresses = snapshot
        .addresses_of(device.index)
        .map(|address| address.net.addr());
    PlannedInterface {
        name: device.name.clone(),
        hooks: Point::ALL
            .into_iter()
            .filter(is_hooked)
            .map(Point::name)
            .collect(),
        node_port_addresses: addresses.filter(is_served).collect(),
    }
}

async fn other_programs(
    pins: &Pins,
    netlink: Handle,
    snapshot: &Snapshot,
    plan: &Plan,
) -> Result<Vec<Finding>> {
    let installed = Hooks::new(pins.clone(), netlink.clone());
    let (mut with_xdp, mut with_tc) = (Vec::new(), Vec::new());
    for device in &snapshot.devices {
        for hook in Point::ALL.map(|point| Hook {
            point,
            device: device.index,
        }) {
            let ours = installed
                .inspect(hook)
                .await?
                .map(|attachment| attachment.program_id);
            if hook.point == Point::Xdp {
                let other = device.xdp_program.filter(|&id| Some(id) != ours);
                with_xdp.extend(other.map(|id| format!("{} (program {id})", device.name)));
            } else if plan.hooks.contains(&hook) {
                let has_filter = clsact::filters(&netlink, hook)
                    .await?
                    .iter()
                    .any(|filter| !filter.is_ours);
                let has_link = hooks::tcx_programs(hook).iter().any(|&id| Some(id) != ours);
                with_tc.extend(
                    (has_filter || has_link)
                        .then(|| format!("{} {}", device.name, hook.point.name())),
                );
            }
        }
    }
    let concerns = [
        enumerate(with_xdp).map(|devices| {
            format!("another XDP program is on {devices}; it stays and sees packets first, and nodeport forwards by TC there")
        }),
        enumerate(with_tc).map(|places| {
            format!(
                "other TC programs or filters are on {places}; nodeport goes before them, and they see the flows \
                 on the host route as they would under kube-proxy"
            )
        }),
    ];
    let concerns = concerns.into_iter().flatten();
    Ok(concerns
        .map(|message| Finding::warning(Kind::HookShadowed, message))
        .collect())
}
