//! The supervisor: starts control and the dataplane, restarts them, and holds what must outlive them.

mod child;
pub mod handover;
pub mod restarts;
mod signals;
mod systemd;

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::ExitStatus;
use std::time::{Duration, Instant, SystemTime};

use rocewell_boundary::{Restart, Settings, ToChild};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use child::Child;
pub use child::{Role, enter};
use restarts::Restarts;
use signals::Signals;
pub use signals::exit_at_once;
use systemd::Watchdog;

use crate::CommandError;

const CONTROL: usize = 0;
const DATAPLANE: usize = 1;
/// Control goes first, so that no host is admitted while the dataplane drains.
const STOP_ORDER: [(usize, Duration); 2] =
    [(CONTROL, Duration::from_secs(2)), (DATAPLANE, Duration::from_secs(15))];
/// A process in an uninterruptible wait outlasts even SIGKILL.
const KILL_TIMEOUT: Duration = Duration::from_secs(2);
/// So that a link which fails as soon as it is made does not keep three processes busy.
const RELINK_DELAY: Duration = Duration::from_millis(250);
const TICK: Duration = Duration::from_secs(1);
const HISTORY_MAX: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum SupervisorError {
    #[error("cannot start the {} process: {}", .0.name(), .1)]
    Start(Role, io::Error),
    #[error("the {} process ended during start-up ({})", .0.name(), .1)]
    EndedEarly(Role, ExitStatus),
    #[error("the {} process did not stop cleanly ({})", .0.name(), .1)]
    Unclean(Role, ExitStatus),
    #[error("the {} process did not stop in time, and was killed", .0.name())]
    Killed(Role),
    #[error("the supervisor failed: {0}")]
    Io(#[from] io::Error),
}

/// What the config comes to.
pub struct Plan {
    pub settings: Settings,
    pub for_control: BTreeMap<String, OwnedFd>,
    pub admin: SocketAddr,
    /// For the standard output, once the appliance is ready.
    pub banner: String,
}

pub struct Supervisor {
    /// `None` while it only holds the RAM volumes, after a restart that went wrong.
    settings: Option<Settings>,
    signals: Signals,
    children: [Child; 2],
    /// When to give the children the two ends of a new stream, if they need one.
    link_at: Option<Instant>,
    next_tick: Instant,
    restarts: Restarts,
    watchdog: Option<Watchdog>,
    /// The latest starts, oldest first, for each new control.
    history: VecDeque<Restart>,
    /// Until the appliance is ready.
    banner: Option<String>,
    /// Whether ending could lose data.
    must_persist: bool,
    /// A SIGHUP waits for a control that runs, as a new one starts with the config that was last accepted.
    wants_reload: bool,
    is_stopping: bool,
}

impl Supervisor {
    pub fn new(for_dataplane: BTreeMap<String, OwnedFd>, restarts: Restarts) -> io::Result<Self> {
        Ok(Self {
            settings: None,
            signals: Signals::new()?,
            children: [
                Child::new(Role::Control, BTreeMap::new()),
                Child::new(Role::Dataplane, for_dataplane),
            ],
            link_at: None,
            next_tick: Instant::now(),
            must_persist: restarts.is_under_way(),
            restarts,
            watchdog: Watchdog::new(),
            history: VecDeque::new(),
            banner: None,
            wants_reload: false,
            is_stopping: false,
        })
    }

    /// Returns after a stop signal, or if a first start fails. A restart replaces the process.
    pub fn run(mut self, plan: Result<Plan, CommandError>) -> Result<(), SupervisorError> {
        match plan {
            Ok(Plan { settings, for_control, admin, banner }) => {
                (self.settings, self.banner, self.restarts.admin) =
                    (Some(settings), Some(banner), Some(admin));
                self.children[CONTROL].kept = for_control;
            }
            Err(failure) => self.restarts.report_start(Err(failure.to_string())),
        }
        loop {
            let outcome = self.supervise();
            self.is_stopping |= outcome.is_err();
            let stops = STOP_ORDER.map(|(child, timeout)| self.stop(child, timeout));
            if self.is_stopping {
                self.restarts.close();
                return stops.into_iter().fold(outcome, Result::and);
            }
            stops.into_iter().filter_map(Result::err).for_each(|error| log::error!("{error}"));
            self.restarts.hand_over(&self.children[DATAPLANE].kept);
        }
    }

    /// Starts the children, and returns when they are to stop.
    fn supervise(&mut self) -> Result<(), SupervisorError> {
        for child in &mut self.children {
            child.start_at = self.settings.is_some().then(Instant::now);
        }
        let how = if self.restarts.is_under_way() { "restarted on request" } else { "started" };
        self.remember(None, format!("the appliance {how}, at version {}", env!("CARGO_PKG_VERSION")));
        while !self.is_stopping {
            for index in [CONTROL, DATAPLANE] {
                self.poll_child(index)?;
            }
            if Instant::now() >= self.next_tick {
                self.next_tick = Instant::now() + TICK;
                self.children.iter_mut().for_each(Child::tick);
            }
            self.link();
            if self.children[CONTROL].is_running() && std::mem::take(&mut self.wants_reload) {
                self.children[CONTROL].send(&ToChild::Reload, Vec::new());
            }
            if let Some(banner) = self.banner.take_if(|_| self.children[CONTROL].is_ready) {
                self.announce_ready(&banner);
            }
            if self.restarts.poll() {
                log::info!("restarting");
                break;
            }
            let starts = self.children.iter().filter_map(|child| child.start_at).chain([self.next_tick]);
            self.wait(starts.chain(self.link_at).chain(self.restarts.deadline()).min(), None)?;
        }
        Ok(())
    }

    fn remember(&mut self, role: Option<Role>, cause: String) {
        let restart =
            Restart { time: SystemTime::now(), process: role.map(|role| role.name().into()), cause };
        self.children[CONTROL].send(&ToChild::Restart(restart.clone()), Vec::new());
        if self.history.len() == HISTORY_MAX {
            self.history.pop_front();
        }
        self.history.push_back(restart);
    }

    fn announce_ready(&mut self, banner: &str) {
        if let Some(admin) = self.restarts.admin {
            log::info!("ready; the status is at http://{admin}/api/v1/status");
        }
        let _ = io::stdout().write_all(banner.as_bytes());
        systemd::notify("READY=1");
        self.restarts.report_start(Ok(()));
        self.must_persist = true;
    }

    /// Once the appliance has been ready, it never gives up on a child: that would end the RAM volumes.
    fn poll_child(&mut self, index: usize) -> Result<(), SupervisorError> {
        let ended = self.children[index].poll()?;
        let role = self.children[index].role;
        if let Some(status) = ended {
            self.retry(index, SupervisorError::EndedEarly(role, status), &format!("ended ({status})"))?;
        }
        let child = &mut self.children[index];
        if let Some(settings) = &self.settings
            && child.start_at.is_some_and(|time| time <= Instant::now())
        {
            match child.start(settings) {
                Ok(()) => {
                    let history = self.history.iter().filter(|_| index == CONTROL);
                    history.for_each(|restart| child.send(&ToChild::Restart(restart.clone()), Vec::new()));
                    self.link_at = Some(Instant::now());
                }
                Err(error) => {
                    let event = format!("did not start ({error})");
                    self.retry(index, SupervisorError::Start(role, error), &event)?;
                }
            }
        }
        Ok(())
    }

    /// `error` is what the event means during start-up.
    fn retry(&mut self, index: usize, error: SupervisorError, event: &str) -> Result<(), SupervisorError> {
        if !self.must_persist {
            return Err(error);
        }
        self.restarts.report_start(Err(format!("{error}; its log says why")));
        let delay = self.children[index].schedule_restart();
        let role = self.children[index].role;
        log::error!("{} {event}; restarting it in {delay:?}", role.name());
        let event = if self.children[index].has_hung() { "made no progress and was killed" } else { event };
        self.remember(Some(role), format!("the {} process {event}, and was started again", role.name()));
        Ok(())
    }

    fn link(&mut self) {
        if std::mem::take(&mut self.children[DATAPLANE].wants_link) {
            self.link_at.get_or_insert(Instant::now() + RELINK_DELAY);
        }
        // Whichever child is missing is linked when it starts.
        if self.link_at.take_if(|time| *time <= Instant::now()).is_some()
            && self.children.iter().all(Child::is_running)
        {
            let Ok(ends) = UnixStream::pair().map(<[_; 2]>::from) else {
                self.link_at = Some(Instant::now() + RELINK_DELAY);
                return;
            };
            for (child, end) in self.children.iter_mut().zip(ends) {
                child.send(&ToChild::Link, vec![end.into()]);
            }
        }
    }

    /// Waits for a signal, the deadline, or a message: from `only` that child, or from anybody.
    fn wait(&mut self, deadline: Option<Instant>, only: Option<usize>) -> io::Result<()> {
        let mut watched = vec![PollFd::new(&self.signals.0, PollFlags::IN)];
        match only {
            Some(index) => watched.extend(self.children[index].poll_fd()),
            None => watched
                .extend(self.children.iter().filter_map(Child::poll_fd).chain(self.restarts.poll_fds())),
        }
        // If a hung dataplane outlasts even its SIGKILL, systemd must know. A stop has its own time-outs.
        let watchdog =
            self.watchdog.as_mut().filter(|_| only.is_some() || !self.children[DATAPLANE].is_overdue());
        let deadline = deadline.into_iter().chain(watchdog.map(Watchdog::feed)).min();
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        match poll(&mut watched, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        while let Some(signal) = self.signals.take() {
            match signal {
                libc::SIGINT | libc::SIGTERM if !self.is_stopping => {
                    self.is_stopping = true;
                    log::info!("stopping");
                    systemd::notify("STOPPING=1");
                }
                libc::SIGHUP => self.wants_reload = true,
                _ => {}
            }
        }
        Ok(())
    }

    fn stop(&mut self, index: usize, timeout: Duration) -> Result<(), SupervisorError> {
        let role = self.children[index].role;
        if !self.children[index].is_running() {
            return Ok(());
        }
        self.children[index].send(&ToChild::Stop, Vec::new());
        match self.await_end(index, timeout)? {
            Some(status) if status.success() => Ok(()),
            Some(status) => Err(SupervisorError::Unclean(role, status)),
            None => {
                self.children[index].kill();
                self.await_end(index, KILL_TIMEOUT)?;
                Err(SupervisorError::Killed(role))
            }
        }
    }

    /// Further stop signals change nothing: wrappers often pass on one that the terminal has sent already.
    fn await_end(&mut self, index: usize, timeout: Duration) -> io::Result<Option<ExitStatus>> {
        let deadline = Instant::now() + timeout;
        loop {
            let status = self.children[index].poll()?;
            if status.is_some() || Instant::now() >= deadline {
                return Ok(status);
            }
            self.wait(Some(deadline), Some(index))?;
        }
    }
}
