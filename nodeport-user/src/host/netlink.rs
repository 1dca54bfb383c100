//! Reads a [`Snapshot`] through rtnetlink.

use std::{io, net::IpAddr, sync::Once};

use anyhow::{Context, Result};
use ipnet::IpNet;
use nodeport_common::MASQUERADE_MARK;
use rtnetlink::{
    Handle,
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Message,
        address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope},
        link::{InfoKind, LinkAttribute, LinkInfo, LinkLayerType, LinkMessage, LinkXdp},
        rule::{RuleAction, RuleAttribute, RuleMessage},
    },
    sys::protocols::NETLINK_ROUTE,
};

use super::{
    hooks, ipsec,
    raw_netlink::{Channel, Request},
    routes,
    snapshot::{Device, DeviceAddress, Framing, Kind, Snapshot},
    traffic_control, xdp_drivers,
};

/// The connection lives as long as the runtime.
pub fn connect() -> Result<Handle> {
    let (connection, handle, _) =
        rtnetlink::new_connection().context("cannot open a netlink socket")?;
    tokio::spawn(connection);
    Ok(handle)
}

/// What `read` makes of each answer. A [`Handle`] would not notice a dump that is interrupted or fails.
pub(crate) fn dump<I: IntoIterator>(
    question: &Message,
    mut read: impl FnMut(Message) -> I,
) -> io::Result<Vec<I::Item>> {
    static COMPLAINT: Once = Once::new();
    Channel::open(NETLINK_ROUTE)?.dump(&Request::of(question), |message| {
        let parsed = message.parse().inspect_err(|error| {
            COMPLAINT.call_once(|| tracing::warn!("passing over a netlink message: {error}"))
        });
        parsed.map(&mut read).into_iter().flatten()
    })
}

pub async fn devices(_: &Handle) -> Result<Vec<Device>> {
    let links = dump(
        &Message::GetLink(Default::default()),
        |answer| match answer {
            Message::NewLink(link) => Some(device(link)),
            _ => None,
        },
    );
    let mut devices = links.context("cannot list the network devices")?;
    if !hooks::has_tcx() {
        let qdiscs = traffic_control::qdiscs().context("cannot list the queueing disciplines")?;
        for device in devices
            .iter_mut()
            .filter(|device| device.kind == Kind::Pipe)
        {
            device.lacks_egress_hook = qdiscs.contains(&(device.index, "ingress".to_owned()));
        }
    }
    Ok(devices)
}

pub async fn snapshot(handle: &Handle) -> Result<Snapshot> {
    let mut snapshot = Snapshot {
        devices: devices(handle).await?,
        ipsec_policies: ipsec::policies()?,
        assigns_helpers: std::fs::read("/proc/sys/net/netfilter/nf_conntrack_helper")
            .is_ok_and(|value| value.starts_with(b"1")),
        ..Snapshot::default()
    };
    let addresses = dump(
        &Message::GetAddress(Default::default()),
        |answer| match answer {
            Message::NewAddress(message) => address(message),
            _ => None,
        },
    );
    snapshot.addresses = addresses.context("cannot list the addresses")?;
    (snapshot.routes, snapshot.local_routes) = routes::list().context("cannot list the routes")?;
    for family in [AddressFamily::Inet, AddressFamily::Inet6] {
        let mut question = RuleMessage::default();
        question.header.family = family;
        let marks = dump(&Message::GetRule(question), |answer| match answer {
            Message::NewRule(rule) => tested_mark(&rule),
            _ => None,
        });
        let marks = match marks {
            // A kernel without policy routing, or without IPv6, refuses the question.
            Err(refusal)
                if matches!(
                    refusal.raw_os_error(),
                    Some(libc::EOPNOTSUPP | libc::EAFNOSUPPORT)
                ) =>
            {
                Vec::new()
            }
            answer => answer.context("cannot list the routing rules")?,
        };
        for (mark, mask) in marks {
            snapshot.has_mark_rules = true;
            snapshot.routes_by_mark |=
                mask & MASQUERADE_MARK != 0 && mark & mask & !MASQUERADE_MARK == 0;
        }
    }
    Ok(snapshot)
}

