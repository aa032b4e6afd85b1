//! An initiator's queue pairs, and the requests and responses that pass over them.

use rocewell_engine::{Mapping, Span, Time};
use rocewell_fabric::{
    Access, Completion, Extra, Fabric, FabricError, Handle, Kind, Local, Operation, Payload, PostError,
    QueuePairShape, Receives, Region, Work, Worker,
};
use rocewell_wire::nvme::opcode::{self, Direction};

use super::{Protocol, REQUEST_BYTES};
use crate::initiator::queues::RemoteKey;
use crate::initiator::{Error, Queues, Result};

/// One send in so many is signalled, only to make room in the send queue.
const SIGNAL_INTERVAL: u32 = 32;
const COMPLETIONS_BATCH: usize = 256;
/// Marks the tag of a queue's second queue pair, on which only the target posts.
const PASSIVE: u32 = 1 << 31;

/// One queue's.
struct Channel<F: Fabric> {
    handle: Handle,
    passive: Option<Handle>,
    /// Sends so far, which numbers them.
    posted: u32,
    /// The number after the last send that is known complete.
    completed: u32,
    send_depth: u32,
    responses: Span,
    /// By command id: room for a request and its inline data.
    staging: Span,
    stride: usize,
    // The region goes before its memory.
    region: F::Region,
    _memory: Mapping,
}

impl<F: Fabric> Channel<F> {
    #[inline]
    fn response(&self, id: u32, size: usize) -> Local {
        Local { span: self.responses.slice(id as usize * size, size), key: self.region.local_key() }
    }
}

pub(in crate::initiator) struct Channels<F: Fabric> {
    pub worker: F::Worker,
    /// By queue index, which is also the tag.
    channels: Vec<Channel<F>>,
    attached: usize,
    completions: Vec<Completion>,
    pub domain: F::Domain,
    pub fabric: F,
}

impl<F: Fabric> Channels<F> {
    /// Uses the first of the workers.
    pub fn new(fabric: F, workers: Vec<F::Worker>) -> Result<Self> {
        let domain = fabric.create_domain()?;
        Ok(Self {
            worker: workers.into_iter().next().ok_or(FabricError::Invalid("the fabric has no worker"))?,
            channels: Vec::new(),
            attached: 0,
            completions: Vec::with_capacity(COMPLETIONS_BATCH),
            domain,
            fabric,
        })
    }

    /// It has room for every command, and for those that are answered but not yet known to be acknowledged.
    pub fn shape(entries: u16) -> QueuePairShape {
        let entries = u32::from(entries);
        let send_depth = entries + 2 * SIGNAL_INTERVAL;
        QueuePairShape { worker: 0, send_depth, receives: Receives::Own(entries) }
    }

    /// Takes on the next queue's connected queue pairs, of which the first has [`Self::shape`].
    pub fn attach<D: Protocol<F>>(
        &mut self,
        (queue_pair, passive): (F::QueuePair, Option<F::QueuePair>),
        entries: u16,
        inline_max: u32,
    ) -> Result<()> {
        let (tag, count) = (self.channels.len() as u32, usize::from(entries));
        let stride =
            if inline_max == 0 { 0 } else { REQUEST_BYTES + inline_max.next_multiple_of(64) as usize };
        let memory = Mapping::anonymous(count * (stride + D::RESPONSE_BYTES))?;
        let region = self.fabric.register(&self.domain, memory.span(), Access::LOCAL)?;
        self.attached += 1 + usize::from(passive.is_some());
        self.channels.push(Channel {
            handle: self.worker.attach(queue_pair, tag),
            passive: passive.map(|queue_pair| self.worker.attach(queue_pair, tag | PASSIVE)),
            posted: 0,
            completed: 0,
            send_depth: Self::shape(entries).send_depth,
            responses: memory.span().after(count * stride),
            staging: memory.span().first(count * stride),
            stride,
            region,
            _memory: memory,
        });
        let channel = &self.channels[tag as usize];
        (0..entries.into()).try_for_each(|id| {
            posted(self.worker.post_receive(channel.handle, id, channel.response(id, D::RESPONSE_BYTES)))
        })
    }

    #[inline]
    pub(super) fn exchange<D: Protocol<F>>(
        &mut self,
        protocol: &mut D,
        queues: &mut Queues,
        now: Time,
    ) -> Result<usize> {
        let mut operations = 0;
        while let Some(index) = queues.next_ready() {
            operations += self.post_commands(protocol, queues, index)?;
        }
        // Flushing here, not straight after the poll, lets acknowledgements share a call with new commands.
        self.worker.flush(now);
        self.completions.clear();
        operations += self.worker.poll(now, &mut self.completions);
        for at in 0..self.completions.len() {
            self.handle_completion(protocol, queues, self.completions[at])?;
        }
        Ok(operations)
    }

