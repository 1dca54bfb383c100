//! `nodeport audit`: risks across the cluster, and drift between the API and the maps.

use anyhow::Result;

use crate::{
    cli::output::FormatFlag,
    config::Common,
    inspect::{
        Outcome,
        audit::Audit,
        survey::{Survey, SurveyFlags},
    },
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Exit with status 1 on warnings too
    #[arg(long, env = "NODEPORT_STRICT", value_parser = clap::builder::BoolishValueParser::new())]
    strict: bool,

    #[command(flatten)]
    survey: SurveyFlags,

    #[command(flatten)]
    output: FormatFlag,
}

pub async fn run(common: &Common, args: Args) -> Result<Outcome> {
    let survey = Survey::take(common, &args.survey, None).await;
    let audit = Audit::of(&survey);
    args.output.show(&audit)?;
    audit.require_services()?;
    survey.require_chosen_nodes()?;
    Ok(Outcome::finding_if(audit.fails(args.strict)))
}
