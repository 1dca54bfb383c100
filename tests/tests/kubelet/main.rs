//! The shipped image, manifest and chart under real kubelets.

mod agents;
mod chart;
mod manifest;
mod plugin;
mod release;
mod rendered;
mod workload;

use std::time::Instant;

use anyhow::{Context, Result};
use nodeport_lab::kubelet::KubeletLab;

type Step = (&'static str, fn(&KubeletLab) -> Result<()>);

macro_rules! steps {
    ($($step:path),* $(,)?) => { &[$((stringify!($step), $step)),*] };
}

/// Each step leaves the cluster as the next one needs it, since a cluster is slow to start.
const STEPS: &[Step] = steps![
    manifest::installs_on_nodes_without_bpffs_or_kube_proxy,
    manifest::agents_have_only_the_rights_that_they_need,
    manifest::a_deployment_is_reached_as_it_scales_and_rolls,
    plugin::reads_each_node,
    plugin::traces_and_reports_on_a_node,
    plugin::wait_follows_a_service_that_is_recreated,
    plugin::bypass_switches_the_chosen_nodes,
    plugin::has_only_the_users_own_rights,
    plugin::a_node_that_cannot_be_asked_is_named_and_fails_the_command,
    manifest::explain_names_the_pod_of_a_loopback_listener,
    manifest::rolling_the_agents_under_load_fails_no_connection,
    manifest::evicted_agents_keep_their_pins_even_beside_leftover_cleaners,
    manifest::a_roll_to_an_image_that_cannot_load_stalls,
    manifest::removal_leaves_every_node_clean,
    rendered::applying_it_installs_and_removes_nothing,
    rendered::the_manuals_removal_leaves_every_node_clean,
    chart::installs_with_no_privileged_container_through_the_cluster_ip,
    chart::an_upgrade_keeps_the_pins_and_can_name_host_processes,
    chart::uninstall_fails_and_names_a_node_that_it_cannot_clean,
    chart::uninstall_leaves_every_node_clean,
    release::installs,
    release::upgrading_from_it_fails_no_connection,
    release::rolling_back_to_it_fails_no_connection,
];

#[test]
fn the_daemonset_works_from_install_to_removal() -> Result<()> {
    let started = Instant::now();
    let lab = KubeletLab::start()?;
    for (name, step) in STEPS {
        eprintln!("{:4} s  {name}", started.elapsed().as_secs());
        step(&lab).inspect_err(|_| describe(&lab)).context(*name)?;
    }
    Ok(())
}

fn describe(lab: &KubeletLab) {
    lab.sandbox.print_logs();
    for question in [
        "get events --all-namespaces --sort-by=.lastTimestamp",
        "get pods --all-namespaces --output=wide",
        "logs --namespace=kube-system --selector=app.kubernetes.io/name --all-containers --prefix --tail=20 --ignore-errors",
    ] {
        eprintln!(
            "{}",
            lab.kubectl(question)
                .unwrap_or_else(|error| format!("{error:#}"))
        );
    }
}
