//! A core's side of the provider: posting here, completions and teardown in the modules below.

mod completions;
mod recovery;
mod table;
mod teardown;

use std::mem::take;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rocewell_engine::{Counters, Time, Wakeup, counter_set};

use super::Verbs;
use super::batch::{BATCH_SIZE, Batch, Chain};
use super::queue_pair::VerbsQueuePair;
use super::queues::Queues;
use super::wr_id::{WrId, WrKind};
use crate::{Completion, Handle, Local, Operation, Options, PostError, QueuePairError, Work, Worker};
use completions::{Polled, Unattached};
use recovery::Audit;
use table::{QueuePairTable, State};
use teardown::Teardowns;

counter_set! {
    enum Counter {
        /// Completions taken from the device.
        Completions = "completions",
        /// Calls that posted a chain of work.
        Doorbells = "doorbells",
        /// Queue pairs that ended in an error.
        Failures = "queue_pair_failures",
        /// Completions of queue pairs that had failed or closed.
        Discarded = "discarded_completions",
        /// Queue pairs whose work the device did not flush in time.
        DrainTimeouts = "drain_timeouts",
        /// Calls that the driver refused.
        DeviceErrors = "device_errors",
        /// Shared receives that the device used up without a completion, and that were posted again.
        RecoveredReceives = "recovered_receives",
        /// Shared receive queues that were replaced, as many of their receives could have been lost.
        SharedQueueRenewals = "shared_queue_renewals",
    }
}

pub struct VerbsWorker {
    pairs: QueuePairTable,
    batch: Batch,
    /// The queue pairs that have a chain in the batch.
    waiting: Vec<u32>,
    shared_chain: Chain,
    shared_room: u32,
    polled: Polled,
    unattached: Unattached,
    teardowns: Teardowns,
    audit: Audit,
    /// Whether a completion event has been asked for and not yet consumed.
    armed: bool,
    counters: Counters<Counter>,
    queues: Arc<Queues>,
}

impl VerbsWorker {
    pub(super) fn new(queues: Arc<Queues>, options: &Options) -> Self {
        let (queue_pairs, shared_receives) = (options.queue_pairs_max as usize, queues.shared.size);
        Self {
            pairs: QueuePairTable::new(queue_pairs),
            batch: Batch::new(),
            waiting: Vec::with_capacity(BATCH_SIZE),
            shared_chain: Chain::default(),
            shared_room: shared_receives,
            polled: Polled::new(),
            unattached: Unattached::new(shared_receives as usize + queue_pairs),
            teardowns: Teardowns::new(queue_pairs),
            audit: Audit::new(shared_receives),
            armed: false,
            counters: options.counters::<Verbs, _>(),
            queues,
        }
    }

    #[inline]
    fn make_room(&mut self) {
        if self.batch.is_full() {
            self.post_batch();
        }
    }

    /// Receives go first, so that an answer to the work finds them.
    #[inline(never)]
    fn post_batch(&mut self) {
        if self.batch.post_shared_receives(take(&mut self.shared_chain), &self.queues).is_err() {
            self.counters.add(Counter::DeviceErrors, 1);
        }
        for index in 0..self.waiting.len() {
            let key = self.waiting[index];
            let Some(pair) = self.pairs.get_mut(key) else { continue };
            let (receives, work) = (take(&mut pair.receives), take(&mut pair.work));
            if pair.state != State::Open {
                continue;
            }
            self.counters.add(Counter::Doorbells, u64::from(!work.is_empty()));
            let posted = self.batch.post_receives(receives, &pair.queue_pair);
            if let Err(error) = posted.and_then(|()| self.batch.post_work(work, &pair.queue_pair)) {
                self.counters.add(Counter::DeviceErrors, 1);
                self.fail(key, QueuePairError::Device(error.raw_os_error().unwrap_or(0) as u32));
            }
        }
        self.waiting.clear();
        self.batch.clear();
    }
}

impl Worker for VerbsWorker {
    type QueuePair = VerbsQueuePair;

