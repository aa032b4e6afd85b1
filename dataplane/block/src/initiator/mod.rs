//! An NVMe over Fabrics host for one namespace, on the calling thread.
//!
//! [`Initiator`] owns an engine whose shared state is the table of [`queues`] and whose one context is a
//! transport. Callers [`submit`](Initiator::submit) as much as they have and then
//! [`poll`](Initiator::poll), which sends all of it at once and returns after one batch of completions, so
//! that the target has new work while the next batch is on its way. Any transport error is final.

mod controller;
mod error;
mod queues;
mod rdma;
mod tcp;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rocewell_engine::{Context, Counters, Engine, Hugepages, Idle, Mapping, Span, Time};
use rocewell_fabric::{Fabric, Opened};
use rocewell_wire::nvme::tcp::Digests;
use rocewell_wire::nvme::{Command, Completion, identify, opcode};

pub use error::Error;
pub use queues::Done;
use queues::Queues;

/// Room before each buffer, so that a command and its in-capsule data can be one piece of memory.
const HEADROOM: usize = Command::SIZE;
/// How often deadlines are checked.
const TICK: Duration = Duration::from_millis(250);
const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(30);
const KEEP_ALIVE_TICKS: u32 = 20;
/// Tags that callers may not use.
const TAG_KEEP_ALIVE: u32 = u32::MAX;
const TAG_EXECUTE: u32 = u32::MAX - 1;

#[derive(Clone, Debug)]
pub struct Options {
    pub target: SocketAddr,
    pub subsystem_nqn: String,
    pub host_nqn: String,
    pub host_id: [u8; 16],
    /// `None` for the first namespace.
    pub nsid: Option<u32>,
    /// I/O queues, on as many controllers as that takes.
    pub queues: usize,
    /// The most commands outstanding on one I/O queue.
    pub depth: u16,
    pub buffers: usize,
    pub buffer_size: usize,
    /// The longest write to send in its command's capsule, if the target allows as much.
    pub in_capsule_max: u32,
    /// The longest wait for a connection or a command.
    pub timeout: Duration,
    pub idle: Idle,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Namespace {
    pub nsid: u32,
    pub blocks: u64,
    pub block_size: u32,
    /// The most bytes that one command can move.
    pub transfer_max: u64,
}

/// What a transport is told of a new queue.
#[derive(Clone, Copy)]
struct QueueSetup {
    /// In [`Queues`]: one more than the last.
    index: u32,
    queue_id: u16,
    controller_id: u16,
    entries: u16,
}

/// Carries the commands in [`Queues`] to the target, and brings back their completions.
trait Transport: Context<Queues> {
    /// Starts to connect a queue. `progress` marks it open.
    fn open(&mut self, setup: QueueSetup) -> Result<(), Error>;
}

pub struct Initiator {
    engine: Engine<Queues>,
    namespace: Namespace,
    admin_queues: Vec<u32>,
    io_queues: Vec<u32>,
    timeout: Duration,
    next_tick: Time,
    /// One buffer for admin commands, then the caller's.
    memory: Mapping,
    buffer_size: usize,
}

impl Initiator {
    pub fn connect_tcp(options: &Options, source: Option<IpAddr>, digests: Digests) -> Result<Self, Error> {
        Self::unconnected(options)?.connect(options, tcp::Tcp::new(options.target, source, digests)?)
    }

    /// Uses the fabric's first worker.
    pub fn connect_rdma<F: Fabric>(options: &Options, fabric: Opened<F>) -> Result<Self, Error> {
        let initiator = Self::unconnected(options)?;
        let transport = rdma::Rdma::new(fabric, options.target, initiator.memory.span())?;
        initiator.connect(options, transport)
    }

    fn unconnected(options: &Options) -> Result<Self, Error> {
        let length = buffer_offset(options.buffers, options.buffer_size);
        Ok(Self {
            engine: Engine::new(Queues::default(), options.idle, Counters::unlisted()),
            namespace: Namespace::default(),
            admin_queues: Vec::new(),
            io_queues: Vec::new(),
            timeout: options.timeout,
            next_tick: Time::now() + TICK,
            memory: Mapping::arena(length, Hugepages::Auto)?,
            buffer_size: options.buffer_size,
        })
    }

