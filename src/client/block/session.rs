use std::fmt;
use std::time::Duration;

use rocewell_engine::ring::Receiver;
use rocewell_engine::{Slab, Span, Time};

use super::cache::CachedWrites;
use super::connect::{self, Connection, Description};
use super::gateways::Gateways;
use super::recovery::Recovery;
use super::{Completion, Options, Refused, Request, Url, Volume};
use crate::initiator::{self, Answer, Done, Initiator, Operation};
use crate::progress_thread::{NextPoll, Progress, STEPS_MAX};
use crate::{Error, ErrorKind, HostMemory, Memory, interrupt};

struct Pending<Place> {
    request: Request<Place>,
    /// A part of the request's buffer, or of a [`Disk`](super::Disk)'s caller's slice.
    data: Span,
    /// What it covers, if it is a flush.
    mark: u64,
    /// It has outlived a connection.
    is_repeated: bool,
}

/// A connection to one volume, with many requests in flight.
///
/// [`submit`](Self::submit) as much as you have, then [`poll`](Self::poll), which sends it all at once. Once
/// it is connected, a session allocates nothing unless a request fails, it reconnects, or its [`Memory`] serves another target. It works on the calling thread; one of
/// its own only keeps the connection alive while you do not poll.
///
/// If the connection fails, and the session is not to [reconnect](Options::reconnect) or cannot, every request in
/// flight completes with the error, and later ones are refused with it. Dropping it abandons its requests and their buffers.
///
/// ```
/// use std::time::Duration;
///
/// use rocewell::Memory;
/// use rocewell::block::{Options, Request, Session};
/// # let (_appliance, url) = support::example::start();
///
/// let memory = Memory::new(8 * 4096)?;
/// let mut session = Session::connect(&url, &memory, &Options::new().depth(8))?;
/// for block in 0..8 {
///     let mut buffer = memory.buffer(4096)?;
///     buffer.fill(block as u8);
///     session.submit(Request::write(block * 4096, buffer).tag(block))?;
/// }
///
/// let mut completions = Vec::new();
/// while session.in_flight() > 0 {
///     session.poll(&mut completions, Duration::MAX);
/// }
/// for written in completions.drain(..) {
///     written.result?;
///     session.submit(Request::read((7 - written.tag) * 4096, written.buffer).tag(7 - written.tag))?;
/// }
/// while session.in_flight() > 0 {
///     session.poll(&mut completions, Duration::MAX);
/// }
/// for read in completions {
///     read.result?;
///     assert_eq!(*read.buffer, [read.tag as u8; 4096]);
/// }
/// session.close()?;
/// # Ok::<(), rocewell::Error>(())
/// ```
pub struct Session<Place = HostMemory> {
    // The transport goes before the buffers and the memory that it uses.
    connection: Connection,
    recovery: Option<Box<Recovery>>,
    requests: Slab<Pending<Place>>,
    /// Those that the initiator has yet to be given.
    unsent: Vec<u32>,
    /// How many of all have outlived a connection.
    repeated: usize,
    /// The target has said that the volume is elsewhere. The connection stays until all that was sent is answered.
    path_error: Option<Answer>,
    /// By queue.
    room: Vec<usize>,
    cached: CachedWrites,
    failure: Option<Error>,
    volume: Volume,
    reconnections: u64,
    memory: Memory<Place>,
}

impl Session {
    /// Connects to the volume at a [`Url`]. Its requests take their buffers from `memory`, which other
    /// sessions may use too.
    pub fn connect(url: &str, memory: &Memory, options: &Options) -> Result<Self, Error> {
        let url: Url = url.parse()?;
        connect::check(&url, memory.span(), options)?;
        // The gateways of one export count as one target.
        memory.admit(Some(url.address()), options.timeout)?;
        let mut gateways = Gateways::new(url, memory, options)?;
        let (connection, capacity) = (gateways.connect()?, options.queues * options.depth);
        let recovery = || Box::new(Recovery::new(gateways, connection.description, options.reconnect));
        Ok(Self {
            volume: connection.description.volume,
            recovery: (!options.reconnect.is_zero()).then(recovery),
            connection,
            requests: Slab::new(capacity),
            unsent: Vec::with_capacity(capacity),
            repeated: 0,
            path_error: None,
            room: vec![options.depth; options.queues],
            cached: CachedWrites::default(),
            failure: None,
            reconnections: 0,
            memory: memory.clone(),
        })
    }

