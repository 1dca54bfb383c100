//! Ports at the node's own addresses that a Service claims, and that stay the node's.

use anyhow::Result;

use super::state::PortProblem;
use crate::{
    dataplane::{maps::Maps, ports, text::from_field},
    host::sockets::{self, State},
};

/// Costs nothing where no Service names one of the node's addresses.
pub(crate) fn scan(maps: &Maps) -> Result<Vec<PortProblem>> {
    let mut claims = Vec::new();
    for (key, entry) in maps.ports_at_addresses()? {
        if maps.is_of_host(&key.stored().address)? {
            claims.push((key, entry));
        }
    }
    if claims.is_empty() {
        return Ok(Vec::new());
    }
    claims.sort_unstable_by_key(|&(key, _)| key);
    let (listeners, mut problems) = (sockets::listeners()?, Vec::new());
    for (key, entry) in claims {
        let listener = listeners.iter().find(|socket| {
            let ip = socket.address.ip().to_canonical();
            (socket.state, socket.protocol, socket.address.port())
                == (State::Listening, key.service.protocol, key.port())
                && socket.accepts(key.service.family)
                && (ip.is_unspecified() || Some(ip) == key.address)
        });
        let holder = if let Some(node_port) = maps.services.get(&key.service)? {
            format!(
                "the node port of {} has",
                from_field(&node_port.owner.service)
            )
        } else if maps.addresses.get(&key.stored().address)?.is_none() {
            // Only a route gives it, so the programs keep nothing else there for the host.
            continue;
        } else if let Some(listener) = listener {
            // A pod of the host's network that is the Service's own gets its clients this way.
            let set = ports::read_whole(maps, key)?
                .map(|(_, set)| set)
                .unwrap_or_default();
            if set.iter().any(|backend| {
                backend.on_this_node
                    && backend.port.number() == key.port()
                    && maps
                        .addresses
                        .get(&backend.address)
                        .is_ok_and(|own| own.is_some())
            }) {
                continue;
            }
            format!(
                "{} listens on",
                sockets::holders(vec![listener.clone()]).remove(0)
            )
        } else if entry.traits.is_some_and(|traits| traits.is_reserved) {
            "--reserved-ports has".to_owned()
        } else {
            continue;
        };
        let owner = [&entry.service.owner.service[..], &entry.service.owner.uid].map(from_field);
        let cause =
            format!("this node has the address, and {holder} the port, so it is not served here");
        problems.push(PortProblem::new(key, Some((&owner[0], &owner[1])), cause));
    }
    Ok(problems)
}
