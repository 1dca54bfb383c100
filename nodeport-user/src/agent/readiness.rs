//! When an agent is ready.

use super::{host_route::keeper::TableReport, ports::reconciler::Reconciler, source::Knowledge};
use crate::host::{follower::HostReport, plan::Point};

/// Once a node is ready it stays so, from one agent to the next: one Service's trouble reaches every
/// node at once, and must not take them all out of a load balancer.
#[derive(Default)]
pub(super) struct Readiness {
    /// The programs have passed the verifier, while standing by.
    pub is_verified: bool,
    pub was_predecessor_ready: bool,
    has_forwarded: bool,
    has_been_ready: bool,
}

impl Readiness {
    pub(super) fn has_been_ready(&self) -> bool {
        self.has_been_ready
    }

    /// Why the agent is not ready, unless it is.
    pub(super) fn judge(
        &mut self,
        reconciler: &Reconciler,
        host: Option<&HostReport>,
        table: TableReport,
    ) -> Option<String> {
        if self.has_been_ready {
            return None;
        }
        if reconciler.knowledge == Knowledge::Incomplete {
            return Some("the Services have not been listed yet".to_owned());
        }
        let awaits_table = !table.is_failing
            && reconciler
                .host_route
                .as_ref()
                .is_some_and(|route| !route.table.are_met());
        let (Some(writer), Some(host), false) = (
            &reconciler.writer,
            host,
            reconciler.is_catching_up() || awaits_table,
        ) else {
            // A standby's predecessor has done the rest, and a roll waits for this answer.
            return (!self.is_verified).then(|| "the programs are not in place yet".to_owned());
        };
        // TC is complete without XDP.
        let hooks = host
            .missing_hooks
            .iter()
            .filter(|(_, point, _)| *point != Point::Xdp);
        let obstacle = match (hooks.count(), reconciler.problems.failed_keys().len()) {
            (0, 0) => None,
            (0, ports) => Some(format!("ports that could not be written: {ports}")),
            (hooks, _) => Some(format!("hooks that could not be attached: {hooks}")),
        };
        let obstacle = obstacle.filter(|_| !self.was_predecessor_ready);
        let is_first = !std::mem::replace(&mut self.has_forwarded, true);
        match &obstacle {
            Some(obstacle) if is_first => tracing::warn!("forwarding, but not ready; {obstacle}"),
            Some(_) => {}
            None => {
                let (ports, backends) = (writer.served_keys().count(), writer.backend_count());
                tracing::info!(ports, backends, "ready");
                self.has_been_ready = true;
            }
        }
        obstacle
    }
}
