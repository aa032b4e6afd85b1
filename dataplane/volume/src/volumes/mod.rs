//! A core's access to volumes.

mod poller;

use std::io;
use std::sync::Arc;

use rocewell_engine::io_stats::IoStats;
use rocewell_engine::{Counters, Span};

pub use self::poller::VolumePoller;
use crate::channel::{Channels, Completions, IoChannel};
use crate::range_lock::Mode;
use crate::submitter::script::Script;
use crate::submitter::{FileIo, Submitter};
use crate::{
    AddError, Completion, FileCompletion, FileRequest, Gate, Loan, Owner, Pause, Request, Submitted,
    UringUnavailable, Volume, VolumeCounter, VolumeError, VolumeId,
};

/// Made and used on the core's own thread. Only `new`, `add`, `next_retired`, a filesystem's first file I/O and calls to
/// librbd touch the heap.
///
/// Drain it before dropping it: what is pending keeps its range locks, which other cores may be waiting for.
pub struct Volumes {
    channels: Channels,
    completions: Completions,
    submitter: Submitter,
    file_io: FileIo,
    core_index: usize,
    /// Channels that have parked tasks, or whose gate is not open.
    polled: Vec<VolumeId>,
}

impl Volumes {
    /// `registered` are the core's buffer arenas, which become io_uring's fixed buffers if memlock allows.
    /// Kernel workers and fallback threads keep off `polling_cpus` while the process has other CPUs.
    pub fn new(core_index: usize, registered: &[Span], polling_cpus: &[usize]) -> io::Result<Volumes> {
        Ok(Volumes::with(core_index, Submitter::new(registered, polling_cpus)?))
    }

    pub fn scripted(core_index: usize) -> io::Result<(Volumes, Script)> {
        Submitter::scripted().map(|(submitter, script)| (Volumes::with(core_index, submitter), script))
    }

    fn with(core_index: usize, submitter: Submitter) -> Volumes {
        let (channels, completions, file_io) = (Channels::default(), Completions::new(), FileIo::new());
        Volumes { channels, completions, submitter, file_io, core_index, polled: Vec::new() }
    }

    /// Why file volumes run on threads, if they do.
    pub fn fallback(&self) -> Option<&UringUnavailable> {
        self.submitter.ring.as_ref().err()
    }

    pub fn add(
        &mut self,
        id: VolumeId,
        volume: Arc<Volume>,
        counters: Counters<VolumeCounter>,
    ) -> Result<(), AddError> {
        if self.channels.get(id).is_some() {
            return Err(AddError::InUse(id.0));
        }
        let channel = IoChannel::new(id, volume, counters, self.core_index, &mut self.submitter)?;
        let count = self.channels.0.len().max(usize::from(id.0) + 1);
        self.channels.0.resize_with(count, || None);
        self.channels.0[usize::from(id.0)] = Some(Box::new(channel));
        self.polled.reserve(count);
        self.completions.grow(count);
        Ok(())
    }

    /// Lets requests reach what [`Volume::grow`] has added.
    pub fn follow_growth(&mut self, id: VolumeId) {
        self.channels.get_mut(id).into_iter().for_each(IoChannel::follow_growth);
    }

    pub fn set_gate(&mut self, id: VolumeId, gate: Gate) {
        if let Some(channel) = self.channels.get_mut(id) {
            channel.set_gate(gate);
            watch(&mut self.polled, id, channel);
        }
    }

    /// Pauses the gate of a file or RBD volume for its writes. It opens by itself when the pause ends, and setting it
    /// to anything else abandons the pause.
    pub fn pause(&mut self, id: VolumeId, pause: Arc<Pause>) {
        let Some(channel) = self.channels.get_mut(id) else { return pause.abandon() };
        channel.pause(pause);
        watch(&mut self.polled, id, channel);
    }

    /// Whether nothing on this core is changing the volume, or can begin to until the gate is set again.
    pub fn is_quiesced(&self, id: VolumeId) -> bool {
        self.channels.get(id).is_none_or(IoChannel::is_quiesced)
    }

    /// Marks the requests that are pending, wherever they wait, so that the caller can tell when they are all complete.
    /// A Verify is left out, as it neither changes data nor returns any.
    pub fn mark_pending(&mut self, id: VolumeId) {
        self.channels.get_mut(id).into_iter().for_each(IoChannel::mark_pending);
    }

    pub fn has_marked(&self, id: VolumeId) -> bool {
        self.channels.get(id).is_some_and(IoChannel::has_marked)
    }

    /// Call it about once a second. A store that has had a call, and answered none, through several of these has
    /// that noted in its volume's [`crate::RecentErrors`].
    pub fn check_for_stalls(&mut self) {
        self.channels.0.iter_mut().flatten().for_each(|channel| channel.check_for_stall());
    }

    /// A retired volume whose completions have been taken and whose loans are back; its id is free again.
    /// Dropping the last `Arc` of a volume can block, so pass it to another thread.
    #[inline]
    pub fn next_retired(&mut self) -> Option<(VolumeId, Arc<Volume>)> {
        let is_drained = |&id: &VolumeId| self.channels.get(id).is_some_and(IoChannel::is_drained);
        let id = self.polled.swap_remove(self.polled.iter().position(is_drained)?);
        let volume = self.channels.0[usize::from(id.0)].take().map(|channel| channel.volume)?;
        self.submitter.drop_unused_rings();
        Some((id, volume))
    }

