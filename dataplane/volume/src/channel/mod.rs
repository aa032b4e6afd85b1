//! An I/O channel is one volume on one core: its tasks, and those of them that are parked.

mod async_backend;
mod async_channel;
mod completions;
mod gate;
mod paused;
mod staging;
mod task;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rocewell_engine::{Counters, Slab, Span, Time, Timer, Timers};

use self::async_backend::AsyncBackend;
use self::async_channel::AsyncChannel;
pub(crate) use self::completions::Completions;
pub use self::gate::Gate;
use self::paused::Paused;
use self::task::{Outcome, Stage, Steps, Task};
use crate::backend::ram::{self, RamChannel};
use crate::backend::rbd::RbdChannel;
use crate::backend::{Backend, whole_blocks};
use crate::counters::{self, VolumeCounter};
use crate::range_lock::Ticket;
use crate::request::TaskKey;
use crate::submitter::{CallResult, Submitter};
use crate::{
    AddError, Completion, Operation, Owner, Request, TASKS_PER_VOLUME, Volume, VolumeError, VolumeId,
};

/// Another core does not say when it lets go. Parked tasks look again after an eighth of the time that they
/// have waited, so a short wait is hardly longer for it and a stall costs next to nothing.
const RETRY_DIVISOR: u32 = 8;
const RETRY_DELAY_MAX: Duration = Duration::from_millis(10);
const SILENT_CHECKS_MAX: u8 = 5;

#[expect(
    clippy::large_enum_variant,
    reason = "each channel is boxed, and a request should follow no second pointer"
)]
enum BackendChannel {
    Ram(RamChannel),
    /// A file or an RBD image.
    Async(AsyncChannel),
    Null,
}

pub(crate) struct IoChannel {
    backend: BackendChannel,
    pub(crate) volume: Arc<Volume>,
    pub(crate) counters: Counters<VolumeCounter>,
    pub(crate) gate: Gate,
    /// An RBD volume's.
    pub(crate) cluster: Option<u16>,
    /// Tasks that wait at the gate.
    gated: VecDeque<u16>,
    /// What the gate is paused for, if that is to open it again.
    paused: Option<Paused>,
    /// A RAM volume's data while the gate is open; otherwise empty.
    pub(crate) lendable: Span,
    /// `size` while the gate is open, unless the volume is read-only; otherwise zero.
    writable: u64,
    /// The volume's size, as far as this core has followed its growth.
    size: u64,
    pub(crate) loans: u32,
    /// Something here has changed since the last `poll`.
    pub(crate) is_dirty: bool,
    /// Its timer has fired since the last `poll`.
    pub(crate) is_due: bool,
    id: VolumeId,
    steps: Steps,
    tasks: Slab<Task>,
    parked: VecDeque<u16>,
    /// Left by cancelled tasks. Each counts as a task until its turn has been passed on.
    abandoned: Vec<Ticket>,
    pub(crate) in_flight: u32,
    /// Stall checks since the store last answered, or had no call.
    silent_checks: u8,
    stuck_since: Time,
}

impl IoChannel {
    pub(crate) fn new(
        id: VolumeId,
        volume: Arc<Volume>,
        counters: Counters<VolumeCounter>,
        core_index: usize,
        submitter: &mut Submitter,
    ) -> Result<IoChannel, AddError> {
        // First, so that the backend reaches at least this far.
        let size = volume.size();
        let asynchronous = |backend| AsyncChannel::new(backend).map(BackendChannel::Async);
        let backend = match &volume.backend {
            Backend::Ram(ram) => BackendChannel::Ram(RamChannel::new(ram.clone(), core_index)?),
            Backend::File(disk) => asynchronous(AsyncBackend::file(disk, submitter)?)?,
            Backend::Rbd(rbd) => {
                asynchronous(AsyncBackend::Rbd(RbdChannel::new(rbd), volume.layout().allocation.clone()))?
            }
            Backend::Null => BackendChannel::Null,
        };
        let [erase, copy] = match volume.memory() {
            Some(_) => [ram::ERASE_STEP; 2],
            None => [async_channel::ERASE_STEP, async_channel::COPY_STEP],
        }
        .map(|bytes| whole_blocks(bytes, volume.block_size()) as u32);
        let mut channel = IoChannel {
            backend,
            steps: Steps { erase, copy },
            cluster: volume.rbd().map(|rbd| rbd.cluster),
            volume,
            counters,
            gate: Gate::Open,
            gated: VecDeque::with_capacity(TASKS_PER_VOLUME),
            paused: None,
            lendable: Span::EMPTY,
            writable: 0,
            size,
            loans: 0,
            is_dirty: false,
            is_due: false,
            id,
            tasks: Slab::new(TASKS_PER_VOLUME),
            parked: VecDeque::with_capacity(TASKS_PER_VOLUME),
            abandoned: Vec::with_capacity(TASKS_PER_VOLUME),
            in_flight: 0,
            silent_checks: 0,
            stuck_since: Time::default(),
        };
        channel.update_fast_path();
        Ok(channel)
    }

