//! The host's routes: all of them, or one change at a time.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;
use rtnetlink::{
    packet_core::NLM_F_REPLACE,
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Message,
        route::{RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteProtocol, RouteType},
    },
};

use super::{netlink, raw_netlink, snapshot::Route};

struct Entry {
    /// The table, the destination and the metric.
    place: (u32, IpNet, u32),
    /// None unless it is a unicast route.
    hops: Vec<Route>,
}

/// The unicast routes, and the ranges that are the host's own.
pub(super) fn list() -> io::Result<(Vec<Route>, Vec<IpNet>)> {
    let mut local = Vec::new();
    let unicast = netlink::dump(&Message::GetRoute(Default::default()), |answer| {
        let Message::NewRoute(message) = answer else {
            return Vec::new();
        };
        local.extend(local_route(&message));
        read(&message).map_or(Vec::new(), |entry| entry.hops)
    })?;
    Ok((unicast, local))
}

pub(super) struct RouteChange {
    entry: Entry,
    exists: bool,
    replaces: bool,
}

impl RouteChange {
    /// `None` for any other event, and for a default or local route, on which much else depends.
    pub(super) fn of(event: &raw_netlink::Message) -> Option<Self> {
        let is_route = matches!(event.kind, libc::RTM_NEWROUTE | libc::RTM_DELROUTE);
        let (Message::NewRoute(message) | Message::DelRoute(message)) =
            is_route.then(|| event.parse())?.ok()?
        else {
            return None;
        };
        let change = Self {
            entry: read(&message)?,
            exists: event.kind == libc::RTM_NEWROUTE,
            replaces: event.flags & NLM_F_REPLACE != 0,
        };
        let is_plain =
            change.destination().prefix_len() != 0 && message.header.kind != RouteType::Local;
        is_plain.then_some(change)
    }

    pub(super) fn destination(&self) -> IpNet {
        self.entry.place.1
    }

    /// Tells whether a device has got its first route or lost its last. A change that the routes
    /// show already does no harm.
    pub(super) fn apply(&self, routes: &mut Vec<Route>) -> bool {
        let Entry { place, hops } = &self.entry;
        let has_route =
            |routes: &[Route], device| routes.iter().any(|route| route.device == device);
        let has_new_device = hops.iter().any(|hop| !has_route(routes, hop.device));
        let is_hit = |route: &mut Route| {
            let is_same = |hop: &Route| (hop.device, hop.gateway) == (route.device, route.gateway);
            (route.table, route.destination, route.metric) == *place
                && (self.replaces || hops.iter().any(is_same))
        };
        let removed: Vec<_> = routes.extract_if(.., is_hit).collect();
        routes.extend(hops.iter().filter(|_| self.exists).cloned());
        has_new_device || removed.iter().any(|old| !has_route(routes, old.device))
    }
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(ip) => Some(ip.into()),
        RouteAddress::Inet6(ip) => Some(ip.into()),
        _ => None,
    }
}

pub(super) fn gateway(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip(address),
        _ => None,
    })
}

/// `None` for a cached route, or one of another family.
fn read(message: &RouteMessage) -> Option<Entry> {
    let header = &message.header;
    if header.flags.contains(RouteFlags::Cloned) {
        return None;
    }
    let mut destination: IpAddr = match header.address_family {
        AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
        AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    let (mut table, mut source, mut metric) = (header.table.into(), None, 0);
    let mut hops = Vec::new();
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(address) => destination = ip(address)?,
            RouteAttribute::Table(id) => table = *id,
            RouteAttribute::PrefSource(address) => source = ip(address),
            RouteAttribute::Priority(priority) => metric = *priority,
            RouteAttribute::Oif(device) => hops.push((*device, gateway(&message.attributes))),
            RouteAttribute::MultiPath(paths) => {
                hops.extend(
                    paths
                        .iter()
                        .map(|path| (path.interface_index, gateway(&path.attributes))),
                );
            }
            _ => {}
        }
    }
    let destination = IpNet::new(destination, header.destination_prefix_length).ok()?;
    let route = |(device, gateway)| Route {
        table,
        destination,
        device,
        gateway,
        source,
        metric,
    };
    hops.retain(|_| header.kind == RouteType::Unicast);
    Some(Entry {
        place: (table, destination, metric),
        hops: hops.into_iter().map(route).collect(),
    })
}

/// Those that the kernel adds are of addresses, and those in other tables are for transparent proxies.
fn local_route(message: &RouteMessage) -> Option<IpNet> {
    let header = &message.header;
    let is_added = (header.kind, header.table) == (RouteType::Local, libc::RT_TABLE_LOCAL)
        && header.protocol != RouteProtocol::Kernel;
    let destination = message
        .attributes
        .iter()
        .find_map(|attribute| match attribute {
            RouteAttribute::Destination(address) if is_added => ip(address),
            _ => None,
        });
    IpNet::new(destination?, header.destination_prefix_length).ok()
}