    #[inline]
    fn post_commands(
        &mut self,
        protocol: &mut impl Protocol<F>,
        queues: &mut Queues,
        index: u32,
    ) -> Result<usize> {
        let whole_key =
            queues.whole_key.as_ref().filter(|key| !key.is_revoked()).map(|key| (key.local, key.remote));
        let memory = queues.memory;
        let (queue, channel) = (queues.get(index), &mut self.channels[index as usize]);
        let (inline_max, posted_before) = (queue.in_capsule_max as usize, channel.posted);
        while channel.posted.wrapping_sub(channel.completed) < channel.send_depth
            && let Some(slot) = queue.take_unsent()
        {
            let (command, data) = (&slot.command, slot.data);
            let writes = command.direction() == Direction::ToController && command.opcode != opcode::FABRICS;
            let is_inline = writes && (1..=inline_max).contains(&data.len());
            let whole_key = whole_key.filter(|_| memory.is_none_or(|memory| memory.contains(data)));
            let (remote_key, key) = match whole_key {
                Some((_, remote)) => (RemoteKey::WholeKey, remote),
                None if is_inline || data.is_empty() => (RemoteKey::None, 0),
                None => {
                    let access = if writes { Access::REMOTE_READ } else { Access::REMOTE_WRITE };
                    let region = self.fabric.register(&self.domain, data, access)?;
                    let key = region.remote_key();
                    (RemoteKey::OwnKey { _region: Box::new(region) }, key)
                }
            };
            slot.remote_key = remote_key;
            let request = protocol.request(command, data, key, is_inline);
            // A device may send a bare write again after its response, and would miss a key that had gone by then.
            let bare = whole_key.and_then(|_| protocol.bare_write(index, command, data));
            // Either memory is reused once the response has come, maybe before the send is acknowledged.
            // A retransmission may then carry other bytes, but the target drops it as a duplicate.
            let payload = if let (Some(_), Some((key, _))) = (bare, whole_key) {
                Payload::Registered(Local { span: data, key })
            } else if is_inline {
                let offset = usize::from(command.cid.get()) * channel.stride;
                let span = channel.staging.slice(offset, REQUEST_BYTES + data.len());
                span.write(0, &request);
                span.after(REQUEST_BYTES).copy_from(data);
                Payload::Registered(Local { span, key: channel.region.local_key() })
            } else {
                Payload::Inline(&request)
            };
            channel.posted = channel.posted.wrapping_add(1);
            let work = Work {
                id: channel.posted,
                operation: Operation::Send { payload, extra: bare.map_or(Extra::None, Extra::Immediate) },
                signalled: channel.posted.is_multiple_of(SIGNAL_INTERVAL),
            };
            posted(self.worker.post(channel.handle, work))?;
        }
        Ok(channel.posted.wrapping_sub(posted_before) as usize)
    }

    #[inline]
    fn handle_completion<D: Protocol<F>>(
        &mut self,
        protocol: &mut D,
        queues: &mut Queues,
        Completion { tag, id, kind }: Completion,
    ) -> Result<()> {
        match kind {
            Kind::Received { .. } | Kind::Written { .. } => {
                let channel = &self.channels[tag as usize];
                let buffer = channel.response(id, D::RESPONSE_BYTES);
                let (cid, answer) = protocol.response(queues, tag, kind, buffer.span)?;
                queues.complete(tag, cid, answer)?;
                posted(self.worker.post_receive(channel.handle, id, buffer))
            }
            Kind::Done => {
                self.channels[tag as usize].completed = id;
                if queues.get(tag).has_unsent() {
                    queues.make_ready(tag);
                }
                Ok(())
            }
            Kind::Failed(failure) if queues.get(tag & !PASSIVE).is_open => Err(Error::QueuePair(failure)),
            Kind::Failed(_) | Kind::Returned | Kind::Drained => Ok(()),
        }
    }

    pub(super) fn close(&mut self) {
        let handles = self.channels.iter().flat_map(|channel| [channel.passive, Some(channel.handle)]);
        handles.flatten().for_each(|handle| self.worker.close(handle, Time::now()));
    }

    /// After [`Self::close`]. It destroys the queue pairs as they drain.
    pub(super) fn has_drained(&mut self, now: Time) -> bool {
        self.completions.clear();
        self.worker.poll(now, &mut self.completions);
        self.worker.flush(now);
        for Completion { tag, .. } in self.completions.iter().filter(|each| each.kind == Kind::Drained) {
            let channel = &self.channels[(tag & !PASSIVE) as usize];
            let passive = channel.passive.filter(|_| tag & PASSIVE != 0);
            drop(self.worker.detach(passive.unwrap_or(channel.handle)));
            self.attached -= 1;
        }
        self.attached == 0
    }
}

#[inline]
fn posted(result: Result<(), PostError>) -> Result<()> {
    match result {
        // A completion is about to say why it closed.
        Ok(()) | Err(PostError::Closed) => Ok(()),
        Err(PostError::Full) => Err(FabricError::Limit("work in a queue pair").into()),
    }
}
