//! What a command costs of its volume's rate limits, and its wait for them.
//!
//! It waits in its slot alone, with any data of its capsule in the queue's own memory. It is not among those that
//! wait for a shortage, so the queue's other commands pass it.

use rocewell_engine::io_stats::LimitWaits;
use rocewell_wire::nvme::{Fuse, opcode::nvm};

use super::{QueueContext, Transport};
use crate::limiter::Cost;
use crate::plan::Action;
use crate::queue::{Slot, Step};
use crate::throttle::Released;

/// `None` for a command that never waits, or not yet.
fn cost_on_arrival(Slot { command, plan, .. }: &Slot) -> Option<Cost> {
    let (operations, bytes) = match (plan.action, command.fuse()) {
        (Action::Nothing | Action::Forward, _) | (_, Fuse::Second) => return None,
        // Its size is in its data.
        _ if command.opcode == nvm::COPY => return None,
        // It pays for both, so that neither holds a buffer while the other waits.
        (_, Fuse::First) => (2, 2 * plan.length),
        // mkfs deallocates a whole disk, which moves no data.
        (Action::Deallocate, _) => (command.dsm_ranges() as u64, 0),
        _ => (1, plan.length),
    };
    Some(Cost { operations, bytes })
}

impl<T: Transport> QueueContext<'_, T> {
    /// For a command whose capsule has arrived. Returns whether it now waits.
    #[inline(never)]
    pub(super) fn holds_on_arrival(&mut self, key: u32) -> bool {
        let slot = &self.queue.slots[key];
        if slot.partner.is_some_and(|first| self.queue.slots[first].step == Step::Limited) {
            self.queue.slots[key].step = Step::Limited;
            return true;
        }
        cost_on_arrival(slot).filter(|_| slot.status.is_success()).is_some_and(|cost| self.holds(key, cost))
    }

    /// For a Copy whose ranges have been checked. It costs what reading and writing them would. On true its step is
    /// [`Step::Limited`], and it comes here again once it has paid.
    pub(super) fn holds_copy(&mut self, key: u32, ranges: usize, bytes: u64) -> bool {
        self.holds(key, Cost { operations: ranges as u64 + 1, bytes: 2 * bytes })
    }

    fn holds(&mut self, key: u32, cost: Cost) -> bool {
        let (room, slot) = (self.queue.in_capsule_buffer(key), &mut self.queue.slots[key]);
        if std::mem::replace(&mut slot.has_met_limit, true)
            || !self.queue.throttle.hold(key, slot.command.nsid.get(), cost, self.resources.now)
        {
            return false;
        }
        slot.step = Step::Limited;
        let held = std::mem::take(&mut slot.held);
        if !held.span().is_empty() {
            let room = room.first(slot.data.len());
            room.copy_from(std::mem::replace(&mut slot.data, room));
        }
        self.release(held);
        self.queue.update_backlog();
        true
    }

    /// Starts the commands whose turn it is, and returns how many that was.
    #[inline(never)]
    pub(super) fn release_limited(&mut self) -> usize {
        let (now, mut count) = (self.resources.now, 0);
        if let Some(mut turn) = self.queue.throttle.begin_turn(now) {
            while let Some(released) = self
                .queue
                .throttle
                .next_released(&mut turn, now, |key| !self.queue.slots[key].status.is_success())
            {
                self.start_released(released);
                count += 1;
            }
        }
        self.queue.throttle.needs_timer = false;
        self.queue.update_backlog();
        count
    }

    fn start_released(&mut self, Released { slot: first, since, is_overrun }: Released) {
        let slot = &self.queue.slots[first];
        let nanoseconds = self.resources.now.nanos_since(since);
        // A failed command's volume id may be another's by now.
        let of_volume =
            self.resources.volumes.io_stats(slot.plan.volume).filter(|_| slot.status.is_success());
        for io_stats in [self.queue.io_stats, of_volume].into_iter().flatten() {
            io_stats.record_waits(LimitWaits { commands: 1, nanoseconds, overruns: is_overrun.into() });
        }
        let second = slot.partner.filter(|second| self.queue.slots[*second].step == Step::Limited);
        let pair = [Some(first), second].map(|key| Some((key?, self.queue.slots[key?].first_step())));
        // The buffer that one of a pair may take depends on the other's step.
        pair.into_iter().flatten().for_each(|(key, step)| self.queue.slots[key].step = step);
        pair.into_iter().flatten().for_each(|(key, step)| self.proceed(key, step));
    }
}
