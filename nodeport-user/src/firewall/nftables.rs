//! Chains and rules in nftables, where today's iptables keeps its own too.

use std::{collections::BTreeSet, io};

use libc::{NFPROTO_INET, NFPROTO_IPV4, NFPROTO_IPV6};

use super::{
    ClosedChain, Path, PortRule, Ports, is_kubernetes_chain, matches,
    nfnetlink::{Attributes, Query},
};

const KUBE_PROXY_TABLE: &str = "kube-proxy";

// Attribute numbers, from `linux/netfilter/nf_tables.h`.
const TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const CHAIN_TYPE: u16 = 7;
const HOOK_NUMBER: u16 = 1;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;
const EXPRESSION_NAME: u16 = 1;
const EXPRESSION_DATA: u16 = 2;
const EXTENSION_NAME: u16 = 1;
const EXTENSION_DATA: u16 = 3;
const IMMEDIATE_DATA: u16 = 2;
const DATA_VALUE: u16 = 1;
const DATA_VERDICT: u16 = 2;
const VERDICT_CODE: u16 = 1;
const PAYLOAD_BASE_OFFSET_LENGTH: [u16; 3] = [2, 3, 4];
const COMPARE_OPERATOR: u16 = 2;
const COMPARE_DATA: u16 = 3;
const RANGE_FROM: u16 = 3;
const RANGE_TO: u16 = 4;
const LOOKUP_SET: u16 = 1;
const ELEMENTS_SET: u16 = 2;
const ELEMENTS_LIST: u16 = 3;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_FLAGS: u16 = 3;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Table {
    family: i32,
    name: String,
}

struct BaseChain {
    table: Table,
    name: String,
    hook: i32,
    has_drop_policy: bool,
}

pub fn has_kube_proxy() -> bool {
    let has = |family, (table, chain)| {
        let query = Query {
            message: libc::NFT_MSG_GETCHAIN,
            family,
            names: &[(TABLE, table), (CHAIN_NAME, chain)],
        };
        query.exists()
    };
    // The kubelet makes `KUBE-` chains too, but not this one.
    let chains = [(KUBE_PROXY_TABLE, "services"), ("nat", "KUBE-SERVICES")];
    chains
        .into_iter()
        .any(|chain| has(NFPROTO_IPV4, chain) || has(NFPROTO_IPV6, chain))
}

pub fn closed_chains() -> io::Result<Vec<ClosedChain>> {
    let mut closed = Vec::new();
    for chain in filtering_chains()? {
        let mut paths = [Path::Input, Path::Forward].into_iter();
        let Some(path) = paths.find(|&path| path as i32 == chain.hook) else {
            continue;
        };
        let mut is_closed = chain.has_drop_policy;
        chain.table.dump(
            libc::NFT_MSG_GETRULE,
            Some((RULE_CHAIN, &chain.name)),
            |rule| {
                is_closed |= stops_everything(rule);
            },
        )?;
        let name = chain.table.describe(&chain.name);
        closed.extend(is_closed.then_some(ClosedChain { path, name }));
    }
    Ok(closed)
}

pub fn port_rules() -> io::Result<Vec<PortRule>> {
    let tables: BTreeSet<_> = filtering_chains()?
        .into_iter()
        .map(|chain| chain.table)
        .collect();
    let mut rules = Vec::new();
    for table in tables {
        table.dump(libc::NFT_MSG_GETRULE, None, |rule| {
            let chain = rule.text(RULE_CHAIN);
            if !is_kubernetes_chain(&chain) {
                rules.extend(
                    table
                        .destination_ports(rule)
                        .into_iter()
                        .map(|ports| PortRule {
                            chain: table.describe(&chain),
                            ports,
                        }),
                );
            }
        })?;
    }
    Ok(rules)
}

fn filtering_chains() -> io::Result<Vec<BaseChain>> {
    let mut chains = Vec::new();
    let query = Query {
        message: libc::NFT_MSG_GETCHAIN,
        family: libc::NFPROTO_UNSPEC,
        names: &[],
    };
    query.dump(|family, chain| {
        if let Some(hook) = chain.nested(CHAIN_HOOK).number(HOOK_NUMBER)
            && [NFPROTO_INET, NFPROTO_IPV4, NFPROTO_IPV6].contains(&family)
            && chain.text(CHAIN_TYPE) == "filter"
            && chain.text(TABLE) != KUBE_PROXY_TABLE
        {
            chains.push(BaseChain {
                table: Table {
                    family,
                    name: chain.text(TABLE),
                },
                name: chain.text(CHAIN_NAME),
                hook,
                has_drop_policy: chain.number(CHAIN_POLICY) == Some(libc::NF_DROP),
            });
        }
    })?;
    Ok(chains)
}

