//! One child process through all its lives, and what it does first.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitStatus};
use std::time::{Duration, Instant};

use rocewell_boundary::{Channel, ChannelError, Settings, ToChild, ToSupervisor};
use rustix::event::PollFd;
use rustix::process::{Signal, set_parent_process_death_signal};

use super::{signals, systemd};
use crate::{CommandError, logger};

/// A child that lasted this long is restarted at once; otherwise the delay doubles, between these bounds.
const STABLE_AFTER: Duration = Duration::from_secs(10);
const DELAY_MIN: Duration = Duration::from_millis(50);
const DELAY_MAX: Duration = Duration::from_secs(5);
/// In seconds. The first is longer, since cores begin by faulting their memory in.
const FIRST_HEARTBEAT_TIMEOUT: u32 = 120;
const HEARTBEAT_TIMEOUT: u32 = 24;
const HEARTBEAT_OVERDUE: u32 = 5;

#[derive(Clone, Copy, Debug)]
pub enum Role {
    Control,
    Dataplane,
}

impl Role {
    /// Also its hidden subcommand.
    pub fn name(self) -> &'static str {
        match self {
            Self::Control => "control",
            Self::Dataplane => "dataplane",
        }
    }
}

/// Sets up a newly started child, and gives it its stream to the supervisor, which is its standard input.
pub fn enter(role: Role) -> Result<UnixStream, CommandError> {
    let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    stream.peer_addr().map_err(|_| format!("only `rocewell serve` can start {}", role.name()))?;
    signals::block();
    // If the supervisor died before this, the stream is closed, and that means stop.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    // It would otherwise be called "exe".
    rustix::thread::set_name(match role {
        Role::Control => c"rocewell-ctl",
        Role::Dataplane => c"rocewell-data",
    })?;
    logger::install(role.name())?;
    Ok(stream)
}

pub struct Child {
    pub role: Role,
    /// When to start the process. `None` while it runs, and when it is not to run again.
    pub start_at: Option<Instant>,
    pub is_ready: bool,
    pub wants_link: bool,
    /// The supervisor's ticks since the process last showed progress. They stop while the whole machine does.
    missed_ticks: u32,
    has_heartbeat: bool,
    process: Option<process::Child>,
    channel: Option<Channel<ToChild, ToSupervisor>>,
    pub kept: BTreeMap<String, OwnedFd>,
    started: Instant,
    delay: Duration,
    /// The level that the process has.
    log_level: log::LevelFilter,
}

impl Child {
    pub fn new(role: Role, kept: BTreeMap<String, OwnedFd>) -> Self {
        let (started, delay) = (Instant::now(), Duration::ZERO);
        Self {
            role,
            start_at: None,
            is_ready: false,
            wants_link: false,
            missed_ticks: 0,
            has_heartbeat: false,
            process: None,
            channel: None,
            kept,
            started,
            delay,
            log_level: log::max_level(),
        }
    }

    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    pub fn start(&mut self, settings: &Settings) -> io::Result<()> {
        (self.start_at, self.started) = (None, Instant::now());
        (self.missed_ticks, self.has_heartbeat) = (0, false);
        let copy = |(name, kept): (&String, &OwnedFd)| Ok((name.clone(), kept.try_clone()?));
        let copies = self.kept.iter().map(copy).collect::<io::Result<Vec<_>>>()?;
        let (ours, theirs) = UnixStream::pair()?;
        // This is the running binary even after an upgrade has replaced its file, so the messages always match.
        let mut command = Command::new("/proc/self/exe");
        self.log_level = log::max_level();
        command.env(logger::LEVEL_VARIABLE, self.log_level.as_str());
        self.process =
            Some(command.arg0("rocewell").arg(self.role.name()).stdin(OwnedFd::from(theirs)).spawn()?);
        self.channel = Some(Channel::new(ours));
        for (name, descriptor) in copies {
            self.send(&ToChild::Kept { name }, vec![descriptor]);
        }
        self.send(&ToChild::Start(settings.clone()), Vec::new());
        Ok(())
    }

    /// Called once a second. It kills a process that has stopped making progress.
    pub fn tick(&mut self) {
        self.missed_ticks = if self.is_running() { self.missed_ticks.saturating_add(1) } else { 0 };
        if self.missed_ticks == if self.has_heartbeat { HEARTBEAT_TIMEOUT } else { FIRST_HEARTBEAT_TIMEOUT } {
            log::error!("killing {}: it has made no progress for {} s", self.role.name(), self.missed_ticks);
            self.kill();
        }
    }

