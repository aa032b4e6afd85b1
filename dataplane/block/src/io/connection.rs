//! A queue and its transport, as a connection in a core's table.

use std::net::IpAddr;

use rocewell_core::limits::sweeps;
use rocewell_core::{
    CloseReason, Connection, ConnectionIndex, Context, Held, Holder, Next, Resources, TeardownResources,
};
use rocewell_engine::Counters;
use rocewell_engine::io_stats::IoStats;
use rocewell_volume::{Completion, Owner};

use super::execute::untag;
use super::{QueueContext, Transport};
use crate::latency::LatencyBatch;
use crate::queue::{Queue, State, Step};
use crate::{QueueCommand, QueueEvent, TargetCounter};

/// Of one poll group's block connections.
pub struct Statistics {
    pub(super) counters: Counters<TargetCounter>,
    pub(super) latencies: LatencyBatch,
}

impl Statistics {
    pub fn new(counters: Counters<TargetCounter>) -> Self {
        Self { counters, latencies: LatencyBatch::new() }
    }
}

#[repr(C, align(64))]
pub struct BlockConnection<T: Transport> {
    pub(crate) queue: Queue,
    pub(crate) link: T::Link,
}

impl<T: Transport> BlockConnection<T> {
    /// Hosts are told apart by this as well as by their names, which clients may leave at a default.
    pub fn set_peer(&mut self, peer: IpAddr) {
        self.queue.account.holder = Holder::new(peer, self.queue.index);
    }

    #[inline]
    pub(crate) fn with<'a>(&'a mut self, context: Context<'a, Self>) -> QueueContext<'a, T> {
        let (Self { queue, link }, Context { device: transport, resources, protocol }) = (self, context);
        QueueContext { queue, link, transport, resources, protocol }
    }
}

impl<T: Transport> Connection for BlockConnection<T> {
    type Device = T;
    type Shared = Statistics;
    type Command = QueueCommand;
    type Event = QueueEvent;
    type VolumeCompletion = Completion;

    fn attach(&mut self, context: Context<'_, Self>) -> Result<(), CloseReason> {
        context.device.attach(context.protocol.tag(self.queue.index), &mut self.link, context.resources.now)
    }

    fn handle_command(&mut self, command: QueueCommand, context: Context<'_, Self>) {
        let queue = &mut self.queue;
        match command {
            QueueCommand::Confirm(fence) => {
                context.protocol.report(queue.index, QueueEvent::Confirmed(fence))
            }
            QueueCommand::Answer { slot: key, status, result } => {
                let slot = &mut queue.slots[key];
                (slot.status, slot.result, slot.step) = (status, result, Step::Reply);
                queue.wait(key);
            }
            QueueCommand::Connect(parameters) => queue.connect(parameters),
            QueueCommand::Authenticated => queue.set_authenticated(),
            QueueCommand::Attach(attachment) => queue.attach(attachment),
            QueueCommand::AttachLimited(limited) => queue.attach_limited(*limited),
            QueueCommand::KeepAlive(timeout) if timeout.is_zero() => queue.set_keep_alive(0),
            QueueCommand::KeepAlive(timeout) => queue.set_keep_alive(sweeps(timeout)),
        }
    }

    fn refuse(command: QueueCommand) -> Option<QueueEvent> {
        if let QueueCommand::Confirm(fence) = command { Some(QueueEvent::Confirmed(fence)) } else { None }
    }

    fn count_in(&mut self, io_stats: IoStats) {
        self.queue.io_stats = Some(io_stats);
    }

    fn drain(&mut self) {
        self.queue.set_state(State::Draining);
    }

    #[inline]
    fn has_volume_completions(owner: Owner, resources: &Resources) -> bool {
        resources.volumes.has_completions(owner)
    }

    #[inline]
    fn next_volume_completion(
        owner: Owner,
        resources: &mut Resources,
    ) -> Option<(ConnectionIndex, Completion)> {
        resources.volumes.next_completion(owner).map(|completion| (untag(completion.tag).0, completion))
    }