    pub(crate) fn follow_growth(&mut self) {
        self.size = self.volume.size();
        if let BackendChannel::Ram(ram) = &mut self.backend {
            ram.follow_growth();
        }
        self.update_fast_path();
    }

    /// The result, if the request needs no task.
    #[inline(always)]
    fn at_once(&self, request: &Request) -> Option<Result<(), VolumeError>> {
        let (Request { offset, length, operation, .. }, locks) = (*request, &self.volume.locks);
        match &self.backend {
            BackendChannel::Async(_) if operation.is_flush() && !self.volume.read_only() => None,
            _ if length == 0 => Some(Ok(())),
            BackendChannel::Async(_) => None,
            BackendChannel::Null => Some(perform_on_null(operation, length as usize)),
            BackendChannel::Ram(_) if operation.erases() && length > self.steps.erase.into() => None,
            BackendChannel::Ram(_) if operation.source().is_some() => None,
            // Memory that cannot be read ends the process.
            BackendChannel::Ram(_) if matches!(operation, Operation::Verify) => Some(Ok(())),
            BackendChannel::Ram(ram) => {
                locks.try_with(offset, length, operation.mode(), || ram.perform(operation, offset, length))
            }
        }
    }

    /// For a task that has just passed the gate.
    fn start(&mut self, slot: u16, submitter: &mut Submitter) -> Outcome {
        self.tasks[slot.into()].begin_step(&self.volume.locks);
        if self.is_copy_on_ram(slot) {
            self.parked.push_back(slot);
            return Outcome::Yielded;
        }
        let outcome = self.advance(slot, submitter);
        self.counters.add(VolumeCounter::Waits, matches!(outcome, Outcome::Blocked).into());
        outcome
    }

    /// It costs the host nothing to ask for many, so each step waits for a pass of its own.
    #[inline]
    fn is_copy_on_ram(&self, slot: u16) -> bool {
        matches!(self.backend, BackendChannel::Ram(_))
            && self.tasks[slot.into()].request.operation.source().is_some()
    }

    /// Runs a task that is neither parked nor in a call as far as it goes, and parks it if it must wait.
    fn advance(&mut self, slot: u16, submitter: &mut Submitter) -> Outcome {
        let (key, task) = (TaskKey { volume: self.id, slot }, &mut self.tasks[slot.into()]);
        let outcome = match &mut self.backend {
            _ if task.must_stop() => Outcome::Complete(Err(VolumeError::Cancelled)),
            BackendChannel::Ram(ram) => task.advance_on_ram(ram, &self.volume.locks),
            BackendChannel::Async(channel) => channel.advance(key, task, &self.volume.locks, submitter),
            BackendChannel::Null => unreachable!("a null volume does everything at once"),
        };
        match outcome {
            Outcome::Complete(result) => return self.complete(slot, result),
            Outcome::Blocked | Outcome::Yielded => self.parked.push_back(slot),
            Outcome::InFlight => self.in_flight += 1,
        }
        outcome
    }

    fn complete(&mut self, slot: u16, result: Result<(), VolumeError>) -> Outcome {
        self.release_staging(slot);
        let task = &mut self.tasks[slot.into()];
        self.abandoned.extend(self.volume.locks.release(&mut task.lock));
        (task.stage, task.permit) = (Stage::Complete(result), None);
        counters::count(&self.counters, &task.request, result);
        result.unwrap_or_else(|error| self.volume.recent_errors.record(error));
        Outcome::Complete(result)
    }

    #[inline]
    fn release_staging(&mut self, slot: u16) {
        if let BackendChannel::Async(channel) = &mut self.backend {
            channel.release_staging(slot, &self.tasks[slot.into()]);
        }
    }

    fn report(&self, slot: u16, completions: &mut Completions) {
        completions.push(self.tasks[slot.into()].request.owner, TaskKey { volume: self.id, slot });
    }

    /// Takes the result of a task's call.
    pub(crate) fn handle_result(
        &mut self,
        slot: u16,
        result: CallResult,
        submitter: &mut Submitter,
        completions: &mut Completions,
    ) {
        if let BackendChannel::Async(channel) = &mut self.backend {
            channel.handle_result(slot, &mut self.tasks[slot.into()], result, &self.volume.locks);
        }
        (self.in_flight, self.silent_checks, self.is_dirty) = (self.in_flight - 1, 0, true);
        if self.paused.is_some() && self.recall(slot) {
            return;
        }
        if let Outcome::Complete(_) = self.advance(slot, submitter) {
            self.report(slot, completions);
        }
    }

