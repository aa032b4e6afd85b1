//! RDMA on one address of one core: one worker, whose completions go to several protocols' tables by their tags.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rocewell_engine::{Mapping, MemoryError, Span, Time, Wakeup};
use rocewell_fabric::{Access, Completion, Fabric, FabricError, Kind, Local, Region, Worker};
use rocewell_volume::VolumeId;

use crate::limits::{OWN_RECEIVES_MAX, RECEIVE_BYTES};
use crate::{CloseReason, Connection, ConnectionIndex, Context, Device, Held, Pass, Protocol, Table};

const COMPLETIONS_MAX: usize = 256;
/// A queue pair's tag has its connection's index in the low 24 bits, then its protocol's id, and then this bit.
pub const SECOND_QUEUE_PAIR: u32 = 1 << 31;
const PROTOCOL_SHIFT: u32 = 24;

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error(transparent)]
    Fabric(#[from] FabricError),
    #[error(transparent)]
    Memory(#[from] MemoryError),
}

/// How many of [`OWN_RECEIVES_MAX`] are taken.
#[derive(Clone, Default)]
pub struct ReceiveQuota(Arc<AtomicU32>);

/// Part of a [`ReceiveQuota`], given back on drop.
struct ReceiveShare(ReceiveQuota, u32);

impl ReceiveQuota {
    fn take(&self, count: u32) -> Result<ReceiveShare, FabricError> {
        let (before, share) = (self.0.fetch_add(count, Ordering::Relaxed), ReceiveShare(self.clone(), count));
        (before + count <= OWN_RECEIVES_MAX).then_some(share).ok_or(FabricError::Limit("receive buffers"))
    }
}

impl Drop for ReceiveShare {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

/// Receive buffers in registered memory.
pub struct ReceivePool<F: Fabric> {
    // The region goes before its memory.
    region: F::Region,
    memory: Mapping,
    _share: Option<ReceiveShare>,
}

impl<F: Fabric> ReceivePool<F> {
    fn new(fabric: &F, memory: Mapping, _share: Option<ReceiveShare>) -> Result<Self, FabricError> {
        Ok(Self {
            region: fabric.register(fabric.shared_domain(), memory.span(), Access::LOCAL)?,
            memory,
            _share,
        })
    }

    /// For one queue pair.
    pub fn own(fabric: &F, count: u32, quota: Option<&ReceiveQuota>) -> Result<Self, SetupError> {
        let share = quota.map(|quota| quota.take(count)).transpose()?;
        Ok(Self::new(fabric, Mapping::anonymous(count as usize * RECEIVE_BYTES)?, share)?)
    }

    #[inline]
    pub fn count(&self) -> u32 {
        (self.memory.span().len() / RECEIVE_BYTES) as u32
    }

    #[inline]
    pub fn buffer(&self, index: u32) -> Local {
        let span = self.memory.span().slice(index as usize * RECEIVE_BYTES, RECEIVE_BYTES);
        Local { span, key: self.region.local_key() }
    }

    /// For an id that may be another pool's.
    #[inline]
    pub fn get(&self, id: u32) -> Option<Span> {
        ((id as usize + 1) * RECEIVE_BYTES <= self.memory.span().len()).then(|| self.buffer(id).span)
    }
}

/// The worker, its shared receive queue, and the keys of the core's memory.
pub struct RdmaDevice<F: Fabric> {
    // The worker goes before the memory that is posted to it.
    pub worker: F::Worker,
    pub receives: ReceivePool<F>,
    /// How many of those the device would not take back.
    pub lost_receives: u64,
    completions: Vec<Completion>,
    arena: F::Region,
    /// By volume id, where the provider needs them.
    volume_keys: Vec<Option<u32>>,
}

impl<F: Fabric> RdmaDevice<F> {
    /// Registers memory, which can take long. `arena` holds the core's staging buffers, and `receives` has
    /// [`RECEIVE_BYTES`] for each of the fabric's shared receives.
    pub fn new(
        fabric: &F,
        mut worker: F::Worker,
        arena: Span,
        receives: Mapping,
        volumes_max: usize,
    ) -> Result<Self, FabricError> {
        let receives = ReceivePool::new(fabric, receives, None)?;
        let arena = fabric.register(fabric.shared_domain(), arena, Access::LOCAL)?;
        for index in 0..receives.count() {
            let posted = worker.post_shared_receive(index, receives.buffer(index));
            posted.map_err(|_| FabricError::Limit("shared receives"))?;
        }
        let (completions, volume_keys) = (Vec::with_capacity(COMPLETIONS_MAX), vec![None; volumes_max]);
        Ok(Self { worker, receives, lost_receives: 0, completions, arena, volume_keys })
    }

    pub fn set_volume_key(&mut self, volume: VolumeId, key: Option<u32>) {
        self.volume_keys[usize::from(volume.0)] = key;
    }

    /// Until the device can send from a volume's memory, its reads are staged.
    #[inline]
    pub fn reaches(&self, volume: VolumeId) -> bool {
        !F::NEEDS_LOCAL_KEYS || self.volume_keys[usize::from(volume.0)].is_some()
    }

    /// `span` lies in `held`, or else in the arena.
    #[inline]
    pub fn local(&self, span: Span, held: &Held) -> Local {
        let key = match held {
            _ if !F::NEEDS_LOCAL_KEYS => 0,
            Held::Loan(loan) => {
                self.volume_keys[usize::from(loan.volume().0)].expect("checked before lending")
            }
            _ => self.arena.local_key(),
        };
        Local { span, key }
    }

    #[inline]
    pub fn repost(&mut self, id: u32, buffer: Local) {
        if self.worker.post_shared_receive(id, buffer).is_err() {
            self.lost_receives += 1;
        }
    }
}

/// A connection of one or two queue pairs.
pub trait RdmaConnection<F: Fabric>: Connection<Device = RdmaDevice<F>> {
    /// Takes a `Received`, `Written` or `Done`. It may take more of its own from the front of `later`.
    fn handle_completion(
        &mut self,
        completion: &Completion,
        later: &mut &[Completion],
        context: Context<'_, Self>,
    ) -> Result<(), CloseReason>;

    /// One of those for a connection that has closed.
    fn discard(_: &Completion, _: &mut RdmaDevice<F>) {}

    /// It must take the queue pair back from the worker.
    fn handle_drained(&mut self, tag: u32, worker: &mut F::Worker);
}

impl<C: Connection> Protocol<C> {
    /// To attach a connection's queue pair with.
    pub fn tag(&self, index: ConnectionIndex) -> u32 {
        u32::from(self.id) << PROTOCOL_SHIFT | index.0
    }
}

/// One [`Table`], or a pair of these.
pub trait Dispatch<F: Fabric> {
    /// False if the first completion is another protocol's.
    fn dispatch(&mut self, _: &Completion, rest: &mut &[Completion], _: &mut RdmaPass<'_, F>) -> bool;
}

type RdmaPass<'a, F> = Pass<'a, RdmaDevice<F>>;

impl<F: Fabric, C: RdmaConnection<F>> Dispatch<F> for Table<C> {
    #[inline]
    fn dispatch(&mut self, first: &Completion, rest: &mut &[Completion], pass: &mut RdmaPass<'_, F>) -> bool {
        if (first.tag & !SECOND_QUEUE_PAIR) >> PROTOCOL_SHIFT != u32::from(self.protocol.id) {
            return false;
        }
        let index = ConnectionIndex(first.tag & ((1 << PROTOCOL_SHIFT) - 1));
        match first.kind {
            Kind::Failed(failure) => self.close(index, CloseReason::Fabric(failure), pass),
            Kind::Drained => {
                let (connection, context) = self.any(index, pass).expect("it stays until it has drained");
                connection.handle_drained(first.tag, &mut context.device.worker);
                self.wake(index);
            }
            _ if self.visit(index, pass, |it, context| it.handle_completion(first, rest, context)) => {}
            _ => C::discard(first, pass.device),
        }
        true
    }
}

impl<F: Fabric, A: Dispatch<F>, B: Dispatch<F>> Dispatch<F> for (A, B) {
    #[inline]
    fn dispatch(&mut self, first: &Completion, rest: &mut &[Completion], pass: &mut RdmaPass<'_, F>) -> bool {
        self.0.dispatch(first, rest, pass) || self.1.dispatch(first, rest, pass)
    }
}

impl<F: Fabric, T: Dispatch<F>> Device<T> for RdmaDevice<F> {
    #[inline]
    fn poll(tables: &mut T, pass: &mut Pass<'_, Self>) -> usize {
        let handled = pass.device.worker.poll(pass.resources.now, &mut pass.device.completions);
        if !pass.device.completions.is_empty() {
            let mut completions = std::mem::take(&mut pass.device.completions);
            let mut later = &completions[..];
            while let Some(completion) = later.split_off_first() {
                if matches!(completion.kind, Kind::Returned) {
                    pass.device.repost(completion.id, pass.device.receives.buffer(completion.id));
                } else {
                    tables.dispatch(completion, &mut later, pass);
                }
            }
            completions.clear();
            pass.device.completions = completions;
        }
        handled
    }

    #[inline]
    fn flush(&mut self, now: Time) {
        self.worker.flush(now);
    }

    fn arm(&mut self, now: Time) -> Wakeup {
        self.worker.arm(now)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.worker.descriptor()
    }
}
