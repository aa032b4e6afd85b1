//! The state of one NVMe queue, whatever its transport.

use std::collections::VecDeque;

use rocewell_core::limits::STALL_SWEEPS;
use rocewell_core::{Account, CloseReason, ConnectionIndex, Held, Holder};
use rocewell_engine::io_stats::IoStats;
use rocewell_engine::{Mapping, MemoryError, Slab, Span, Time};
use rocewell_wire::nvme::fabrics::ConnectData;
use rocewell_wire::nvme::{Command, Completion, Status};

use crate::limits::{BLOCKING_STALL_SWEEPS, CONNECT_SWEEPS, PROBE_SWEEPS, QUEUE_ENTRIES_MAX};
use crate::plan::{self, Plan};
use crate::throttle::Throttle;
use crate::{Attachment, LimitedAttachment, QueueParameters};

/// Where a command is. Each shortage is a step that waits, never an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Waits for its volume's rate limits, and holds nothing.
    Limited,
    /// Waits for a buffer.
    Prepare,
    /// Waits for room to ask the host for data.
    Fetch,
    /// The host's data is on its way.
    Receiving,
    /// Is ready for the volume, and waits only if that has no task free.
    Execute,
    /// Has its data, and waits for the other command of a fused pair.
    Pairing,
    /// With the volume.
    Executing,
    /// With the admin plane.
    Forwarded,
    /// Waits for room to answer.
    Reply,
}

/// A command that could not be answered as it arrived.
#[derive(Debug)]
#[repr(C)]
pub(super) struct Slot {
    pub command: Command,
    pub plan: Plan,
    pub held: Held,
    /// In `held`, or in the queue's in-capsule buffer.
    pub data: Span,
    /// When the pass that found the command began.
    pub found: Time,
    pub result: u64,
    pub partner: Option<u32>,
    /// Bytes received so far, then ranges deallocated so far, then `FLUSHING`.
    pub progress: u32,
    /// Sweeps spent waiting for the host.
    pub age: u32,
    /// Once this is an error, nothing more is done for the command.
    pub status: Status,
    pub step: Step,
    /// Whether it was waiting for the host at the last review.
    pub awaited_host: bool,
    /// Whether it has been put to a rate limit, which happens once.
    pub has_met_limit: bool,
}

impl Slot {
    #[inline(always)]
    pub fn new(command: &Command, plan: Plan, step: Step, found: Time) -> Self {
        Self {
            command: *command,
            plan,
            held: Held::Nothing,
            data: Span::EMPTY,
            found,
            result: 0,
            partner: None,
            progress: 0,
            age: 0,
            status: Status::SUCCESS,
            step,
            awaited_host: false,
            has_met_limit: false,
        }
    }

    /// Once its capsule has arrived.
    #[inline]
    pub fn first_step(&self) -> Step {
        if self.plan.transfer > 0 && self.data.is_empty() { Step::Prepare } else { Step::Execute }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Unconnected,
    /// Connected, and yet to authenticate.
    Unauthenticated,
    Admin,
    Io,
    /// New commands are ignored: the host sends them again on its next connection.
    Draining,
}

#[derive(Clone, Copy, Debug, Default)]
struct Timer {
    /// Zero is off.
    limit: u32,
    elapsed: u32,
}

/// The fields that every command touches come first, and share a cache line.
#[repr(C)]
pub struct Queue {
    /// `attachment`, without the namespaces that have a rate limit.
    pub(super) plain: Attachment,
    pub(super) state: State,
    pub(super) index: ConnectionIndex,
    /// The first of a fused pair, when its second must be the next command.
    pub(super) first_fused: Option<u32>,
    pub(super) id: u16,
    entries: u16,
    head: u16,
    pub(super) flow_control: bool,
    /// Whether `waiting` has any, a timer is to be set, or the state or a fused command rules out answering on arrival.
    pub(super) is_backlogged: bool,
    /// Writes that may come before it is time to prefetch again.
    pub(super) writes_prefetched: u8,

