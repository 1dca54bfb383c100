//! Renders the chart with no cluster.

use std::{path::PathBuf, process::Command};

use anyhow::{Context, Result};
use nodeport_build::workspace_root;
use nodeport_lab::{CommandExt, tools};
use serde_json::Value;

pub fn chart() -> PathBuf {
    workspace_root().join("deploy/chart")
}

pub struct Rendering(pub Vec<Value>);

impl Rendering {
    /// `values` is YAML.
    pub fn of(values: &str) -> Result<Self> {
        let text = Command::new(tools::require("helm")?)
            .args(["template", "release", "--namespace=dataplane", "--values=-"])
            .arg(chart())
            .feed(values)?;
        Self::parse(&text)
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut objects: Vec<Value> = serde_saphyr::from_multiple(text)?;
        objects.retain(|object| !object.is_null());
        Ok(Self(objects))
    }

    pub fn kinds(&self) -> Vec<&str> {
        let kinds = self.0.iter().filter_map(|object| object["kind"].as_str());
        let mut kinds: Vec<_> = kinds.collect();
        kinds.sort_unstable();
        kinds
    }

    /// Hooks come after the other objects.
    pub fn first(&self, kind: &str) -> Result<&Value> {
        let found = self.0.iter().find(|object| object["kind"] == kind);
        found.with_context(|| format!("no {kind} is rendered"))
    }

    pub fn agent(&self) -> Result<&Value> {
        Ok(&self.first("DaemonSet")?["spec"]["template"]["spec"]["containers"][0])
    }
}

pub fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}
