//! The supervisor: starts control and the dataplane, restarts them, and holds what must outlive them.

mod child;
mod signals;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rocewell_boundary::{Settings, ToChild};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use child::Child;
pub use child::{Role, enter};
use signals::Signals;

const CONTROL: usize = 0;
const DATAPLANE: usize = 1;
/// Control goes first, so that no host is admitted while the dataplane drains.
const STOP_ORDER: [(usize, Duration); 2] =
    [(CONTROL, Duration::from_secs(2)), (DATAPLANE, Duration::from_secs(15))];
/// A process in an uninterruptible wait outlasts even SIGKILL.
const KILL_PATIENCE: Duration = Duration::from_secs(2);
/// So that a link which fails as soon as it is made does not keep three processes busy.
const RELINK_DELAY: Duration = Duration::from_millis(250);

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

pub struct Supervisor {
    settings: Settings,
    signals: Signals,
    children: [Child; 2],
    /// When to give the children the two ends of a new stream, if they need one.
    link_at: Option<Instant>,
}

impl Supervisor {
    pub fn new(settings: Settings, for_control: BTreeMap<String, OwnedFd>) -> io::Result<Self> {
        let children = [Child::new(Role::Control, for_control), Child::new(Role::Dataplane, BTreeMap::new())];
        Ok(Self { settings, signals: Signals::new()?, children, link_at: None })
    }

    /// Returns after a stop signal, or if the appliance never becomes ready.
    pub fn run(mut self, on_ready: impl FnOnce()) -> Result<(), SupervisorError> {
        let outcome = self.supervise(on_ready);
        let stops = STOP_ORDER.map(|(child, patience)| self.stop(child, patience));
        stops.into_iter().fold(outcome, Result::and)
    }

    fn supervise(&mut self, on_ready: impl FnOnce()) -> Result<(), SupervisorError> {
        let mut on_ready = Some(on_ready);
        loop {
            for index in [CONTROL, DATAPLANE] {
                self.tend(index)?;
            }
            self.link();
            if let Some(on_ready) = on_ready.take_if(|_| self.children[CONTROL].is_ready) {
                on_ready();
            }
            let due = self.children.iter().filter_map(|child| child.start_at).chain(self.link_at).min();
            if self.wait(due, &[CONTROL, DATAPLANE])? {
                log::info!("stopping");
                return Ok(());
            }
        }
    }

    /// Once the appliance has been ready, it never gives up on a child: that would end the RAM volumes.
    fn tend(&mut self, index: usize) -> Result<(), SupervisorError> {
        let ended = self.children[index].attend()?;
        let was_ready = self.children[CONTROL].is_ready;
        let child = &mut self.children[index];
        let (role, name) = (child.role, child.role.name());
        match ended {
            Some(status) if !was_ready => return Err(SupervisorError::EndedEarly(role, status)),
            Some(status) => {
                let delay = child.schedule_restart();
                log::error!("{name} ended ({status}); restarting it in {delay:?}");
            }
            None => {}
        }
        if child.start_at.is_some_and(|time| time <= Instant::now()) {
            match child.start(&self.settings) {
                Ok(()) => self.link_at = Some(Instant::now()),
                Err(error) if !was_ready => return Err(SupervisorError::Start(role, error)),
                Err(error) => {
                    let delay = child.schedule_restart();
                    log::error!("cannot start {name}: {error}; trying again in {delay:?}");
                }
            }
        }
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

    /// Waits for a signal, the deadline or one of `children`, and says whether a signal asked for a stop.
    fn wait(&mut self, deadline: Option<Instant>, children: &[usize]) -> io::Result<bool> {
        let channels = children.iter().filter_map(|&index| self.children[index].poll_fd());
        let mut watched: Vec<_> = channels.chain([PollFd::new(&self.signals, PollFlags::IN)]).collect();
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        match poll(&mut watched, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let mut stop = false;
        while let Some(signal) = self.signals.take() {
            stop |= matches!(signal, libc::SIGINT | libc::SIGTERM);
            if signal == libc::SIGHUP {
                self.children[CONTROL].send(&ToChild::Reload, Vec::new());
            }
        }
        Ok(stop)
    }

    fn stop(&mut self, index: usize, patience: Duration) -> Result<(), SupervisorError> {
        let role = self.children[index].role;
        if !self.children[index].is_running() {
            return Ok(());
        }
        self.children[index].send(&ToChild::Stop, Vec::new());
        match self.await_end(index, patience)? {
            Some(status) if status.success() => Ok(()),
            Some(status) => Err(SupervisorError::Unclean(role, status)),
            None => {
                self.children[index].kill();
                self.await_end(index, KILL_PATIENCE)?;
                Err(SupervisorError::Killed(role))
            }
        }
    }

    /// Further stop signals change nothing: wrappers often pass on one that the terminal has sent already.
    fn await_end(&mut self, index: usize, patience: Duration) -> io::Result<Option<ExitStatus>> {
        let deadline = Instant::now() + patience;
        loop {
            let status = self.children[index].attend()?;
            if status.is_some() || Instant::now() >= deadline {
                return Ok(status);
            }
            self.wait(Some(deadline), &[index])?;
        }
    }
}
