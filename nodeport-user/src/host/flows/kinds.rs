//! Which kind of way in a flow has come by. Its entries do not say.

use std::collections::HashMap;

use anyhow::Result;
use nodeport_common::{Family, Protocol, Side, Tuple, WirePort};

use super::TrackedFlow;
use crate::dataplane::{frontends::kind_name, maps::Maps};

/// Somebody else's flow.
pub(super) const FOREIGN: &str = "none";
const LOCALHOST: &str = "localhost";
/// An address that its Service has given up.
const FORMER: &str = "former-address";

pub(super) struct Kinds<'a> {
    maps: &'a Maps,
    known: HashMap<Tuple, &'static str>,
}

impl<'a> Kinds<'a> {
    pub(super) fn new(maps: &'a Maps) -> Self {
        Self {
            maps,
            known: HashMap::new(),
        }
    }

    pub(super) fn label(&mut self, flow: TrackedFlow) -> Result<TrackedFlow> {
        let address = flow.node_address.ip();
        let frontend = match Protocol::ALL
            .into_iter()
            .find(|known| known.name() == flow.protocol)
        {
            Some(_) if flow.node_port == 0 => FOREIGN,
            Some(_) if address.is_loopback() => LOCALHOST,
            Some(protocol) => self.kind_of(Tuple {
                source: address.into(),
                destination: address.into(),
                source_port: WirePort(0),
                destination_port: WirePort::new(flow.node_port),
                protocol,
                family: Family::of(address),
                side: Side::Ingress,
                reserved: 0,
            })?,
            None => FOREIGN,
        };
        let is_node_port = [kind_name(None), LOCALHOST].contains(&frontend);
        let node_port = if is_node_port { flow.node_port } else { 0 };
        Ok(TrackedFlow {
            frontend,
            node_port,
            ..flow
        })
    }

    fn kind_of(&mut self, request: Tuple) -> Result<&'static str> {
        if let Some(kind) = self.known.get(&request) {
            return Ok(kind);
        }
        let (maps, key) = (self.maps, self.maps.key_of(&request)?);
        let kind = match maps.port(key)? {
            Some(entry) => kind_name(entry.traits),
            None if maps.released.get(&key.service)?.is_some()
                || maps.is_of_host(&request.destination)? =>
            {
                kind_name(None)
            }
            None => FORMER,
        };
        self.known.insert(request, kind);
        Ok(kind)
    }
}
