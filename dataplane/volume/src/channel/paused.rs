//! A gate that is paused for a snapshot or a rollback. Reads pass it, and a write does once its range has been copied.

use std::sync::Arc;
use std::time::Duration;

use rocewell_engine::Time;

use super::task::{Hold, Outcome, Stage};
use super::{Completions, Gate, IoChannel};
use crate::Pause;
use crate::pause::{End, HOLD_MAX};
use crate::submitter::Submitter;

/// The thread does not say when it has copied a range, or has finished.
const POLL_WHILE_HOLDING: Duration = Duration::from_micros(200);
const POLL: Duration = Duration::from_millis(10);

pub(super) struct Paused {
    pause: Arc<Pause>,
    has_reported: bool,
}

impl Drop for Paused {
    /// This core no longer holds writes back.
    fn drop(&mut self) {
        self.pause.abandon();
    }
}

impl IoChannel {
    pub(crate) fn pause(&mut self, pause: Arc<Pause>) {
        self.set_gate(Gate::Paused);
        self.gated.iter().for_each(|&slot| self.tasks[slot.into()].hold = None);
        self.paused = Some(Paused { pause, has_reported: false }).filter(|_| self.gate == Gate::Paused);
        if self.paused.is_some() {
            let mut parked = std::mem::take(&mut self.parked);
            parked.retain(|&slot| {
                let task = &self.tasks[slot.into()];
                !(matches!(task.stage, Stage::AwaitBuffer) && task.is_changing_data() && self.recall(slot))
            });
            self.parked = parked;
        }
    }

    /// Sends a long erase or Copy back to the gate between its steps, so that no pause has to wait for all of it.
    pub(super) fn recall(&mut self, slot: u16) -> bool {
        let task = &mut self.tasks[slot.into()];
        let is_between_steps =
            matches!(task.stage, Stage::Staging | Stage::AwaitBuffer | Stage::Lock) && !task.is_cancelled;
        if is_between_steps {
            (task.stage, task.hold) = (Stage::Gated, None);
            self.gated.push_back(slot);
            self.release_staging(slot);
        }
        is_between_steps
    }

    /// Starts the requests that the pause allows, and opens the gate if the pause has ended.
    pub(super) fn admit_past_pause(&mut self, now: Time, submitter: &mut Submitter, done: &mut Completions) {
        let Some(mut paused) = self.paused.take() else { return };
        if !paused.has_reported && self.is_quiesced() {
            paused.has_reported = true;
            paused.pause.report_quiesced();
        }
        let mut held = 0;
        while let Some(&slot) = self.gated.get(held) {
            if self.must_hold(held, &paused.pause, now) {
                held += 1;
                continue;
            }
            self.gated.remove(held);
            if let Outcome::Complete(_) = self.pass(slot, submitter) {
                self.report(slot, done);
            }
        }
        if paused.pause.has_ended() {
            self.set_gate(Gate::Open);
        } else {
            self.paused = Some(paused);
        }
    }

    /// For the request at this place in the gate's queue. All before it are writes that are held.
    fn must_hold(&mut self, place: usize, pause: &Pause, now: Time) -> bool {
        let slot = u32::from(self.gated[place]);
        let range = self.tasks[slot].next_step();
        let overlaps = |&earlier: &u16| {
            let other = self.tasks[earlier.into()].next_step();
            other.start < range.end && range.start < other.end
        };
        if !self.tasks[slot].request.operation.changes_data()
            || pause.allows(&range) && !self.gated.range(..place).any(overlaps)
        {
            return false;
        }
        let hold = self.tasks[slot].hold.get_or_insert(Hold { since: now, has_asked: false });
        hold.has_asked = hold.has_asked || pause.want(range, hold.since);
        if now >= hold.since + HOLD_MAX {
            pause.end(End::Overdue);
        }
        true
    }

    pub(super) fn next_look_at_pause(&self, now: Time) -> Time {
        match self.paused {
            None => Time::NEVER,
            Some(_) if self.gated.is_empty() => now + POLL,
            Some(_) => now + POLL_WHILE_HOLDING,
        }
    }
}
