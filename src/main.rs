//! The `rocewell` binary: one subcommand for each thing that it does.

mod arrow;
mod bench;
mod check;
mod client_flags;
mod connection;
mod error;
mod files;
mod flags;
mod https;
mod import;
mod logger;
mod manage;
mod manual;
mod nettest;
mod paths;
mod restart;
mod secret_file;
mod serve;
mod supervisor;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, Parser, Subcommand};
use rocewell_engine::allocations::CountingAllocator;

use crate::error::CommandError;
use crate::https::HTTPS;
use crate::supervisor::Role;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the appliance
    Serve {
        #[command(flatten)]
        file: ConfigFile,
        #[command(flatten)]
        flags: flags::Flags,
    },
    /// Validate the config and the machine
    Check(ConfigFile),
    /// Turn the configuration of nvmet or SPDK into a config file that shows hosts the same disks
    Import(import::Arguments),
    /// Check the config with the installed binary, then move the running appliance to it, keeping RAM volumes
    Restart(restart::Arguments),
    #[command(flatten)]
    Manage(Box<manage::Command>),
    /// Copy a file, a tree, an object or a volume, and verify the copy
    Cp(Box<files::cp::Arguments>),
    /// List a directory, the objects beneath a prefix, or a volume
    Ls(Box<files::ls::Arguments>),
    /// Remove files, trees or objects
    Rm(Box<files::rm::Arguments>),
    /// Put load on a target, and verify its data
    Bench(Box<bench::Arguments>),
    /// Test the RoCE path to an appliance: reachability, MTU, loss, latency and bandwidth
    Nettest(Box<nettest::Arguments>),
    /// Write a stored Arrow table to standard output, as an IPC stream
    Arrow(arrow::Arguments),
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the manual page
    Man,
    #[command(hide = true)]
    Control,
    #[command(hide = true)]
    Dataplane,
    #[command(hide = true, name = rocewell_boundary::decoding::COMMAND)]
    Decode,
    #[command(hide = true)]
    CheckSuccessor(restart::Predecessor),
    #[command(hide = true)]
    Paths(ConfigFile),
}

#[derive(Args)]
struct ConfigFile {
    /// The config file [default: $ROCEWELL_CONFIG, or else a RAM volume for any host on 127.0.0.1]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

fn run(command: Command) -> Result<(), CommandError> {
    match command {
        Command::Serve { file, flags } => serve::run(file.config.as_deref(), &flags),
        Command::Check(file) => check::run(file.config.as_deref()),
        Command::Import(arguments) => import::run(&arguments),
        Command::Manage(command) => command.run(),
        Command::Completions { shell } => manual::completions(shell, Cli::command()),
        Command::Man => manual::man(Cli::command()),
        Command::Cp(arguments) => files::cp::run(&arguments),
        Command::Ls(arguments) => files::ls::run(&arguments),
        Command::Rm(arguments) => files::rm::run(&arguments),
        Command::Bench(arguments) => Ok(bench::run(&arguments)?),
        Command::Nettest(arguments) => nettest::run(&arguments),
        Command::Arrow(arguments) => arrow::run(&arguments),
        Command::Restart(arguments) => restart::run(&arguments),
        Command::CheckSuccessor(predecessor) => restart::check_successor(&predecessor),
        Command::Paths(file) => paths::print(file.config.as_deref()),
        Command::Control => end(rocewell_control::run(supervisor::enter(Role::Control)?, HTTPS)),
        Command::Decode => Ok(rocewell_decoder::run()?),
        Command::Dataplane => end(rocewell_dataplane::run(supervisor::enter(Role::Dataplane)?)),
    }
}

/// Either child may have Ceph's threads running.
fn end(outcome: Result<(), impl std::fmt::Display>) -> ! {
    supervisor::exit_at_once(outcome.inspect_err(|failure| eprintln!("{failure}")).is_ok())
}

fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| {
        if error.use_stderr() {
            manage::report_bad_usage(&error);
        }
        error.exit()
    });
    match run(cli.command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("{failure}");
            ExitCode::FAILURE
        }
    }
}
