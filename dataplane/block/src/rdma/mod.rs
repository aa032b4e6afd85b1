//! The RDMA transport, over either provider. Its connections speak NVMe ([`capsules`]) or [`direct`], and
//! share one worker and its receives.
//!
//! A batch's data goes out first and its responses after it, with only the last signalled: the provider
//! sees long runs of equal work, and one completion frees all that the batch held.

mod capsules;
mod direct;
mod plan;
mod send_queue;

use rocewell_core::rdma::{RdmaConnection, RdmaDevice, ReceivePool, SECOND_QUEUE_PAIR};
use rocewell_core::{CloseReason, Context, Held, Resources, TeardownResources};
use rocewell_engine::{Span, Time};
use rocewell_fabric::{Completion, Extra, Fabric, Kind, Operation, Payload, Remote, Worker};
use rocewell_volume::VolumeId;
use rocewell_wire::nvme::{self, Command, Sgl, Status};
use zerocopy::IntoBytes;

pub use self::capsules::ConnectRequest;
use self::direct::Direct;
pub use self::direct::DirectParameters;
pub use self::plan::{LinkPlan, queue_shape};
use self::send_queue::{Awaiting, SendQueue};
use crate::io::{BlockConnection, QueueContext, Reply, Review, Transport};
use crate::limits::LENT_BYTES_MAX;
use crate::plan::SglType;
use crate::queue::Step;

/// Responses wait for no more data than this, so that the host works while we go on sending.
const BATCH_BYTES: usize = 120 << 10;
/// Marks the ids of a connection's own receives.
const OWN_RECEIVE: u32 = 1 << 31;
/// A reply is a WRITE and a SEND.
const WORK_PER_REPLY: u32 = 2;

pub struct RdmaLink<F: Fabric> {
    /// Of `control`. A direct connection's data queue pair is its second.
    tag: u32,
    control: SendQueue<F>,
    /// For work on `control`, less a place for each reply that waits for its data to arrive.
    room: u32,
    batch_bytes: usize,
    /// Of the replies in flight.
    lent_bytes: usize,
    may_invalidate: bool,
    responses: Vec<(nvme::Completion, Extra)>,
    direct: Option<Box<Direct<F>>>,
    /// Unless it uses the shared ones.
    own_receives: Option<ReceivePool<F>>,
}

impl<F: Fabric> RdmaLink<F> {
    fn new(queue_pair: F::QueuePair, room: u32, own_receives: Option<ReceivePool<F>>) -> Self {
        Self {
            tag: 0,
            control: SendQueue::new(queue_pair, room + 1),
            room,
            batch_bytes: 0,
            lent_bytes: 0,
            may_invalidate: false,
            responses: Vec::with_capacity(room as usize),
            direct: None,
            own_receives,
        }
    }

    /// The data queue pair if it is asked for and there is one.
    #[inline]
    fn send_queue(&mut self, wants_data: bool) -> &mut SendQueue<F> {
        match &mut self.direct {
            Some(direct) if wants_data => &mut direct.data,
            _ => &mut self.control,
        }
    }

    fn send_queues(&self) -> impl Iterator<Item = &SendQueue<F>> {
        [&self.control].into_iter().chain(self.direct.as_ref().map(|direct| &direct.data))
    }

    fn send_queues_mut(&mut self) -> impl Iterator<Item = &mut SendQueue<F>> {
        [&mut self.control].into_iter().chain(self.direct.as_mut().map(|direct| &mut direct.data))
    }

    fn post_responses(&mut self, worker: &mut F::Worker) {
        let Self { control, responses, direct, .. } = self;
        let count = responses.len();
        if let Some(direct) = direct {
            direct.post_last_read(worker, control, count == 0);
            for (number, (completion, _)) in (1..).zip(&*responses) {
                let message = direct.answer(completion);
                let payload = Payload::Inline(&message.as_bytes()[..direct.reply_length(&message)]);
                let send = Operation::Send { payload, extra: Extra::None };
                control.post(worker, send, number == count);
            }
        } else {
            for (number, (completion, extra)) in (1..).zip(&*responses) {
                let send = Operation::Send { payload: Payload::Inline(completion.as_bytes()), extra: *extra };
                control.post(worker, send, number == count);
            }
        }
        responses.clear();
        self.batch_bytes = 0;
    }
}

