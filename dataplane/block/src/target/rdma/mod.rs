//! The RDMA transport (NVMe over RDMA specification), over either provider.
//!
//! A batch's data goes out first and its responses after it, with only the last signalled: the provider
//! sees long runs of equal work, and one completion frees all that the batch held.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use rocewell_engine::{Counters, Mapping, MemoryError, Rest, Span, Time};
use rocewell_fabric::{
    Access, Completion, Extra, Fabric, FabricError, Handle, Kind, Local, Offer, Operation, Payload,
    PostError, QueuePairShape, Receives, Region, Remote, Work, Worker,
};
use rocewell_volume::VolumeId;
use rocewell_wire::nvme::rdma::{Accept, Reject, Request};
use rocewell_wire::nvme::{self, Command, Sgl};
use zerocopy::{FromBytes, IntoBytes};

use super::limits::{IO_QUEUES_MAX, QUEUE_ENTRIES_MAX, RDMA_IN_CAPSULE_MAX, SHARED_RECEIVES};
use super::plan::Descriptors;
use super::queue::{Queue, StallWatch, Step};
use super::session::{Reply, Session};
use super::{CloseReason, Connection, Held, Key, Port, Resources, TargetCounter, Transport};

const RECEIVE_BYTES: usize = Command::SIZE + RDMA_IN_CAPSULE_MAX as usize;
const COMPLETIONS_MAX: usize = 256;
/// Responses wait for no more data than this, so that the host works while we go on sending.
const BATCH_BYTES: usize = 120 << 10;
/// Marks the ids of an admin queue's own receives.
const OWN_RECEIVE: u32 = 1 << 31;
/// A reply is a WRITE and a SEND.
const WORK_PER_REPLY: u32 = 2;

/// What a host's connection request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Proposal {
    pub queue_id: u16,
    pub entries: u16,
}

impl Proposal {
    pub fn parse(offer: &Offer) -> Result<Self, Reject> {
        let (request, _) =
            Request::read_from_prefix(&offer.private_data).map_err(|_| Reject::INVALID_LENGTH)?;
        let (queue_id, send_size) = (request.queue_id.get(), request.host_send_size.get());
        if request.format.get() != 0 {
            Err(Reject::INVALID_FORMAT)
        } else if queue_id > IO_QUEUES_MAX {
            Err(Reject::INVALID_QUEUE_ID)
        // Some hosts send the entries here, and not one less.
        } else if !(1..=QUEUE_ENTRIES_MAX).contains(&send_size) {
            Err(Reject::INVALID_HOST_SEND_SIZE)
        } else if request.host_receive_size.get() == 0 {
            Err(Reject::INVALID_HOST_RECEIVE_SIZE)
        } else if offer.reads.responder == 0 {
            Err(Reject::INVALID_IRD)
        } else {
            Ok(Self { queue_id, entries: (send_size + 1).min(QUEUE_ENTRIES_MAX) })
        }
    }

