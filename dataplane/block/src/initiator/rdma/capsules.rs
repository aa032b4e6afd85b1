//! The RDMA transport: a queue pair for each queue, on either provider.
//!
//! All buffers are one region, registered once and open to the target for as long as the initiator lives.
//! It has a protection domain of its own, so no other peer of the fabric can reach it.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rocewell_engine::{Context, Mapping, Rest, Span, Time};
use rocewell_fabric::{
    Access, Completion, ConnectionId, Ending, Event, Extra, Fabric, FabricError, Handle, Kind, Local,
    Manager, Offer, Opened, Operation, Payload, PostError, QueuePairShape, ReadDepths, Receives, Region,
    Work, Worker,
};
use rocewell_wire::nvme::opcode::{self, Direction};
use rocewell_wire::nvme::rdma::{Reject, Request};
use rocewell_wire::nvme::{self, Command, Sgl};
use zerocopy::{FromBytes, IntoBytes};

use super::{Error, QueueSetup, Queues, Transport};

/// One send in so many is signalled, only to make room in the send queue.
const SIGNAL_INTERVAL: u32 = 32;
const COMPLETIONS_BATCH: usize = 256;
/// How often the connection manager is polled while a queue connects, and otherwise. A descriptor in the
/// engine's set would cost a busy initiator a system call every few commands.
const MANAGER_INTERVAL_CONNECTING: Duration = Duration::from_micros(100);
const MANAGER_INTERVAL: Duration = Duration::from_millis(20);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// CM rejection reasons (InfiniBand 12.6.7.2).
const REJECT_INVALID_SERVICE: u16 = 8;
const REJECT_CONSUMER: u16 = 28;

/// Where a queue's responses land.
struct Responses<F: Fabric> {
    region: F::Region,
    memory: Mapping,
}

impl<F: Fabric> Responses<F> {
    #[inline]
    fn buffer(&self, id: u32) -> Local {
        let span = self.memory.span().slice(id as usize * nvme::Completion::SIZE, nvme::Completion::SIZE);
        Local { span, key: self.region.local_key() }
    }
}

struct Connection<F: Fabric> {
    id: ConnectionId,
    handle: Handle,
    responses: Responses<F>,
    /// Sends so far, which numbers them.
    posted: u32,
    /// The number after the last send that is known complete.
    completed: u32,
    send_depth: u32,
}

/// The one queue that waits for the target's reply.
struct Connecting<F: Fabric> {
    id: ConnectionId,
    queue_pair: F::QueuePair,
    setup: QueueSetup,
}

pub(super) struct Rdma<F: Fabric> {
    worker: F::Worker,
    /// By queue index, which is also the tag.
    connections: Vec<Connection<F>>,
    connecting: Option<Connecting<F>>,
    completions: Vec<Completion>,
    memory: Span,
    region: F::Region,
    manager: F::Manager,
    manager_due: Time,
    domain: F::Domain,
    fabric: F,
    target: SocketAddr,
}

impl<F: Fabric> Rdma<F> {
    pub fn new(opened: Opened<F>, target: SocketAddr, memory: Span) -> Result<Self, Error> {
        let Opened { fabric, manager, workers } = opened;
        let domain = fabric.create_domain()?;
        Ok(Self {
            worker: workers.into_iter().next().ok_or(FabricError::Invalid("the fabric has no worker"))?,
            connections: Vec::new(),
            connecting: None,
            completions: Vec::with_capacity(COMPLETIONS_BATCH),
            memory,
            region: fabric.register(&domain, memory, Access::REMOTE)?,
            manager,
            manager_due: Time::default(),
            domain,
            fabric,
            target,
        })
    }

    #[inline]
    fn exchange(&mut self, queues: &mut Queues, now: Time) -> Result<usize, Error> {
        let mut operations = 0;
        while let Some(index) = queues.next_ready() {
            operations += self.post_commands(queues, index)?;
        }
        // Flushing here, not straight after the poll, lets acknowledgements share a call with new commands.
        self.worker.flush(now);
        self.completions.clear();
        operations += self.worker.poll(now, &mut self.completions);
        for at in 0..self.completions.len() {
            self.handle_completion(queues, self.completions[at])?;
        }
        if now >= self.manager_due {
            operations += self.poll_manager(queues, now)?;
        }
        Ok(operations)
    }

