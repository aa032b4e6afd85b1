//! Finds the sockets that need attention.
//!
//! epoll watches them, so idle ones cost nothing. But it costs a system call before each receive, and a
//! callback for each segment that arrives, so one socket that is busy alone is taken out of the set and
//! visited on every pass.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rocewell_core::ConnectionIndex;
use rocewell_engine::{Time, Wakeup};
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const EVENTS_MAX: usize = 64;
/// Events in a row, close together, that make a socket the busy-polled one.
const STREAK: u32 = 16;
/// After so long with nothing, the busy-polled one goes back in the set, and the set counts as quiet.
const QUIET: Duration = Duration::from_micros(150);
/// How often a quiet set is checked while there is a busy-polled socket.
const CHECK_INTERVAL: Duration = Duration::from_micros(50);

#[derive(Clone, Copy, Debug)]
pub struct Readiness {
    pub readable: bool,
    pub writable: bool,
}

impl Readiness {
    pub const BOTH: Self = Self { readable: true, writable: true };
}

pub struct Sockets {
    epoll: OwnedFd,
    events: Vec<(ConnectionIndex, Readiness)>,
    /// With when it was last active.
    busy_polled: Option<(ConnectionIndex, Time)>,
    streak: (ConnectionIndex, u32),
    last_event: Time,
    last_wait: Time,
}

impl Sockets {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            events: Vec::with_capacity(EVENTS_MAX),
            busy_polled: None,
            streak: (ConnectionIndex(0), 0),
            last_event: Time(0),
            last_wait: Time(0),
        })
    }

    pub fn add(&mut self, index: ConnectionIndex, socket: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, socket, data(index), interest(false))?)
    }

    pub fn remove(&mut self, index: ConnectionIndex, socket: BorrowedFd<'_>) {
        if self.busy_polled.take_if(|(busy_polled, _)| *busy_polled == index).is_none() {
            // Fails only if adding it failed.
            let _ = epoll::delete(&self.epoll, socket);
        }
    }

    pub fn want_output(&mut self, index: ConnectionIndex, fd: BorrowedFd<'_>, is_on: bool) -> io::Result<()> {
        if self.busy_polled() != Some(index) {
            epoll::modify(&self.epoll, fd, data(index), interest(is_on))?;
        }
        Ok(())
    }

    #[inline]
    pub fn busy_polled(&self) -> Option<ConnectionIndex> {
        self.busy_polled.map(|(index, _)| index)
    }

    /// Whether to read the busy-polled one. While it is quiet `poll` is asked first, because a receive takes the
    /// socket's lock, and so holds up the segment that it is waiting for.
    #[inline]
    pub fn may_be_ready(&self, socket: BorrowedFd<'_>, wants_output: bool) -> bool {
        wants_output
            || self.busy_polled.is_some_and(|(_, last_active)| last_active == Time::NEVER)
            || poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }

    /// Notes a visit to the busy-polled one. If this returns true, call [`Self::demote`].
    #[inline]
    pub fn has_gone_idle(&mut self, was_active: bool, now: Time) -> bool {
        let Some((_, last_active)) = &mut self.busy_polled else { return false };
        if was_active {
            // The quiet spell starts at the next visit, however long this one took.
            *last_active = Time::NEVER;
        } else {
            *last_active = now.min(*last_active);
        }
        now - *last_active > QUIET
    }

    pub fn demote(&mut self, socket: BorrowedFd<'_>, wants_output: bool) -> io::Result<()> {
        let (index, _) = self.busy_polled.take().expect("there is a busy-polled socket");
        Ok(epoll::add(&self.epoll, socket, data(index), interest(wants_output))?)
    }

    /// Notes an event for a socket, which may make it the busy-polled one.
    pub fn note_event(&mut self, index: ConnectionIndex, socket: BorrowedFd<'_>, now: Time) {
        self.streak = (index, if self.streak.0 == index { self.streak.1 + 1 } else { 1 });
        if self.streak.1 >= STREAK && self.busy_polled.is_none() && epoll::delete(&self.epoll, socket).is_ok()
        {
            (self.busy_polled, self.streak.1) = (Some((index, now)), 0);
        }
    }

    /// Asks epoll, if it is worth asking, and returns how many events there are.
    #[inline]
    pub fn wait(&mut self, now: Time) -> usize {
        let is_quiet = now - self.last_event > QUIET;
        if self.busy_polled.is_some() && is_quiet && now - self.last_wait < CHECK_INTERVAL {
            return 0;
        }
        self.last_wait = now;
        self.events.clear();
        let mut room = [MaybeUninit::uninit(); EVENTS_MAX];
        // Only a signal makes it fail, and then there are no events.
        if let Ok((events, _)) = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default())) {
            self.events.extend(events.iter().map(|&Event { flags, data, .. }| {
                let readable = flags.intersects(EventFlags::IN | EventFlags::HUP | EventFlags::ERR);
                let writable = flags.contains(EventFlags::OUT);
                (ConnectionIndex(data.u64() as u32), Readiness { readable, writable })
            }));
        }
        if !self.events.is_empty() {
            self.last_event = now;
        }
        self.events.len()
    }

    pub fn event(&self, index: usize) -> (ConnectionIndex, Readiness) {
        self.events[index]
    }

    pub fn arm(&mut self) -> Wakeup {
        self.streak.1 = 0;
        Wakeup::NEVER
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

fn data(index: ConnectionIndex) -> EventData {
    EventData::new_u64(index.0.into())
}

fn interest(output: bool) -> EventFlags {
    if output { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN }
}