impl<F: Fabric> RdmaConnection<F> for BlockConnection<RdmaDevice<F>> {
    #[inline]
    fn handle_completion(
        &mut self,
        completion: &Completion,
        later: &mut &[Completion],
        context: Context<'_, Self>,
    ) -> Result<(), CloseReason> {
        match *completion {
            Completion { id, kind: Kind::Received { length, extra }, .. } => {
                self.with(context).take_received(id, (length, extra), later)
            }
            Completion { tag, mut id, kind: Kind::Done } => {
                // The last of a run stands for all.
                while let [Completion { tag: same, id: next, kind: Kind::Done }, rest @ ..] = *later
                    && *same == tag
                {
                    (id, *later) = (*next, rest);
                }
                self.with(context).work_done(tag & SECOND_QUEUE_PAIR != 0, id);
                Ok(())
            }
            _ => {
                Self::discard(completion, context.device);
                Err(CloseReason::NotACapsule)
            }
        }
    }

    fn discard(&Completion { id, kind, .. }: &Completion, device: &mut RdmaDevice<F>) {
        if kind != Kind::Done && id & OWN_RECEIVE == 0 {
            device.repost(id, device.receives.buffer(id));
        }
    }

    fn handle_drained(&mut self, tag: u32, worker: &mut F::Worker) {
        let send_queue = self.link.send_queue(tag & SECOND_QUEUE_PAIR != 0);
        send_queue.queue_pair = Some(worker.detach(send_queue.handle));
    }
}

impl<F: Fabric> QueueContext<'_, RdmaDevice<F>> {
    #[inline]
    fn take_received(
        &mut self,
        id: u32,
        send: (u32, Extra),
        later: &mut &[Completion],
    ) -> Result<(), CloseReason> {
        match (&self.link.own_receives, &self.link.direct) {
            (None, None) => self.take_run::<false>(id, send, later, Self::take_capsule),
            (None, Some(_)) => self.take_run::<false>(id, send, later, Self::take_message),
            (Some(_), None) => self.take_run::<true>(id, send, later, Self::take_capsule),
            (Some(_), Some(_)) => self.take_run::<true>(id, send, later, Self::take_message),
        }
    }

    /// Takes one receive, and those of the same connection that directly follow. Each is posted again.
    #[inline(never)]
    fn take_run<const IS_OWN: bool>(
        &mut self,
        mut id: u32,
        mut send: (u32, Extra),
        later: &mut &[Completion],
        take: impl Fn(&mut Self, Span, (u32, Extra), &[Completion]) -> Result<(), CloseReason>,
    ) -> Result<(), CloseReason> {
        loop {
            let buffer = match &self.link.own_receives {
                Some(pool) if IS_OWN => pool.buffer(id & !OWN_RECEIVE),
                _ => self.transport.receives.buffer(id),
            };
            let taken = take(self, buffer.span, send, later);
            if IS_OWN {
                self.link.control.post_receive(&mut self.transport.worker, id, buffer);
            } else {
                self.transport.repost(id, buffer);
            }
            taken?;
            match *later {
                [Completion { tag, id: next, kind: Kind::Received { length, extra } }, rest @ ..]
                    if *tag == self.link.tag =>
                {
                    (id, send, *later) = (*next, (*length, *extra), rest);
                }
                _ => return Ok(()),
            }
        }
    }

    /// Page walks overlap only if they start together, so this is done for all the writes whose data has come.
    fn prefetch_fetched(&self, is_data: bool, id: u32) {
        let data = self.link.direct.as_ref().filter(|_| is_data).map(|direct| &direct.data);
        for awaiting in data.unwrap_or(&self.link.control).done(id) {
            if let Awaiting::Data { slot } = *awaiting {
                self.prefetch(&self.queue.slots[slot].command);
            }
        }
    }

    fn work_done(&mut self, is_data: bool, id: u32) {
        let mut has_prefetched = false;
        while let Some(awaiting) = self.link.send_queue(is_data).next_done(id) {
            match awaiting {
                Awaiting::Release(held) => {
                    self.link.lent_bytes -= held.lent_bytes();
                    self.release(held);
                }
                Awaiting::Data { slot } => {
                    if !std::mem::replace(&mut has_prefetched, true) {
                        self.prefetch_fetched(is_data, id);
                    }
                    self.proceed(slot, Step::Execute);
                }
                Awaiting::Reply { cid } => {
                    self.link.room += 1;
                    let completion = nvme::Completion::new(cid, Status::SUCCESS, 0, 0, 0);
                    self.link.responses.push((completion, Extra::None));
                }
            }
        }
    }
}

/// The host's buffer, and its key again if the host wants that invalidated.
#[inline]
fn remote(command: &Command) -> Option<(Remote, bool)> {
    match command.sgl() {
        Sgl::Keyed { address, key, invalidate, length } if length > 0 => {
            Some((Remote { address, key }, invalidate))
        }
        _ => None,
    }
}

impl<F: Fabric> Transport for RdmaDevice<F> {
    type Link = RdmaLink<F>;

    const SGL_TYPE: SglType = SglType::Keyed;
    const CAN_SPILL: bool = F::CAN_RELOCATE;

