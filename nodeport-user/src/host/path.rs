//! Whether this host can send to an address at all.

use std::{io, net::IpAddr};

use anyhow::{Context, Result};
use rtnetlink::{
    RouteMessageBuilder,
    packet_route::{
        RouteNetlinkMessage as Message,
        neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourState},
        route::{RouteAttribute, RouteMessage, RouteType},
    },
    sys::protocols::NETLINK_ROUTE,
};
use serde::{Deserialize, Serialize};

use super::{
    netlink,
    raw_netlink::{Channel, Request},
    routes,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Path {
    Usable,
    /// The address is this host's.
    Own,
    NoRoute,
    /// This next hop does not answer ARP or neighbour discovery.
    NoNeighbour(IpAddr),
}

pub(crate) fn towards(address: IpAddr) -> Result<Path> {
    let route = match route_to(address) {
        Ok(Some(route)) => route,
        Ok(None) => return Ok(Path::NoRoute),
        // In turn: no route, and routes of the types unreachable, blackhole and prohibit.
        Err(error)
            if matches!(
                error.raw_os_error(),
                Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::EINVAL | libc::EACCES)
            ) =>
        {
            return Ok(Path::NoRoute);
        }
        Err(error) => return Err(error).context(format!("cannot look up the route to {address}")),
    };
    if route.header.kind == RouteType::Local {
        return Ok(Path::Own);
    }
    let hop = routes::gateway(&route.attributes).unwrap_or(address);
    let wanted = NeighbourAttribute::Destination(match hop {
        IpAddr::V4(hop) => NeighbourAddress::Inet(hop),
        IpAddr::V6(hop) => NeighbourAddress::Inet6(hop),
    });
    let silent = netlink::dump(&Message::GetNeighbour(Default::default()), |answer| {
        let Message::NewNeighbour(neighbour) = answer else {
            return None;
        };
        let (state, device) = (neighbour.header.state, neighbour.header.ifindex);
        (matches!(state, NeighbourState::Failed | NeighbourState::Incomplete)
            && neighbour.attributes.contains(&wanted)
            && route.attributes.contains(&RouteAttribute::Oif(device)))
        .then_some(Path::NoNeighbour(hop))
    });
    let mut silent = silent.context("cannot list the neighbours")?;
    Ok(silent.pop().unwrap_or(Path::Usable))
}

fn route_to(address: IpAddr) -> io::Result<Option<RouteMessage>> {
    let bits = ipnet::IpNet::from(address).prefix_len();
    let question = RouteMessageBuilder::<IpAddr>::new()
        .destination_prefix(address, bits)
        .map_err(io::Error::other)?;
    let question = Request::of(&Message::GetRoute(question.build()));
    Channel::open(NETLINK_ROUTE)?.fetch(&question, |answer| match answer.parse() {
        Ok(Message::NewRoute(route)) => Some(route),
        _ => None,
    })
}
