//! The guest itself.

use anyhow::Result;
use nodeport_lab::Sandbox;

#[test]
fn the_guest_offers_every_kind_of_device() -> Result<()> {
    let namespace = Sandbox::new()?.namespace("devices")?;
    namespace.ip("link add name left type veth peer right
         link add link left name left.7 type vlan id 7
         link add name overlay type vxlan id 1 dstport 4789
         tuntap add name tunnel mode tun")?;
    for kind in ["bond", "bridge", "dummy", "wireguard"] {
        namespace.ip(&format!("link add name my-{kind} type {kind}"))?;
    }
    namespace.nft("add table inet filter")
}