    fn attach(&mut self, tag: u32, link: &mut RdmaLink<F>, now: Time) -> Result<(), CloseReason> {
        link.tag = tag;
        for (send_queue, tag) in link.send_queues_mut().zip([tag, tag | SECOND_QUEUE_PAIR]) {
            send_queue.attach(&mut self.worker, tag);
        }
        if let Some(pool) = &link.own_receives {
            for index in 0..pool.count() {
                let posted =
                    self.worker.post_receive(link.control.handle, index | OWN_RECEIVE, pool.buffer(index));
                posted.map_err(CloseReason::Post)?;
            }
        }
        // The main thread lets the host send as soon as it is told of this, so the receives go to the device now.
        self.worker.flush(now);
        Ok(())
    }

    #[inline]
    fn has_room(&self, link: &RdmaLink<F>) -> bool {
        link.control.in_flight() + link.responses.len() as u32 + WORK_PER_REPLY <= link.room
            && link.lent_bytes < LENT_BYTES_MAX
    }

    #[inline]
    fn can_send_from(&self, volume: VolumeId) -> bool {
        self.reaches(volume)
    }

    #[inline(always)]
    fn reply(&mut self, link: &mut RdmaLink<F>, reply: Reply<'_>) {
        link.lent_bytes += reply.held.lent_bytes();
        if link.direct.is_some() {
            link.reply_directly(reply, self);
        } else {
            link.reply_by_capsule(reply, self);
        }
        if link.batch_bytes >= BATCH_BYTES {
            link.post_responses(&mut self.worker);
        }
    }

    fn fetch(&mut self, link: &mut RdmaLink<F>, slot: u32, command: &Command, into: Span) {
        let (from, _) = remote(command).expect("the plan checked the descriptor");
        let (into, send_queue) = (self.local(into, &Held::Nothing), link.send_queue(true));
        send_queue.post(&mut self.worker, Operation::Read { into, from }, true);
        send_queue.then(Awaiting::Data { slot });
    }

    fn flush(context: &mut QueueContext<'_, Self>) -> Result<(), CloseReason> {
        context.link.post_responses(&mut context.transport.worker);
        context.link.send_queues().try_for_each(SendQueue::check)
    }

    fn is_idle(link: &RdmaLink<F>) -> bool {
        link.send_queues().all(|send_queue| send_queue.in_flight() == 0)
    }

    fn sweep(link: &mut RdmaLink<F>, resources: &Resources) -> Result<(), CloseReason> {
        link.send_queues_mut().try_for_each(|send_queue| send_queue.sweep(resources))
    }

    /// A direct session needs none, as it ends with its TCP connection.
    fn probe(&mut self, link: &mut RdmaLink<F>) {
        if link.control.in_flight() == 0 {
            link.control.post(&mut self.worker, Operation::PROBE, true);
        }
    }

    fn peer_progress(&self, link: &RdmaLink<F>) -> u32 {
        link.send_queues().fold(0, |sum, send_queue| sum.wrapping_add(send_queue.peer_progress(&self.worker)))
    }

    fn redirect(&mut self, link: &mut RdmaLink<F>, slot: u32, data: Span, _: u32) {
        link.send_queue(true).redirect(&mut self.worker, slot, data);
    }

    fn review(context: &mut QueueContext<'_, Self>, review: &mut Review) {
        let QueueContext { queue, link, transport, resources, .. } = context;
        let mut lent_bytes = link.lent_bytes;
        for send_queue in link.send_queues_mut() {
            let handle = send_queue.handle;
            for (work, held, is_overdue) in send_queue.replies() {
                review.holds_memory = true;
                let before = held.lent_bytes();
                if is_overdue && review.spill_if_needed(resources, &mut queue.account, held) {
                    transport.worker.relocate(handle, work, held.span());
                    lent_bytes += held.lent_bytes() - before;
                }
            }
        }
        link.lent_bytes = lent_bytes;
    }

    fn close(&mut self, link: &mut RdmaLink<F>, _: CloseReason, now: Time) {
        link.send_queues().for_each(|send_queue| self.worker.close(send_queue.handle, now));
    }

    fn is_closed(link: &RdmaLink<F>) -> bool {
        link.send_queues().all(|send_queue| send_queue.queue_pair.is_some())
    }

    fn take_resources(link: &mut RdmaLink<F>) -> TeardownResources {
        let mut resources =
            link.send_queues_mut().fold(Default::default(), |all, each| each.take_resources(all));
        resources.held.extend(link.direct.as_mut().and_then(|direct| Some(direct.last_read.take()?.held)));
        resources.owners.extend(link.own_receives.take().map(|pool| Box::new(pool) as _));
        resources
    }

    #[inline]
    fn lost_receives(&self) -> u64 {
        self.lost_receives
    }
}
