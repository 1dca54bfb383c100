//! The Prometheus metrics. All but a few are read from the maps when they are asked for.

mod ports;
mod readings;

use anyhow::Result;
use prometheus_client::{
    collector::Collector,
    encoding::text,
    metrics::{counter::Counter, histogram::Histogram},
    registry::Registry,
};

use self::readings::{Labels, Readings, counter, gauge};
use crate::{
    agent::{options::MetricsPorts, shared_state::SharedState},
    dataplane::{
        maps::Maps,
        offloads::{LaneCount, OffloadMaps},
        pins::Pins,
        usage::{self, ReasonCount, TableUse},
    },
};

pub(crate) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

const LATENCY_BUCKETS_MICROS: [u32; 20] = [
    10, 25, 50, 75, 100, 150, 200, 300, 400, 500, 750, 1_000, 2_500, 5_000, 10_000, 25_000,
    100_000, 500_000, 2_500_000, 10_000_000,
];

/// What the agent measures as it works.
pub struct Instruments {
    pub event_to_map: Histogram,
    pub source_errors: Counter,
    pub event_errors: Counter,
    unanswered: ports::Unanswered,
}

impl Instruments {
    pub fn new() -> Self {
        Self {
            event_to_map: Histogram::new(
                LATENCY_BUCKETS_MICROS.map(|micros| f64::from(micros) / 1e6),
            ),
            source_errors: Counter::default(),
            event_errors: Counter::default(),
            unanswered: ports::Unanswered::default(),
        }
    }
}

/// Takes time in proportion to the ports, so it is not for the main loop.
pub(crate) fn render(
    shared: &SharedState,
    pins: &Pins,
    maps: &Maps,
    shown: MetricsPorts,
) -> Result<String> {
    let mut registry = Registry::with_prefix("nodeport");
    registry.register(
        "event_to_map_seconds",
        "Time from receiving a change until the maps hold it",
        shared.instruments.event_to_map.clone(),
    );
    let flow_entries = shared.lock().flow_entries;
    registry.register_collector(Box::new(agent(shared, maps)?));
    registry.register_collector(Box::new(Readings {
        metrics: [gauge("build_info", "The agent's version.")],
        rows: vec![(vec![("version", env!("CARGO_PKG_VERSION").to_owned())], [1])],
    }));
    registry.register_collector(Box::new(tables(usage::tables(pins, maps, flow_entries)?)));
    registry.register_collector(Box::new(reasons(usage::reasons(maps)?)));
    registry.register_collector(Box::new(lanes(OffloadMaps::open(pins)?.lane_counts()?)));
    ports::register(&mut registry, shared, pins, maps, shown)?;
    let mut page = String::new();
    text::encode(&mut page, &registry)?;
    Ok(page)
}

fn agent(shared: &SharedState, maps: &Maps) -> Result<impl Collector + use<>> {
    let (state, instruments) = (shared.state(), &shared.instruments);
    let missing_hooks = state.missing_hooks.iter().filter(|hook| !hook.optional);
    let readings = [
        (
            gauge("ready", "Whether /readyz succeeds."),
            state.not_ready.is_none().into(),
        ),
        (
            gauge("bypass", "Whether bypass is on."),
            maps.is_bypassed()?.into(),
        ),
        (
            gauge(
                "source_failing",
                "Whether the API server or a manifest is in trouble now.",
            ),
            state.source_problem.is_some().into(),
        ),
        (
            gauge(
                "host_failing",
                "Whether the host's network cannot be followed now.",
            ),
            state.host_problem.is_some().into(),
        ),
        (
            counter(
                "api_errors",
                "Failed lists and watches, or with --manifests, faulty readings.",
            ),
            instruments.source_errors.get(),
        ),
        (
            counter(
                "event_errors",
                "Failed attempts to create a Kubernetes Event.",
            ),
            instruments.event_errors.get(),
        ),
        (
            gauge(
                "last_event_timestamp_seconds",
                "When the last change arrived.",
            ),
            state.last_event_unix_time.unwrap_or(0),
        ),
        (
            gauge(
                "collisions",
                "Host listeners whose traffic a node port takes.",
            ),
            state.collisions.len() as u64,
        ),
        (
            gauge(
                "write_failures",
                "Ports that could not be written, and are being retried.",
            ),
            state.write_failures.len() as u64,
        ),
        (
            gauge(
                "unserved_claims",
                "Ports of Services that are reserved, or that another Service has.",
            ),
            (state.reserved_claims.len() + state.lost_claims.len()) as u64,
        ),
        (
            gauge(
                "direct_route",
                "Whether flows from outside can take the direct route.",
            ),
            state
                .route
                .as_ref()
                .is_some_and(|route| route.outside != "host")
                .into(),
        ),
        (
            gauge(
                "host_route_failing",
                "Whether the host route's table or conntrack cannot be kept in order now.",
            ),
            (!state.host_route_problems.is_empty()).into(),
        ),
        (
            gauge("missing_hooks", "Hooks that could not be attached."),
            missing_hooks.count() as u64,
        ),
    ];
    Ok(Readings {
        rows: vec![(Labels::new(), readings.each_ref().map(|&(_, value)| value))],
        metrics: readings.map(|(metric, _)| metric),
    })
}

fn tables(tables: Vec<TableUse>) -> Readings<2> {
    let row = |table: TableUse| {
        (
            vec![("table", table.table.to_owned())],
            [table.used, table.capacity],
        )
    };
    Readings {
        metrics: [
            gauge("table_used", "What a table holds."),
            gauge("table_capacity", "What a table can hold."),
        ],
        rows: tables.into_iter().map(row).collect(),
    }
}

fn reasons(counts: Vec<ReasonCount>) -> Readings<1> {
    let row = |count: ReasonCount| {
        let labels = vec![
            ("reason", count.reason.to_owned()),
            ("effect", count.effect.to_owned()),
        ];
        (labels, [count.packets])
    };
    Readings {
        metrics: [counter(
            "exceptions",
            "Packets that were not simply forwarded.",
        )],
        rows: counts.into_iter().map(row).collect(),
    }
}

fn lanes(counts: Vec<LaneCount>) -> Readings<1> {
    let row = |count: LaneCount| (vec![("path", count.path.to_owned())], [count.packets]);
    Readings {
        metrics: [counter(
            "path_packets",
            "Packets forwarded, by their way across the node.",
        )],
        rows: counts.into_iter().map(row).collect(),
    }
}
