//! The lab's own networks and control plane, with no dataplane on them.

use anyhow::{Result, ensure};
use nodeport_lab::{
    Access, Cluster, Family, Feed, Host, LabOptions, Namespace, Pod, PodNetwork, Protocol, Service,
    network::LAN,
};

use crate::harness::{Route, in_own_lab};

const BULK: usize = 1 << 20;

fn bare(pods: PodNetwork) -> LabOptions<'static> {
    LabOptions {
        feed: Feed::Manifests,
        pods,
        ..LabOptions::default()
    }
}

fn bytes_sent(namespace: &Namespace, device: &str) -> Result<usize> {
    let counter = namespace.run(&format!("cat /sys/class/net/{device}/statistics/tx_bytes"))?;
    Ok(counter.trim().parse()?)
}

/// Every protocol and family works, and downloads leave `node` by `device`.
fn talks_through(caller: &Host, server: &Host, node: &Host, device: &str) -> Result<()> {
    for route in Route::all(caller, server, Pod::PORT) {
        let (mut flow, answer) = route.establish()?;
        ensure_eq!(answer.peer, flow.local_address()?);
        if route.protocol == Protocol::Tcp {
            flow.upload(BULK)?;
            let before = bytes_sent(&node.namespace, device)?;
            flow.download(BULK)?;
            let sent = bytes_sent(&node.namespace, device)? - before;
            ensure!(sent >= BULK, "{device} sent only {sent} bytes");
        }
    }
    Ok(())
}

#[test]
fn each_pod_network_carries_traffic_on_its_own_device() {
    for (pods, device) in [
        (PodNetwork::Routed, "eth0"),
        (PodNetwork::Bridged, "cni0"),
        (PodNetwork::Vxlan, "vxlan0"),
        (PodNetwork::SecondNic, "eth1"),
        (PodNetwork::Tunnel, "tun0"),
    ] {
        in_own_lab(bare(pods), |lab| {
            let [a, b] = &lab.nodes;
            let sender = if pods == PodNetwork::Bridged { a } else { b };
            talks_through(&*a.add_pod()?, &b.pods[0], sender, device)
        });
    }
}

#[test]
fn each_kind_of_client_arrives_on_its_own_device() {
    in_own_lab(bare(PodNetwork::Routed), |lab| {
        let node = &lab.nodes[0];
        for (access, device) in [
            (Access::SecondNic, "eth2"),
            (Access::Tunnel, "tun1"),
            (Access::Vxlan, "vxlan1"),
            (Access::NarrowHop, "eth0"),
        ] {
            let (client, addresses) = lab.add_client(access)?;
            let dialled = Host {
                namespace: node.namespace.clone(),
                addresses,
            };
            let _server = dialled.serve(Pod::PORT)?;
            talks_through(&client, &dialled, node, device)?;
            if access == Access::NarrowHop {
                for address in client.addresses.both() {
                    let route = node.namespace.run(&format!("ip route get {address}"))?;
                    ensure!(
                        route.contains("mtu 1280"),
                        "no path MTU was learnt: {route}"
                    );
                }
            }
        }
        Ok(())
    });
}

#[test]
fn no_route_leads_out() {
    in_own_lab(bare(PodNetwork::Routed), |lab| {
        for (family, flag) in Family::ALL.into_iter().zip(["-4", "-6"]) {
            let default_route =
                |namespace: &Namespace| namespace.run(&format!("ip {flag} route show default"));
            ensure_eq!(default_route(&lab.fabric)?, "");
            let fabric = LAN.host(1).of(family);
            for node in &lab.nodes {
                let route = default_route(&node.namespace)?;
                ensure!(route.contains(&format!("via {fabric} dev eth0")), "{route}");
            }
        }
        Ok(())
    });
}

#[test]
fn api_servers_share_one_etcd_and_can_be_restarted() {
    in_own_lab(LabOptions::default(), |lab| {
        let control_plane = lab.control_plane()?;
        let (first, second) = (&control_plane.server, control_plane.add_server(6444)?);
        first.kill();
        let service = Service::new("web", 30080).object();
        ensure!(
            first.api.apply_object(&service).is_err(),
            "a killed server answered"
        );
        let stored = second.api.apply_object(&service)?;

        first.restart()?;
        ensure_eq!(
            first.api.get_object(&service)?["metadata"]["uid"],
            stored["metadata"]["uid"]
        );
        Ok(())
    });
}
