//! A volume's one entrance on a core. Loans, immediate writes and submitted requests all pass its gate.
//!
//! The first two never read the gate. They must check their range anyway, and a closed gate leaves them none.

use rocewell_engine::{Span, Time};

use super::task::{Outcome, Task};
use super::{BackendChannel, Completions, IoChannel};
use crate::counters::{self, VolumeCounter};
use crate::range_lock::Mode;
use crate::submitter::Submitter;
use crate::volume::RAM_GRANULE;
use crate::{Loan, Request, Submitted, TASKS_PER_VOLUME, VolumeError, VolumeId};

/// A request that meets a closed gate waits its turn, with a task and no range lock. What has passed runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    Open,
    /// See also [`crate::Volumes::pause`].
    Paused,
    /// For good. Requests that wait at the gate, and new ones, fail as `Gone`.
    Retired,
}

impl IoChannel {
    pub(crate) fn set_gate(&mut self, gate: Gate) {
        if self.gate != Gate::Retired {
            (self.gate, self.paused, self.is_dirty) = (gate, None, true);
            self.update_fast_path();
        }
    }

    /// Nothing overtakes a request that has waited.
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.gate == Gate::Open && self.gated.is_empty()
    }

    pub(super) fn update_fast_path(&mut self) {
        self.lendable = self.volume.memory().filter(|_| self.is_open()).unwrap_or_default();
        self.writable = if self.is_open() && !self.volume.read_only() { self.size } else { 0 };
    }

    /// The caller has `volume` in a register, which saves loading the channel's own.
    #[inline(always)]
    pub(crate) fn lend(&mut self, volume: VolumeId, offset: u64, length: usize) -> Option<Loan> {
        if length == 0 {
            return None;
        }
        let span = self.lendable.get(offset as usize, length)?;
        let stripes = self.volume.locks.try_lock_shared::<RAM_GRANULE>(offset, length as u64)?;
        self.loans += 1;
        counters::count_read(&self.counters, length as u64);
        Some(Loan { span, stripes, volume })
    }

    #[inline]
    pub(crate) fn try_write(&self, offset: u64, from: Span) -> Option<()> {
        let length = from.len() as u64;
        match &self.backend {
            _ if length == 0 || !self.volume.holds(self.writable, offset, length) => return None,
            BackendChannel::Ram(ram) => {
                self.volume.locks.try_with(offset, length, Mode::Exclusive, || ram.write(offset, from))?;
            }
            BackendChannel::Null => {}
            BackendChannel::Async(_) => return None,
        }
        counters::count_write(&self.counters, length);
        Some(())
    }

    /// Inlined, so that the caller's choice of operation settles most of it.
    #[inline(always)]
    pub(crate) fn submit(&mut self, mut request: Request, submitter: &mut Submitter) -> Submitted {
        if request.operation.is_flush() {
            (request.offset, request.length) = (0, 0);
        }
        let result = match self.check(&request) {
            Some(refusal) => Err(refusal),
            None if self.is_open()
                && let Some(result) = self.at_once(&request) =>
            {
                result
            }
            None => return self.submit_as_task(request, submitter),
        };
        counters::count(&self.counters, &request, result);
        Submitted::Done(result)
    }

    #[inline(never)]
    fn submit_as_task(&mut self, request: Request, submitter: &mut Submitter) -> Submitted {
        if self.tasks.len() + self.abandoned.len() >= TASKS_PER_VOLUME {
            self.counters.add(VolumeCounter::Full, 1);
            return Submitted::Full;
        }
        let slot = self.tasks.insert(Task::new(request, self.steps)).ok().expect("there is room") as u16;
        if !self.is_open() {
            self.gated.push_back(slot);
        } else if let Outcome::Complete(result) = self.start(slot, submitter) {
            self.tasks.remove(slot.into());
            return Submitted::Done(result);
        }
        self.is_dirty = true;
        Submitted::Pending
    }

    #[inline(always)]
    fn check(&self, request: &Request) -> Option<VolumeError> {
        let Request { offset, length, operation, .. } = *request;
        if self.gate == Gate::Retired {
            Some(VolumeError::Gone)
        } else if !self.volume.holds(self.size, offset, length)
            || length > operation.length_max()
            || operation.source().is_some_and(|from| !self.volume.holds(self.size, from, length))
        {
            Some(VolumeError::OutOfRange)
        } else {
            (self.volume.read_only() && operation.changes_data()).then_some(VolumeError::ReadOnly)
        }
    }

    /// Takes requests from the gate in order, if it lets them go, and returns how many.
    pub(super) fn admit(&mut self, now: Time, submitter: &mut Submitter, done: &mut Completions) -> usize {
        let waiting = self.gated.len();
        if self.paused.is_some() {
            self.admit_past_pause(now, submitter, done);
        }
        while let Some(slot) = self.gated.pop_front_if(|_| matches!(self.gate, Gate::Open | Gate::Retired)) {
            let outcome = match self.gate {
                Gate::Retired => self.complete(slot, Err(VolumeError::Gone)),
                _ => self.pass(slot, submitter),
            };
            match outcome {
                Outcome::Complete(_) => self.report(slot, done),
                Outcome::Yielded => break,
                Outcome::Blocked | Outcome::InFlight => {}
            }
        }
        self.update_fast_path();
        waiting - self.gated.len()
    }

    /// For a request that has just left the gate's queue.
    pub(super) fn pass(&mut self, slot: u16, submitter: &mut Submitter) -> Outcome {
        match self.at_once(&self.tasks[slot.into()].request) {
            Some(result) => self.complete(slot, result),
            None => self.start(slot, submitter),
        }
    }
}
