//! `nodeport answer`: what the plugin runs in an agent's pod.

use anyhow::{Context, Result};

use crate::{
    cli::output,
    config::{Common, ports::Dialled},
    inspect::{
        Outcome, bugreport,
        remote::question::{OTHER_VERSION, Question},
        survey::node::NodeView,
        wait::unbound,
    },
};

pub async fn run(common: &Common, question: &str) -> Result<Outcome> {
    let view = |only| serde_json::to_string(&NodeView::of_this_host(common, only));
    let json = match serde_json::from_str(question).context(OTHER_VERSION)? {
        Question::View(port) => view(port.map(|port| Dialled::of(port, None))),
        Question::ViewAt(address) => view(Some(Dialled::of(0, Some(address)))),
        Question::Wait(goal, timeout) => {
            serde_json::to_string(&goal.wait_here(common, timeout).await?)
        }
        Question::Unbound(port, timeout) => {
            serde_json::to_string(&unbound::wait_here(port, timeout).await?)
        }
        Question::Bugreport => serde_json::to_string(&bugreport::gather(common).await),
    };
    output::print(output::escape_json(&json?) + "\n")?;
    Ok(Outcome::Fine)
}