    #[inline]
    fn post_commands(&mut self, queues: &mut Queues, index: u32) -> Result<usize, Error> {
        let (queue, connection) = (queues.get(index), &mut self.connections[index as usize]);
        let (in_capsule_max, posted_before) = (queue.in_capsule_max, connection.posted);
        while connection.posted.wrapping_sub(connection.completed) < connection.send_depth
            && let Some(slot) = queue.take_unsent()
        {
            let (command, length) = (&mut slot.command, slot.data.len() as u32);
            let writes = command.direction() == Direction::ToController && command.opcode != opcode::FABRICS;
            let payload = if writes && (1..=in_capsule_max).contains(&length) {
                // The buffer is reused once the response has come, maybe before the send is acknowledged.
                // A retransmission may then carry other bytes, but the target drops it as a duplicate.
                command.set_sgl(Sgl::InCapsule { offset: 0, length });
                let offset = (slot.data.address() - self.memory.address()) as usize - Command::SIZE;
                let span = self.memory.slice(offset, Command::SIZE + slot.data.len());
                span.write(0, command);
                Payload::Registered(Local { span, key: self.region.local_key() })
            } else {
                let (address, key) =
                    if length == 0 { (0, 0) } else { (slot.data.address(), self.region.remote_key()) };
                command.set_sgl(Sgl::Keyed { address, length, key, invalidate: false });
                Payload::Inline(command.as_bytes())
            };
            connection.posted = connection.posted.wrapping_add(1);
            let work = Work {
                id: connection.posted,
                operation: Operation::Send { payload, extra: Extra::None },
                signalled: connection.posted.is_multiple_of(SIGNAL_INTERVAL),
            };
            posted(self.worker.post(connection.handle, work))?;
        }
        Ok(connection.posted.wrapping_sub(posted_before) as usize)
    }

    #[inline]
    fn handle_completion(
        &mut self,
        queues: &mut Queues,
        Completion { tag, id, kind }: Completion,
    ) -> Result<(), Error> {
        match kind {
            Kind::Received { length, .. } if length as usize == nvme::Completion::SIZE => {
                let connection = &self.connections[tag as usize];
                let buffer = connection.responses.buffer(id);
                queues.complete(tag, buffer.span.read(0))?;
                posted(self.worker.post_receive(connection.handle, id, buffer))
            }
            Kind::Done => {
                self.connections[tag as usize].completed = id;
                if queues.get(tag).has_unsent() {
                    queues.make_ready(tag);
                }
                Ok(())
            }
            Kind::Received { .. } | Kind::Written { .. } => {
                Err(Error::Protocol("it sent something other than a response"))
            }
            Kind::Failed(failure) if queues.get(tag).is_open => Err(Error::QueuePair(failure)),
            Kind::Failed(_) | Kind::Returned | Kind::Drained => Ok(()),
        }
    }

    #[cold]
    fn poll_manager(&mut self, queues: &mut Queues, now: Time) -> Result<usize, Error> {
        let mut events = 0;
        while let Some(event) = self.manager.poll(now) {
            events += 1;
            match event {
                Event::Reply { id, .. } => {
                    if let Some(connecting) = self.connecting.take_if(|connecting| connecting.id == id) {
                        queues.get(connecting.setup.index).is_open = true;
                        self.establish(connecting)?;
                    }
                }
                Event::Ended { id, reason } => {
                    let index = self.connections.iter().position(|connection| connection.id == id);
                    if index.is_none_or(|index| queues.get(index as u32).is_open) {
                        return Err(self.explain_ending(id, reason));
                    }
                }
                Event::Lost { reason } => return Err(FabricError::Unavailable(reason).into()),
                Event::Request { id, .. } => self.manager.reject(id, &[]),
                Event::Established { .. } => {}
            }
        }
        self.manager_due =
            now + if self.connecting.is_some() { MANAGER_INTERVAL_CONNECTING } else { MANAGER_INTERVAL };
        Ok(events)
    }

    fn establish(&mut self, Connecting { id, mut queue_pair, setup }: Connecting<F>) -> Result<(), Error> {
        let memory = Mapping::anonymous(usize::from(setup.entries) * nvme::Completion::SIZE)?;
        let region = self.fabric.register(&self.domain, memory.span(), Access::LOCAL)?;
        self.manager.bind(id, &mut queue_pair)?;
        let handle = self.worker.attach(queue_pair, setup.index);
        let (responses, send_depth) = (Responses { region, memory }, send_depth(setup));
        self.connections.push(Connection { id, handle, responses, posted: 0, completed: 0, send_depth });
        let responses = &self.connections[setup.index as usize].responses;
        for receive in 0..setup.entries.into() {
            posted(self.worker.post_receive(handle, receive, responses.buffer(receive)))?;
        }
        Ok(self.manager.establish(id)?)
    }