    pub fn namespace(&self) -> Namespace {
        self.namespace
    }

    pub fn controllers(&self) -> usize {
        self.admin_queues.len()
    }

    /// One of the [`Options::buffers`].
    #[inline]
    pub fn buffer(&self, index: usize) -> Span {
        self.memory.span().slice(buffer_offset(index, self.buffer_size), self.buffer_size)
    }

    /// Queues a command for the next [`Self::poll`], on an I/O queue that is not yet at its depth. `data` is
    /// empty or the start of a [`Self::buffer`], and `tag` is below 2^31.
    #[inline]
    pub fn submit(&mut self, queue: usize, command: Command, data: Span, tag: u32) {
        self.engine.shared.submit(self.io_queues[queue], command, data, tag);
    }

    /// Sends what was submitted, and replaces the content of `done` with a batch of completions. If all has
    /// been quiet for a while it sleeps, but not beyond `deadline`.
    #[inline]
    pub fn poll(&mut self, done: &mut Vec<Done>, deadline: Time) -> Result<(), Error> {
        done.clear();
        self.step(deadline)?;
        std::mem::swap(done, &mut self.engine.shared.done);
        Ok(())
    }

    /// Runs one command on an I/O queue to success, while no other is outstanding.
    pub fn execute(
        &mut self,
        queue: usize,
        what: &'static str,
        command: Command,
        data: Span,
    ) -> Result<(), Error> {
        self.require(self.io_queues[queue], what, command, data).map(drop)
    }

    /// Makes durable every write that has completed. No command may be outstanding.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.execute(0, "Flush", Command::new(opcode::nvm::FLUSH, self.namespace.nsid), Span::EMPTY)
    }

    #[inline]
    fn step(&mut self, deadline: Time) -> Result<(), Error> {
        if !self.engine.progress() {
            self.engine.wait(deadline.min(self.next_tick));
        }
        if let Some(failure) = &self.engine.shared.failure {
            return Err(failure.clone());
        }
        if self.engine.now() >= self.next_tick {
            self.tick();
        }
        Ok(())
    }

    /// Ages are counted in ticks, so that the time for which this process was stopped does not count.
    #[cold]
    fn tick(&mut self) {
        self.next_tick = self.engine.now() + TICK;
        let queues = &mut self.engine.shared;
        queues.ticks += 1;
        if let Some((opcode, age)) = queues.oldest()
            && TICK * age > self.timeout
        {
            queues.fail(Error::CommandTimeout { opcode, timeout: self.timeout });
        }
        if queues.ticks.is_multiple_of(KEEP_ALIVE_TICKS) {
            for &admin in &self.admin_queues {
                if queues.is_idle(admin) {
                    queues.submit(
                        admin,
                        Command::new(opcode::admin::KEEP_ALIVE, 0),
                        Span::EMPTY,
                        TAG_KEEP_ALIVE,
                    );
                }
            }
        }
    }

    /// Runs one command while no other but a keep-alive is outstanding. The tick bounds the wait.
    fn run(&mut self, queue: u32, command: Command, data: Span) -> Result<Completion, Error> {
        self.engine.shared.submit(queue, command, data, TAG_EXECUTE);
        loop {
            self.step(Time::NEVER)?;
            if let Some(done) = self.engine.shared.done.drain(..).find(|done| done.tag == TAG_EXECUTE) {
                return Ok(done.completion);
            }
        }
    }

    /// Runs a command that must succeed, and returns its result.
    fn require(
        &mut self,
        queue: u32,
        what: &'static str,
        command: Command,
        data: Span,
    ) -> Result<u64, Error> {
        let completion = self.run(queue, command, data)?;
        match completion.status() {
            status if status.is_success() => Ok(completion.result.get()),
            status => Err(Error::Command { what, status }),
        }
    }

    fn admin_buffer(&self) -> Span {
        self.memory.span().slice(HEADROOM, identify::LENGTH)
    }
}

#[inline]
fn buffer_offset(index: usize, size: usize) -> usize {
    HEADROOM + identify::LENGTH + index * (HEADROOM + size.next_multiple_of(HEADROOM)) + HEADROOM
}