    fn handle_volume_completion(
        &mut self,
        completion: Completion,
        context: Context<'_, Self>,
    ) -> Result<(), CloseReason> {
        let (_, slot) = untag(completion.tag);
        self.queue.slots[slot].step = self.with(context).executed(slot, completion.result);
        self.queue.wait(slot);
        Ok(())
    }

    #[inline]
    fn serve(&mut self, context: Context<'_, Self>) -> Result<(usize, Next), CloseReason> {
        let context = &mut self.with(context);
        let mut moved = if context.queue.waiting.is_empty() { 0 } else { context.advance_waiting() };
        let mut due = None;
        if context.queue.throttle.due().is_some() {
            moved += context.release_limited();
            due = context.queue.throttle.due();
        }
        let had_room = context.transport.has_room(context.link);
        T::flush(context)?;
        let QueueContext { queue, link, transport, .. } = context;
        if queue.state == State::Draining
            && T::is_idle(link)
            && queue.slots.iter().all(|(_, slot)| matches!(slot.step, Step::Forwarded | Step::Pairing))
        {
            return Err(CloseReason::Stopping);
        }
        let next = if queue.waiting.is_empty() || !transport.has_room(link) {
            due.map_or(Next::Never, Next::At)
        } else if moved > 0 || !had_room {
            Next::NextPass
        } else if due.is_some() {
            Next::Retry
        } else {
            Next::OnRelease
        };
        Ok((moved, next))
    }

    fn sweep(&mut self, context: Context<'_, Self>) -> Result<(), CloseReason> {
        self.queue.sweep()?;
        T::sweep(&mut self.link, context.resources)?;
        if self.queue.needs_probe() {
            context.device.probe(&mut self.link);
        }
        Ok(())
    }

    fn review(&mut self, context: Context<'_, Self>) -> Result<bool, CloseReason> {
        self.with(context).review()
    }

    #[inline]
    fn end_pass(context: Context<'_, Self>) {
        let Statistics { counters, latencies } = &mut context.protocol.shared;
        if let answered @ 1.. = latencies.stop() {
            counters.add(TargetCounter::Commands, answered);
        }
        if let lost @ 1.. = context.device.lost_receives() {
            counters.set(TargetCounter::LostReceives, lost);
        }
    }

    fn close(&mut self, reason: CloseReason, Context { device, resources, protocol }: Context<'_, Self>) {
        use CloseReason::{
            ConnectTimeout, KeepAliveExpired, NotACapsule, NotAMessage, QueueOverrun, Stalled, Vanished,
            Violation,
        };
        let counters = &protocol.shared.counters;
        match reason {
            Violation(_) | CloseReason::Http(_) | NotACapsule | NotAMessage | QueueOverrun => {
                counters.add(TargetCounter::ProtocolErrors, 1)
            }
            ConnectTimeout | KeepAliveExpired | Stalled | Vanished => {
                counters.add(TargetCounter::Timeouts, 1)
            }
            _ => {}
        }
        device.close(&mut self.link, reason, resources.now);
        self.queue.throttle.clear();
        resources.volumes.cancel(protocol.owner, |tag| untag(tag).0 == self.queue.index);
    }

    fn is_disconnected(&self) -> bool {
        T::is_closed(&self.link)
    }

    fn has_requests(&self) -> bool {
        self.queue.slots.iter().any(|(_, slot)| slot.step == Step::Executing)
    }

    fn take_resources(&mut self) -> TeardownResources {
        let (mut resources, slots) = (T::take_resources(&mut self.link), &mut self.queue.slots);
        for key in slots.key_range() {
            let is_executing = |key: u32| slots[key].step == Step::Executing;
            if slots.get(key).is_some_and(|slot| {
                !matches!(slot.held, Held::Nothing)
                    && !is_executing(key)
                    && !slot.partner.is_some_and(is_executing)
            }) {
                resources.held.push(std::mem::take(&mut slots[key].held));
            }
        }
        resources
    }
}
