//! The command layer: takes commands in, and moves each through its [`Step`]s.

mod connection;
mod execute;
mod fused;
mod limited;
mod overdue;
mod plain;
mod transport;

use rocewell_core::{CloseReason, Held, Need, Protocol, Resources};
use rocewell_engine::Span;
use rocewell_engine::io_stats::IoKind;
use rocewell_wire::nvme::log::ErrorEntry;
use rocewell_wire::nvme::opcode::{self, Direction};
use rocewell_wire::nvme::{Command, Fuse, Sgl, Status};

pub use self::connection::{BlockConnection, Statistics};
pub use self::overdue::Review;
pub use self::transport::{Reply, Transport};
use crate::limits::LOGGED_ERRORS_MAX;
use crate::plan::{self, Action, Plan, SglLimits};
use crate::queue::{Queue, Slot, State, Step};
use crate::{QueueEvent, TargetCounter};

const PREFETCH_COMMANDS: usize = 16;

/// One connection, with all that working on it takes.
pub struct QueueContext<'a, T: Transport> {
    pub(crate) queue: &'a mut Queue,
    pub(crate) link: &'a mut T::Link,
    pub(crate) transport: &'a mut T,
    pub(crate) resources: &'a mut Resources,
    protocol: &'a mut Protocol<BlockConnection<T>>,
}