fn device(message: LinkMessage) -> Device {
    use LinkLayerType as Layer;
    let layer = message.header.link_layer_type;
    let mut device = Device {
        index: message.header.index,
        kind: if layer == Layer::Loopback {
            Kind::Loopback
        } else {
            Kind::Hardware
        },
        framing: match layer {
            Layer::Ether | Layer::Loopback => Framing::Ethernet,
            Layer::None
            | Layer::Tunnel
            | Layer::Tunnel6
            | Layer::Sit
            | Layer::Ipgre
            | Layer::Ip6gre
            | Layer::Ppp
            | Layer::Rawip => Framing::Bare,
            _ => Framing::Unsupported,
        },
        is_ip_tunnel: matches!(
            layer,
            Layer::Tunnel | Layer::Tunnel6 | Layer::Sit | Layer::Ipgre | Layer::Ip6gre
        ),
        ..Device::default()
    };
    let mut is_parent_elsewhere = false;
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => device.name = name,
            LinkAttribute::Address(mac) => device.mac = mac.try_into().unwrap_or_default(),
            LinkAttribute::Controller(master) => device.master = Some(master),
            LinkAttribute::Link(parent) => device.parent = Some(parent),
            LinkAttribute::LinkNetNsId(_) => is_parent_elsewhere = true,
            LinkAttribute::Xdp(details) => {
                device.xdp_program = details.iter().find_map(|detail| match detail {
                    LinkXdp::ProgId(id) => Some(*id),
                    _ => None,
                });
            }
            LinkAttribute::LinkInfo(details) => {
                for detail in details {
                    if let LinkInfo::Kind(name) = detail {
                        device.kind = kind(&name, device.framing);
                        if name == InfoKind::Ifb {
                            device.framing = Framing::Unsupported;
                        }
                    }
                }
            }
            _ => {}
        }
    }
    device.driver = (device.kind == Kind::Hardware).then(|| xdp_drivers::driver_of(&device.name));
    device.parent = device
        .parent
        .filter(|_| device.kind == Kind::Vlan && !is_parent_elsewhere);
    device
}

fn kind(name: &InfoKind, framing: Framing) -> Kind {
    match name {
        InfoKind::Bridge => Kind::Bridge,
        InfoKind::Vrf => Kind::Vrf,
        InfoKind::Vlan => Kind::Vlan,
        InfoKind::Veth | InfoKind::Netkit => Kind::Pipe,
        InfoKind::Tun if framing == Framing::Ethernet => Kind::Pipe,
        _ => Kind::Other,
    }
}

fn address(message: AddressMessage) -> Option<DeviceAddress> {
    let (mut local, mut own_or_peer) = (None, None);
    for attribute in message.attributes {
        match attribute {
            AddressAttribute::Local(ip) => local = Some(ip),
            AddressAttribute::Address(ip) => own_or_peer = Some(ip),
            _ => {}
        }
    }
    let ip = local.or(own_or_peer)?;
    let unusable = AddressHeaderFlags::Tentative
        | AddressHeaderFlags::Deprecated
        | AddressHeaderFlags::Dadfailed;
    let is_link_local = matches!(ip, IpAddr::V4(ip) if ip.is_link_local());
    Some(DeviceAddress {
        device: message.header.index,
        net: IpNet::new(ip, message.header.prefix_len).ok()?,
        is_usable_source: message.header.scope == AddressScope::Universe
            && !message.header.flags.intersects(unusable)
            && !is_link_local,
    })
}

/// The mark that a rule compares with, and its mask.
fn tested_mark(rule: &RuleMessage) -> Option<(u32, u32)> {
    let (mut mark, mut mask) = (None, None);
    for attribute in &rule.attributes {
        match *attribute {
            RuleAttribute::FwMark(value) => mark = Some(value),
            RuleAttribute::FwMask(value) => mask = Some(value),
            _ => {}
        }
    }
    let is_tested = rule.header.action != RuleAction::Nop && mark.or(mask).is_some();
    is_tested.then_some((mark.unwrap_or(0), mask.unwrap_or(u32::MAX)))
}
