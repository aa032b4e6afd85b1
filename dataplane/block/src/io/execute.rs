//! Carries out a command that has its data.

use rocewell_core::ConnectionIndex;
use rocewell_volume::{Operation, Request, Submitted, VolumeError, Volumes};
use rocewell_wire::nvme::{Command, CopyRange, DsmRange, Fuse, Status};

use super::{QueueContext, Transport};
use crate::QueueEvent;
use crate::plan::{self, Action};
use crate::queue::{Slot, Step};

/// A slot's `progress` once only a Flush is left of its command.
const FLUSHING: u32 = u32::MAX;

/// Names a slot in a volume's request.
pub(super) fn tag(connection: ConnectionIndex, slot: u32) -> u64 {
    u64::from(connection.0) << 32 | u64::from(slot)
}

pub(super) fn untag(tag: u64) -> (ConnectionIndex, u32) {
    (ConnectionIndex((tag >> 32) as u32), tag as u32)
}

/// A full or failing store may recover, so those are left for the host to retry.
pub(super) fn status_of(error: VolumeError, action: Action) -> Status {
    match error {
        VolumeError::OutOfRange => Status::LBA_OUT_OF_RANGE.do_not_retry(),
        VolumeError::ReadOnly => Status::WRITE_PROTECTED.do_not_retry(),
        VolumeError::Miscompare => Status::COMPARE_FAILURE.do_not_retry(),
        VolumeError::Gone => Status::INVALID_NAMESPACE.do_not_retry(),
        VolumeError::NotOwner | VolumeError::Truncated => Status::ANA_INACCESSIBLE,
        VolumeError::Cancelled => Status::ABORTED_QUEUE_DELETED,
        VolumeError::NoSpace => Status::CAPACITY_EXCEEDED,
        VolumeError::Io(_) if matches!(action, Action::Read | Action::Compare | Action::Verify) => {
            Status::UNRECOVERED_READ_ERROR
        }
        VolumeError::Io(_) => Status::WRITE_FAULT,
    }
}

#[cold]
fn has_cache(volumes: &Volumes, slot: &Slot) -> bool {
    volumes.get(slot.plan.volume).is_some_and(|volume| volume.has_volatile_cache())
}

