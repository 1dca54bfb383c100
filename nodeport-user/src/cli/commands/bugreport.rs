//! `nodeport bugreport`: one archive of what a maintainer would ask for.

use std::{
    fs::OpenOptions,
    io::{self, IsTerminal, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use flate2::{Compression, write::GzEncoder};

use crate::{
    cli::output,
    config::{Common, invocation::require_node},
    dataplane::clock::unix_time,
    inspect::{
        Outcome,
        bugreport::{self, Files},
        remote::{NodeFlags, ask_each, question::Question},
    },
    text::{counted, size},
};

const FOLDER: &str = "nodeport-bugreport";

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The archive to make, or - for standard output [default: nodeport-bugreport-TIME.tar.gz]
    #[arg(short, long, value_name = "FILE", env = "NODEPORT_BUGREPORT_FILE")]
    file: Option<PathBuf>,

    #[command(flatten)]
    nodes: NodeFlags,
}

pub(crate) async fn run(common: &Common, args: Args) -> Result<Outcome> {
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let path = (args.file)
        .unwrap_or_else(|| format!("{FOLDER}-{}.tar.gz", time.replace(['-', ':'], "")).into());
    let is_piped = path == Path::new("-");
    ensure!(
        !is_piped || !io::stdout().is_terminal(),
        "standard output is a terminal; redirect it, or name a file"
    );
    let (files, unasked) = gather(common, &args.nodes).await?;
    let archive = pack(&files)?;
    if is_piped {
        (io::stdout()
            .write_all(&archive)
            .and_then(|()| io::stdout().flush()))
        .context("cannot write to standard output")?;
    } else {
        let file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path);
        (file.and_then(|mut file| file.write_all(&archive)))
            .with_context(|| format!("cannot write {}", path.display()))?;
        output::print(format_args!(
            "Wrote {}: {}, {}.\nIt has no token or key, but it has addresses and names: read it before you share it.\n",
            path.display(),
            counted(files.len(), "file"),
            size(archive.len() as u64)
        ))?;
    }
    for name in files.keys().filter(|name| name.ends_with("errors.txt")) {
        output::note(&format!("some parts are missing; {FOLDER}/{name} says why"));
    }
    ensure!(unasked.is_empty(), "could not ask {}", unasked.join(", "));
    Ok(Outcome::Fine)
}

/// Each node's files are in a folder of its name. Also returns the nodes that did not answer.
async fn gather(common: &Common, nodes: &NodeFlags) -> Result<(Files, Vec<String>)> {
    if !nodes.is_remote() {
        require_node(common)?;
        return Ok((bugreport::gather(common).await, Vec::new()));
    }
    let agents = nodes.agents(&common.cluster().await?).await?;
    let answers = ask_each(&agents, async |agent| {
        Question::put::<Files>(agent, || Question::Bugreport).await
    })
    .await;
    let (mut files, mut unasked) = (Files::new(), Vec::new());
    for (agent, answer) in agents.into_iter().zip(answers) {
        let own = answer.unwrap_or_else(|error| {
            unasked.push(agent.node.clone());
            [("errors.txt".to_owned(), format!("{error:#}\n"))].into()
        });
        files
            .extend((own.into_iter()).map(|(name, text)| (format!("{}/{name}", agent.node), text)));
    }
    Ok((files, unasked))
}

fn pack(files: &Files) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (name, text) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(unix_time());
        archive.append_data(&mut header, format!("{FOLDER}/{name}"), text.as_bytes())?;
    }
    Ok(archive.into_inner()?.finish()?)
}
