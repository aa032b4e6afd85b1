//! The TCP transport: a socket for each queue.
//!
//! Sockets with commands outstanding are read in turn, and the others not at all. They join an epoll set
//! only while the thread sleeps, because a watched socket makes every arrival dearer for the sender too.

mod connection;
mod output;
mod socket;
mod tls;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rocewell_auth::Psk;
use rocewell_engine::{Mapping, Poller, Time, Timers, Wakeup};
use rocewell_wire::nvme::tcp::Digests;
use rustix::event::epoll;

use self::connection::Connection;
pub(super) use self::socket::start_connecting;
use super::{Error, Queues, Result};

/// One receive's worth: small enough to stay in the cache, and to let the target have new commands while
/// it still works on old ones.
const RECEIVE_BYTES: usize = 256 << 10;

pub(super) struct Tcp {
    /// By queue index.
    connections: Vec<Connection>,
    /// The connections that expect something.
    active: Vec<u32>,
    /// The place in `active` of the one to read next.
    turn: usize,
    /// Every connection receives into this.
    input: Mapping,
    epoll: OwnedFd,
    is_watching: bool,
    target: SocketAddr,
    source: Option<IpAddr>,
    digests: Digests,
    psks: Vec<Psk>,
}

impl Tcp {
    pub fn new(target: SocketAddr, source: Option<IpAddr>, digests: Digests, psks: Vec<Psk>) -> Result<Self> {
        Ok(Self {
            connections: Vec::new(),
            active: Vec::new(),
            turn: 0,
            input: Mapping::anonymous(RECEIVE_BYTES)?,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)
                .map_err(Error::system("create an epoll set"))?,
            is_watching: false,
            target,
            source,
            digests,
            psks,
        })
    }

    #[inline]
    fn exchange(&mut self, queues: &mut Queues) -> Result<usize> {
        self.stop_watching()?;
        let mut operations = 0;
        if let Some(setup) = queues.to_connect.take() {
            let socket = start_connecting(self.target, self.source)?;
            self.connections.push(Connection::new(socket, setup, self.target, self.digests, &self.psks)?);
            self.active.reserve(self.connections.len());
            self.activate(setup.index);
        }
        while let Some(index) = queues.next_ready() {
            self.activate(index);
            operations += usize::from(self.connections[index as usize].send(queues)?);
        }
        for _ in 0..self.active.len() {
            self.turn = if self.turn < self.active.len() { self.turn } else { 0 };
            let index = self.active[self.turn];
            let connection = &mut self.connections[index as usize];
            let received = connection.receive(queues, self.input.span())?;
            operations += usize::from(connection.send(queues)?);
            if queues.is_idle(index) && queues.get(index).is_open {
                connection.is_active = false;
                self.active.swap_remove(self.turn);
            } else {
                self.turn += 1;
            }
            if received {
                return Ok(operations + 1);
            }
        }
        Ok(operations)
    }

    #[inline]
    fn activate(&mut self, index: u32) {
        if !std::mem::replace(&mut self.connections[index as usize].is_active, true) {
            self.active.push(index);
        }
    }

    fn watch(&mut self) -> Result<()> {
        // The engine may wake it and arm it again, with no pass between.
        self.stop_watching()?;
        self.is_watching = true;
        for connection in self.active.iter().map(|&index| &self.connections[index as usize]) {
            let mut events = epoll::EventFlags::IN;
            events.set(epoll::EventFlags::OUT, connection.has_output());
            epoll::add(&self.epoll, connection, epoll::EventData::new_u64(0), events)
                .map_err(Error::system("watch a socket"))?;
        }
        Ok(())
    }

    #[inline]
    fn stop_watching(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_watching) {
            for &index in &self.active {
                epoll::delete(&self.epoll, &self.connections[index as usize])
                    .map_err(Error::system("stop watching a socket"))?;
            }
        }
        Ok(())
    }
}

impl Poller<Queues> for Tcp {
    fn progress(&mut self, queues: &mut Queues, _: &mut Timers<'_>, _: Time) -> usize {
        self.exchange(queues).unwrap_or_else(|error| queues.fail(error))
    }

    fn arm(&mut self, queues: &mut Queues, _: Time) -> Wakeup {
        if let Err(error) = self.watch() {
            queues.fail(error);
            return Wakeup::Now;
        }
        Wakeup::NEVER
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn has_work(&self, queues: &Queues) -> bool {
        queues.has_work()
    }
}
