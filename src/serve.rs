//! `rocewell serve`: all that can be refused is refused here, before a child starts.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File, Metadata, TryLockError};
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rocewell_boundary::{Hugepages, Idle, RAM_PREFIX, Settings, ram_name};
use rocewell_config::{self as config, Config, Key, Problem, Protocol, Size, Source, Volume};
use rocewell_control::shell_word;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::flags::{Flags, Resolved};
use crate::manage::config_file;
use crate::supervisor::handover::{self, Inheritance};
use crate::supervisor::restarts::Restarts;
use crate::supervisor::{Plan, Supervisor};
use crate::{CommandError, check, logger};

/// How long the processes of an instance that was just killed may take to let go.
const PREDECESSOR_TIMEOUT: Duration = Duration::from_secs(3);
const PREDECESSOR_POLL: Duration = Duration::from_millis(5);

pub fn run(path: Option<&Path>, flags: &Flags) -> Result<(), CommandError> {
    let Inheritance { kept, mut lock, requester, is_forced } = handover::inherit()?;
    logger::install("supervisor")?;
    let written = flags.resolve()?.map(|flags| write_flags(&flags, &mut lock)).transpose()?;
    let chosen = config_file::chosen(path).filter(|_| written.is_none());
    let is_configured = chosen.is_some();
    let path = written.as_deref().or(chosen.as_deref());
    let plan = match prepare(path, &mut lock, is_configured, is_forced, &kept) {
        // After `rocewell restart`, nothing else holds the RAM volumes, so the supervisor stays.
        Err(failure) if requester.is_none() => return Err(failure),
        plan => plan,
    };
    if let Some(path) = written.as_deref().map(Path::display) {
        log::warn!("any host that can reach it may read and write the volume; {path} has the config");
    }
    let restarts = Restarts::new(lock.expect("it was inherited or taken"), path, requester)?;
    Ok(Supervisor::new(kept, restarts)?.run(plan)?)
}

/// Returns the config file that stands for the flags. A restart goes on with the one that there is.
fn write_flags(flags: &Resolved, held: &mut Option<File>) -> Result<PathBuf, CommandError> {
    if held.is_none() {
        let text = flags.config_text()?;
        *held = Some(lock(&flags.state_dir)?);
        flags.write_config(&text)?;
    }
    Ok(flags.config_path())
}

/// Locks the state directory, unless `held` is a lock already.
fn prepare(
    path: Option<&Path>,
    held: &mut Option<File>,
    is_configured: bool,
    is_forced: bool,
    kept: &BTreeMap<String, OwnedFd>,
) -> Result<Plan, CommandError> {
    let source = Source::read(path)?;
    let has_ram = kept.keys().any(|name| name.starts_with(RAM_PREFIX));
    let config = if has_ram { source.parse_replacement() } else { source.parse() }?;
    let is_kept = |volume: &Volume| kept.contains_key(&ram_name(volume.name.as_str()));
    source.refuse([check::fatal_problems(&config)?, check::image_problems(&config, is_kept)].concat())?;
    if config.listeners.is_empty() {
        log::warn!("the config has no listener, so no host can connect");
    }
    raise_limits();
    let directory = match held {
        Some(directory) => directory,
        None => {
            let locate = |cause| source.locate([Key::new("state_dir").problem(cause)]);
            held.insert(lock(&config.state_dir).map_err(locate)?)
        }
    };
    source.refuse(Vec::from_iter(moved_state_dir(&config, directory)))?;
    // The children inherit the lock, so it lasts until the last of the three processes is gone.
    rustix::io::fcntl_setfd(directory, rustix::io::FdFlags::empty())?;
    let address = config.admin.listen.0;
    let admin = retry_while(io::ErrorKind::AddrInUse, || rocewell_control::bind_admin(address))
        .map_err(|error| source.locate([admin_problem(address, &error)]))?;
    let mut for_control = rocewell_control::inheritance(&config, admin)?;
    for_control.extend(is_forced.then(rocewell_control::consent).transpose()?);
    let banner = if is_configured { String::new() } else { suggestions(&config) };
    Ok(Plan { settings: settings(&config), for_control, admin: address, banner })
}

