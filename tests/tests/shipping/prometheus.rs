//! A real Prometheus, set up from a PodMonitor and a PrometheusRule as the operator would.

use std::path::Path;

use anyhow::{Result, ensure};
use nodeport_lab::{CommandExt, Namespace, Process, Sandbox, traffic::http};
use serde_json::{Value, json};

use crate::helm::{Rendering, items};

const ADDRESS: &str = "127.0.0.1:9090";

pub struct Prometheus {
    host: Namespace,
    _process: Process,
}

impl Prometheus {
    pub fn start(host: &Namespace, kubeconfig: &Path, chart: &Rendering) -> Result<Self> {
        let rules = chart.first("PrometheusRule")?["spec"].to_string();
        let settings = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [host.sandbox().write("rules", rules)?],
            "scrape_configs": [job(&chart.first("PodMonitor")?["spec"], kubeconfig)],
        });
        let mut command = host.command("prometheus")?;
        command
            .arg("--config.file")
            .arg(host.sandbox().write("prometheus", settings.to_string())?)
            .arg(format!("--storage.tsdb.path={}/series", Sandbox::DIR))
            .args(["--web.listen-address", ADDRESS]);
        let mut process = host.spawn("prometheus", command)?;
        process.wait_until(|_| {
            ensure!(http::get(host, ADDRESS.parse()?, "/-/ready")?.0 == 200);
            Ok(())
        })?;
        Ok(Self {
            host: host.clone(),
            _process: process,
        })
    }

    /// The series of an instant query.
    pub fn query(&self, expression: &str) -> Result<Vec<Value>> {
        let mut promtool = self.host.command("promtool")?;
        promtool.args(["query", "instant", "--format=json"]);
        let url = format!("http://{ADDRESS}");
        Ok(serde_json::from_str(
            &promtool.args([&url, expression]).read()?,
        )?)
    }
}

fn job(monitor: &Value, kubeconfig: &Path) -> Value {
    let labels = monitor["selector"]["matchLabels"].as_object().into_iter();
    let selector: Vec<_> = (labels.flatten())
        .map(|(name, value)| format!("{name}={}", value.as_str().unwrap_or_default()))
        .collect();
    let endpoint = &monitor["podMetricsEndpoints"][0];
    let operators = [("pod", "name"), ("container", "container_name")].map(|(label, source)| {
        json!({"source_labels": [format!("__meta_kubernetes_pod_{source}")], "target_label": label})
    });
    let own = items(&endpoint["relabelings"]).map(|rule| {
        let rule = rule.as_object().into_iter().flatten();
        let rename = |field: &str| field.replace("Label", "_label");
        (rule.map(|(field, value)| (rename(field), value.clone()))).collect()
    });
    json!({
        "job_name": "podMonitor/dataplane/nodeport/0",
        "metrics_path": endpoint["path"],
        "kubernetes_sd_configs": [{
            "role": "pod",
            "kubeconfig_file": kubeconfig,
            "namespaces": {"names": monitor["namespaceSelector"]["matchNames"]},
            "selectors": [{"role": "pod", "label": selector.join(",")}],
        }],
        "relabel_configs": operators.into_iter().chain(own).collect::<Value>(),
    })
}
