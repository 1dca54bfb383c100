//! What the agent would do on this node's network, and whom it would meet there.

use std::net::IpAddr;

use anyhow::Result;
use nodeport_common::Family;
use rtnetlink::Handle;
use serde::Serialize;

use super::{Grade, Preflight, enumerate};
use crate::{
    dataplane::pins::Pins,
    forwarding,
    host::{
        clsact,
        hooks::{self, Hooks},
        netlink,
        options::{Forward, NetworkOptions},
        plan::{self, Hook, Plan, Point},
        snapshot::{Device, Snapshot},
    },
    services::objects::Node,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PlannedInterface {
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
            Ok(snapshot) => snapshot,
            Err(error) => {
                self.add("network", Grade::Failed, format!("{error:#}"));
                return Ok(());
            }
        };
        let plan = plan::plan(&snapshot, options, node);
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
                Grade::Warning,
                format!("--uplinks names no device in {absent}"),
            );
        }
        self.check_pods(options, node);
        self.check_route(options, &plan);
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
                Grade::Failed,
                "no address would serve node ports; see --nodeport-addresses",
            );
        }
        // A dual-stack host may carry a single-stack cluster.
        let is_any_on = families
            .iter()
            .any(|&family| forwarding::problem(family).is_none());
        for family in families {
            match forwarding::problem(family) {
                Some(problem) if is_any_on => self.add("forwarding", Grade::Warning, problem),
                Some(problem) => self.add("forwarding", Grade::Failed, problem),
                None => self.add("forwarding", Grade::Ok, format!("on for {}", family.name())),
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
            Some(ways) => self.add("pods", Grade::Ok, format!("this node's are the clients {ways}")),
            None => self.add(
                "pods",
                Grade::Warning,
                "no pod range is known, so every client behind a container's device counts as this node's pod; \
                 pass --node-name, --pod-cidrs or --pod-interfaces",
            ),
        }
    }

    fn check_route(&mut self, options: &NetworkOptions, plan: &Plan) {
        let Some(why) = plan.stack_only else {
            return self.add(
                "route",
                Grade::Ok,
                "flows to other nodes go past the host's stack and netfilter; those to or from this node's pods cross it",
            );
        };
        let grade = if options.forward == Forward::Stack {
            Grade::Ok
        } else {
            Grade::Warning
        };
        self.add(
            "route",
            grade,
            format!("every flow would cross the host's stack, and none use XDP: {why}"),
        );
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
) -> Result<Vec<String>> {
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
                "other TC programs or filters are on {places}; nodeport goes before them, so they see node port \
                 traffic translated or not at all"
            )
        }),
    ];
    Ok(concerns.into_iter().flatten().collect())
}