    fn explain_ending(&self, id: ConnectionId, ending: Ending) -> Error {
        let target = self.target;
        if self.connecting.as_ref().is_none_or(|connecting| connecting.id != id) {
            return Error::Ended(ending);
        }
        match &ending {
            Ending::Rejected { reason: REJECT_INVALID_SERVICE, .. } => Error::NoListener(target),
            Ending::Rejected { reason: REJECT_CONSUMER, private_data }
                if let Ok((reason, _)) = Reject::read_from_prefix(private_data)
                    && reason != Reject::default() =>
            {
                Error::Rejected { target, reason }
            }
            _ => Error::NotAccepted { target, reason: ending },
        }
    }
}

/// Room for every command, and for those that are answered but not yet known to be acknowledged.
fn send_depth(setup: QueueSetup) -> u32 {
    u32::from(setup.entries) + 2 * SIGNAL_INTERVAL
}

#[inline]
fn posted(result: Result<(), PostError>) -> Result<(), Error> {
    match result {
        // A completion is about to say why it closed.
        Ok(()) | Err(PostError::Closed) => Ok(()),
        Err(PostError::Full) => Err(FabricError::Limit("work in a queue pair").into()),
    }
}

impl<F: Fabric> Transport for Rdma<F> {
    fn open(&mut self, setup: QueueSetup) -> Result<(), Error> {
        let receives = Receives::Own(setup.entries.into());
        let shape = QueuePairShape { worker: 0, send_depth: send_depth(setup), receives };
        let queue_pair = self.fabric.create_queue_pair(&self.domain, shape)?;
        let request = Request {
            queue_id: setup.queue_id.into(),
            host_receive_size: setup.entries.into(),
            host_send_size: (setup.entries - 1).into(),
            controller_id: if setup.queue_id == 0 { 0 } else { setup.controller_id }.into(),
            ..Request::default()
        };
        // Only the target reads.
        let reads = ReadDepths { initiator: 0, ..self.fabric.reads_max() };
        let offer = Offer { private_data: request.as_bytes().to_vec(), reads };
        let id = self.manager.connect(self.target, &queue_pair, &offer)?;
        self.connecting = Some(Connecting { id, queue_pair, setup });
        self.manager_due = Time::default();
        Ok(())
    }
}

impl<F: Fabric> Context<Queues> for Rdma<F> {
    fn progress(&mut self, queues: &mut Queues, now: Time) -> usize {
        self.exchange(queues, now).unwrap_or_else(|error| queues.fail(error))
    }

    fn rest(&mut self, _: &mut Queues, now: Time) -> Rest {
        self.worker.flush(now);
        self.worker.rest(now).min(Rest::Until(self.manager_due))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.worker.descriptor())
    }

    fn is_wanted(&self, queues: &Queues) -> bool {
        queues.any_ready()
    }
}

/// Tells the target, which would otherwise keep the queues until the keep-alive expired.
impl<F: Fabric> Drop for Rdma<F> {
    fn drop(&mut self) {
        let deadline = Time::now() + CLOSE_TIMEOUT;
        self.worker.flush(Time::now());
        if let Some(connecting) = &self.connecting {
            self.manager.disconnect(connecting.id);
        }
        // I/O queues before their admin queue.
        for connection in self.connections.iter().rev() {
            self.manager.disconnect(connection.id);
            self.worker.close(connection.handle, Time::now());
        }
        let mut attached = self.connections.len();
        loop {
            let now = Time::now();
            self.completions.clear();
            let handled = self.worker.poll(now, &mut self.completions);
            self.worker.flush(now);
            for drained in self.completions.iter().filter(|completion| completion.kind == Kind::Drained) {
                drop(self.worker.detach(self.connections[drained.tag as usize].handle));
                attached -= 1;
            }
            while self.manager.poll(now).is_some() {}
            if now >= deadline || attached == 0 && self.manager.rest(now) == Rest::FOREVER {
                break;
            }
            if handled == 0 {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