    pub(super) io_stats: Option<IoStats>,
    pub(super) slots: Slab<Slot>,
    /// Slots that can move on once a shortage ends, oldest first.
    pub(super) waiting: VecDeque<u32>,
    pub(super) throttle: Throttle,
    pub(super) attachment: Attachment,
    pub(super) account: Account,
    pub(super) silence: Silence,
    pub(super) errors_logged: u8,
    /// Capsule data cannot wait in a buffer that other queues need, so each slot has room of its own for
    /// when the pool has none. It costs memory only once it has been used.
    in_capsule_buffer: Mapping,
    in_capsule_stride: usize,
    /// For Connect, then for Keep Alive.
    timer: Timer,
}

const _: () = assert!(QUEUE_ENTRIES_MAX as usize <= rocewell_core::limits::BUFFERS_PER_CONNECTION);
const _: () = assert!(std::mem::offset_of!(Queue, is_backlogged) < rocewell_engine::span::CACHE_LINE);

impl Queue {
    pub(super) fn new(index: ConnectionIndex, in_capsule_max: u32) -> Result<Self, MemoryError> {
        let capacity = usize::from(QUEUE_ENTRIES_MAX);
        // File volumes need page-aligned data.
        let in_capsule_stride = (in_capsule_max as usize).next_multiple_of(4096);
        Ok(Self {
            plain: Attachment::default(),
            state: State::Unconnected,
            index,
            first_fused: None,
            id: 0,
            entries: QUEUE_ENTRIES_MAX,
            head: 0,
            flow_control: true,
            is_backlogged: true,
            writes_prefetched: 0,
            io_stats: None,
            slots: Slab::new(capacity),
            waiting: VecDeque::with_capacity(capacity),
            throttle: Throttle::new(capacity),
            attachment: Attachment::default(),
            account: Account::new(index),
            silence: Silence::default(),
            errors_logged: 0,
            in_capsule_buffer: Mapping::anonymous(capacity * in_capsule_stride)?,
            in_capsule_stride,
            timer: Timer { limit: CONNECT_SWEEPS, elapsed: 0 },
        })
    }

    /// Whether Connect or authentication is still to come.
    pub(super) fn is_unauthenticated(&self) -> bool {
        matches!(self.state, State::Unconnected | State::Unauthenticated)
    }

    /// An unauthenticated queue has no use for more than one command.
    pub(super) fn is_full(&self) -> bool {
        self.slots.len() >= if self.is_unauthenticated() { 1 } else { self.entries.into() }
    }

    pub(super) fn in_capsule_buffer(&self, slot: u32) -> Span {
        self.in_capsule_buffer.span().slice(slot as usize * self.in_capsule_stride, self.in_capsule_stride)
    }

    pub(super) fn update_backlog(&mut self) {
        self.is_backlogged = self.state != State::Io
            || self.first_fused.is_some()
            || !self.waiting.is_empty()
            || self.throttle.needs_timer;
    }

    pub(super) fn set_state(&mut self, state: State) {
        self.state = state;
        self.update_backlog();
    }

    pub(super) fn wait(&mut self, slot: u32) {
        self.waiting.push_back(slot);
        self.is_backlogged = true;
    }

    #[inline]
    pub(super) fn count_arrival(&mut self) {
        self.head = if self.head + 1 >= self.entries { 0 } else { self.head + 1 };
    }

    #[inline]
    pub(super) fn completion(&self, command: &Command, status: Status, result: u64) -> Completion {
        let head = if self.flow_control { self.head } else { Completion::SQ_HEAD_DISABLED };
        Completion::new(command.cid.get(), status, result, self.id, head)
    }

    pub(super) fn connect(&mut self, parameters: QueueParameters) {
        (self.id, self.entries, self.flow_control) =
            (parameters.queue_id, parameters.entries, parameters.flow_control);
        // Until now it may have one command, so this is the Connect.
        if let Some((_, slot)) = self.slots.iter().next().filter(|_| parameters.queue_id != 0) {
            let ConnectData { host_nqn, host_id, subsystem_nqn, controller_id, .. } = slot.data.read(0);
            let (peer, controller) = (self.account.holder.host, (subsystem_nqn, controller_id.get()));
            self.account.holder = Holder::new((peer, host_nqn, host_id), controller);
        }
        // Only the successful Connect counts.
        self.head = 1;
        if self.state == State::Unconnected {
            self.set_state(State::Unauthenticated);
        }
    }

