//! The client's end of a direct session: set up over TCP, then 64-byte messages over RDMA.

mod bare;
mod control_channel;

use std::net::IpAddr;
use std::sync::Arc;

use rocewell_engine::{Span, Time};
use rocewell_fabric::handshake::{self, Preconnection};
use rocewell_fabric::sharing::Sharing;
use rocewell_fabric::{Fabric, Kind, Opened, QueuePair, QueuePairShape, Receives};
use rocewell_wire::blob::MemoryBlob;
use rocewell_wire::direct::{
    BLOCK_UNIT_SHIFT, Cause, Code, Granted, Hello, HelloReply, Init, Message, QueuePairEnd, Reply, Request,
    Role, feature, kind,
};
use rocewell_wire::nvme::Command;
use rocewell_wire::nvme::opcode::nvm;
use zerocopy::IntoBytes;

use self::bare::BareWrites;
pub use self::control_channel::ControlChannel;
use super::rdma::{Channels, Protocol, REQUEST_BYTES, Rdma};
use super::{Answer, Error, INLINE_MAX, Identity, Initiator, Options, Patience, Queues, Result, Volume};

const OUT_OF_TURN: Error = Error::Protocol("it sent a reply that was not asked for");
/// Only the target posts to a data queue pair.
const DATA_SHAPE: QueuePairShape = QueuePairShape { worker: 0, send_depth: 1, receives: Receives::Own(0) };

struct Direct {
    control: ControlChannel,
    /// Where buffer offsets count from.
    base: u64,
    /// By queue index.
    bare_writes: Vec<BareWrites>,
    is_stopping: bool,
}

impl Initiator {
    /// `source` is the fabric's address. Without `shortcuts` the data moves exactly as with DOCA's target.
    pub fn connect_direct<F: Fabric>(
        options: &Options,
        memory: &Arc<Sharing>,
        Opened { fabric, workers, .. }: Opened<F>,
        source: IpAddr,
        shortcuts: bool,
    ) -> Result<Self> {
        // Pinning much memory takes long, and the target times a session from its first moment.
        let mut channels = Channels::new(fabric, workers)?;
        let (whole_key, memory) = (memory.whole_key(&channels.fabric, &channels.domain)?, memory.memory());
        let mut control = ControlChannel::open(options.target, source, options.timeout)?;
        control.patience = options.patience.clone();
        control.authenticate(&options.host_nqn, options.keys.as_ref())?;
        let hello = Hello {
            features: if shortcuts { feature::ALL } else { feature::OWN_KEYS },
            nsid: options.nsid.unwrap_or(0),
            export: options.subsystem_nqn.clone(),
            host: options.host_nqn.clone(),
            claim: options.claim,
        };
        control.send(&[Request::Hello(hello), Request::Query])?;
        let (Reply::Hello(granted), Reply::Query { size, block_size }) =
            (control.receive()?, control.receive()?)
        else {
            return Err(OUT_OF_TURN);
        };
        let mut initiator = Self::unconnected(options)?;
        initiator.volume = volume(options, &granted, size, block_size)?;
        initiator.address_shift = BLOCK_UNIT_SHIFT;
        if let Some(Granted { instance, has_cache, uuid }) = granted.granted {
            initiator.identity = Identity { id: Some(uuid), has_cache, instance: Some(instance) };
        }

        let key = whole_key.as_ref().map_or(0, |key| key.remote);
        // The keys, not the blob, are what bounds the target.
        let (base, length) =
            if options.borrows { (0, u64::MAX) } else { (memory.address(), memory.len() as u64) };
        let memory_blob = MemoryBlob::new(base, length, key);
        initiator.engine.shared.memory = options.borrows.then_some(memory);
        initiator.engine.shared.whole_key = whole_key;
        let (task_count, core_count) = (options.depth.into(), options.queues as u32);
        let mut requests =
            vec![Request::Init(Init { task_count, core_count, memory: memory_blob.as_bytes().to_vec() })];
        let mut offers = Vec::new();
        for context in 0..core_count {
            let mut offer = |role, shape| {
                let offer = Preconnection::new(&channels.fabric, &channels.domain, shape)?;
                requests.push(Request::Connect(QueuePairEnd { context, role, blob: offer.blob() }));
                Ok::<_, Error>(offer)
            };
            let data = offer(Role::Data, DATA_SHAPE)?;
            offers.push((data, offer(Role::Control, Channels::<F>::shape(options.depth))?));
        }
        requests.push(Request::Start);
        control.send(&requests)?;

        let Reply::Init = control.receive()? else { return Err(OUT_OF_TURN) };
        let inline_max = granted.inline_max.min(options.in_capsule_max).min(INLINE_MAX);
        let is_bare_granted = granted.features & feature::BARE_WRITES != 0;
        let bare_max = if is_bare_granted { granted.inline_max.min(options.bare_write_max) } else { 0 };
        let mut bare_writes = Vec::new();
        for (data, commands) in offers {
            let mut finish = |offer: Preconnection<F::QueuePair>| {
                let Reply::Connect(theirs) = control.receive()? else { return Err(OUT_OF_TURN) };
                let peer = handshake::read_blob(&theirs.blob, options.target.ip())?;
                Ok((offer.finish(&peer)?, peer.mtu))
            };
            let ((data, _), (commands, mtu)) = (finish(data)?, finish(commands)?);
            // A longer SEND with immediate data is packets of two sizes, which cannot be batched.
            let length_max = bare_max.min(mtu).min(commands.endpoint().mtu);
            bare_writes.push(BareWrites::new(options.depth, length_max, block_size));
            channels.attach::<Direct>((commands, Some(data)), options.depth, inline_max)?;
            let index = initiator.engine.shared.add(options.depth, inline_max);
            initiator.engine.shared.get(index).is_open = true;
            initiator.io_queues.push(index);
        }
        let Reply::Start = control.receive()? else { return Err(OUT_OF_TURN) };
        control.patience = Patience::endless();
        let transport = Rdma::new(channels, Direct { control, base, bare_writes, is_stopping: false });
        initiator.engine.attach(Box::new(transport)).expect("the engine is empty");
        Ok(initiator)
    }

