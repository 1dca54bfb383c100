//! Services with many ports, which fill the maps from little text.

use std::{net::Ipv6Addr, ops::Range};

use anyhow::Result;
use nodeport_lab::{rig::Rig, *};
use serde_json::{Value, json};

/// The Service and its slices, with each of its protocols on each of these node ports.
pub fn objects(service: &Service, node_ports: Range<u16>) -> Vec<Value> {
    let ports = |describe: &dyn Fn(u16) -> Value| -> Value {
        let numbers = node_ports.clone();
        let pairs = numbers.flat_map(|number| service.protocols.iter().map(move |p| (number, p)));
        let named = |(number, protocol): (u16, &Protocol)| {
            let mut port = describe(number);
            port["name"] = format!("{protocol:?}-{number}").to_lowercase().into();
            port["protocol"] = json!(protocol);
            port
        };
        pairs.map(named).collect()
    };
    let (mut object, mut slices) = (service.object(), service.slices());
    object["spec"]["ports"] = ports(&|number| json!({"port": number, "nodePort": number}));
    for slice in &mut slices {
        slice["ports"] = ports(&|_| json!({"port": service.target_port}));
    }
    [vec![object], slices].concat()
}

/// In one file, so that they change together.
pub fn write(rig: &Rig, name: &str, objects: &[Value]) -> Result<()> {
    let documents: Vec<_> = objects.iter().map(Value::to_string).collect();
    let text = documents.join("\n---\n");
    rig.manifests()?.write(&format!("{name}.yaml"), &text)
}

/// Covers the addresses of [`endpoints`].
pub const BACKEND_CIDR: &str = "10.245.0.0/16";

/// On node-b, with the number in the last two bytes of their addresses.
pub fn endpoints(numbers: Range<u16>) -> impl Iterator<Item = Endpoint> {
    numbers.map(|number| {
        let [high, low] = number.to_be_bytes();
        let addresses = Addresses {
            v4: [10, 245, high, low].into(),
            v6: Ipv6Addr::new(0xfd00, 0x245, 0, 0, 0, 0, 0, number),
        };
        Endpoint::new(addresses, "node-b")
    })
}
