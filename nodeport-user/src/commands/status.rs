//! `nodeport status`: is this node forwarding, and what is wrong with it?

use anyhow::Result;

use super::{Common, Outcome};
use crate::{output::FormatFlag, status::Status};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub output: FormatFlag,
}

pub async fn run(common: &Common, args: Args) -> Result<Outcome> {
    let status = Status::gather(common).await?;
    args.output.print(&status, Status::to_string)?;
    Ok(if status.findings.is_empty() {
        Outcome::Fine
    } else {
        Outcome::Finding
    })
}
