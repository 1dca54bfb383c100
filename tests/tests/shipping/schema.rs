//! A mistyped value fails when the chart is rendered.

use std::{fs, process::Command};

use anyhow::{Context, Result};
use nodeport_lab::{CommandExt, tools};
use serde_json::Value;

use crate::helm::{Rendering, chart, items};

#[test]
fn the_schema_has_the_flags_of_the_binary() -> Result<()> {
    let mut nodeport = Command::new(tools::nodeport()?);
    let flags: Value = serde_json::from_str(&nodeport.arg("flag-schema").read()?)?;
    let schema: Value = serde_json::from_slice(&fs::read(chart().join("values.schema.json"))?)?;
    assert!(
        schema["properties"]["flags"] == flags,
        "the flags have changed: run `cargo xtask manifest`"
    );
    Ok(())
}

#[test]
fn a_mistyped_value_is_refused_and_named() -> Result<()> {
    for (values, name) in [
        ("flags: {mode: xpd}", "mode"),
        ("flags: {mdoe: xdp}", "mdoe"),
        ("flags: {node-name: a}", "node-name"),
        ("flags: {max-flows: many}", "max-flows"),
        ("flags: {udp-timeout: 30}", "udp-timeout"),
        ("flags: {stale-after: 5 mniutes}", "stale-after"),
        ("flags: {listen: ':9100'}", "listen"),
        ("flags: {pod-cidrs: [10.0.0.0]}", "pod-cidrs"),
        ("flags: {reserved-ports: [22, 70000]}", "reserved-ports"),
        ("flags: {log-level: verbose}", "log-level"),
        ("apiServer: {host: '192.0.2.10:6443'}", "host"),
        ("apiServer: {host: '[2001:db8::1]:6443'}", "host"),
        ("apiServer: {host: 'https://api.example'}", "host"),
        ("image: {digest: abc}", "digest"),
        ("podAnnotations: {a: [b]}", "podAnnotations"),
        ("resources: {limit: {memory: 1Gi}}", "limit"),
        ("extraEnv: [{name: NODEPORT_PIN_DIR, value: a}]", "extraEnv"),
        ("uninstall: {enabled: 'false'}", "enabled"),
        ("podMonitor: {enable: true}", "enable"),
        ("prometheusRule: {enabled: true, disabled: [Nope]}", "Nope"),
        ("updateStrategy: {rollingUpdate: {maxSurge: 0}}", "maxSurge"),
    ] {
        let error = Rendering::of(values).err().context(values)?.to_string();
        assert!(error.contains(name), "{values}: {error}");
    }
    Ok(())
}

#[test]
fn what_the_schema_takes_the_agent_takes() -> Result<()> {
    let rendering = Rendering::of(
        "flags:
           mode: tc
           offload: off
           max-flows: 1000000
           listen: '[::1]:9100'
           log-level: DEBUG
           pod-cidrs: [10.0.0.0/8, 'fd00::/64']
           nodeport-addresses: primary,192.0.2.0/24
           reserved-ports: [22, 2379-2380]
           service-selector: tier in (a,b)
           stale-after: never
           udp-timeout: 1m 30s",
    )?;
    let arguments: Vec<_> =
        (items(&rendering.agent()?["args"]).filter_map(Value::as_str)).collect();
    assert!(arguments.contains(&"--offload=off") && arguments.contains(&"--max-flows=1000000"));
    // The one flag that is missing is asked for only after every other has been accepted.
    let mut nodeport = Command::new(tools::nodeport()?);
    let error = nodeport.env_clear().args(arguments).read().err();
    let error = error.context("it ran with no node name")?.to_string();
    assert!(error.contains("not provided:\n  --node-name"), "{error}");

    for host in ["api.example", "192.0.2.10", "2001:db8::1"] {
        Rendering::of(&format!("apiServer: {{host: '{host}'}}"))?;
    }
    Ok(())
}
