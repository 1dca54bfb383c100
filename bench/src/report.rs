//! Summarises samples, for people and as JSON.

use std::fmt;

use serde::Serialize;

use crate::{
    contender::Contender,
    frame::Step,
    measure::{Measure, Sample},
    topology::Target,
};

#[derive(Serialize)]
pub struct Table {
    measure: &'static str,
    description: String,
    rows: Vec<Row>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    contender: &'static str,
    #[serde(skip)]
    is_kube_proxy: bool,
    median_ns: f64,
    lower_quartile_ns: f64,
    upper_quartile_ns: f64,
    sent: u64,
    delivered: u64,
    /// The median of kube-proxy's better mode, divided by this one.
    times_cheaper_than_kube_proxy: Option<f64>,
}

impl Row {
    pub fn new(contender: Contender, samples: &[Sample]) -> Self {
        let cost = |sample: &Sample| sample.node_time.as_nanos() as f64 / sample.delivered as f64;
        let mut costs: Vec<_> = samples.iter().map(cost).collect();
        costs.sort_by(f64::total_cmp);
        Self {
            contender: contender.name(),
            is_kube_proxy: matches!(contender, Contender::KubeProxy(_)),
            median_ns: quantile(&costs, 0.5),
            lower_quartile_ns: quantile(&costs, 0.25),
            upper_quartile_ns: quantile(&costs, 0.75),
            sent: samples.iter().map(|sample| sample.sent).sum(),
            delivered: samples.iter().map(|sample| sample.delivered).sum(),
            times_cheaper_than_kube_proxy: None,
        }
    }
}

fn quantile(sorted: &[f64], fraction: f64) -> f64 {
    let position = fraction * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[position as usize], sorted[position.ceil() as usize]);
    below + (above - below) * position.fract()
}

impl Table {
    pub fn new(measure: Measure, flows: u32, mut rows: Vec<Row>) -> Self {
        let kube_proxies = rows.iter().filter(|row| row.is_kube_proxy);
        let best = kube_proxies.map(|row| row.median_ns).reduce(f64::min);
        for row in &mut rows {
            row.times_cheaper_than_kube_proxy = best.map(|best| best / row.median_ns);
        }
        Self {
            measure: measure.name,
            description: describe(measure, flows),
            rows,
        }
    }
}

fn describe(measure: Measure, flows: u32) -> String {
    let protocol = format!("{:?}", measure.protocol).to_uppercase();
    let family = format!("IP{:?}", measure.family).replace('V', "v");
    let packets = match measure.step {
        Step::Open | Step::Accept => "first packets of new flows".to_owned(),
        Step::Request => format!("requests on {flows} established flows"),
        Step::Reply => format!("replies on {flows} established flows"),
    };
    let path = match measure.target {
        Target::RemoteBackends => "remote backends",
        Target::LocalBackends => "local backends",
        Target::OtherPods => "routed to pods of no Service",
        Target::BackendsDirectly => "routed to backends, not through a node port",
    };
    format!("{protocol} over {family}, {packets}, {path}")
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{}: {}", self.measure, self.description)?;
        let mut line = |[name, median, spread, lost, ratio]: [&str; 5]| {
            writeln!(
                out,
                "  {name:<20}{median:>10}{spread:>13}{lost:>7}{ratio:>15}"
            )
        };
        line(["CONTENDER", "NS/PACKET", "SPREAD", "LOST", "VS KUBE-PROXY"])?;
        self.rows.iter().try_for_each(|row| {
            let ratio = row.times_cheaper_than_kube_proxy;
            line([
                row.contender,
                &format!("{:.0}", row.median_ns),
                &format!("{:.0}-{:.0}", row.lower_quartile_ns, row.upper_quartile_ns),
                &row.sent.saturating_sub(row.delivered).to_string(),
                &ratio.map_or_else(|| "-".to_owned(), |ratio| format!("{ratio:.1}x")),
            ])
        })
    }
}

pub fn legend(rounds: usize) -> String {
    format!(
        "NS/PACKET is the node's CPU time per correctly delivered packet, on veth: the median of\n\
         {rounds} interleaved rounds. SPREAD is their middle half. VS KUBE-PROXY is how many times\n\
         cheaper than kube-proxy's better mode. The bare redirect and plain routing do no NAT."
    )
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use nodeport_lab::{Mode, ProxyMode};

    use super::*;
    use crate::measure::MEASURES;

    fn row(contender: Contender, times: &[u64], delivered: u64) -> Row {
        let sample = |&time| Sample {
            node_time: Duration::from_nanos(time),
            sent: 10,
            delivered,
        };
        Row::new(contender, &times.iter().map(sample).collect::<Vec<_>>())
    }

    #[test]
    fn lost_packets_raise_the_cost_of_the_delivered_ones() {
        let row = row(Contender::Routing, &[9000, 1000, 2000, 3000], 5);
        assert_eq!((row.median_ns, row.sent, row.delivered), (500.0, 40, 20));
    }

    #[test]
    fn ratios_are_to_kube_proxys_better_mode() {
        let rows = vec![
            row(Contender::KubeProxy(ProxyMode::Iptables), &[8000], 10),
            row(Contender::KubeProxy(ProxyMode::Nftables), &[4000], 10),
            row(Contender::Nodeport(Mode::Xdp), &[1000], 10),
        ];
        let table = Table::new(MEASURES[0], 1, rows);
        let ratios = table
            .rows
            .iter()
            .map(|row| row.times_cheaper_than_kube_proxy);
        assert!(ratios.eq([0.5, 1.0, 4.0].map(Some)));
    }
}