impl<T: Transport> QueueContext<'_, T> {
    /// Takes a command whose capsule is whole and intact. `capsule` is free again on return.
    #[inline(always)]
    pub(crate) fn receive(&mut self, command: &Command, capsule: Span) -> Result<(), CloseReason> {
        if !self.queue.is_backlogged
            && self.transport.has_room(self.link)
            && self.take_plain(command, capsule)
        {
            return Ok(());
        }
        self.receive_into_slot(command, capsule)
    }

    /// For each write that has come with its data, with the commands that follow it, unchecked. Page walks overlap
    /// only when they begin together, so it looks several writes ahead at a time.
    #[inline(always)]
    pub(crate) fn prefetch_writes(&mut self, upcoming: impl Fn(&Self, usize) -> Option<Span>) {
        self.queue.writes_prefetched = self.queue.writes_prefetched.checked_sub(1).unwrap_or_else(|| {
            let commands = (0..PREFETCH_COMMANDS).map_while(|ahead| upcoming(self, ahead));
            let writes = commands
                .map(|capsule| capsule.read(0))
                .filter(|it: &Command| it.opcode == opcode::nvm::WRITE);
            writes.map(|write| self.prefetch(&write)).count().saturating_sub(1) as u8
        });
    }

    /// A hint, given ahead, which hides the page walk of a random write. `command` is unchecked.
    #[inline]
    pub(crate) fn prefetch(&self, command: &Command) {
        if let Ok(namespace) = self.queue.plain.namespace(command.nsid.get()) {
            self.resources.volumes.prefetch(namespace.volume, command.lba() << namespace.block_shift);
        }
    }

    #[inline(always)]
    fn borrow(&mut self, plan: &Plan) -> Option<Held> {
        if !self.transport.can_send_from(plan.volume) {
            return None;
        }
        self.resources.volumes.lend(plan.volume, plan.offset, plan.transfer as usize).map(Held::Loan)
    }

    #[inline(never)]
    fn receive_into_slot(&mut self, command: &Command, capsule: Span) -> Result<(), CloseReason> {
        if let Some((slot, destination)) = self.begin(command, capsule.len() as u32)? {
            if let Some(destination) = destination {
                destination.copy_from(capsule);
            }
            self.capsule_arrived(slot, true);
        }
        Ok(())
    }

    /// Gives a command a slot, and says where its `in_capsule` bytes go if they are wanted. Follow with
    /// [`Self::capsule_arrived`]. `None` means that the command is ignored.
    pub(crate) fn begin(
        &mut self,
        command: &Command,
        in_capsule: u32,
    ) -> Result<Option<(u32, Option<Span>)>, CloseReason> {
        if self.queue.state == State::Draining {
            return Ok(None);
        }
        if self.queue.is_full() {
            return Err(CloseReason::QueueOverrun);
        }
        self.queue.count_arrival();
        let (plan, status) = match self.plan(command, in_capsule) {
            Ok(plan) => (plan, Status::SUCCESS),
            Err(status) => (Plan::NOTHING, plan::refusal(status)),
        };
        let slot = Slot { status, ..Slot::new(command, plan, Step::Receiving, self.resources.now) };
        let key = self.queue.slots.insert(slot).map_err(|_| CloseReason::QueueOverrun)?;
        self.match_fused(key);
        let is_in_capsule = plan.transfer > 0 && matches!(command.sgl(), Sgl::InCapsule { .. });
        Ok(Some((key, is_in_capsule.then(|| self.find_capsule_room(key, in_capsule)))))
    }

    fn plan(&mut self, command: &Command, in_capsule: u32) -> Result<Plan, Status> {
        let limits = SglLimits { sgl_type: T::SGL_TYPE, in_capsule };
        match self.queue.state {
            State::Io => plan::io(command, &self.queue.attachment, limits),
            // Answered here, so that nothing else that the appliance does can delay it.
            State::Admin if plan::is_keep_alive(command) => {
                self.queue.keep_alive();
                Ok(Plan::NOTHING)
            }
            State::Admin => plan::admin(command, limits),
            State::Unauthenticated => {
                plan::authentication(command, limits).unwrap_or(Err(Status::AUTHENTICATION_REQUIRED))
            }
            _ if command.fabrics_type() == Some(opcode::fabrics::CONNECT) => plan::connect(command, limits),
            _ => Err(Status::COMMAND_SEQUENCE_ERROR),
        }
    }

    fn find_capsule_room(&mut self, key: u32, length: u32) -> Span {
        let Slot { plan: Plan { action, volume, .. }, ref command, .. } = self.queue.slots[key];
        let may_wait_long = action == Action::Forward
            || command.fuse() != Fuse::None
            || self.queue.throttle.share(command.nsid.get()).is_some();
        let pooled = (!may_wait_long)
            .then(|| self.resources.take_io(&mut self.queue.account, volume, length, Need::Ordinary))
            .flatten();
        let room =
            pooled.as_ref().map_or(self.queue.in_capsule_buffer(key), Held::span).first(length as usize);
        let slot = &mut self.queue.slots[key];
        (slot.held, slot.data) = (pooled.unwrap_or_default(), room);
        room
    }

    pub(crate) fn capsule_arrived(&mut self, key: u32, intact: bool) {
        let slot = &mut self.queue.slots[key];
        if let Sgl::InCapsule { offset, length } = slot.command.sgl()
            && !slot.data.is_empty()
        {
            let data = slot.data.first(length as usize);
            if offset != 0 {
                data.copy_from(slot.data.slice(offset as usize, length as usize));
            }
            slot.data = data;
        }
        let step = slot.first_step();
        if !intact {
            self.note_bad_digest(key);
        }
        if !(self.queue.throttle.has_limits() && self.holds_on_arrival(key)) {
            self.proceed(key, step);
        }
    }

    /// Data that failed its digest never lands. The host may send it again.
    pub(crate) fn note_bad_digest(&mut self, key: u32) {
        self.protocol.shared.counters.add(TargetCounter::DataDigestErrors, 1);
        self.queue.slots[key].status = Status::TRANSIENT_TRANSPORT_ERROR;
    }

    /// Moves a slot on from `step`. One that needs a buffer goes behind those that are waiting already.
    pub(crate) fn proceed(&mut self, key: u32, step: Step) {
        self.queue.slots[key].step = step;
        if step == Step::Prepare && !self.queue.waiting.is_empty() || !self.advance(key) {
            self.wait(key);
        }
    }

    fn wait(&mut self, key: u32) {
        self.protocol.shared.counters.add(TargetCounter::Waits, 1);
        self.queue.wait(key);
    }

    /// Gives each waiting slot a turn, and returns how many stopped waiting.
    pub(crate) fn advance_waiting(&mut self) -> usize {
        let waiting = self.queue.waiting.len();
        let mut moved = 0;
        for turn in 0..waiting {
            if !self.transport.has_room(self.link) {
                // Those that have had their turn are older, and go back in front.
                self.queue.waiting.rotate_left(waiting - turn);
                break;
            }
            let key = self.queue.waiting.pop_front().expect("it was counted");
            if self.queue.slots[key].step == Step::Reply {
                self.reply(key);
                moved += 1;
            } else if self.advance(key) {
                moved += 1;
            } else {
                self.queue.waiting.push_back(key);
            }
        }
        self.queue.update_backlog();
        moved
    }

    /// Returns false if the slot has stopped at a shortage.
    fn advance(&mut self, key: u32) -> bool {
        loop {
            let slot = &self.queue.slots[key];
            let next = match slot.step {
                Step::Prepare | Step::Fetch if !slot.status.is_success() => Some(Step::Execute),
                Step::Prepare | Step::Fetch | Step::Reply if !self.transport.has_room(self.link) => None,
                Step::Prepare => self.prepare(key),
                Step::Fetch => {
                    self.transport.fetch(self.link, key, &slot.command, slot.data);
                    Some(Step::Receiving)
                }
                Step::Execute => self.execute(key),
                Step::Reply => {
                    self.reply(key);
                    return true;
                }
                Step::Limited | Step::Receiving | Step::Pairing | Step::Executing | Step::Forwarded => {
                    return true;
                }
            };
            let Some(next) = next else { return false };
            self.queue.slots[key].step = next;
        }
    }

    fn prepare(&mut self, key: u32) -> Option<Step> {
        let Slot { plan, command, .. } = self.queue.slots[key];
        let loan = (plan.action == Action::Read).then(|| self.borrow(&plan)).flatten();
        let next = match command.direction() {
            _ if loan.is_some() => Step::Reply,
            Direction::ToController => Step::Fetch,
            _ => Step::Execute,
        };
        let held = match loan {
            Some(loan) => loan,
            None if plan.action == Action::Forward => {
                self.resources.take_admin(&mut self.queue.account, plan.transfer)?
            }
            None => {
                let need = self.need_of(key);
                self.resources.take_io(&mut self.queue.account, plan.volume, plan.transfer, need)?
            }
        };
        let slot = &mut self.queue.slots[key];
        (slot.data, slot.held) = (held.span().first(plan.transfer as usize), held);
        Some(next)
    }

    #[inline(never)]
    fn reply(&mut self, key: u32) {
        let slot = &self.queue.slots[key];
        let (status, Plan { action, volume, transfer, .. }) = (slot.status, slot.plan);
        let latencies = &mut self.protocol.shared.latencies;
        match action {
            Action::Read | Action::Write if status.is_success() => {
                let kind = if action == Action::Read { IoKind::Read } else { IoKind::Write };
                latencies.transferred(self.queue, self.resources, volume, slot.found, kind, transfer);
            }
            _ => {
                let moved = status.is_success().then_some(transfer);
                latencies.answered(self.queue, &self.resources.volumes, &slot.command, slot.found, moved);
            }
        }
        let completion = self.queue.completion(&slot.command, status, slot.result);
        if !status.is_success() {
            self.log_error(&{ slot.command }, status);
        }
        let slot = &mut self.queue.slots[key];
        let (command, held) = (&slot.command, std::mem::take(&mut slot.held));
        if status.is_success() && command.direction() == Direction::ToHost {
            self.transport.reply(self.link, Reply { command, completion, data: slot.data, held });
        } else {
            self.resources.release_from(&mut self.queue.account, held);
            self.transport
                .reply(self.link, Reply { command, completion, data: Span::EMPTY, held: Held::Nothing });
        }
        self.queue.slots.remove(key);
    }

    #[cold]
    fn log_error(&mut self, command: &Command, status: Status) {
        self.protocol.shared.counters.add(TargetCounter::FailedCommands, 1);
        if self.queue.errors_logged < LOGGED_ERRORS_MAX && !self.queue.is_unauthenticated() {
            self.queue.errors_logged += 1;
            let entry = ErrorEntry {
                sq_id: self.queue.id.into(),
                cid: command.cid,
                status_field: status.field().into(),
                parameter_location: u16::MAX.into(),
                lba: if self.queue.id == 0 { 0 } else { command.lba() }.into(),
                nsid: command.nsid,
                ..ErrorEntry::default()
            };
            self.protocol.report(self.queue.index, QueueEvent::Failed(entry));
        }
    }

    #[inline]
    pub(crate) fn release(&mut self, held: Held) {
        self.resources.release_from(&mut self.queue.account, held);
    }
}
