//! The `rocewell` binary: one subcommand for each thing that it does.

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use rocewell_config::Source;

/// Whatever ends a command. It is printed, and the exit status is 1.
type Failure = Box<dyn Error>;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Validate the config and the machine
    Check(ConfigFile),
}

#[derive(Args)]
struct ConfigFile {
    /// The config file [default: a RAM volume for any host on 127.0.0.1]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::Check(file) => Source::read(file.config.as_deref())?.parse().map(drop)?,
    }
    Ok(())
}

fn main() -> ExitCode {
    match run(Cli::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("{failure}");
            ExitCode::FAILURE
        }
    }
}
