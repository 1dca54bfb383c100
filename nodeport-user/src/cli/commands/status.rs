//! `nodeport status`: is this node forwarding, and what is wrong with it?

use anyhow::Result;

use crate::{
    cli::{
        output::{Format, FormatFlag},
        relay::Relayed,
    },
    config::Common,
    inspect::{Outcome, status::Status},
};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub output: FormatFlag,
}

impl Relayed for Args {
    fn words(&self) -> Vec<String> {
        vec!["status".to_owned()]
    }

    fn format(&self) -> Option<Format> {
        Some(self.output.format)
    }
}

pub async fn run(common: &Common, args: Args) -> Result<Outcome> {
    let status = Status::gather(common).await?;
    args.output.show(&status)?;
    Ok(Outcome::finding_if(!status.findings.is_empty()))
}
