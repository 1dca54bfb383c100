//! `nodeport explain`: everything that holds or held a port, why its clients fail, and what to do.

use std::{collections::BTreeSet, fmt};

use anyhow::{Result, anyhow, bail, ensure};
use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;
use serde::Serialize;

use super::wait::parse_service;
use crate::{
    cli::output::FormatFlag,
    cluster::services::{objects::Service, selector::LabelSelector},
    config::{Common, ports::Dialled},
    dataplane::text::from_field,
    inspect::{
        Outcome,
        explain::{Explanation, address::AddressExplanation},
        survey::{Survey, SurveyFlags},
    },
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Any port, in the node port range or not; a port at a Service's address; or a Service, for each of its own
    #[arg(value_name = "PORT|ADDR:PORT|NS/NAME", value_parser = parse_subject)]
    subject: Subject,

    #[command(flatten)]
    survey: SurveyFlags,

    #[command(flatten)]
    output: FormatFlag,
}

#[derive(Clone, Debug)]
enum Subject {
    Port(Dialled),
    Service(String),
}

fn parse_subject(text: &str) -> Result<Subject> {
    match text.contains('/') {
        true => parse_service(text)
            .map(Subject::Service)
            .map_err(anyhow::Error::msg),
        false => (text.parse().map(Subject::Port))
            .map_err(|error| anyhow!("{error}, nor a Service's NS/NAME")),
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum Explained<'a> {
    Port(Box<Explanation<'a>>),
    Address(Box<AddressExplanation<'a>>),
}

impl<'a> Explained<'a> {
    fn of((survey, dialled): &'a (Survey, Dialled)) -> Self {
        match dialled.address {
            None => Self::Port(Explanation::of(survey, dialled.port).into()),
            Some(_) => Self::Address(AddressExplanation::of(survey, *dialled).into()),
        }
    }

    fn has_finding(&self) -> Result<bool> {
        match self {
            Self::Port(explanation) => explanation.has_finding(),
            Self::Address(explanation) => explanation.has_finding(),
        }
    }
}

impl fmt::Display for Explained<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Port(explanation) => explanation.fmt(out),
            Self::Address(explanation) => explanation.fmt(out),
        }
    }
}

pub async fn run(common: &Common, args: Args) -> Result<Outcome> {
    let ports = match &args.subject {
        Subject::Port(port) => BTreeSet::from([*port]),
        Subject::Service(service) => ports_of(common, service).await?,
    };
    let mut surveys = Vec::new();
    for port in ports {
        surveys.push((
            Survey::take_at(common, &args.survey, Some(port)).await,
            port,
        ));
    }
    let explanations: Vec<_> = surveys.iter().map(Explained::of).collect();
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
        .map(Explained::has_finding)
        .collect::<Result<_>>()?;
    Ok(Outcome::finding_if(findings.contains(&true)))
}

/// Those that the API server gives it, and those that this node still forwards for it.
async fn ports_of(common: &Common, service: &str) -> Result<BTreeSet<Dialled>> {
    let (namespace, name) = service.split_once('/').unwrap_or_default();
    let named = ListParams::default().fields(&format!("metadata.name={name}"));
    let stored = async {
        common
            .cluster()
            .await?
            .list::<core::Service>("services", Some(namespace), named)
            .await
    }
    .await;
    let mut found = BTreeSet::new();
    for object in stored.iter().flatten() {
        let declared = Service::new(object.clone(), &LabelSelector::default());
        found.extend(
            declared
                .iter()
                .flat_map(Service::all_keys)
                .map(|key| key.dialled()),
        );
    }
    let forwarded = common
        .maps()
        .and_then(|maps| maps.ports())
        .unwrap_or_default();
    let own = forwarded
        .iter()
        .filter(|(_, entry)| from_field(&entry.service.owner.service) == service);
    found.extend(own.map(|(key, _)| key.dialled()));
    if found.is_empty() {
        ensure!(!stored?.is_empty(), "there is no Service {service}");
        bail!("{service} has no node port, and no address but its ClusterIP");
    }
    Ok(found)
}
