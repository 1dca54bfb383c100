//! What the host's rules would do to a flow between two devices, if it crossed the stack. Pure.

use std::{collections::BTreeSet, net::IpAddr};

use nodeport_common::Family;

use super::{
    ClosedChain, Path, Ports,
    ruleset::{Action, BaseChain, Hook, Rule, Ruleset, Table},
    walk::{Encounter, Packet, Phase, walk},
};
use crate::host::snapshot::{Device, Kind};

pub(crate) const MAY_DROP: &str = "drop or reject them";

/// Nothing in it means that the host is indifferent to the flow.
#[derive(Default)]
pub(crate) struct Concerns {
    /// Each names a rule that the direct route would skip.
    pub(crate) obstacles: Vec<String>,
    pub(crate) sets_marks: bool,
    /// NAT rules that come before kube-proxy's but after our table, with their ports where they name some.
    pub(crate) rivals: Vec<(String, Option<Vec<Ports>>)>,
    /// Rules that overwrite the tag before our table reads it.
    pub(crate) tag_erasers: BTreeSet<String>,
}

impl Encounter {
    pub(super) fn describe(&self) -> String {
        let deed = match &self.action {
            Action::Drop => MAY_DROP,
            Action::Translate => "translate them",
            Action::SetMark => "mark them",
            Action::SetPriority => "set their priority",
            Action::Other(name) => &format!("act on them ({name})"),
            Action::Accept
            | Action::Return
            | Action::Jump(_)
            | Action::Goto(_)
            | Action::Masquerade => "meet them",
        };
        format!("{} may {deed}", self.place)
    }
}

impl Ruleset {
    pub(super) fn bases(&self) -> impl Iterator<Item = (&Table, &BaseChain, Family)> {
        self.tables.iter().flat_map(|table| {
            let with_families = move |base| {
                table
                    .families
                    .iter()
                    .map(move |&family| (table, base, family))
            };
            table.bases.iter().flat_map(with_families)
        })
    }

    /// `node_addresses` is `None` where they are too many to list.
    pub(crate) fn concerns(
        &self,
        client_side: &Device,
        backend_side: &Device,
        node_addresses: Option<&[IpAddr]>,
    ) -> Concerns {
        let mut concerns = Concerns::default();
        for (table, base, family) in self.bases() {
            for (phase, arrival, departure) in [
                (Phase::Opening, client_side, backend_side),
                (Phase::Later, client_side, backend_side),
                (Phase::Later, backend_side, client_side),
            ] {
                if self.is_met(table, base, phase, arrival, departure) {
                    let packet = Packet {
                        family,
                        phase,
                        arrival: Some(arrival),
                        departure: Some(departure),
                        node_addresses,
                    };
                    for encounter in walk(table, base, packet).encounters {
                        concerns.add(base, phase, encounter);
                    }
                }
            }
        }
        concerns
    }

    fn is_met(
        &self,
        table: &Table,
        base: &BaseChain,
        phase: Phase,
        arrival: &Device,
        departure: &Device,
    ) -> bool {
        let names = |patterns: &[String], device: &Device| {
            let starts_like = |pattern: &String| {
                pattern
                    .strip_suffix('*')
                    .is_some_and(|prefix| device.name.starts_with(prefix))
            };
            // A wildcard has an attribute of its own, and so reads as no name.
            patterns.iter().all(String::is_empty)
                || patterns
                    .iter()
                    .any(|pattern| *pattern == device.name || starts_like(pattern))
        };
        let rules = || table.chains.get(&base.name).into_iter().flatten();
        match &base.hook {
            Hook::Input | Hook::Output => false,
            _ if base.is_nat && phase != Phase::Opening => false,
            // The first translation counts, and ours stands for kube-proxy's.
            Hook::Prerouting if base.is_nat && base.priority == libc::NF_IP_PRI_NAT_DST => {
                self.has_kube_proxy_table
                    || rules()
                        .filter_map(Rule::leads_to)
                        .any(|chain| chain == "KUBE-SERVICES")
            }
            Hook::Prerouting if base.is_nat => base.priority < libc::NF_IP_PRI_NAT_DST,
            Hook::Postrouting if base.is_nat => base.priority <= libc::NF_IP_PRI_NAT_SRC,
            Hook::Prerouting | Hook::Forward | Hook::Postrouting => true,
            Hook::Ingress(devices) => names(devices, arrival),
            Hook::Egress(devices) => names(devices, departure),
            Hook::Bridge => arrival.kind == Kind::Bridge || departure.kind == Kind::Bridge,
        }
    }

    /// The forward chains that no new flow of these families can pass.
    pub(crate) fn impassable_chains(&self, families: &[Family]) -> Vec<ClosedChain> {
        let mut closed: Vec<_> = (self.bases())
            .filter(|&(table, base, family)| {
                let packet = Packet {
                    family,
                    phase: Phase::Opening,
                    arrival: None,
                    departure: None,
                    node_addresses: None,
                };
                base.hook == Hook::Forward
                    && families.contains(&family)
                    && !walk(table, base, packet).may_pass
            })
            .map(|(table, base, _)| ClosedChain {
                path: Path::Forward,
                name: format!("{} {}", table.title, base.name),
            })
            .collect();
        closed.dedup_by(|a, b| a.name == b.name);
        closed
    }
}

impl Concerns {
    fn add(&mut self, base: &BaseChain, phase: Phase, encounter: Encounter) {
        let is_before_our_table = match base.hook {
            Hook::Prerouting => base.priority < libc::NF_IP_PRI_NAT_DST,
            _ => matches!(base.hook, Hook::Ingress(_)),
        };
        if base.is_nat && base.hook == Hook::Prerouting && !is_before_our_table {
            // Marks and logs there only go with a translation.
            if matches!(encounter.action, Action::Translate | Action::Drop) {
                self.rivals.push((encounter.place, encounter.ports));
            }
            return;
        }
        self.sets_marks |= encounter.action == Action::SetMark;
        self.obstacles.push(encounter.describe());
        if encounter.action == Action::SetPriority && is_before_our_table && phase == Phase::Opening
        {
            self.tag_erasers.insert(encounter.place);
        }
    }
}
