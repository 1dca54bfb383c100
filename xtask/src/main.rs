//! The project's tasks. Each one first installs what it needs.

mod cargo;
mod guest;
mod process;
mod root;
mod setup;
mod test;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Set up, build, try out, test and measure nodeport
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install everything that the other tasks need
    Setup,
    /// Build the release binary
    Build,
    /// Run rustfmt and clippy on every crate
    Lint,
    /// Run the lints and all tests, on this kernel and on Debian's in QEMU
    Test(test::Options),
}

impl Task {
    fn perform(self) -> Result<()> {
        match self {
            Self::Setup => setup::everything(),
            Self::Build => {
                println!("{}", cargo::release_binary("nodeport")?.display());
                Ok(())
            }
            Self::Lint => test::lint(),
            Self::Test(options) => test::run(&options),
        }
    }
}

fn main() -> ExitCode {
    match Task::parse().perform() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