    /// Whether [`Self::tick`] has killed it.
    pub fn has_hung(&self) -> bool {
        self.missed_ticks >= if self.has_heartbeat { HEARTBEAT_TIMEOUT } else { FIRST_HEARTBEAT_TIMEOUT }
    }

    /// Whether it has run well, and is now overdue.
    pub fn is_overdue(&self) -> bool {
        self.has_heartbeat && self.missed_ticks > HEARTBEAT_OVERDUE
    }

    /// Sets the time of the next start, and returns how far off that is.
    pub fn schedule_restart(&mut self) -> Duration {
        let delay = if self.started.elapsed() >= STABLE_AFTER { Duration::ZERO } else { self.delay };
        self.delay = (delay * 2).clamp(DELAY_MIN, DELAY_MAX);
        self.start_at = Some(Instant::now() + delay);
        delay
    }

    pub fn send(&mut self, message: &ToChild, descriptors: Vec<OwnedFd>) {
        if let Some(Err(error)) = self.channel.as_mut().map(|channel| channel.send(message, descriptors)) {
            self.lose_channel(error);
        }
    }

    pub fn poll_fd(&self) -> Option<PollFd<'_>> {
        self.channel.as_ref().map(Channel::poll_fd)
    }

    /// Exchanges what messages there are, and reports the process's end once.
    pub fn poll(&mut self) -> io::Result<Option<ExitStatus>> {
        let status = self.process.as_mut().map_or(Ok(None), process::Child::try_wait)?;
        // In this order, so that what a child asked to have kept just before it ended is kept.
        if let Err(error) = self.receive().and_then(|()| self.channel.as_mut().map_or(Ok(()), Channel::flush))
        {
            self.lose_channel(error);
        }
        if std::mem::replace(&mut self.log_level, log::max_level()) != self.log_level {
            self.send(&ToChild::LogLevel(self.log_level), Vec::new());
        }
        if status.is_some() {
            (self.process, self.channel) = (None, None);
        }
        Ok(status)
    }

    fn receive(&mut self) -> Result<(), ChannelError> {
        while let Some((message, mut descriptors)) =
            self.channel.as_mut().map_or(Ok(None), Channel::receive)?
        {
            match (message, descriptors.pop()) {
                (ToSupervisor::Keep { name }, Some(descriptor)) => self.keep(name, descriptor),
                (ToSupervisor::Keep { name }, None) => {
                    log::error!("{name} will not outlive a crash: the limit on open files is reached");
                    self.forget(&name);
                }
                (ToSupervisor::Forget { name }, _) => self.forget(&name),
                (ToSupervisor::Unlinked, _) => self.wants_link = true,
                (ToSupervisor::Alive, _) => (self.missed_ticks, self.has_heartbeat) = (0, true),
                (ToSupervisor::Ready, _) => self.is_ready = true,
                (ToSupervisor::LogLevel(level), _) => {
                    self.log_level = level;
                    log::set_max_level(level);
                }
            }
        }
        Ok(())
    }

    /// What the dataplane has kept is data, so systemd holds it too. Control's can be made again.
    fn keep(&mut self, name: String, descriptor: OwnedFd) {
        if matches!(self.role, Role::Dataplane) {
            let inode = |kept: &OwnedFd| rustix::fs::fstat(kept).ok().map(|stat| (stat.st_dev, stat.st_ino));
            // Replacing it in the store would leave a moment without it.
            if self.kept.get(&name).is_some_and(|kept| inode(kept) == inode(&descriptor)) {
                return;
            }
            self.forget(&name);
            systemd::store(&name, descriptor.as_fd(), self.kept.keys());
        }
        self.kept.insert(name, descriptor);
    }

    fn forget(&mut self, name: &str) {
        if self.kept.remove(name).is_some() && matches!(self.role, Role::Dataplane) {
            systemd::discard(name);
        }
    }

    fn lose_channel(&mut self, error: ChannelError) {
        let _ = self.receive();
        self.channel = None;
        if !matches!(error, ChannelError::Closed) {
            log::error!("killing {}: {error}", self.role.name());
            self.kill();
        }
    }

    pub fn kill(&mut self) {
        if let Some(process) = &mut self.process {
            let _ = process.kill();
        }
    }
}
