//! The short way for nearly every command: a read or a write on a queue where nothing waits, for a volume that has no
//! rate limit.
//!
//! A RAM volume answers it at once. Any other gets it at once, and its slot begins at [`Step::Executing`]. A write
//! whose data is still with the host asks for that at once, and begins at [`Step::Receiving`].

use rocewell_core::{Held, Need};
use rocewell_engine::Span;
use rocewell_engine::io_stats::IoKind;
use rocewell_volume::{Operation, VolumeId};
use rocewell_wire::nvme::{Command, Sgl, Status, opcode};

use super::{QueueContext, Reply, Transport};
use crate::plan::{self, Action, Plan, SglLimits};
use crate::queue::{Slot, Step};

impl<T: Transport> QueueContext<'_, T> {
    /// On false nothing has been done, and the command must take every step.
    #[inline(always)]
    pub(super) fn take_plain(&mut self, command: &Command, capsule: Span) -> bool {
        if command.flags != Command::FLAGS_SGL {
            return false;
        }
        let limits = SglLimits { sgl_type: T::SGL_TYPE, in_capsule: capsule.len() as u32 };
        let held = match command.opcode {
            opcode::nvm::READ => {
                let Ok(plan) = plan::io(command, &self.queue.plain, limits) else { return false };
                let Some(loan) = self.borrow(&plan) else {
                    return self.start_read(command, plan.volume, plan.offset, plan.transfer);
                };
                self.count_at_once(&plan, IoKind::Read);
                loan
            }
            opcode::nvm::WRITE => {
                let Ok(plan) = plan::io(command, &self.queue.plain, limits) else { return false };
                let Sgl::InCapsule { offset, length } = command.sgl() else {
                    return self.start_fetch(command, plan.volume, plan.offset, plan.transfer);
                };
                let data = capsule.slice(offset as usize, length as usize);
                if !self.resources.volumes.try_write(plan.volume, plan.offset, data) {
                    return self.start_write(command, plan.volume, plan.offset, data);
                }
                self.count_at_once(&plan, IoKind::Write);
                Held::Nothing
            }
            _ => return false,
        };
        self.queue.count_arrival();
        let completion = self.queue.completion(command, Status::SUCCESS, 0);
        self.transport.reply(self.link, Reply { command, completion, data: held.span(), held });
        true
    }

    #[inline(always)]
    fn count_at_once(&mut self, plan: &Plan, kind: IoKind) {
        let (latencies, now) = (&mut self.protocol.shared.latencies, self.resources.now);
        latencies.transferred(self.queue, self.resources, plan.volume, now, kind, plan.transfer);
    }

    #[inline(never)]
    fn start_read(&mut self, command: &Command, volume: VolumeId, offset: u64, transfer: u32) -> bool {
        let plan = Plan { action: Action::Read, volume, transfer, offset, length: transfer.into() };
        self.start(command, plan, |into| Operation::Read { into })
    }

    #[inline(never)]
    fn start_write(&mut self, command: &Command, volume: VolumeId, offset: u64, data: Span) -> bool {
        let (transfer, durable) = (data.len() as u32, self.is_durable(command));
        let plan = Plan { action: Action::Write, volume, transfer, offset, length: transfer.into() };
        self.start(command, plan, |from| {
            from.copy_from(data);
            Operation::Write { from, durable }
        })
    }

    #[inline(never)]
    fn start_fetch(&mut self, command: &Command, volume: VolumeId, offset: u64, transfer: u32) -> bool {
        let plan = Plan { action: Action::Write, volume, transfer, offset, length: transfer.into() };
        let Some((key, data)) = self.take_slot(command, plan, Step::Receiving) else { return false };
        self.transport.fetch(self.link, key, command, data);
        true
    }

    /// With its buffer.
    #[inline(always)]
    fn take_slot(&mut self, command: &Command, plan: Plan, step: Step) -> Option<(u32, Span)> {
        if self.queue.is_full() {
            return None;
        }
        let held =
            self.resources.take_io(&mut self.queue.account, plan.volume, plan.transfer, Need::Ordinary)?;
        self.queue.count_arrival();
        let data = held.span().first(plan.transfer as usize);
        let slot = Slot { held, data, ..Slot::new(command, plan, step, self.resources.now) };
        Some((self.queue.slots.insert(slot).expect("the queue is not full"), data))
    }

    /// `operation` is given the command's buffer.
    #[inline(always)]
    fn start(&mut self, command: &Command, plan: Plan, operation: impl FnOnce(Span) -> Operation) -> bool {
        let Some((key, data)) = self.take_slot(command, plan, Step::Executing) else { return false };
        match self.submit(key, operation(data), plan.offset, plan.length) {
            Some(Step::Executing) => {}
            Some(Step::Reply) => self.reply(key),
            Some(step) => self.proceed(key, step),
            None => {
                self.queue.slots[key].step = Step::Execute;
                self.wait(key);
            }
        }
        true
    }
}