impl<T: Transport> QueueContext<'_, T> {
    /// Returns the slot's next step, or `None` if its volume has no task free.
    pub(super) fn execute(&mut self, key: u32) -> Option<Step> {
        let Slot { command, plan, status, data, progress, .. } = self.queue.slots[key];
        if self.is_fused(key) {
            return self.execute_fused(key);
        }
        debug_assert!(!status.is_success() || command.fuse() == Fuse::None);
        let durable = self.is_durable(&command);
        let operation = match plan.action {
            _ if !status.is_success() => return Some(Step::Reply),
            _ if progress == FLUSHING => return self.submit(key, Operation::Flush, 0, 0),
            Action::Nothing => return Some(Step::Reply),
            Action::Forward => {
                self.protocol.report(self.queue.index, QueueEvent::Command { slot: key, command, data });
                return Some(Step::Forwarded);
            }
            Action::Deallocate => return self.deallocate_next(key),
            Action::Copy => return self.copy_next(key),
            Action::Verify => Operation::Verify,
            Action::Read => Operation::Read { into: data },
            Action::Write => Operation::Write { from: data, durable },
            Action::Compare => Operation::Compare { with: data },
            Action::Flush => Operation::Flush,
            Action::Zero => Operation::Zero { deallocate: command.write_zeroes_deallocates(), durable },
        };
        self.submit(key, operation, plan.offset, plan.length)
    }

    pub(super) fn is_durable(&self, command: &Command) -> bool {
        self.queue.attachment.write_through || command.force_unit_access()
    }

    #[inline(always)]
    pub(super) fn submit(&mut self, key: u32, operation: Operation, at: u64, length: u64) -> Option<Step> {
        let (volume, tag) = (self.queue.slots[key].plan.volume, tag(self.queue.index, key));
        let request = Request { volume, offset: at, length, operation, owner: self.protocol.owner, tag };
        match self.resources.volumes.submit(request) {
            Submitted::Done(result) => Some(self.executed(key, result)),
            Submitted::Pending => Some(Step::Executing),
            Submitted::Full => None,
        }
    }

    /// Takes a volume's answer, and returns the slot's next step. It sends nothing.
    #[inline(always)]
    pub(super) fn executed(&mut self, key: u32, result: Result<(), VolumeError>) -> Step {
        let Slot { command, plan, partner, .. } = &self.queue.slots[key];
        let is_over =
            plan.action == Action::Write || plan.action == Action::Read && !command.force_unit_access();
        if is_over && result.is_ok() && partner.is_none() {
            Step::Reply
        } else {
            self.step_after(key, result)
        }
    }

    #[inline(never)]
    fn step_after(&mut self, key: u32, result: Result<(), VolumeError>) -> Step {
        if self.is_fused(key) {
            return self.fused_executed(key, result);
        }
        let slot = &mut self.queue.slots[key];
        match result {
            // Its namespace has changed meanwhile, and that says whether the host should try again.
            _ if !slot.status.is_success() => {}
            Err(error) => slot.status = status_of(error, slot.plan.action),
            Ok(()) => match slot.plan.action {
                _ if slot.progress == FLUSHING => {}
                Action::Deallocate | Action::Copy => {
                    slot.progress += 1;
                    return Step::Execute;
                }
                // What FUA reads must be on the medium. A sync before the read would miss a write between the two.
                Action::Read | Action::Compare | Action::Verify
                    if slot.command.force_unit_access() && has_cache(&self.resources.volumes, slot) =>
                {
                    slot.progress = FLUSHING;
                    return Step::Execute;
                }
                _ => {}
            },
        }
        Step::Reply
    }

    /// It takes its ranges as [`Self::deallocate_next`] does. Each is durable before the next begins, if the command must be.
    #[cold]
    fn copy_next(&mut self, key: u32) -> Option<Step> {
        let Slot { command, data, progress, .. } = self.queue.slots[key];
        let namespace =
            *self.queue.attachment.namespace(command.nsid.get()).expect("a change fails the slot");
        let mut ranges =
            (0..command.copy_ranges()).map(|index| data.read::<CopyRange>(index * CopyRange::SIZE));
        if progress == 0 {
            match plan::copy_length(&command, &namespace, ranges.clone()) {
                Ok(bytes) if self.holds_copy(key, command.copy_ranges(), bytes) => {
                    return Some(Step::Limited);
                }
                Ok(_) => {}
                Err(status) => {
                    self.queue.slots[key].status = status.do_not_retry();
                    return Some(Step::Reply);
                }
            }
        }
        let copied: u64 =
            ranges.by_ref().take(progress as usize).map(|range| u64::from(range.blocks())).sum();
        let range = ranges.next();
        // A Copy that fails names the first range that it has not copied.
        self.queue.slots[key].result = range.map_or(0, |_| progress.into());
        let Some(range) = range else { return Some(Step::Reply) };
        let [from, to, length] = [range.lba.get(), command.lba() + copied, range.blocks().into()]
            .map(|blocks| blocks << namespace.block_shift);
        self.submit(key, Operation::Copy { from, durable: self.is_durable(&command) }, to, length)
    }

    /// Ranges go to the volume one at a time, and only once all have been checked.
    fn deallocate_next(&mut self, key: u32) -> Option<Step> {
        let Slot { command, data, progress, .. } = self.queue.slots[key];
        let namespace =
            *self.queue.attachment.namespace(command.nsid.get()).expect("a change fails the slot");
        let range = |index: usize| {
            let range: DsmRange = data.read(index * DsmRange::SIZE);
            plan::byte_range(&namespace, range.lba.get(), range.blocks.get())
        };
        let ranges = if command.dsm_deallocates() { command.dsm_ranges() } else { 0 };
        if progress == 0
            && let Some(status) = (0..ranges).find_map(|index| range(index).err())
        {
            self.queue.slots[key].status = status.do_not_retry();
            return Some(Step::Reply);
        }
        let mut remaining = (progress as usize..ranges).filter_map(|index| Some((index, range(index).ok()?)));
        let Some((index, (offset, length))) = remaining.find(|(_, (_, length))| *length > 0) else {
            let slot = &mut self.queue.slots[key];
            if progress > 0 && self.queue.attachment.write_through && has_cache(&self.resources.volumes, slot)
            {
                slot.progress = FLUSHING;
                return self.submit(key, Operation::Flush, 0, 0);
            }
            return Some(Step::Reply);
        };
        self.queue.slots[key].progress = index as u32;
        self.submit(key, Operation::Discard, offset, length)
    }
}
