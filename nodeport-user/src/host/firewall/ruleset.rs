//! The host's rules in one form, whichever back end has them.

use std::{
    collections::{BTreeMap, HashMap},
    ops::RangeInclusive,
};

use nodeport_common::Family;

use super::Ports;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Ruleset {
    pub(super) tables: Vec<Table>,
    /// kube-proxy runs in its nftables mode, whose table is not among them.
    pub(super) has_kube_proxy_table: bool,
}

impl Ruleset {
    /// A line for each base chain and each rule, as they were understood.
    pub(crate) fn dump(&self) -> String {
        let mut lines = vec![format!(
            "kube-proxy's table: {}\n",
            self.has_kube_proxy_table
        )];
        for Table {
            title,
            bases,
            chains,
            ..
        } in &self.tables
        {
            lines.extend(bases.iter().map(|base| format!("{title} {base:?}\n")));
            for (name, rules) in BTreeMap::from_iter(chains) {
                lines.extend(
                    rules
                        .iter()
                        .map(|rule| format!("{title} {name}, {}: {:?}\n", rule.label, rule.steps)),
                );
            }
        }
        lines.concat()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Table {
    /// What precedes a chain's name, such as `nftables chain ip filter`.
    pub(super) title: String,
    pub(super) families: &'static [Family],
    pub(super) bases: Vec<BaseChain>,
    /// Those that a base chain leads to, but for kube-proxy's.
    pub(super) chains: HashMap<String, Vec<Rule>>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct BaseChain {
    pub(super) name: String,
    pub(super) hook: Hook,
    pub(super) priority: i32,
    pub(super) is_nat: bool,
    pub(super) has_drop_policy: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
    /// Of these devices. A name may end in a wildcard.
    Ingress(Vec<String>),
    Egress(Vec<String>),
    Bridge,
}

impl Hook {
    /// In the order of netfilter's numbers.
    pub(super) const OF_IP: [Self; 5] = [
        Self::Prerouting,
        Self::Input,
        Self::Forward,
        Self::Output,
        Self::Postrouting,
    ];
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Rule {
    /// Such as `rule 3`.
    pub(super) label: String,
    pub(super) steps: Vec<Step>,
}

/// A rule acts as far as its tests hold.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Step {
    Test(Test),
    Act(Action),
}

/// Whether a field's first bytes, masked, are in one of the ranges.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Test {
    pub(super) field: Field,
    pub(super) mask: Vec<u8>,
    pub(super) ranges: Vec<RangeInclusive<Vec<u8>>>,
    pub(super) is_negated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Field {
    ArrivalName,
    ArrivalIndex,
    DepartureName,
    DepartureIndex,
    Family,
    Protocol,
    /// By its offset.
    NetworkHeader(i32),
    DestinationPort,
    Mark,
    State,
    /// The state with bits for NAT, as iptables' conntrack match has it.
    StateAndNat,
    Status,
    /// Something that differs between a flow's packets, such as their length or their rate.
    Varying,
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Action {
    Accept,
    Return,
    Jump(String),
    Goto(String),
    Drop,
    Masquerade,
    Translate,
    SetMark,
    SetPriority,
    /// By the name of its expression or target.
    Other(String),
}

impl Step {
    pub(super) const UNKNOWN: Self = Self::on(Field::Unknown);
    pub(super) const VARYING: Self = Self::on(Field::Varying);

    const fn on(field: Field) -> Self {
        Self::Test(Test {
            field,
            mask: Vec::new(),
            ranges: Vec::new(),
            is_negated: false,
        })
    }

    pub(super) fn equals(field: Field, mask: &[u8], value: &[u8], is_negated: bool) -> Self {
        Self::Test(Test {
            field,
            mask: mask.into(),
            ranges: vec![value.into()..=value.into()],
            is_negated,
        })
    }
}

impl Test {
    pub(super) fn holds_for(&self, value: &[u8]) -> bool {
        let padded = value.iter().chain(std::iter::repeat(&0));
        let masked: Vec<_> = self
            .mask
            .iter()
            .zip(padded)
            .map(|(mask, byte)| mask & byte)
            .collect();
        self.ranges.iter().any(|range| range.contains(&masked)) != self.is_negated
    }

    /// The destination ports that it names, whether it wants them or the others.
    pub(super) fn ports(&self) -> Vec<Ports> {
        let port = |bytes: &[u8]| bytes.try_into().ok().map(u16::from_be_bytes);
        let ranges = self
            .ranges
            .iter()
            .filter(|_| self.field == Field::DestinationPort);
        ranges
            .filter_map(|range| Some(port(range.start())?..=port(range.end())?))
            .collect()
    }
}

impl Rule {
    pub(super) fn tests(&self) -> impl Iterator<Item = &Test> {
        self.steps.iter().filter_map(|step| match step {
            Step::Test(test) => Some(test),
            Step::Act(_) => None,
        })
    }

    pub(super) fn leads_to(&self) -> Option<&str> {
        match self.steps.last()? {
            Step::Act(Action::Jump(chain) | Action::Goto(chain)) => Some(chain),
            _ => None,
        }
    }
}

/// kube-proxy's and the kubelet's. Other programs' chains start with `KUBE-` too.
pub(super) fn is_kube_proxy_chain(name: &str) -> bool {
    const NAMES: [&str; 14] = [
        "EXTERNAL-SERVICES",
        "FIREWALL",
        "FORWARD",
        "IPTABLES-HINT",
        "KUBELET-CANARY",
        "LOAD-BALANCER",
        "MARK-MASQ",
        "NODE-PORT",
        "NODEPORTS",
        "POSTROUTING",
        "PROXY-CANARY",
        "PROXY-FIREWALL",
        "SERVICES",
        "SOURCE-RANGES-FIREWALL",
    ];
    const PREFIXES: [&str; 7] = ["EXT-", "FW-", "IPVS-", "SEP-", "SVC-", "SVL-", "XLB-"];
    let rest = name.strip_prefix("KUBE-");
    rest.is_some_and(|rest| {
        NAMES.contains(&rest) || PREFIXES.iter().any(|prefix| rest.starts_with(prefix))
    })
}
