//! Network devices, and the links between namespaces.

use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::{
    ifaddrs::getifaddrs,
    sys::socket::{LinkAddr, bind},
};
use socket2::{Domain, Socket, Type};

pub use crate::tun::Relay;
use crate::{Addresses, Namespace, tools, wire::Program};

/// A device in a namespace.
#[derive(Clone, Copy)]
pub struct Device<'a> {
    pub namespace: &'a Namespace,
    pub name: &'a str,
}

impl Namespace {
    pub fn device<'a>(&'a self, name: &'a str) -> Device<'a> {
        Device {
            namespace: self,
            name,
        }
    }

    /// Routes an IPv4 and an IPv6 prefix through a neighbour.
    pub fn route(&self, [v4, v6]: [String; 2], via: Addresses) -> Result<()> {
        self.ip(&format!(
            "route replace {v4} via {}\nroute replace {v6} via {}",
            via.v4, via.v6
        ))
    }

    pub fn default_route(&self, via: Addresses) -> Result<()> {
        self.route(["0.0.0.0/0", "::/0"].map(String::from), via)
    }
}

impl Device<'_> {
    fn link_address(self) -> Result<LinkAddr> {
        let address = self.namespace.enter(|| {
            Ok(getifaddrs()?
                .filter(|entry| entry.interface_name == self.name)
                .find_map(|entry| entry.address?.as_link_addr().copied()))
        })?;
        address.with_context(|| format!("{} has no {}", self.namespace.name(), self.name))
    }

    pub fn index(self) -> Result<u32> {
        Ok(self.link_address()?.ifindex().try_into()?)
    }

    pub fn mac(self) -> Result<[u8; 6]> {
        self.link_address()?.addr().context("a device has no MAC")
    }

    /// A socket for whole frames, which receives those of one EtherType; none if that is zero.
    pub fn packet_socket(self, ether_type: u16) -> Result<Socket> {
        let protocol = i32::from(ether_type.to_be()).into();
        let open = || Ok(Socket::new(Domain::PACKET, Type::RAW, Some(protocol))?);
        let socket = self.namespace.enter(open)?;
        bind(socket.as_raw_fd(), &self.link_address()?)?;
        Ok(socket)
    }

    /// How many it has received, and how many sent.
    pub fn packets(self) -> Result<[u64; 2]> {
        let shown = self
            .namespace
            .run(&format!("ip -json -stats link show dev {}", self.name))?;
        let shown: serde_json::Value = serde_json::from_str(&shown)?;
        let count = |side: &str| {
            shown[0]["stats64"][side]["packets"]
                .as_u64()
                .context("no statistics")
        };
        Ok([count("rx")?, count("tx")?])
    }

    /// Applies `ip link set` options.
    pub fn set(self, options: &str) -> Result<()> {
        let name = self.name;
        self.namespace.ip(&format!("link set {name} {options}"))
    }

    /// Applies `ethtool -K` settings, such as `gro on tx off`.
    pub fn offload(self, settings: &str) -> Result<()> {
        let line = format!("ethtool -K {} {settings}", self.name);
        self.namespace.run(&line).map(drop)
    }

    /// Adds an IPv4 and an IPv6 address, usable at once.
    pub fn add_addresses(self, [v4, v6]: [String; 2]) -> Result<()> {
        let name = self.name;
        self.namespace.ip(&format!(
            "address add {v4} dev {name}\naddress add {v6} dev {name} nodad"
        ))
    }

    /// Lets this veth's peer run XDP: redirected frames are received only through NAPI, which GRO
    /// turns on, and a checksum left to offload would never be finished after a redirect.
    pub fn face_xdp(self) -> Result<()> {
        self.offload("gro on tx off")?;
        if tools::kernel_version()? >= (5, 13) && cfg!(target_arch = "x86_64") {
            return Ok(());
        }
        // Older kernels need a program for that. So does the arm64 guest's, where the frames are lost without.
        let name = format!("passing-{}", fastrand::u64(..));
        let pin = Program::xdp_that_passes()?.pin(self.namespace.sandbox(), &name)?;
        self.set("xdpdrv off")?;
        self.set(&format!("xdpdrv pinned {}", pin.display()))
    }
}

/// Joins two namespaces with a veth pair, and sets both ends up.
pub fn veth(near: Device, far: Device) -> Result<()> {
    near.namespace.ip(&format!(
        "link add {} up type veth peer name {} netns {}",
        near.name,
        far.name,
        far.namespace.path().display()
    ))?;
    far.set("up")
}

pub fn bridge(device: Device, mac: &str) -> Result<()> {
    // Without an address of its own, a bridge changes its MAC as ports come and go.
    device.namespace.ip(&format!(
        "link add {} address {mac} up type bridge mcast_snooping 0",
        device.name
    ))
}

/// The MTU of a VXLAN device over IPv4 on a 1,500-byte link.
pub const VXLAN_MTU: u16 = 1450;

/// Joins two namespaces that already reach each other at the given addresses with VXLAN.
pub fn vxlan(id: u8, near: (Device, Addresses), far: (Device, Addresses)) -> Result<()> {
    for ((device, local), (_, remote)) in [(near, far), (far, near)] {
        device.namespace.ip(&format!(
            "link add {} mtu {VXLAN_MTU} up type vxlan id {id} dstport 4789 local {} remote {}",
            device.name, local.v4, remote.v4
        ))?;
    }
    Ok(())
}
