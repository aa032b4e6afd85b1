//! `rocewell restart`, and the check that the supervisor then has the installed binary make.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use rocewell_boundary::Channel;
use rocewell_config::Source;
use rocewell_control::{DeclaredCertificate, StateError};
use rocewell_volume::RamHeader;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::manage::config_file;
use crate::supervisor::handover;
use crate::supervisor::restarts::{Outcome, Request, socket_path};
use crate::{CommandError, check, serve};

/// More than the supervisor allows for the check, the stop and the start together.
const TIMEOUT: Duration = Duration::from_secs(180);

#[derive(Args)]
pub struct Arguments {
    /// The appliance's config file, which names its state directory [default: $ROCEWELL_CONFIG, or else the default state directory]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Go ahead despite problems that `serve` starts with, such as a missing disk. It may destroy a RAM volume
    #[arg(long)]
    force: bool,
}

pub fn run(arguments: &Arguments) -> Result<(), CommandError> {
    let state_dir = Source::read(config_file::chosen(arguments.config.as_deref()).as_deref())?
        .parse_replacement()?
        .state_dir;
    let connected = File::open(&state_dir).and_then(|directory| UnixStream::connect(socket_path(&directory)));
    let socket = connected.map_err(|error| match (error.kind(), state_dir.display()) {
        (ErrorKind::NotFound | ErrorKind::ConnectionRefused, shown) => {
            format!("no appliance is running with the state directory {shown}; see --config")
        }
        (_, shown) => format!("cannot reach the appliance in {shown}: {error}"),
    })?;
    let mut supervisor = Channel::new(socket);
    // A supervisor that refuses at once has answered and closed by now.
    let _ = supervisor.send(&Request { force: arguments.force }, Vec::new());
    match supervisor.receive_within(TIMEOUT) {
        Ok((Outcome::Restarted { version }, _)) => {
            Ok(writeln!(io::stdout(), "Restarted as version {version}")?)
        }
        Ok((Outcome::Failed { cause }, _)) => Err(cause.into()),
        Err(error) => Err(format!("the appliance gave no outcome, so see its log: {error}").into()),
    }
}

/// What a running supervisor says of itself. Its state directory is the standard input.
#[derive(Args)]
pub struct Predecessor {
    #[arg(long)]
    format: u32,
    #[arg(long)]
    admin: Option<SocketAddr>,
    #[command(flatten)]
    restart: Arguments,
}

/// Succeeds if this binary can take over from the supervisor that runs it.
pub fn check_successor(predecessor: &Predecessor) -> Result<(), CommandError> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    handover::require_format(predecessor.format)?;
    let source = Source::read(predecessor.restart.config.as_deref())?;
    let config = source.parse_replacement()?;
    let mut problems = check::fatal_problems(&config)?;
    problems.extend(serve::moved_state_dir(&config, &io::stdin().as_fd().try_clone_to_owned()?.into()));
    let address = config.admin.listen.0;
    let is_held = predecessor.admin.is_some_and(|held| rocewell_config::overlap(held, address));
    match rocewell_control::bind_admin(address) {
        Err(error) if error.kind() == ErrorKind::AddrInUse && is_held => {}
        bound => problems.extend(bound.err().map(|error| serve::admin_problem(address, &error))),
    }
    source.refuse(problems)?;
    if !predecessor.restart.force {
        let lapsed = rocewell_control::examine_all::<StateError>(&config, |all| {
            Ok(DeclaredCertificate::restart_refusals(all))
        })?;
        let refused = source.refuse([check::examine(&config, &held_ram())?.problems, lapsed].concat());
        refused.map_err(|problems| format!("{problems}\n--force restarts it in spite of this"))?;
    }
    Ok(())
}

/// The RAM volumes that the supervisor holds, whatever its version. If `/proc` hides them, the successor still
/// keeps any that the config has dropped.
fn held_ram() -> Vec<RamHeader> {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", std::os::unix::process::parent_id()));
    let paths = descriptors.into_iter().flatten().flatten().map(|entry| entry.path());
    let memfds = paths
        .filter(|path| path.read_link().is_ok_and(|target| target.to_string_lossy().starts_with("/memfd:")));
    memfds.filter_map(|path| RamHeader::read(File::open(path).ok()?.as_fd()).ok()).collect()
}
