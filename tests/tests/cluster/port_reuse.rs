//! One port, with a new owner in every round.

use anyhow::{Context, Result, ensure};
use nodeport_lab::{Lab, Mode, Outcome, Pod, Service, cases, eventually};

use crate::harness::{Dataplane, Route, in_own_lab};

const ROUNDS: usize = 200;
const NODE_PORT: u16 = 30080;

cases!([#[ignore = "cargo xtask test --long"] tc, xdp]: no_round_reaches_a_previous_owner_and_the_maps_end_empty);

fn no_round_reaches_a_previous_owner_and_the_maps_end_empty(mode: Mode) {
    in_own_lab(Dataplane::Ours(mode).options(), |lab| {
        let pods: Vec<_> = lab.pods().collect();
        for number in 0..ROUNDS {
            round(lab, number, pods[number % pods.len()])
                .with_context(|| format!("round {number}"))?;
        }
        for agent in &lab.agents {
            eventually("the maps are empty", || {
                for map in ["services", "backends"] {
                    let entries = agent.dump(map)?;
                    ensure!(entries.is_empty(), "`{map}` holds {entries:?}");
                }
                Ok(())
            })?;
            ensure_eq!(agent.list()?.len(), 0);
        }
        Ok(())
    });
}

fn round(lab: &Lab, number: usize, owner: &Pod) -> Result<()> {
    let strangers = || lab.pods().filter(|pod| pod.name() != owner.name());
    let stray_arrivals = || strangers().map(|pod| pod.server.arrivals()).sum::<u64>();
    let before = stray_arrivals();
    // Names recur, so that both a new Service and a namesake take the port over.
    let service = Service::new(&format!("owner-{}", number / 2 % 2), NODE_PORT).pods([owner]);
    let routes = Route::all(&lab.client, &lab.nodes[0], NODE_PORT);
    // The same tuples in every round, which is where a stale flow would show.
    let on_old_tuple = |route: Route| -> Result<Outcome> {
        let dial = route.dial().source_port(5000);
        let mut flow = eventually("the tuple is free", || dial.connect())?;
        let outcome = flow.ask();
        flow.abort().and(outcome)
    };

    lab.cluster().apply(&service)?;
    for route in routes {
        ensure_eq!(route.wait_for_answer()?.pod, owner.name());
        ensure_eq!(on_old_tuple(route)?.pod(), Some(owner.name()));
    }
    lab.cluster().delete(&service)?;
    for route in routes {
        route.wait_for_refusal()?;
    }
    ensure_eq!(stray_arrivals(), before);
    Ok(())
}