fn expressions(rule: Attributes) -> impl Iterator<Item = (String, Attributes)> {
    let list = rule.list(RULE_EXPRESSIONS);
    list.map(|expression| {
        (
            expression.text(EXPRESSION_NAME),
            expression.nested(EXPRESSION_DATA),
        )
    })
}

/// Whether the rule drops or rejects with no condition, as firewalld's last one does.
fn stops_everything(rule: Attributes) -> bool {
    let mut effective = expressions(rule).filter(|(name, _)| name != "counter" && name != "log");
    effective
        .next()
        .is_some_and(|(name, data)| match name.as_str() {
            "reject" => true,
            "target" => data.text(EXTENSION_NAME) == "REJECT",
            "immediate" => {
                data.nested(IMMEDIATE_DATA)
                    .nested(DATA_VERDICT)
                    .number(VERDICT_CODE)
                    == Some(libc::NF_DROP)
            }
            _ => false,
        })
}

fn port(data: Attributes, kind: u16) -> Option<u16> {
    Some(u16::from_be_bytes(
        data.nested(kind).bytes(DATA_VALUE).try_into().ok()?,
    ))
}

impl Table {
    fn describe(&self, chain: &str) -> String {
        let family = match self.family {
            NFPROTO_IPV4 => "ip",
            NFPROTO_IPV6 => "ip6",
            _ => "inet",
        };
        format!("nftables chain {family} {} {chain}", self.name)
    }

    fn dump(
        &self,
        message: i32,
        within: Option<(u16, &str)>,
        mut visit: impl FnMut(Attributes),
    ) -> io::Result<()> {
        let names: Vec<_> = [(TABLE, self.name.as_str())]
            .into_iter()
            .chain(within)
            .collect();
        let query = Query {
            message,
            family: self.family,
            names: &names,
        };
        query.dump(|_, attributes| visit(attributes))
    }

    fn destination_ports(&self, rule: Attributes) -> Vec<Ports> {
        let destination_port = [libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2].map(Some);
        let (mut found, mut has_loaded_port) = (Vec::new(), false);
        // A range may be written as two comparisons.
        let mut lower_bound = None;
        for (name, data) in expressions(rule) {
            match name.as_str() {
                "payload" => {
                    has_loaded_port = PAYLOAD_BASE_OFFSET_LENGTH.map(|kind| data.number(kind))
                        == destination_port;
                }
                "match" => found.extend(matches::destination_ports(
                    &data.text(EXTENSION_NAME),
                    data.bytes(EXTENSION_DATA),
                )),
                "cmp" if has_loaded_port => {
                    match (data.number(COMPARE_OPERATOR), port(data, COMPARE_DATA)) {
                        (Some(libc::NFT_CMP_GT | libc::NFT_CMP_GTE), port) => lower_bound = port,
                        (Some(libc::NFT_CMP_LT | libc::NFT_CMP_LTE), Some(port)) => {
                            found.push(lower_bound.take().unwrap_or(0)..=port);
                        }
                        (_, port) => found.extend(port.map(|port| port..=port)),
                    }
                }
                "range" if has_loaded_port => {
                    let ends = port(data, RANGE_FROM).zip(port(data, RANGE_TO));
                    found.extend(ends.map(|(first, last)| first..=last));
                }
                "lookup" if has_loaded_port => {
                    found.extend(self.ports_in_set(&data.text(LOOKUP_SET)))
                }
                _ => has_loaded_port = false,
            }
        }
        found.extend(lower_bound.map(|first| first..=u16::MAX));
        found
    }

    /// An interval is stored as its first port, and a marked element just past its last.
    fn ports_in_set(&self, set: &str) -> Vec<Ports> {
        let mut elements = BTreeSet::new();
        // The set may have gone since its rule was read.
        let _ = self.dump(
            libc::NFT_MSG_GETSETELEM,
            Some((ELEMENTS_SET, set)),
            |message| {
                for element in message.list(ELEMENTS_LIST) {
                    let is_start = element.number(ELEMENT_FLAGS).unwrap_or(0)
                        & libc::NFT_SET_ELEM_INTERVAL_END
                        == 0;
                    elements.extend(port(element, ELEMENT_KEY).map(|port| (port, is_start)));
                }
            },
        );
        let has_intervals = elements.iter().any(|&(_, is_start)| !is_start);
        let range = |&(first, _): &(u16, bool)| match elements.range((first, true)..).nth(1) {
            _ if !has_intervals => first..=first,
            Some(&(end, _)) => first..=end - 1,
            None => first..=u16::MAX,
        };
        elements
            .iter()
            .filter(|(_, is_start)| *is_start)
            .map(range)
            .collect()
    }
}