    fn attach(&mut self, queue_pair: VerbsQueuePair, tag: u32) -> Handle {
        assert!(
            Arc::ptr_eq(&queue_pair.reservation.queues, &self.queues),
            "the queue pair is another worker's"
        );
        self.unattached.review_now();
        self.audit.attached += u32::from(queue_pair.reservation.census.is_some());
        Handle(self.pairs.insert(queue_pair, tag))
    }

    #[inline]
    fn post_shared_receive(&mut self, id: u32, buffer: Local) -> Result<(), PostError> {
        self.shared_room = self.shared_room.checked_sub(1).ok_or(PostError::Full)?;
        debug_assert!(id < self.queues.shared.size);
        self.make_room();
        self.batch.add_receive(&mut self.shared_chain, WrId::new(WrKind::SharedReceive, 0, 0, id), buffer);
        Ok(())
    }

    #[inline]
    fn post_receive(&mut self, Handle(key): Handle, id: u32, buffer: Local) -> Result<(), PostError> {
        self.make_room();
        let pair = self.pairs.open(key)?;
        pair.receive_room = pair.receive_room.checked_sub(1).ok_or(PostError::Full)?;
        if pair.has_no_chain() {
            self.waiting.push(key);
        }
        let wr_id = WrId::new(WrKind::OwnReceive, pair.serial(), 0, id);
        self.batch.add_receive(&mut pair.receives, wr_id, buffer);
        Ok(())
    }

    #[inline(always)]
    fn post(&mut self, Handle(key): Handle, work: Work<'_>) -> Result<(), PostError> {
        self.make_room();
        let pair = self.pairs.open(key)?;
        if u32::from(pair.posted.wrapping_sub(pair.completed)) == pair.queue_pair.shape.send_depth {
            return Err(PostError::Full);
        }
        // A device would hold such a READ for ever.
        if matches!(work.operation, Operation::Read { .. }) && pair.queue_pair.reads_allowed == 0 {
            self.fail(key, QueuePairError::RemoteRefused);
            return Ok(());
        }
        if pair.has_no_chain() {
            self.waiting.push(key);
        }
        pair.posted = pair.posted.wrapping_add(1);
        let wr_id = WrId::new(WrKind::Work, pair.serial(), pair.posted, work.id);
        self.batch.add_work(&mut pair.work, &pair.queue_pair, wr_id, work);
        Ok(())
    }

    #[inline]
    fn flush(&mut self, _: Time) {
        if !self.batch.is_empty() {
            self.post_batch();
        }
    }

    #[inline]
    fn poll(&mut self, now: Time, out: &mut Vec<Completion>) -> usize {
        let before = out.len();
        let handled = if now < self.unattached.due || self.review_unattached(now, out) {
            self.reap(now, out)
        } else {
            0
        };
        if now >= self.teardowns.due {
            self.advance_teardown(now, out);
        }
        handled.max(out.len() - before)
    }

    fn close(&mut self, Handle(key): Handle, _: Time) {
        self.begin_close(key);
    }

    fn detach(&mut self, Handle(key): Handle) -> VerbsQueuePair {
        let pair = self.pairs.remove(key);
        assert!(pair.state == State::Drained, "a queue pair is detached only once it has drained");
        self.audit.attached -= u32::from(pair.queue_pair.reservation.census.is_some());
        pair.queue_pair
    }

    fn arm(&mut self, now: Time) -> Wakeup {
        let due = self.unattached.due.min(self.teardowns.due).min(self.audit_due(now));
        if due <= now || !self.batch.is_empty() || !self.polled.is_empty() {
            return Wakeup::Now;
        }
        if !self.armed || self.queues.take_event() {
            self.armed = self.queues.arm().is_ok();
            self.counters.add(Counter::DeviceErrors, u64::from(!self.armed));
        }
        // A completion from before the queue was armed raises no event.
        self.refill();
        if self.polled.is_empty() { Wakeup::At(due) } else { Wakeup::Now }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.queues.descriptor()
    }
}
