//! The JSON Schema of the chart's `flags`, from the flags of `run` themselves.

use std::{any::TypeId, net::SocketAddr, time::Duration};

use anyhow::Result;
use clap::{Arg, Args, Command};
use ipnet::IpNet;
use serde_json::{Map, Value, json};

use crate::{
    agent::{heartbeat::StaleAfter, options::Options},
    cli::output,
    config::{Common, ports::PortSet},
    host::options::AddressChoice,
    inspect::Outcome,
};

const SET_BY_THE_CHART: [&str; 4] = ["node-name", "pin-dir", "run-dir", "probe-socket"];

const DURATION: &str = r"0|([0-9]+(\.[0-9]+)? *([nuµm]?s|[mhdwMy]|nanos|millis|[num]?secs?|seconds?|mins?|minutes?|hrs?|hours?|days?|wks?|weeks?|months?|yrs?|years?) *)+";
const CIDR: &str = r"([0-9]+(\.[0-9]+){3}|[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*)/[0-9]{1,3}";
const SOCKET_ADDRESS: &str = r"([0-9]+(\.[0-9]+){3}|\[[0-9A-Fa-f:.%]+\]):[0-9]{1,5}";
const PORTS: &str = " *([0-9]{1,5} *(- *[0-9]{1,5} *)?)?";
const LOG_LEVEL: &str = "(?i:error|warn|info|debug|trace|[1-5])";

pub(crate) fn print() -> Result<Outcome> {
    output::print_json(&generate()).map(|()| Outcome::Fine)
}

fn generate() -> Value {
    let run = Common::augment_args(Options::augment_args(Command::new("run")));
    let properties: Map<_, _> = (run.get_arguments())
        .filter_map(|flag| Some((flag.get_long()?.to_owned(), describe(flag))))
        .filter(|(name, _)| !SET_BY_THE_CHART.contains(&name.as_str()))
        .collect();
    json!({"type": "object", "additionalProperties": false, "properties": properties})
}

fn describe(flag: &Arg) -> Value {
    let is = |kind: TypeId| flag.get_value_parser().type_id() == kind;
    let choices = flag.get_possible_values();
    let choices: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
    let is_list = flag.get_value_delimiter().is_some();
    let mut schema = if is(TypeId::of::<PortSet>()) {
        let mut ports = list_of(PORTS);
        ports["type"] = json!(["string", "integer", "array"]);
        ports["items"]["type"] = json!(["string", "integer"]);
        for (bound, port) in [("minimum", 1), ("maximum", u16::MAX)] {
            ports[bound] = port.into();
            ports["items"][bound] = port.into();
        }
        ports
    } else if is(TypeId::of::<u32>()) {
        json!({"type": ["integer", "string"], "minimum": 1, "pattern": "^[1-9][0-9]*$"})
    } else if is(TypeId::of::<tracing::Level>()) {
        json!({"type": ["string", "integer"], "minimum": 1, "maximum": 5, "pattern": whole(LOG_LEVEL)})
    } else if is(TypeId::of::<Duration>()) {
        text(DURATION)
    } else if is(TypeId::of::<StaleAfter>()) {
        text(&format!("never|{DURATION}"))
    } else if is(TypeId::of::<SocketAddr>()) {
        text(SOCKET_ADDRESS)
    } else if is(TypeId::of::<IpNet>()) {
        list_of(CIDR)
    } else if is(TypeId::of::<AddressChoice>()) {
        list_of(&format!(" *(primary|{CIDR}) *"))
    } else if choices == ["on", "off"] {
        // Unquoted, YAML reads those words as booleans.
        json!({"enum": ["on", "off", true, false]})
    } else {
        match (choices.is_empty(), is_list) {
            (false, false) => json!({"enum": choices}),
            (false, true) => list_of(&choices.join("|")),
            (true, _) => json!({"type": ["string", "integer", "array"]}),
        }
    };
    schema["description"] = flag.get_help().map(ToString::to_string).into();
    schema
}

fn whole(pattern: &str) -> String {
    format!("^({pattern})$")
}

fn text(pattern: &str) -> Value {
    json!({"type": "string", "pattern": whole(pattern)})
}

/// With commas, or as an array.
fn list_of(item: &str) -> Value {
    let pattern = format!("({item})(,({item}))*");
    json!({"type": ["string", "array"], "pattern": whole(&pattern), "items": text(&pattern)})
}
