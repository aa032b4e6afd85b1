//! A client of one volume, by NVMe over Fabrics or by a direct session, on the calling thread.
//!
//! [`Initiator`] owns an engine whose shared state is the table of [`queues`] and whose one poller is a
//! transport. Callers [`submit`](Initiator::submit) as much as they have and then
//! [`step`](Initiator::step), which sends all of it at once and returns after one batch of completions, so
//! that the target has new work while the next batch is on its way. Any transport error is final.

mod controller;
mod direct;
mod discovery;
mod error;
mod patience;
mod queues;
mod rdma;
mod tcp;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use rocewell_auth::{Keys, Psk};
use rocewell_engine::{Counters, Engine, Idle, Mapping, Poller, Span, Time};
use rocewell_fabric::sharing::Sharing;
use rocewell_fabric::{Fabric, Opened};
use rocewell_wire::claim::Claim;
use rocewell_wire::nvme::tcp::Digests;
use rocewell_wire::nvme::{Command, Completion, identify, opcode};

pub use direct::ControlChannel;
pub use discovery::Discovered;
pub use error::{Error, NamedVolume, Result};
pub use patience::Patience;
pub use queues::{Answer, Done};
use queues::{QueueSetup, Queues};

/// No longer write goes with its command, whatever the target allows: on RDMA each needs room to be copied to.
const INLINE_MAX: u32 = 128 << 10;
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
    /// A direct session also takes an export's name, or nothing.
    pub subsystem_nqn: String,
    pub host_nqn: String,
    pub host_id: [u8; 16],
    pub keys: Option<Keys>,
    /// `None` for the first namespace.
    pub nsid: Option<u32>,
    /// I/O queues, on as many controllers as that takes.
    pub queues: usize,
    /// The most commands outstanding on one I/O queue.
    pub depth: u16,
    /// The longest write to send in its command's capsule, if the target allows as much.
    pub in_capsule_max: u32,
    /// The same for one that a direct session sends with no message at all.
    pub bare_write_max: u32,
    /// The longest wait for a connection or a command.
    pub timeout: Duration,
    pub idle: Idle,
    /// It applies until [`Initiator::set_timeout`].
    pub patience: Patience,
    /// Made if the target knows of claims.
    pub claim: Option<Claim>,
    /// Whether data may also lie outside the memory. RDMA then registers it for its command alone.
    pub borrows: bool,
}

/// What a session that reconnects needs to know. It is filled in only for one with a claim to make.
#[derive(Clone, Copy, Debug, Default)]
pub struct Identity {
    /// The volume's UUID, or what the target has in place of one.
    pub id: Option<[u8; 16]>,
    pub has_cache: bool,
    /// Which run of the target has granted the claim.
    pub instance: Option<u32>,
}

/// What a session found when it connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Volume {
    /// Its number in the export.
    pub nsid: u32,
    /// In bytes. The volume may grow later, and requests can then reach the new part.
    pub size: u64,
    /// In bytes.
    pub block_size: usize,
    /// The most bytes that one request can move.
    pub transfer_max: usize,
    /// Whether writes are refused.
    pub read_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Read,
    Write,
    Flush,
}

pub struct Initiator {
    engine: Engine<Queues, dyn Poller<Queues> + Send>,
    pub volume: Volume,
    pub identity: Identity,
    patience: Option<Patience>,
    admin_queues: Vec<u32>,
    io_queues: Vec<u32>,
    timeout: Duration,
    next_tick: Time,
    /// Commands address the volume in units of 2 to this power.
    address_shift: u8,
    admin_buffer: Mapping,
}

impl Initiator {
    /// It uses TLS if there are `psks` to offer.
    pub fn connect_tcp(
        options: &Options,
        source: Option<IpAddr>,
        digests: Digests,
        psks: Vec<Psk>,
    ) -> Result<Self> {
        let connect = |psks: &[Psk]| {
            Self::unconnected(options)?
                .connect(options, tcp::Tcp::new(options.target, source, digests, psks.into())?)
        };
        // SPDK and Linux's tlshd look only at the first identity.
        let mut offers = &psks[..];
        loop {
            match connect(offers) {
                Err(Error::Tls(_)) if offers.len() > 1 => offers = &offers[1..],
                outcome => return outcome,
            }
        }
    }

    /// The target has been admitted to `memory`.
    pub fn connect_rdma<F: Fabric>(
        options: &Options,
        memory: &Arc<Sharing>,
        Opened { fabric, manager, workers }: Opened<F>,
    ) -> Result<Self> {
        let (mut initiator, channels) = (Self::unconnected(options)?, rdma::Channels::new(fabric, workers)?);
        initiator.engine.shared.whole_key = memory.whole_key(&channels.fabric, &channels.domain)?;
        initiator.engine.shared.memory = options.borrows.then(|| memory.memory());
        let transport =
            rdma::Capsules::transport(channels, manager, options.target, initiator.admin_buffer.span())?;
        initiator.connect(options, transport)
    }

