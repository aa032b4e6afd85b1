//! How large the queues are on one device, and about how much memory they pin.

use super::device::VerbsDomain;
use super::queue_pair::MARKERS;
use super::shared_queue::is_supported;
use crate::{Capacity, Options, QueuePairShape};

/// Many devices cannot resize a completion queue, so it is made large at the start: this many entries
/// for each queue pair that the worker may have, and at least `COMPLETIONS_MIN`.
const COMPLETIONS_PER_QUEUE_PAIR: u64 = 32;
const COMPLETIONS_MIN: u64 = 1 << 15;
/// A `wr_id`'s sequence has 16 bits.
const DEPTH_MAX: u32 = u16::MAX as u32;

const COMPLETION_BYTES: u64 = 64;
/// The largest among rdma-core's drivers: mlx5's, with our inline bytes.
const WORK_BYTES: u64 = 320;
/// And bnxt_re's.
const RECEIVE_BYTES: u64 = 128;

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub capacity: Capacity,
    /// Entries in each worker's completion queue.
    pub completions: u32,
}

impl Sizes {
    pub(super) fn new(domain: &VerbsDomain, options: &Options) -> Self {
        let limits = &domain.device().limits;
        let wanted = (u64::from(options.queue_pairs_max) * COMPLETIONS_PER_QUEUE_PAIR)
            .max(u64::from(options.shared_receives) * 2)
            .max(COMPLETIONS_MIN);
        // One less than a power of two, as drivers add one and round up.
        let usual = (wanted.next_power_of_two() - 1).min(limits.max_cqe as u64) as u32;
        let completions = options.tuning.completion_queue_depth.unwrap_or(usual);
        let shared = options.shared_receives.min(limits.max_srq_wr as u32).min(completions / 2);
        let shared_receives =
            if shared > 0 && limits.max_srq > 0 && is_supported(domain) { shared } else { 0 };
        let queue_depth = (limits.max_qp_wr as u32).min((completions - shared_receives) / 2);
        let queue_depth = queue_depth.saturating_sub(MARKERS).min(DEPTH_MAX);
        let may_not_share = shared_receives == 0 || domain.device().drops_shared_receives();
        Self { capacity: Capacity { shared_receives, may_not_share, queue_depth }, completions }
    }

    /// What a worker pins before it has a queue pair.
    pub fn worker_bytes(&self) -> u64 {
        self.completion_queue_bytes() + self.shared_queue_bytes()
    }

    pub(super) fn completion_queue_bytes(&self) -> u64 {
        ring_bytes(self.completions + 1, COMPLETION_BYTES)
    }

    pub(super) fn shared_queue_bytes(&self) -> u64 {
        match self.capacity.shared_receives {
            0 => 0,
            count => ring_bytes(count + 1, RECEIVE_BYTES),
        }
    }

    /// What a queue pair pins, without its buffers.
    pub fn queue_pair_bytes(shape: QueuePairShape) -> u64 {
        ring_bytes(shape.send_depth + MARKERS, WORK_BYTES) + ring_bytes(shape.receives.own(), RECEIVE_BYTES)
    }

    /// How many such queue pairs a worker's completion queue has room for.
    pub fn queue_pairs_that_fit(&self, shape: QueuePairShape) -> u32 {
        (self.completions - self.capacity.shared_receives) / completions_of(shape)
    }
}

/// When a queue pair fails, even its unsignalled work completes.
pub fn completions_of(shape: QueuePairShape) -> u32 {
    shape.send_depth + MARKERS + shape.receives.own()
}

/// Drivers round a ring up to a power of two, and pin whole pages.
fn ring_bytes(entries: u32, each: u64) -> u64 {
    (u64::from(entries) * each).next_power_of_two().max(rustix::param::page_size() as u64)
}
