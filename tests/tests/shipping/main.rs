//! What the chart renders, and its monitoring under a real Prometheus.

mod alerts;
mod chart;
mod helm;
mod prometheus;
mod schema;
mod scraping;