    pub(super) fn set_authenticated(&mut self) {
        self.timer = Timer::default();
        if self.state == State::Unauthenticated {
            self.set_state(if self.id == 0 { State::Admin } else { State::Io });
        }
    }

    /// Commands that were planned for a namespace that has since changed must not reach its old volume id, or
    /// pass a reservation.
    pub(super) fn attach(&mut self, attachment: Attachment) {
        for (_, slot) in self.slots.iter_mut() {
            let is_undecided =
                slot.status.is_success() && !matches!(slot.step, Step::Reply | Step::Forwarded);
            if is_undecided
                && slot.plan.action != plan::Action::Forward
                && let Some(status) =
                    attachment.stops(&slot.command, slot.plan.volume, slot.step == Step::Executing)
            {
                slot.status = plan::refusal(status);
            }
        }
        (self.plain, self.attachment) = (attachment.clone(), attachment);
        self.throttle.set_shares(None);
    }

    pub(super) fn attach_limited(&mut self, LimitedAttachment { whole, plain, shares }: LimitedAttachment) {
        self.attach(whole);
        self.plain = plain;
        self.throttle.set_shares(Some(shares));
    }

    pub(super) fn set_keep_alive(&mut self, sweeps: u32) {
        self.timer = Timer { limit: sweeps, elapsed: 0 };
    }

    pub(super) fn keep_alive(&mut self) {
        self.timer.elapsed = 0;
    }

    /// Whether this sweep should ask if the host is still there, as nothing else would tell.
    pub(super) fn needs_probe(&self) -> bool {
        self.state == State::Admin && self.timer.limit == 0 && self.timer.elapsed.is_multiple_of(PROBE_SWEEPS)
    }

    /// Counts one sweep against every time-out of the queue.
    pub(super) fn sweep(&mut self) -> Result<(), CloseReason> {
        self.errors_logged = 0;
        self.timer.elapsed = self.timer.elapsed.saturating_add(1);
        if self.timer.limit != 0 && self.timer.elapsed >= self.timer.limit {
            return Err(match self.state {
                State::Unconnected => CloseReason::ConnectTimeout,
                State::Unauthenticated => CloseReason::Unauthenticated,
                _ => CloseReason::KeepAliveExpired,
            });
        }
        if self.slots.is_empty() {
            return Ok(());
        }
        for (key, slot) in self.slots.iter_mut() {
            if matches!(slot.step, Step::Fetch | Step::Receiving | Step::Reply)
                || self.first_fused == Some(key)
            {
                slot.age += 1;
                if slot.age >= STALL_SWEEPS {
                    return Err(CloseReason::Stalled);
                }
            }
        }
        Ok(())
    }
}

/// Notices a host that takes nothing of what a transport is sending it.
#[derive(Debug, Default)]
pub(super) struct StallTimer {
    taken: u32,
    sweeps: u32,
}

impl StallTimer {
    /// `taken` changes whenever the host takes something, and is `None` while nothing waits for it.
    pub fn sweep(&mut self, taken: Option<u32>, is_wanted: impl FnOnce() -> bool) -> Result<(), CloseReason> {
        self.sweeps = if taken == Some(self.taken) { self.sweeps + 1 } else { 0 };
        self.taken = taken.unwrap_or(self.taken);
        if self.sweeps >= STALL_SWEEPS || self.sweeps >= BLOCKING_STALL_SWEEPS && is_wanted() {
            return Err(CloseReason::Stalled);
        }
        Ok(())
    }
}

/// Counts the reviews in a row that found something overdue, and no progress by the host.
#[derive(Debug, Default)]
pub(super) struct Silence {
    pub peer_progress: u32,
    pub reviews: u32,
}
