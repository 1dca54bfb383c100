//! Values that were read just now, as Prometheus metrics.

use prometheus_client::{collector::Collector, encoding::DescriptorEncoder, metrics::MetricType};

pub(super) type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
pub(super) struct Metric {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    /// Its values are microseconds, and are shown as seconds.
    is_time: bool,
}

/// Metrics that share their label sets. Each row has a value for each metric.
#[derive(Debug)]
pub(super) struct Readings<const N: usize> {
    pub metrics: [Metric; N],
    pub rows: Vec<(Labels, [u64; N])>,
}

pub(super) fn counter(name: &'static str, help: &'static str) -> Metric {
    Metric {
        name,
        help,
        kind: MetricType::Counter,
        is_time: false,
    }
}

pub(super) fn gauge(name: &'static str, help: &'static str) -> Metric {
    Metric {
        name,
        help,
        kind: MetricType::Gauge,
        is_time: false,
    }
}

pub(super) fn time_counter(name: &'static str, help: &'static str) -> Metric {
    Metric {
        is_time: true,
        ..counter(name, help)
    }
}

impl<const N: usize> Collector for Readings<N> {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        for (column, metric) in self.metrics.iter().enumerate() {
            let mut family =
                encoder.encode_descriptor(metric.name, metric.help, None, metric.kind)?;
            for (labels, values) in &self.rows {
                let value = values[column];
                let write = |sample: &mut prometheus_client::encoding::MetricEncoder| match metric
                    .kind
                {
                    _ if metric.is_time => {
                        sample.encode_counter::<Labels, _, f64>(&(value as f64 / 1e6), None)
                    }
                    MetricType::Counter => sample.encode_counter::<Labels, _, u64>(&value, None),
                    _ => sample.encode_gauge(&(value as i64)),
                };
                match labels.is_empty() {
                    true => write(&mut family)?,
                    false => write(&mut family.encode_family(labels)?)?,
                }
            }
        }
        Ok(())
    }
}
