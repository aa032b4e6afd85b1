//! Compare and Write as one operation (NVMe base specification, "Fused Operations").
//!
//! Each command of a pair gets its data by itself. Whichever is ready last carries out both.

use rocewell_core::Need;
use rocewell_volume::{Operation, VolumeError};
use rocewell_wire::nvme::{Fuse, Status};

use super::execute::status_of;
use super::{QueueContext, Transport};
use crate::plan::Action;
use crate::queue::{State, Step};

impl<T: Transport> QueueContext<'_, T> {
    /// Called for each new slot: the commands of a pair must be adjacent.
    pub(super) fn match_fused(&mut self, key: u32) {
        let fuse =
            if self.queue.state == State::Io { self.queue.slots[key].command.fuse() } else { Fuse::None };
        match (self.queue.first_fused.take(), fuse) {
            (None, Fuse::None) => return,
            (Some(first), Fuse::Second) => {
                self.queue.slots[first].partner = Some(key);
                self.queue.slots[key].partner = Some(first);
            }
            (None, Fuse::Second) => self.fail_alone(key),
            (Some(first), _) => self.fail_alone(first),
            (None, _) => {}
        }
        self.queue.first_fused = (fuse == Fuse::First).then_some(key);
        self.queue.update_backlog();
    }

    fn fail_alone(&mut self, key: u32) {
        let slot = &mut self.queue.slots[key];
        if slot.status.is_success() {
            slot.status = Status::ABORTED_MISSING_FUSED.do_not_retry();
        }
        if slot.step == Step::Pairing {
            slot.step = Step::Reply;
            self.queue.wait(key);
        }
    }

    pub(super) fn is_fused(&self, key: u32) -> bool {
        self.queue.slots[key].partner.is_some() || self.queue.first_fused == Some(key)
    }

    pub(super) fn need_of(&self, key: u32) -> Need {
        match self.queue.slots[key].partner {
            Some(partner) if self.queue.slots[partner].step != Step::Prepare => Need::SecondOfPair,
            _ if self.is_fused(key) => Need::FirstOfPair,
            _ => Need::Ordinary,
        }
    }

    pub(super) fn execute_fused(&mut self, key: u32) -> Option<Step> {
        let is_ready = |partner: &u32| self.queue.slots[*partner].step == Step::Pairing;
        if self.queue.slots[key].partner.filter(is_ready).is_none() {
            return Some(Step::Pairing);
        }
        let (compare_key, write_key) = self.pair_of(key);
        let (compare, write) = (&self.queue.slots[compare_key], &self.queue.slots[write_key]);
        if !compare.status.is_success() || !write.status.is_success() {
            return Some(self.finish_pair(key, compare.status, write.status));
        }
        if (compare.command.nsid, compare.plan.offset) != (write.command.nsid, write.plan.offset) {
            let status = Status::INVALID_FIELD.do_not_retry();
            return Some(self.finish_pair(key, status, status));
        }
        let durable = self.is_durable(&write.command);
        let operation = Operation::CompareAndWrite { expect: compare.data, replace: write.data, durable };
        self.submit(key, operation, write.plan.offset, write.plan.length)
    }

    pub(super) fn fused_executed(&mut self, key: u32, result: Result<(), VolumeError>) -> Step {
        match result {
            Ok(()) => self.finish_pair(key, Status::SUCCESS, Status::SUCCESS),
            Err(error) => self.finish_pair(key, status_of(error, Action::Write), Status::SUCCESS),
        }
    }

    /// The slots of the Compare and of the Write.
    fn pair_of(&self, key: u32) -> (u32, u32) {
        let slot = &self.queue.slots[key];
        let partner = slot.partner.expect("it has been paired");
        if slot.command.fuse() == Fuse::First { (key, partner) } else { (partner, key) }
    }

    /// A command that did nothing wrong fails with its partner, and can be retried if that can.
    fn finish_pair(&mut self, key: u32, compare: Status, write: Status) -> Step {
        let (compare_key, write_key) = self.pair_of(key);
        for (member, own, other) in [(compare_key, compare, write), (write_key, write, compare)] {
            let slot = &mut self.queue.slots[member];
            slot.partner = None;
            slot.status = match (own.is_success() && !other.is_success(), other.may_retry()) {
                (false, _) => own,
                (true, true) if other.is_path_related() => other,
                (true, true) => Status::ABORTED_FAILED_FUSED,
                (true, false) => Status::ABORTED_FAILED_FUSED.do_not_retry(),
            };
            if member != key {
                slot.step = Step::Reply;
                self.queue.wait(member);
            }
        }
        Step::Reply
    }
}
