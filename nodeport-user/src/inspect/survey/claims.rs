//! What the API server lets a Service ask for, and an agent cannot give it.

use std::collections::BTreeSet;

use crate::{
    cluster::services::catalog::Catalog,
    dataplane::frontends::PortKey,
    report::finding::{Finding, Kind, Severity},
};

pub(super) fn mistakes(catalog: &Catalog, keys: &BTreeSet<PortKey>) -> Vec<Finding> {
    let mut findings = Vec::new();
    for &key in keys {
        let Some((winner, service)) = catalog.owner_of(key) else {
            continue;
        };
        let mut add = |kind, predicate: String, next: &str| {
            findings.push(Finding::at(
                key.dialled(),
                Severity::Error,
                kind,
                predicate,
                next,
            ));
        };
        if let Some(exposure) = &service.exposure {
            for mistake in &exposure.mistakes {
                add(
                    Kind::Annotation,
                    format!("of {winner}: {mistake}"),
                    "Mend the annotation; `check` tests a manifest's.",
                );
            }
        }
        if key.address.is_none() || !catalog.is_of_served_kind(key, service) {
            continue;
        }
        for (loser, _) in catalog
            .claimants_of(key)
            .filter(|&(name, _)| name != winner)
        {
            let predicate =
                format!("is claimed by both {winner} and {loser}, of which {winner} is served");
            add(
                Kind::ContestedPort,
                predicate,
                "Give one of them another address or port.",
            );
        }
        if catalog.withholds(key, service) {
            let predicate = format!(
                "of {winner} is reserved for the nodes themselves, so nodeport does not serve it"
            );
            add(
                Kind::Reserved,
                predicate,
                "Give the Service another port, or change --reserved-ports.",
            );
        }
    }
    findings
}
