//! `nodeport explain`: everything that holds or held a port, why its clients fail, and what to do.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::Service;
use kube::api::ListParams;

use super::wait::parse_service;
use crate::{
    cli::output::FormatFlag,
    config::{Common, ports::parse_port},
    dataplane::{ports, text::from_field},
    inspect::{
        Outcome,
        explain::Explanation,
        survey::{Survey, SurveyFlags},
    },
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Any port, in the node port range or not, or a Service for each of its node ports
    #[arg(value_name = "PORT|NS/NAME", value_parser = parse_subject)]
    subject: Subject,

    #[command(flatten)]
    survey: SurveyFlags,

    #[command(flatten)]
    output: FormatFlag,
}

#[derive(Clone, Debug)]
enum Subject {
    Port(u16),
    Service(String),
}

fn parse_subject(text: &str) -> Result<Subject> {
    match text.contains('/') {
        true => parse_service(text)
            .map(Subject::Service)
            .map_err(anyhow::Error::msg),
        false => parse_port(text)
            .map(Subject::Port)
            .map_err(|error| anyhow::anyhow!("{error}, nor a Service's NS/NAME")),
    }
}

pub async fn run(common: &Common, args: Args) -> Result<Outcome> {
    let ports = match &args.subject {
        Subject::Port(port) => BTreeSet::from([*port]),
        Subject::Service(service) => node_ports_of(common, service).await?,
    };
    let mut surveys = Vec::new();
    for port in ports {
        surveys.push((Survey::take(common, &args.survey, Some(port)).await, port));
    }
    let explanations: Vec<_> = (surveys.iter())
        .map(|(survey, port)| Explanation::of(survey, *port))
        .collect();
    match args.subject {
        Subject::Port(_) => args.output.show(&explanations[0])?,
        Subject::Service(_) => args.output.print(&explanations, |all| {
            all.iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join("\n")
        })?,
    }
    (surveys.iter()).try_for_each(|(survey, _)| survey.require_chosen_nodes())?;
    let findings: Vec<_> = explanations
        .iter()
        .map(Explanation::has_finding)
        .collect::<Result<_>>()?;
    Ok(Outcome::finding_if(findings.contains(&true)))
}

/// Those that the API server gives it, and those that this node still forwards for it.
async fn node_ports_of(common: &Common, service: &str) -> Result<BTreeSet<u16>> {
    let (namespace, name) = service.split_once('/').unwrap_or_default();
    let named = ListParams::default().fields(&format!("metadata.name={name}"));
    let stored = async {
        common
            .cluster()
            .await?
            .list::<Service>("services", Some(namespace), named)
            .await
    }
    .await;
    let specs = stored.iter().flatten().flat_map(|service| &service.spec);
    let declared = specs.flat_map(|spec| spec.ports.iter().flatten());
    let mut found: BTreeSet<_> = declared
        .filter_map(|port| u16::try_from(port.node_port?).ok())
        .collect();
    let forwarded = common
        .maps()
        .and_then(|maps| ports::owners(&maps))
        .unwrap_or_default();
    let own = forwarded
        .iter()
        .filter(|(_, entry)| from_field(&entry.owner.service) == service);
    found.extend(own.map(|(key, _)| key.node_port));
    if found.is_empty() {
        ensure!(!stored?.is_empty(), "there is no Service {service}");
        bail!("{service} has no node port");
    }
    Ok(found)
}
