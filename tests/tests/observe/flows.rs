use std::{io, net::Shutdown};

use anyhow::{Result, ensure};
use nodeport_lab::*;
use serde_json::{Value, json};

use crate::support::*;

fn flows_to(rig: &Rig, port: u16) -> Result<Value> {
    Ok(rig.report(&["flows", "--port", &port.to_string()])?.1)
}

#[test]
fn each_flow_is_listed_once_as_its_backend_sees_it() -> Result<()> {
    let rig = running(&[])?;
    let (outside, node) = (&rig.client.namespace, &rig.node().namespace);
    let (local, remote) = (rig.local_pod(), rig.remote_pod());
    let cases = [
        (outside, remote, "direct"),
        (outside, local, "stack"),
        (&local.namespace, remote, "stack"),
        (node, remote, "loopback"),
    ];
    let mut held = Vec::new();
    for (client, pod, route) in cases {
        let port = rig.serve([pod])?;
        for family in Family::ALL {
            let target = rig.node().addresses.socket(family, port);
            let mut connection = Dial::new(client, Protocol::Tcp, target).connect()?;
            let (seen_as, address) = (
                connection.ask()?.answer()?.peer,
                connection.local_address()?,
            );
            let listed = flows_to(&rig, port)?;
            let flow = rows(&listed).last().unwrap();
            let fields = [
                "client",
                "nodeAddress",
                "backend",
                "translatedSource",
                "route",
                "state",
            ]
            .map(|field| &flow[field]);
            let backend = pod.addresses.socket(family, Pod::PORT);
            let translated = (seen_as != address).then_some(seen_as);
            assert_eq!(
                json!(fields),
                json!([address, target, backend, translated, route, "established"])
            );
            held.push(connection);
        }
    }
    assert_eq!(rows(&rig.report(&["flows"])?.1).len(), held.len());

    held[0].socket().shutdown(Shutdown::Write)?;
    eventually("the flow is closed", || {
        let listed = rig.report(&["flows"])?.1;
        ensure!(listed[0]["state"] == "closed", "{listed}");
        Ok(())
    })?;
    let empty = rig.serve([])?;
    assert_eq!(rig.dial(Protocol::Udp, empty).ask()?, Outcome::Refused);
    assert_eq!(column(&flows_to(&rig, empty)?, "state"), ["refused"]);
    assert_has(
        rig.agent.command(&["flows", "-o", "wide"])?.read()?,
        &["SEEN AS", "loopback", "refused"],
    );

    for command in ["flows", "status", "preflight", "trace"] {
        let (reader, writer) = io::pipe()?;
        drop(reader);
        let (code, printed) = finish(rig.agent.command(&[command])?.stdout(writer))?;
        assert!(
            code == 0 && !printed.contains("pipe"),
            "{command} into a closed pipe: {printed}"
        );
    }
    Ok(())
}