    fn unconnected(options: &Options) -> Result<Self> {
        let mut queues = Queues::default();
        queues.done.reserve(options.queues * usize::from(options.depth));
        Ok(Self {
            engine: Engine::new(queues, options.idle, Counters::unlisted()),
            volume: Volume { nsid: 0, size: 0, block_size: 0, transfer_max: 0, read_only: false },
            identity: Identity::default(),
            patience: Some(options.patience.clone()),
            admin_queues: Vec::new(),
            io_queues: Vec::new(),
            timeout: options.timeout,
            next_tick: Time::now() + TICK,
            address_shift: 0,
            admin_buffer: Mapping::anonymous(identify::LENGTH)?,
        })
    }

    /// For all that follows connecting.
    pub fn set_timeout(&mut self, timeout: Duration) {
        (self.timeout, self.patience) = (timeout, None);
    }

    /// None for a direct session.
    pub fn controllers(&self) -> usize {
        self.admin_queues.len()
    }

    /// Queues an operation for the next [`Self::step`], on an I/O queue that is not yet at its depth. A read
    /// or a write is whole blocks, up to [`Volume::transfer_max`]. `tag` is below 2^31.
    #[inline]
    pub fn submit(&mut self, queue: usize, operation: Operation, offset: u64, data: Span, tag: u32) {
        let (nsid, shift) = (self.volume.nsid, self.address_shift);
        let io = |opcode| Command::io(opcode, nsid, offset >> shift, (data.len() >> shift) as u32);
        let command = match operation {
            Operation::Read => io(opcode::nvm::READ),
            Operation::Write => io(opcode::nvm::WRITE),
            Operation::Flush => Command::new(opcode::nvm::FLUSH, nsid),
        };
        self.engine.shared.submit(self.io_queues[queue], command, data, tag);
    }

    /// What has completed, for the caller to take. That includes what completed before a failure.
    #[inline]
    pub fn done(&mut self) -> &mut Vec<Done> {
        &mut self.engine.shared.done
    }

    /// When the latest step began or woke.
    #[inline]
    pub fn now(&self) -> Time {
        self.engine.now()
    }

    /// Does what is due, in at most so many steps, and never sleeps.
    pub fn catch_up(&mut self, steps_max: usize) -> Result<()> {
        for _ in 0..steps_max {
            if self.engine.shared.failure.is_some() || !self.engine.progress() {
                break;
            }
        }
        self.step(Time::default()).map(|()| self.settle())
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.engine.shared.failure.is_some()
    }

    /// Whether no command is outstanding.
    pub fn is_idle(&self) -> bool {
        self.engine.shared.oldest().is_none()
    }

    /// Sends the acknowledgements that are waiting for a command to travel with.
    pub fn settle(&mut self) {
        self.engine.arm_all();
    }

    /// Ends the session or shuts every controller down, and disconnects. No command may be outstanding.
    pub fn shut_down(mut self, patience: Patience) -> Result<()> {
        self.patience = Some(patience);
        // The target answers by disconnecting these.
        for &index in &self.io_queues {
            self.engine.shared.get(index).is_open = false;
        }
        if self.admin_queues.is_empty() { self.stop_direct() } else { self.shut_controllers_down() }
    }

    /// Sends what was submitted, and adds a batch of completions to [`Self::done`]. If all has been quiet for
    /// a while it sleeps, but not beyond `deadline`.
    #[inline]
    pub fn step(&mut self, deadline: Time) -> Result<()> {
        // After a failure the transport's state means nothing: it could take damaged data for good.
        if self.engine.shared.failure.is_none() && !self.engine.progress() {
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

    /// Steps until `is_done`. False if the time-out comes first.
    fn step_until(&mut self, is_done: impl Fn(&mut Queues) -> bool) -> Result<bool> {
        let deadline = Time::now() + self.timeout;
        while !is_done(&mut self.engine.shared) && self.engine.now() < deadline {
            self.step(deadline)?;
        }
        Ok(is_done(&mut self.engine.shared))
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
        if self.patience.as_ref().is_some_and(Patience::is_over) {
            queues.fail(Error::Interrupted);
        }
        if queues.ticks.is_multiple_of(KEEP_ALIVE_TICKS) {
            let command = Command::new(opcode::admin::KEEP_ALIVE, 0);
            for &admin in &self.admin_queues {
                if queues.is_idle(admin) {
                    queues.submit(admin, command, Span::EMPTY, TAG_KEEP_ALIVE);
                }
            }
        }
    }

    /// Runs one command while no other but a keep-alive is outstanding. The tick bounds the wait.
    fn run(&mut self, queue: u32, command: Command, data: Span) -> Result<Completion> {
        self.engine.shared.submit(queue, command, data, TAG_EXECUTE);
        loop {
            self.step(Time::NEVER)?;
            if let Some(Done { answer: Answer::Nvme(completion), .. }) = self.done().pop() {
                return Ok(completion);
            }
        }
    }

    /// Runs a command that must succeed, and returns its result.
    fn require(&mut self, queue: u32, what: &'static str, command: Command, data: Span) -> Result<u64> {
        let completion = self.run(queue, command, data)?;
        match completion.status() {
            status if status.is_success() => Ok(completion.result.get()),
            _ => Err(Error::Command { what, answer: Answer::Nvme(completion) }),
        }
    }
}