    /// Retries the parked tasks and then the gate's, if there is cause to. Returns how many moved.
    pub(crate) fn poll(
        &mut self,
        now: Time,
        submitter: &mut Submitter,
        completions: &mut Completions,
        timers: &mut Timers<'_>,
    ) -> usize {
        if !std::mem::take(&mut self.is_due) && !self.is_dirty {
            return 0;
        }
        let tickets = self.abandoned.len();
        self.abandoned.retain(|&ticket| !self.volume.locks.abandon(ticket));
        let mut moved = tickets - self.abandoned.len();
        for _ in 0..self.parked.len() {
            let Some(slot) = self.parked.pop_front() else { break };
            let outcome = self.advance(slot, submitter);
            moved += usize::from(!matches!(outcome, Outcome::Blocked));
            match outcome {
                Outcome::Complete(_) if self.is_copy_on_ram(slot) => {
                    self.report(slot, completions);
                    break;
                }
                Outcome::Complete(_) => self.report(slot, completions),
                // One long step a pass is enough, however many erases are waiting.
                Outcome::Yielded => break,
                Outcome::Blocked | Outcome::InFlight => {}
            }
        }
        moved += self.admit(now, submitter, completions);
        if std::mem::replace(&mut self.is_dirty, moved > 0) {
            self.stuck_since = now;
        }
        let delay = ((now - self.stuck_since) / RETRY_DIVISOR).min(RETRY_DELAY_MAX);
        let retry_at = if self.has_parked() { now + delay } else { Time::NEVER };
        timers.set(Timer(self.id.0), retry_at.min(self.next_look_at_pause(now)));
        moved
    }

    /// Marks the chosen tasks, and completes those that can stop now.
    pub(crate) fn cancel(
        &mut self,
        owner: Owner,
        chosen: &mut impl FnMut(u64) -> bool,
        completions: &mut Completions,
    ) {
        for (_, task) in self.tasks.iter_mut() {
            let is_open = task.request.owner == owner && !matches!(task.stage, Stage::Complete(_));
            task.is_cancelled |= is_open && chosen(task.request.tag);
        }
        let mut queues = [&mut self.parked, &mut self.gated].map(std::mem::take);
        for queue in &mut queues {
            queue.retain(|&slot| {
                let stops = self.tasks[slot.into()].must_stop();
                if stops {
                    self.complete(slot, Err(VolumeError::Cancelled));
                    self.report(slot, completions);
                    self.is_dirty = true;
                }
                !stops
            });
        }
        [self.parked, self.gated] = queues;
    }

    /// Frees a task that is complete.
    pub(crate) fn remove(&mut self, slot: u16) -> Completion {
        match self.tasks.remove(slot.into()).map(|task| (task.request.tag, task.stage)) {
            Some((tag, Stage::Complete(result))) => Completion { tag, result },
            _ => unreachable!("only a task that is complete is queued"),
        }
    }

    fn has_parked(&self) -> bool {
        !self.parked.is_empty() || !self.abandoned.is_empty()
    }

    pub(crate) fn needs_polling(&self) -> bool {
        self.has_parked() || !self.is_open()
    }

    pub(crate) fn check_for_stall(&mut self) {
        self.silent_checks = if self.in_flight != 0 { self.silent_checks.saturating_add(1) } else { 0 };
        if self.silent_checks > SILENT_CHECKS_MAX {
            self.volume.recent_errors.was_stalled.store(true, Relaxed);
        }
    }

    pub(crate) fn is_quiesced(&self) -> bool {
        matches!(self.gate, Gate::Paused | Gate::Retired)
            && !self.tasks.iter().any(|(_, task)| task.is_changing_data())
    }

    pub(crate) fn mark_pending(&mut self) {
        for (_, task) in self.tasks.iter_mut() {
            task.is_awaited = !matches!(task.request.operation, Operation::Verify);
        }
    }

    pub(crate) fn has_marked(&self) -> bool {
        self.tasks.iter().any(|(_, task)| task.is_awaited && !matches!(task.stage, Stage::Complete(_)))
    }

    pub(crate) fn is_drained(&self) -> bool {
        self.gate == Gate::Retired && self.tasks.is_empty() && self.abandoned.is_empty() && self.loans == 0
    }
}

#[inline(always)]
fn perform_on_null(operation: Operation, length: usize) -> Result<(), VolumeError> {
    let is_zeroes =
        |span: Span| (0..length).step_by(64).all(|offset| span.read::<[u64; 8]>(offset) == [0; 8]);
    match operation {
        Operation::Read { into } => into.first(length).zero(),
        Operation::Compare { with: expect } | Operation::CompareAndWrite { expect, .. }
            if !is_zeroes(expect) =>
        {
            return Err(VolumeError::Miscompare);
        }
        _ => {}
    }
    Ok(())
}

/// A core's I/O channels, by volume id.
#[derive(Default)]
pub(crate) struct Channels(pub(crate) Vec<Option<Box<IoChannel>>>);

impl Channels {
    #[inline]
    pub(crate) fn get(&self, id: VolumeId) -> Option<&IoChannel> {
        self.0.get(usize::from(id.0))?.as_deref()
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, id: VolumeId) -> Option<&mut IoChannel> {
        self.0.get_mut(usize::from(id.0))?.as_deref_mut()
    }

    /// The channel of a task or loan, which cannot go before they do.
    #[inline]
    pub(crate) fn held(&mut self, id: VolumeId) -> &mut IoChannel {
        self.get_mut(id).expect("a channel outlives its tasks and loans")
    }
}