    /// Its size and limits, when the session first connected.
    #[inline]
    pub fn volume(&self) -> Volume {
        self.volume
    }

    /// For people: what carries the session, such as the provider, the device and the MTU.
    pub fn transport(&self) -> String {
        self.connection.transport.clone()
    }

    /// How many NVMe controllers its queues took. A direct session has none.
    pub fn controllers(&self) -> usize {
        self.connection.description.controllers
    }

    /// How often it has [reconnected](Options::reconnect).
    pub fn reconnections(&self) -> u64 {
        self.reconnections
    }

    /// How many requests have been submitted, and not yet returned by [`Self::poll`].
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.requests.len()
    }

    /// Why the session is over, once [`Self::poll`] has found that it is. Whatever the error's kind, a write that
    /// was in flight then may or may not have happened.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Queues a request for the next [`Self::poll`] to send.
    #[inline]
    pub fn submit(&mut self, request: Request) -> Result<(), Refused> {
        if !self.is_acceptable(&request) {
            return Err(Refused { error: self.explain_refusal(&request), request });
        }
        let data = request.buffer.span().first(request.length);
        self.enqueue(request, data);
        Ok(())
    }

    /// Sends what was submitted, appends a batch of completions, and returns how many that was. It waits up to
    /// `timeout` for the first, unless nothing is in flight. With a `timeout` of zero it never waits.
    #[inline]
    pub fn poll(&mut self, completions: &mut Vec<Completion>, timeout: Duration) -> usize {
        let before = completions.len();
        if self.recovery.is_some() {
            self.poll_reconnecting(completions, Time::now() + timeout);
        } else if let Err(error) = self.exchange(completions, timeout) {
            self.fail(error.into(), completions);
        }
        completions.len() - before
    }

    /// Waits for the requests in flight, and takes leave of the target. It fails if any of them does, or if the
    /// session has. It does not flush.
    pub fn close(mut self) -> Result<(), Error> {
        let mut completions = Vec::new();
        while self.in_flight() > 0 {
            self.poll(&mut completions, Duration::MAX);
        }
        let closed = match self.connection.initiator.stop() {
            Some(initiator) => {
                // A connection that failed while it was idle would have been replaced, had it been needed.
                let is_harmless = self.recovery.is_some() && !self.cached.has_unflushed();
                initiator
                    .shut_down(interrupt::patience())
                    .map_err(Error::from)
                    .or_else(|error| if is_harmless && is_loss(&error) { Ok(()) } else { Err(error) })
            }
            None => self.failure.take().map_or(Ok(()), Err),
        };
        completions.into_iter().try_for_each(|completion| completion.result).and(closed)
    }

    pub(super) fn description(&self) -> &Description {
        &self.connection.description
    }

    /// The queue has room, and `data` is whole blocks that stay valid until the request completes or is abandoned.
    #[inline]
    pub(super) fn enqueue(&mut self, request: Request, data: Span) {
        self.room[request.queue] -= 1;
        let pending = Pending { request, data, mark: self.cached.mark(), is_repeated: false };
        self.unsent.push(self.requests.insert(pending).ok().expect("its queue had room"));
    }

    /// For a caller that will not poll again soon.
    pub(super) fn settle(&mut self) {
        self.connection.initiator.with(Initiator::settle);
    }

    /// Drops the requests, with the connection that could reach their data. A session that reconnects goes on.
    pub(super) fn abandon(&mut self) {
        let dropped = &mut Vec::new();
        if self.recovery.as_ref().is_none_or(|recovery| !recovery.is_down()) {
            let cause = "the connection was closed, to interrupt a request";
            self.lose_connection(Error::new(ErrorKind::Disconnected, cause), dropped);
        }
        self.requests.drain().for_each(|pending| self.room[pending.request.queue] += 1);
        self.unsent.clear();
        self.repeated = 0;
        self.recovery.iter_mut().for_each(|recovery| recovery.rest());
    }

    #[inline]
    fn exchange(&mut self, completions: &mut Vec<Completion>, timeout: Duration) -> initiator::Result<()> {
        let Self { connection, recovery, requests, unsent, repeated, path_error, room, cached, .. } = self;
        let stepped = connection.initiator.with(|initiator| {
            // What is not given to a failed connection is known not to have been sent.
            if path_error.is_none() && !initiator.has_failed() {
                for key in unsent.drain(..) {
                    let Pending { request: Request { operation, offset, queue, .. }, data, .. } =
                        requests[key];
                    initiator.submit(queue, operation, offset, data, key);
                }
            }
            let stepped = wait(initiator, if requests.is_empty() { Duration::ZERO } else { timeout });
            for Done { tag: key, answer } in initiator.done().drain(..) {
                if recovery.is_some() && answer.is_path_error() {
                    *path_error = Some(answer);
                    unsent.push(key);
                    continue;
                }
                let Pending { request, mark, is_repeated, .. } =
                    requests.remove(key).expect("it was in flight");
                let Request { operation, tag, buffer, queue, .. } = request;
                room[queue] += 1;
                *repeated -= usize::from(is_repeated);
                let result = match operation {
                    _ if !answer.is_success() => Err(Error::of_answer(answer)),
                    Operation::Read => Ok(()),
                    Operation::Write => {
                        cached.handle_written(&connection.description.identity);
                        Ok(())
                    }
                    Operation::Flush => cached.handle_flushed(mark),
                };
                completions.push(Completion { tag, buffer, result });
            }
            stepped
        });
        stepped.unwrap_or(Ok(()))
    }

    fn poll_reconnecting(&mut self, completions: &mut Vec<Completion>, until: Time) {
        let before = completions.len();
        while let Some(recovery) = &mut self.recovery {
            // A connection is replaced only when a request needs one, so an idle session outlasts any outage.
            if recovery.is_down() {
                match (!self.requests.is_empty()).then(|| recovery.wait(until)).flatten() {
                    None => return,
                    Some(Err(error)) => return self.fail(error, completions),
                    Some(Ok(connection)) => {
                        self.cached.handle_reconnected(
                            &self.connection.description.identity,
                            &connection.description.identity,
                        );
                        self.connection = connection;
                        self.reconnections += 1;
                    }
                }
            }
            let exchanged = self.exchange(completions, until - Time::now());
            self.recovery.iter_mut().filter(|_| self.repeated == 0).for_each(|recovery| recovery.rest());
            match (exchanged.map_err(Error::from), self.path_error) {
                (Err(error), _) if is_loss(&error) => self.lose_connection(error, completions),
                (Err(error), _) => self.fail(error, completions),
                (Ok(()), Some(answer)) if self.unsent.len() == self.requests.len() => {
                    self.lose_connection(Error::of_answer(answer), completions)
                }
                (Ok(()), _) => {}
            }
            if completions.len() > before || self.requests.is_empty() || Time::now() >= until {
                return;
            }
        }
    }

    #[cold]
    fn lose_connection(&mut self, loss: Error, completions: &mut Vec<Completion>) {
        drop(self.connection.initiator.stop());
        let is_write = |pending: &&Pending<_>| pending.request.operation == Operation::Write;
        let writes = self.requests.iter().map(|(_, pending)| pending).filter(is_write).count();
        let unsent_writes = self.unsent.iter().map(|key| &self.requests[*key]).filter(is_write).count();
        let moves_on = self.path_error.take().is_some() || loss.kind() == ErrorKind::TimedOut;
        let goes_on = match &mut self.recovery {
            Some(recovery) => recovery.handle_loss(loss, writes > unsent_writes, moves_on),
            None => Err(loss),
        };
        if let Err(error) = goes_on {
            return self.fail(error, completions);
        }
        self.unsent.clear();
        for (key, pending) in self.requests.iter_mut() {
            pending.is_repeated = true;
            self.unsent.push(key);
        }
        self.repeated = self.unsent.len();
    }

    #[inline]
    fn is_acceptable(&self, request: &Request) -> bool {
        self.failure.is_none()
            && self.room.get(request.queue).is_some_and(|room| *room > 0)
            && self.defect(request).is_none()
    }

    #[inline]
    fn defect(&self, request: &Request) -> Option<&'static str> {
        let Request { operation, offset, length, ref buffer, .. } = *request;
        let block = self.volume.block_size as u64;
        let is_whole = match block.is_power_of_two() {
            true => (offset | length as u64) & (block - 1) == 0,
            false => offset.is_multiple_of(block) && (length as u64).is_multiple_of(block),
        };
        if length > buffer.span().len() {
            Some("is longer than its buffer")
        } else if operation == Operation::Flush {
            None
        } else if length == 0 || !is_whole {
            Some("is not one or more whole blocks")
        } else if length > self.volume.transfer_max {
            Some("is longer than the target allows")
        } else {
            (!self.memory.has(buffer)).then_some("has a buffer from other memory than the session's")
        }
    }

    #[cold]
    fn explain_refusal(&self, request: &Request) -> Error {
        let (Request { offset, length, queue, .. }, Volume { block_size, transfer_max, .. }) =
            (request, self.volume);
        match (&self.failure, self.defect(request)) {
            (Some(failure), _) => failure.clone(),
            (_, Some(defect)) => Error::invalid(format!(
                "a request of {length} bytes at {offset} {defect}; blocks have {block_size} bytes, and transfers up to {transfer_max}"
            )),
            _ if *queue >= self.room.len() => Error::invalid(format!("the session has no queue {queue}")),
            _ => Error::new(ErrorKind::QueueFull, format!("queue {queue} is full; poll first")),
        }
    }

    #[cold]
    fn fail(&mut self, error: Error, completions: &mut Vec<Completion>) {
        // Only then can neither the target nor the kernel reach the buffers.
        drop(self.connection.initiator.stop());
        self.recovery = None;
        for Pending { request: Request { tag, buffer, .. }, .. } in self.requests.drain() {
            completions.push(Completion { tag, buffer, result: Err(error.clone()) });
        }
        self.failure = Some(error);
    }
}

/// Whether a new connection could do better.
fn is_loss(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Disconnected | ErrorKind::TimedOut | ErrorKind::Unavailable)
}

/// Takes at least one step, so that what was submitted leaves.
#[inline]
fn wait(initiator: &mut Initiator, timeout: Duration) -> initiator::Result<()> {
    initiator.step(Time::default())?;
    let deadline = initiator.now() + timeout;
    while initiator.done().is_empty() && initiator.now() < deadline {
        initiator.step(deadline)?;
    }
    Ok(())
}

impl<Place> fmt::Debug for Session<Place> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Session");
        fields
            .field("transport", &self.connection.transport)
            .field("volume", &self.volume)
            .finish_non_exhaustive()
    }
}

impl Progress for Initiator {
    fn background_progress(&mut self, _: &Receiver<()>) -> NextPoll {
        // The program learns of a failure from its next step.
        if self.catch_up(STEPS_MAX).is_err() || self.is_idle() { NextPoll::WhenIdle } else { NextPoll::Soon }
    }
}
