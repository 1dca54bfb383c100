//! Further ways for a client to reach node-a.

use anyhow::Result;

use super::{Host, Network, ROUTER, UPLINK, wait_for_path};
use crate::{
    Addresses, Namespace, Subnet,
    link::{self, Device, Relay},
};

const CLIENT: u8 = 2;
const NARROW_MTU: u16 = 1280;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// On node-a's `eth2`.
    SecondNic,
    /// On node-a's L3 device `tun1`.
    Tunnel,
    /// On node-a's `vxlan1`, which runs over its uplink.
    Vxlan,
    /// Through the uplink, behind a 1,280-byte hop that neither end can see.
    NarrowHop,
}

impl Network {
    /// Adds a client, at most one of each kind. Returns it and the addresses it dials node-a at.
    pub fn add_client(&self, access: Access) -> Result<(Host, Addresses)> {
        let [node, other] = &self.nodes;
        let subnet = side_subnet(access as u8);
        let name = format!("client-{access:?}").to_lowercase();
        let namespace = self.fabric.sandbox().namespace(&name)?;
        let client = match access {
            Access::SecondNic => {
                let port = node.namespace.device("eth2");
                let client = behind(port, namespace, subnet)?;
                if self.options.xdp {
                    client.namespace.device(UPLINK).face_xdp()?;
                }
                client
            }
            Access::Tunnel => {
                let port = node.namespace.device("tun1");
                self.keep(Relay::start(port, namespace.device(UPLINK))?);
                address(port, namespace, UPLINK, subnet)?
            }
            Access::Vxlan => {
                let underlay = self.add_lan_host("client-vxlan", 20)?;
                let port = node.namespace.device("vxlan1");
                let far = (underlay.namespace.device("vxlan1"), underlay.addresses);
                link::vxlan(2, (port, node.addresses), far)?;
                address(port, underlay.namespace, "vxlan1", subnet)?
            }
            Access::NarrowHop => self.behind_narrow_hop(namespace, subnet)?,
        };
        wait_for_path(&client.namespace, &node.pods[0])?;
        if access == Access::NarrowHop {
            return Ok((client, node.addresses));
        }
        other.namespace.route(subnet.cidrs(), node.addresses)?;
        Ok((client, subnet.host(ROUTER)))
    }

    fn behind_narrow_hop(&self, namespace: Namespace, subnet: Subnet) -> Result<Host> {
        let port = self.fabric.device("narrow");
        let router = self.fabric.sandbox().namespace("narrow")?;
        let router = behind(port, router, side_subnet(u8::MAX))?;
        for device in [port, router.namespace.device(UPLINK)] {
            device.set(&format!("mtu {NARROW_MTU}"))?;
        }
        router.namespace.enable_forwarding()?;
        self.fabric.route(subnet.cidrs(), router.addresses)?;
        let client = behind(router.namespace.device("client"), namespace, subnet)?;
        self.keep(router);
        Ok(client)
    }
}

const fn side_subnet(number: u8) -> Subnet {
    Subnet::new([198, 18, number], [0x2001, 0xdb8, 0x100 + number as u16])
}

/// Plugs `namespace` into a new veth of a router, as the only host of `subnet`.
pub(super) fn behind(port: Device, namespace: Namespace, subnet: Subnet) -> Result<Host> {
    link::veth(port, namespace.device(UPLINK))?;
    address(port, namespace, UPLINK, subnet)
}

fn address(port: Device, namespace: Namespace, device: &str, subnet: Subnet) -> Result<Host> {
    port.add_addresses(subnet.host_cidrs(ROUTER))?;
    namespace
        .device(device)
        .add_addresses(subnet.host_cidrs(CLIENT))?;
    namespace.default_route(subnet.host(ROUTER))?;
    Ok(Host {
        namespace,
        addresses: subnet.host(CLIENT),
    })
}