    pub fn accept(self) -> Accept {
        Accept::new(self.entries)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error(transparent)]
    Fabric(#[from] FabricError),
    #[error(transparent)]
    Memory(#[from] MemoryError),
}

/// Receive buffers in registered memory.
struct ReceivePool<F: Fabric> {
    // The region goes before its memory.
    region: F::Region,
    memory: Mapping,
}

impl<F: Fabric> ReceivePool<F> {
    fn new(fabric: &F, memory: Mapping) -> Result<Self, FabricError> {
        Ok(Self { region: fabric.register(fabric.shared_domain(), memory.span(), Access::LOCAL)?, memory })
    }

    fn len(&self) -> u32 {
        (self.memory.span().len() / RECEIVE_BYTES) as u32
    }

    #[inline]
    fn buffer(&self, index: u32) -> Local {
        let span = self.memory.span().slice(index as usize * RECEIVE_BYTES, RECEIVE_BYTES);
        Local { span, key: self.region.local_key() }
    }
}

/// What is waiting for a piece of work to complete.
enum Awaiting {
    Release(Held),
    Data { slot: u32 },
}

pub struct Link<F: Fabric> {
    handle: Handle,
    /// Work is numbered as it is posted, and completes in order.
    posted: u32,
    completed: u32,
    send_depth: u32,
    batch_bytes: usize,
    may_invalidate: bool,
    failure: Option<PostError>,
    responses: Vec<(nvme::Completion, Extra)>,
    ledger: VecDeque<(u32, Awaiting)>,
    /// Here until it is attached, and again once it has drained.
    queue_pair: Option<F::QueuePair>,
    /// An admin queue's, so that I/O never keeps a Keep Alive out.
    own_receives: Option<ReceivePool<F>>,
    watch: StallWatch,
}

impl<F: Fabric> Connection<Rdma<F>> {
    /// A connection for worker `worker`. Bind its queue pair, then attach it.
    pub fn for_proposal(
        fabric: &F,
        key: Key,
        proposal: Proposal,
        worker: usize,
        may_invalidate: bool,
    ) -> Result<Box<Self>, SetupError> {
        let entries = u32::from(proposal.entries);
        let own_receives = match proposal.queue_id {
            0 => Some(ReceivePool::new(fabric, Mapping::anonymous(entries as usize * RECEIVE_BYTES)?)?),
            _ => None,
        };
        let receives = if own_receives.is_some() { Receives::Own(entries) } else { Receives::Shared };
        // A host may use a response before we learn that it has arrived, hence the room for half as much again.
        let send_depth = entries * WORK_PER_REPLY * 3 / 2;
        let queue_pair = fabric
            .create_queue_pair(fabric.shared_domain(), QueuePairShape { worker, send_depth, receives })?;
        let link = Link {
            handle: Handle(0),
            posted: 0,
            completed: 0,
            send_depth,
            batch_bytes: 0,
            may_invalidate,
            failure: None,
            responses: Vec::with_capacity(send_depth as usize),
            ledger: VecDeque::with_capacity(send_depth as usize),
            queue_pair: Some(queue_pair),
            own_receives,
            watch: StallWatch::default(),
        };
        Ok(Self::new(Queue::new(key, RDMA_IN_CAPSULE_MAX)?, link))
    }

    pub fn queue_pair(&mut self) -> &mut F::QueuePair {
        self.link.queue_pair.as_mut().expect("it has not been attached")
    }
}

pub struct Rdma<F: Fabric> {
    // The worker goes before the memory that is posted to it.
    worker: F::Worker,
    completions: Vec<Completion>,
    receives: ReceivePool<F>,
    arena: F::Region,
    /// By volume id, where the provider needs them.
    volume_keys: Vec<Option<u32>>,
}

impl<F: Fabric> Rdma<F> {
    pub const RECEIVE_POOL_BYTES: usize = SHARED_RECEIVES as usize * RECEIVE_BYTES;

    /// Registers memory, which can take long. `arena` holds the core's staging buffers, and `receives` has
    /// [`Self::RECEIVE_POOL_BYTES`].
    pub fn new(
        fabric: &F,
        mut worker: F::Worker,
        arena: Span,
        receives: Mapping,
        volumes_max: usize,
    ) -> Result<Self, FabricError> {
        let receives = ReceivePool::new(fabric, receives)?;
        let arena = fabric.register(fabric.shared_domain(), arena, Access::LOCAL)?;
        for index in 0..receives.len() {
            let posted = worker.post_shared_receive(index, receives.buffer(index));
            posted.map_err(|_| FabricError::Limit("shared receives"))?;
        }
        let completions = Vec::with_capacity(COMPLETIONS_MAX);
        Ok(Self { worker, completions, receives, arena, volume_keys: vec![None; volumes_max] })
    }

    /// Until a volume's memory has a key, its reads are staged.
    pub fn set_volume_key(&mut self, volume: VolumeId, key: Option<u32>) {
        self.volume_keys[usize::from(volume.0)] = key;
    }

    #[inline]
    fn local(&self, span: Span, held: &Held) -> Local {
        let key = match held {
            _ if !F::NEEDS_LOCAL_KEYS => 0,
            Held::Loan(loan) => {
                self.volume_keys[usize::from(loan.volume().0)].expect("checked before lending")
            }
            _ => self.arena.local_key(),
        };
        Local { span, key }
    }

    #[inline(always)]
    fn post(worker: &mut F::Worker, link: &mut Link<F>, operation: Operation<'_>, signalled: bool) {
        link.posted = link.posted.wrapping_add(1);
        if let Err(error) = worker.post(link.handle, Work { id: link.posted, operation, signalled }) {
            link.failure.get_or_insert(error);
        }
    }

    fn post_responses(&mut self, link: &mut Link<F>) {
        let mut responses = std::mem::take(&mut link.responses);
        for (index, (completion, extra)) in responses.iter().enumerate() {
            let operation =
                Operation::Send { payload: Payload::Inline(completion.as_bytes()), extra: *extra };
            Self::post(&mut self.worker, link, operation, index + 1 == responses.len());
        }
        responses.clear();
        (link.responses, link.batch_bytes) = (responses, 0);
    }

    #[inline]
    fn repost_shared(&mut self, id: u32, buffer: Local, counters: &Counters<TargetCounter>) {
        if self.worker.post_shared_receive(id, buffer).is_err() {
            counters.add(TargetCounter::LostReceives, 1);
        }
    }

    /// It may take more completions from the front of `later`.
    #[inline]
    fn handle(
        port: &mut Port<Self>,
        &Completion { tag, id, kind }: &Completion,
        later: &mut &[Completion],
        resources: &mut Resources,
        now: Time,
    ) {
        let key = Key(tag);
        let outcome = match kind {
            Kind::Received { length, .. } => {
                port.session(key, resources).map(|mut session| session.take_capsules(id, length, later))
            }
            Kind::Done => port.session(key, resources).map(|mut session| session.work_done(id)),
            Kind::Written { .. } => Some(Err(CloseReason::NotACapsule)),
            Kind::Failed(failure) => Some(Err(CloseReason::Fabric(failure))),
            Kind::Returned => None,
            Kind::Drained => port.any_session(key, resources).map(|session| {
                session.link.queue_pair = Some(session.transport.worker.detach(session.link.handle));
                Ok(())
            }),
        };
        let is_unused = match kind {
            Kind::Received { .. } => outcome.is_none(),
            _ => matches!(kind, Kind::Written { .. } | Kind::Returned),
        };
        if is_unused && id & OWN_RECEIVE == 0 {
            port.transport.repost_shared(id, port.transport.receives.buffer(id), &port.counters);
        }
        match outcome {
            Some(Ok(())) => port.wake(key),
            Some(Err(reason)) => port.close(key, reason, resources, now),
            None => {}
        }
    }
}

impl<F: Fabric> Session<'_, Rdma<F>> {
    /// Takes one capsule, and those of the same connection that directly follow. Each receive is posted again.
    #[inline]
    fn take_capsules(
        &mut self,
        mut id: u32,
        mut length: u32,
        later: &mut &[Completion],
    ) -> Result<(), CloseReason> {
        if let Some(pool) = &self.link.own_receives {
            let buffer = pool.buffer(id & !OWN_RECEIVE);
            self.take_capsule(buffer.span, length, &[])?;
            return self
                .transport
                .worker
                .post_receive(self.link.handle, id, buffer)
                .map_err(CloseReason::Post);
        }
        loop {
            let buffer = self.transport.receives.buffer(id);
            let taken = self.take_capsule(buffer.span, length, later);
            self.transport.repost_shared(id, buffer, self.counters);
            taken?;
            match *later {
                [Completion { tag, id: next, kind: Kind::Received { length: bytes, .. } }, rest @ ..]
                    if *tag == self.queue.key.0 =>
                {
                    (id, length, *later) = (*next, *bytes, rest);
                }
                _ => return Ok(()),
            }
        }
    }

    #[inline(always)]
    fn take_capsule(&mut self, capsule: Span, length: u32, later: &[Completion]) -> Result<(), CloseReason> {
        let data_length = (length as usize).checked_sub(Command::SIZE).ok_or(CloseReason::NotACapsule)?;
        if data_length > 0
            && let [Completion { id: next @ ..SHARED_RECEIVES, kind: Kind::Received { .. }, .. }, ..] = later
        {
            self.expect(&self.transport.receives.buffer(*next).span.read(0));
        }
        self.receive(&capsule.read(0), capsule.slice(Command::SIZE, data_length))
    }

    fn work_done(&mut self, id: u32) -> Result<(), CloseReason> {
        self.link.completed = id;
        let is_done = |(work, _): &mut (u32, Awaiting)| id.wrapping_sub(*work) as i32 >= 0;
        while let Some((_, awaiting)) = self.link.ledger.pop_front_if(is_done) {
            match awaiting {
                Awaiting::Release(held) => self.release(held),
                Awaiting::Data { slot } => {
                    if let Some((_, Awaiting::Data { slot: next })) = self.link.ledger.front() {
                        self.expect(&self.queue.slots[*next].command);
                    }
                    self.proceed(slot, Step::Execute);
                }
            }
        }
        Ok(())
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

impl<F: Fabric> Transport for Rdma<F> {
    type Link = Link<F>;

    const DESCRIPTORS: Descriptors = Descriptors::Keyed;

    fn attach(&mut self, key: Key, link: &mut Link<F>) -> Result<(), CloseReason> {
        link.handle = self.worker.attach(link.queue_pair.take().expect("it is attached once"), key.0);
        let Some(pool) = &link.own_receives else { return Ok(()) };
        (0..pool.len())
            .try_for_each(|index| {
                self.worker.post_receive(link.handle, index | OWN_RECEIVE, pool.buffer(index))
            })
            .map_err(CloseReason::Post)
    }

    fn poll(port: &mut Port<Self>, resources: &mut Resources, now: Time) -> usize {
        let handled = port.transport.worker.poll(now, &mut port.transport.completions);
        if !port.transport.completions.is_empty() {
            let mut completions = std::mem::take(&mut port.transport.completions);
            let mut later = &completions[..];
            while let Some(completion) = later.split_off_first() {
                Self::handle(port, completion, &mut later, resources, now);
            }
            completions.clear();
            port.transport.completions = completions;
        }
        handled
    }

    #[inline]
    fn has_room(&self, link: &Link<F>) -> bool {
        link.posted.wrapping_sub(link.completed) + link.responses.len() as u32 + WORK_PER_REPLY
            <= link.send_depth
    }

    #[inline]
    fn can_send_from(&self, volume: VolumeId) -> bool {
        !F::NEEDS_LOCAL_KEYS || self.volume_keys[usize::from(volume.0)].is_some()
    }

    #[inline(always)]
    fn reply(&mut self, link: &mut Link<F>, Reply { command, completion, data, held }: Reply<'_>) {
        let mut extra = Extra::None;
        if let Some((to, invalidate)) = remote(command) {
            if !data.is_empty() {
                let payload = Payload::Registered(self.local(data, &held));
                Self::post(&mut self.worker, link, Operation::Write { payload, to, immediate: None }, false);
                link.ledger.push_back((link.posted, Awaiting::Release(held)));
                link.batch_bytes += data.len();
            }
            // After a failure the key may be anything, and a wrong one would cost the host its connection.
            if invalidate && link.may_invalidate && completion.status().is_success() {
                extra = Extra::Invalidate(to.key);
            }
        }
        link.responses.push((completion, extra));
        if link.batch_bytes >= BATCH_BYTES {
            self.post_responses(link);
        }
    }

    fn fetch(&mut self, link: &mut Link<F>, slot: u32, command: &Command, into: Span) {
        let (from, _) = remote(command).expect("the plan checked the descriptor");
        let into = self.local(into, &Held::Nothing);
        Self::post(&mut self.worker, link, Operation::Read { into, from }, true);
        link.ledger.push_back((link.posted, Awaiting::Data { slot }));
    }

    fn flush(session: &mut Session<'_, Self>) -> Result<(), CloseReason> {
        session.transport.post_responses(session.link);
        match session.link.failure {
            // The queue pair has failed, and its own report will say why.
            None | Some(PostError::Closed) => Ok(()),
            Some(error) => Err(CloseReason::Post(error)),
        }
    }

    fn end_pass(&mut self, now: Time) {
        self.worker.flush(now);
    }

    fn is_idle(link: &Link<F>) -> bool {
        link.posted == link.completed
    }

    fn sweep(link: &mut Link<F>, resources: &Resources) -> Result<(), CloseReason> {
        let is_wanted = |(_, awaiting): &(u32, Awaiting)| matches!(awaiting, Awaiting::Release(Held::Loan(loan)) if resources.volumes.is_wanted(loan));
        link.watch
            .sweep((!Self::is_idle(link)).then_some(link.completed), || link.ledger.iter().any(is_wanted))
    }

    fn close(&mut self, _: Key, link: &mut Link<F>, _: CloseReason, now: Time) {
        self.worker.close(link.handle, now);
    }

    fn is_closed(link: &Link<F>) -> bool {
        link.queue_pair.is_some()
    }

    fn sever(link: &mut Link<F>, held: &mut Vec<Held>) -> Box<dyn Send> {
        held.extend(link.ledger.drain(..).filter_map(|(_, awaiting)| match awaiting {
            Awaiting::Release(held) => Some(held),
            Awaiting::Data { .. } => None,
        }));
        Box::new(link.queue_pair.take())
    }

    fn rest(&mut self, now: Time) -> Rest {
        self.worker.rest(now)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.worker.descriptor()
    }
}

#[cfg(test)]
mod tests {
    use rocewell_fabric::ReadDepths;

    use super::*;

    fn offer(change: impl FnOnce(&mut Request), responder: u8) -> Offer {
        let (host_receive_size, host_send_size) = (32.into(), 31.into());
        let mut request = Request { host_receive_size, host_send_size, ..Request::default() };
        change(&mut request);
        Offer { private_data: request.as_bytes().to_vec(), reads: ReadDepths { initiator: 1, responder } }
    }

    #[test]
    fn a_read_depth_of_one_is_accepted_as_esxi_needs() {
        assert_eq!(Proposal::parse(&offer(|_| (), 1)), Ok(Proposal { queue_id: 0, entries: 32 }));
    }

    #[test]
    fn each_bad_request_gets_its_own_status() {
        let short = Offer { private_data: vec![0; 8], ..offer(|_| (), 1) };
        for (offer, reject) in [
            (short, Reject::INVALID_LENGTH),
            (offer(|request| request.format = 1.into(), 1), Reject::INVALID_FORMAT),
            (offer(|request| request.queue_id = 129.into(), 1), Reject::INVALID_QUEUE_ID),
            (offer(|request| request.host_send_size = 0.into(), 1), Reject::INVALID_HOST_SEND_SIZE),
            (offer(|request| request.host_send_size = u16::MAX.into(), 1), Reject::INVALID_HOST_SEND_SIZE),
            (offer(|request| request.host_receive_size = 0.into(), 1), Reject::INVALID_HOST_RECEIVE_SIZE),
            (offer(|_| (), 0), Reject::INVALID_IRD),
        ] {
            assert_eq!(Proposal::parse(&offer), Err(reject));
        }
    }
}
