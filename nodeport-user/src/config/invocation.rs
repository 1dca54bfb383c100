//! Whether the program runs under its own name, or as the kubectl plugin.

use std::{env, path::Path};

use super::Common;

pub(crate) const VERSION: &str = concat!(
    env!("CARGO_PKG_VERSION"),
    " (commit ",
    env!("NODEPORT_COMMIT"),
    ")"
);
const PLUGIN_FILE_NAME: &str = "kubectl-nodeport";
/// kubectl runs this one to complete `kubectl nodeport`.
const COMPLETER_FILE_NAME: &str = "kubectl_complete-nodeport";

fn is_named(name: &str) -> bool {
    Path::new(&env::args_os().next().unwrap_or_default()).ends_with(name)
}

pub fn is_plugin() -> bool {
    is_named(PLUGIN_FILE_NAME)
}

pub(crate) fn is_completer() -> bool {
    is_named(COMPLETER_FILE_NAME)
}

/// What a shell completes.
pub(crate) fn file_name() -> &'static str {
    match is_plugin() {
        true => PLUGIN_FILE_NAME,
        false => "nodeport",
    }
}

/// How the user calls this program.
pub fn program_name() -> &'static str {
    match is_plugin() {
        true => "kubectl nodeport",
        false => "nodeport",
    }
}

/// What a plugin says where the binary on a node would look at its own host.
pub const NOT_ON_A_NODE: &str =
    "this machine is not a nodeport node; pass --node NAME or --all-nodes";

/// Fails for a plugin on a machine that is not a node, whose own host is of no interest.
pub(crate) fn require_node(common: &Common) -> anyhow::Result<()> {
    anyhow::ensure!(!is_plugin() || common.pin_dir.exists(), NOT_ON_A_NODE);
    Ok(())
}