pub fn admin_problem(address: SocketAddr, error: &io::Error) -> Problem {
    Key::new("admin").field("listen").problem(format!("cannot listen on {address}: {error}"))
}

pub fn moved_state_dir(config: &Config, locked: &File) -> Option<Problem> {
    let inode = |found: io::Result<Metadata>| found.ok().map(|found| (found.dev(), found.ino()));
    (inode(config.state_dir.metadata()) != inode(locked.metadata())).then(|| {
        Key::new("state_dir").problem("a restart cannot change state_dir; stop the appliance, and start it")
    })
}

fn settings(config: &Config) -> Settings {
    Settings {
        cores: check::cores(config),
        state_dir: config.state_dir.clone(),
        hugepages: match config.dataplane.hugepages {
            config::Hugepages::Auto => Hugepages::Auto,
            config::Hugepages::Require => Hugepages::Require,
            config::Hugepages::Off => Hugepages::Off,
        },
        idle: match config.dataplane.idle {
            config::Idle::Sleep => Idle::Sleep,
            config::Idle::Spin => Idle::Spin,
        },
    }
}

/// Each TCP connection and RAM volume takes a descriptor, and a NIC's memory counts as locked.
fn raise_limits() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let Rlimit { maximum, .. } = getrlimit(resource);
        if let Err(error) = setrlimit(resource, Rlimit { current: maximum, maximum }) {
            log::warn!("cannot raise the limit {resource:?}: {error}");
        }
    }
}

fn lock(state_dir: &Path) -> Result<File, String> {
    let unusable = |error| format!("cannot use {}: {error}", state_dir.display());
    let directory = make_durably(state_dir).and_then(|()| File::open(state_dir)).map_err(unusable)?;
    let explain = |error| match error {
        TryLockError::WouldBlock => io::Error::new(io::ErrorKind::WouldBlock, "another instance is using it"),
        TryLockError::Error(error) => error,
    };
    retry_while(io::ErrorKind::WouldBlock, || directory.try_lock().map_err(explain)).map_err(unusable)?;
    Ok(directory)
}

fn make_durably(directory: &Path) -> io::Result<()> {
    let missing = directory.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    directory.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())
}

/// Tries again for as long as `busy` could come from a dying instance.
fn retry_while<T>(busy: io::ErrorKind, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(error) if error.kind() == busy && start.elapsed() < PREDECESSOR_TIMEOUT => {
                std::thread::sleep(PREDECESSOR_POLL);
            }
            outcome => return outcome,
        }
    }
}

/// Commands to try. On loopback the kernel has no RDMA device, so it gets the TCP listener.
fn suggestions(config: &Config) -> String {
    let program = shell_word(&std::env::args_os().next().unwrap_or_default().to_string_lossy());
    let mut text = String::new();
    for (export, listener) in
        config.exports.iter().flat_map(|export| config.listeners.iter().map(move |each| (export, each)))
    {
        let (nqn, address) = (export.nqn(), listener.address.0);
        text += &match listener.protocol {
            _ if listener.discovery_only => continue,
            Protocol::NvmeRdma => format!(
                "Measure it over RoCE:\n  {program} bench nvme+rdma://{address}/{nqn} \
                 --pattern randread --size 4KiB --depth 128 --seconds 5\n"
            ),
            Protocol::Direct => format!(
                "Measure it by a direct session:\n  {program} bench direct://{address}/{} --size {}\n",
                export.name,
                config.volumes.first().map_or(Size(4096), |volume| volume.block_size)
            ),
            Protocol::S3 => continue,
            Protocol::NvmeTcp => format!(
                "Attach it as a disk (as root, after modprobe nvme-tcp):\n  nvme connect -t tcp -a {} -s {} -n {nqn}\n",
                address.ip(),
                address.port()
            ),
        };
    }
    text
}
