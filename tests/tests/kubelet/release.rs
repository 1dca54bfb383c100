//! From the released chart and image to these, and back, under traffic.

use anyhow::{Result, ensure};
use nodeport_lab::{
    CommandExt,
    kubelet::{KubeletLab, RELEASED_TAG},
    tools,
};

use crate::{
    agents::{self, API_SERVER, NAMESPACE, shipped},
    workload,
};

fn helm(lab: &KubeletLab, verb: &str, arguments: &[&str]) -> Result<String> {
    let mut helm = lab.command("helm")?;
    helm.args([verb, "nodeport", "--namespace", NAMESPACE]);
    helm.args(arguments).read()
}

fn agents_have_tag(lab: &KubeletLab, tag: &str) -> Result<()> {
    for pod in agents::ready(lab)? {
        let image = &pod["spec"]["containers"][0]["image"];
        ensure!(*image == format!("localhost/nodeport:{tag}"), "{image}");
    }
    Ok(())
}

pub fn installs(lab: &KubeletLab) -> Result<()> {
    let chart = tools::release_dir()?.join("deploy/chart");
    let values = format!(
        "--set=image.tag={RELEASED_TAG},maxSurge=100%,mountBpffs=false,apiServer.host={API_SERVER}"
    );
    helm(lab, "install", &[&chart.to_string_lossy(), &values])?;
    agents_have_tag(lab, RELEASED_TAG)?;
    workload::every_pod_answers(lab)
}

/// With its values reused, the chart must do without every value that is newer.
pub fn upgrading_from_it_fails_no_connection(lab: &KubeletLab) -> Result<()> {
    let chart = shipped("chart");
    let arguments = [
        &chart.to_string_lossy(),
        "--reuse-values",
        "--set=image.tag=",
    ];
    agents::replace_all(lab, || helm(lab, "upgrade", &arguments))?;
    agents_have_tag(lab, env!("CARGO_PKG_VERSION"))?;
    let mut helm = lab.command("helm")?;
    let hooks = (helm.args(["get", "hooks", "nodeport", "--namespace", NAMESPACE])).read()?;
    ensure!(hooks.contains("kind: Job"), "the removal hooks are gone");
    Ok(())
}

pub fn rolling_back_to_it_fails_no_connection(lab: &KubeletLab) -> Result<()> {
    agents::replace_all(lab, || helm(lab, "rollback", &[]))?;
    agents_have_tag(lab, RELEASED_TAG)
}
