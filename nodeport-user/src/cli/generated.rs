//! What is made from the command line's own definition: completion scripts and man pages.

use std::{env, fs, path::Path};

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::{Shell, engine};

use super::output;
use crate::{config::invocation::file_name, inspect::Outcome};

/// Tells kubectl to offer no file names beside the candidates.
const NO_FILES: &str = ":4";

pub(super) fn print_completions(command: Command, shell: Shell) -> Result<Outcome> {
    // The generator's script for bash loses its way in a name with a hyphen.
    const STAND_IN: &str = "program_name";
    let (mut command, mut script) = (command.name(STAND_IN), Vec::new());
    clap_complete::generate(shell, &mut command, STAND_IN, &mut script);
    output::print(String::from_utf8(script)?.replace(STAND_IN, file_name()))?;
    Ok(Outcome::Fine)
}

/// Answers kubectl, which passes the words so far, the unfinished one last.
pub(super) fn complete_for_kubectl(mut command: Command) -> Result<Outcome> {
    let words: Vec<_> = env::args_os().collect();
    let last = words.len() - 1;
    let candidates = engine::complete(
        &mut command,
        words,
        last,
        env::current_dir().ok().as_deref(),
    );
    for candidate in candidates.unwrap_or_default() {
        if !candidate.is_hide_set() {
            output::print(format_args!("{}\n", candidate.get_value().display()))?;
        }
    }
    output::print(format_args!("{NO_FILES}\n"))?;
    Ok(Outcome::Fine)
}

pub(super) fn write_man_pages(command: Command, dir: &Path) -> Result<Outcome> {
    fs::create_dir_all(dir)
        .and_then(|()| clap_mangen::generate_to(command, dir))
        .with_context(|| format!("cannot write the man pages into {}", dir.display()))?;
    Ok(Outcome::Fine)
}