    /// The engine runs meanwhile, as the target's stop waits for our last acknowledgements.
    pub(super) fn stop_direct(&mut self) -> Result<()> {
        self.engine.shared.wants_shutdown = true;
        let timed_out = Error::ControllerTimeout { state: "shut down", timeout: self.timeout };
        self.step_until(|queues| queues.has_shut_down)?.then_some(()).ok_or(timed_out)
    }
}

fn volume(options: &Options, granted: &HelloReply, size: u64, block_size: u32) -> Result<Volume> {
    let transfer_max = granted.transfer_max.min(Command::BLOCKS_MAX << BLOCK_UNIT_SHIFT);
    if u32::from(options.depth) > granted.task_count_max {
        Err(Error::Depth { depth: options.depth, limit: granted.task_count_max })
    } else if options.queues > granted.core_count_max as usize {
        Err(Error::Queues { queues: options.queues, limit: granted.core_count_max })
    } else if !(1..=transfer_max).contains(&block_size) || !block_size.is_multiple_of(1 << BLOCK_UNIT_SHIFT) {
        Err(Error::Protocol("the volume's block size is impossible"))
    } else {
        let (size, block_size) = (size - size % u64::from(block_size), block_size as usize);
        let transfer_max = transfer_max as usize / block_size * block_size;
        Ok(Volume { nsid: granted.nsid, size, block_size, transfer_max, read_only: granted.is_read_only })
    }
}

impl<F: Fabric> Protocol<F> for Direct {
    const RESPONSE_BYTES: usize = Message::SIZE;

    #[inline]
    fn request(&self, command: &Command, data: Span, key: u32, _: bool) -> [u8; REQUEST_BYTES] {
        let (kind, buffer_offset) = match command.opcode {
            nvm::READ => (kind::READ, data.address() - self.base),
            nvm::WRITE => (kind::WRITE, data.address() - self.base),
            _ => (kind::FLUSH, 0),
        };
        zerocopy::transmute!(Message {
            kind: kind.into(),
            correlation: u32::from(command.cid.get()).into(),
            length: (data.len() as u32).into(),
            buffer_offset: buffer_offset.into(),
            storage_offset: (command.lba() << BLOCK_UNIT_SHIFT).into(),
            key: key.into(),
            ..Message::default()
        })
    }

    #[inline]
    fn bare_write(&mut self, index: u32, command: &Command, data: Span) -> Option<u32> {
        let writes = (command.opcode == nvm::WRITE).then(|| &mut self.bare_writes[index as usize])?;
        writes.begin(command.cid.get(), command.lba(), data.len())
    }

    #[inline]
    fn response(
        &mut self,
        queues: &mut Queues,
        index: u32,
        kind: Kind,
        buffer: Span,
    ) -> Result<(u16, Answer)> {
        match kind {
            Kind::Written { length, immediate }
                if let Ok(cid) = immediate.try_into()
                    && let Some(slot) = queues.get(index).sent(cid)
                    && (slot.command.opcode, slot.data.len()) == (nvm::READ, length as usize) =>
            {
                Ok((cid, Answer::Direct(Code::SUCCESS, None)))
            }
            Kind::Received { length, .. }
                if let reply = buffer.read::<Message>(0)
                    && reply.kind == kind::RESULT
                    && let Message::SIZE | Message::SHORT_SIZE = length as usize =>
            {
                let answer = match length as usize {
                    Message::SIZE => {
                        Answer::Direct(Code(reply.code.get()), Cause::from_number(reply.cause.get()))
                    }
                    _ => Answer::Direct(Code::SUCCESS, None),
                };
                let cid = self.bare_writes[index as usize].finish(reply.correlation.get());
                Ok((cid.unwrap_or(u16::MAX), answer))
            }
            _ => Err(Error::Protocol("it sent something other than a result")),
        }
    }

    #[cold]
    fn watch(&mut self, _: &mut Channels<F>, queues: &mut Queues, _: Time) -> Result<bool> {
        if std::mem::take(&mut queues.wants_shutdown) {
            self.control.send(&[Request::Stop, Request::Shutdown])?;
            self.is_stopping = true;
        }
        while !queues.has_shut_down
            && let Some(reply) = self.control.try_receive()?
        {
            match reply {
                Reply::Stop if self.is_stopping => {}
                Reply::Shutdown if self.is_stopping => {
                    (queues.has_shut_down, queues.has_changed) = (true, true)
                }
                _ => return Err(OUT_OF_TURN),
            }
        }
        Ok(self.is_stopping)
    }

    fn disconnect(&mut self) {
        self.control.close();
    }

    fn is_disconnected(&mut self, _: Time) -> bool {
        true
    }
}