    /// A volume that has been added and not retired.
    #[inline]
    pub fn get(&self, id: VolumeId) -> Option<&Arc<Volume>> {
        self.channels.get(id).filter(|channel| channel.gate != Gate::Retired).map(|channel| &channel.volume)
    }

    /// For an RBD volume, a number below [`crate::CLUSTERS_MAX`] that it shares with those that stall when it does.
    #[inline]
    pub fn cluster_of(&self, id: VolumeId) -> Option<u16> {
        self.channels.get(id)?.cluster
    }

    /// Whether librbd has calls of this core, which has no other kind of volume.
    #[inline]
    pub fn waits_only_for_ceph(&self) -> bool {
        self.submitter.has_results_due()
            && self.channels.0.iter().flatten().all(|channel| channel.volume.rbd().is_some())
    }

    /// Where a protocol records the commands that it has answered for a volume. Good until `next_retired`.
    #[inline]
    pub fn io_stats(&self, id: VolumeId) -> Option<IoStats> {
        self.channels.get(id).map(|channel| channel.counters.io_stats())
    }

    /// Reads a RAM volume in place. On `None`, for whatever reason, submit a `Read`.
    #[inline(always)]
    pub fn lend(&mut self, id: VolumeId, offset: u64, length: usize) -> Option<Loan> {
        self.channels.get_mut(id)?.lend(id, offset, length)
    }

    #[inline(always)]
    pub fn give_back(&mut self, loan: Loan) {
        let channel = self.channels.held(loan.volume);
        channel.volume.locks.unlock(loan.stripes, Mode::Shared);
        channel.loans -= 1;
        channel.is_dirty = true;
    }

    /// How many loans are out.
    pub fn loans(&self) -> u64 {
        self.channels.0.iter().flatten().map(|channel| u64::from(channel.loans)).sum()
    }

    /// Whether a request is waiting for the loan. Then copy what is still needed, and give it back.
    pub fn is_wanted(&self, loan: &Loan) -> bool {
        self.channels.get(loan.volume).is_some_and(|channel| channel.volume.locks.is_wanted(loan.stripes))
    }

    /// Whether a request on any core is waiting for any part of the volume. It looks at every stripe.
    pub fn has_waiters(&self, id: VolumeId) -> bool {
        self.channels.get(id).is_some_and(|channel| channel.volume.locks.has_waiters())
    }

    /// Starts the page walk for a place that is about to be written. Any arguments will do.
    #[inline]
    pub fn prefetch(&self, id: VolumeId, offset: u64) {
        let line = self.channels.get(id).and_then(|channel| channel.lendable.get(offset as usize, 1));
        line.inspect(|line| line.prefetch());
    }

    /// Writes all of `from` to a RAM or null volume now. On false, for whatever reason, submit a `Write`.
    #[inline]
    pub fn try_write(&mut self, id: VolumeId, offset: u64, from: Span) -> bool {
        self.channels.get(id).and_then(|channel| channel.try_write(offset, from)).is_some()
    }

    /// Calls to the kernel are batched: they start in the poller's next pass.
    #[inline(always)]
    pub fn submit(&mut self, request: Request) -> Submitted {
        assert!(usize::from(request.owner.0) < Owner::COUNT);
        let Some(channel) = self.channels.get_mut(request.volume) else {
            return Submitted::Done(Err(VolumeError::Gone));
        };
        let submitted = channel.submit(request, &mut self.submitter);
        watch(&mut self.polled, request.volume, channel);
        submitted
    }

    #[inline]
    pub fn has_completions(&self, owner: Owner) -> bool {
        self.completions.has(owner)
    }

    /// A request keeps its task until its completion has been taken.
    #[inline]
    pub fn next_completion(&mut self, owner: Owner) -> Option<Completion> {
        let key = self.completions.pop(owner)?;
        Some(self.channels.held(key.volume).remove(key.slot))
    }

    /// Like a volume's, it starts in the poller's next pass. False if it cannot be taken just now.
    #[must_use]
    pub fn submit_file_io(&mut self, request: FileRequest<'_>) -> bool {
        self.file_io.issue(request, &mut self.submitter)
    }

    #[inline]
    pub fn has_file_completions(&self, owner: Owner) -> bool {
        self.file_io.has_completions(owner)
    }

    pub fn next_file_completion(&mut self, owner: Owner) -> Option<FileCompletion> {
        self.file_io.next_completion(owner)
    }

    /// Completes as `Cancelled`, at once, the owner's chosen requests that have not started. One that goes in
    /// steps stops likewise after its current step. The rest complete as usual.
    pub fn cancel(&mut self, owner: Owner, mut chosen: impl FnMut(u64) -> bool) {
        for channel in self.channels.0.iter_mut().flatten() {
            channel.cancel(owner, &mut chosen, &mut self.completions);
        }
    }
}

#[inline]
fn watch(polled: &mut Vec<VolumeId>, id: VolumeId, channel: &IoChannel) {
    if channel.needs_polling() && !polled.contains(&id) {
        polled.push(id);
    }
}

impl Drop for Volumes {
    /// A call that is in flight uses its channel's descriptor and buffers, and a stalled one cannot be waited for.
    fn drop(&mut self) {
        let channels = self.channels.0.drain(..).flatten();
        channels.filter(|channel| channel.in_flight != 0).for_each(std::mem::forget);
    }
}
