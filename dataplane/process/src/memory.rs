//! The one budget for memory. RAM volumes fill theirs at once, and the kernel's answer to a shortage ends them all.

use std::fs;

use rocewell_block::tcp::Tcp;
use rocewell_core::Resources;
use rocewell_core::limits::{OWN_RECEIVES_MAX, RECEIVE_BYTES, RECEIVE_POOL_BYTES};
use rocewell_engine::memory_limit;
use rocewell_volume::ram_length;

/// An allowance for the three processes without their cores.
const PROCESSES_BYTES: u64 = 32 << 20;
/// And for a volume's guards, tasks and counters, on each core.
const VOLUME_BYTES: u64 = 256 << 10;
/// A page of 4 KiB takes 8 bytes of a page table.
const PAGE_TABLE_SHARE: u64 = 512;

/// The most that a core's I/O queues have on an address without shared receives.
pub const OWN_RECEIVE_BYTES: u64 = OWN_RECEIVES_MAX as u64 * RECEIVE_BYTES as u64;

/// Of ordinary pages. Huge ones are reserved beforehand, and no control group is charged for them.
#[derive(Clone, Copy, Default)]
pub struct Budget {
    pub limit: u64,
    /// All but RAM volumes.
    pub processes: u64,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error(
    "RAM volumes would take {}MiB with their headers, and may have {}MiB: 90% of the memory, less the processes' own",
    .needed.div_ceil(1 << 20), .allowed >> 20
)]
pub struct Excess {
    needed: u64,
    allowed: u64,
}

impl Excess {
    pub const CURE: &str = rocewell_boundary::Diagnosis::MEMORY_CURE;
}

impl Budget {
    /// So many of the RDMA addresses are `unshared`: their queues may have receives of their own.
    pub fn new(cores: usize, (rdma_addresses, unshared): (usize, usize), volumes: usize) -> Self {
        let ordinary = meminfo("MemTotal").saturating_sub(meminfo("Hugetlb")) << 10;
        let mappings = core_mappings(rdma_addresses.saturating_sub(unshared)).sum::<u64>();
        let core = mappings + Resources::SPILL_BYTES as u64 + unshared as u64 * OWN_RECEIVE_BYTES;
        Self {
            limit: if ordinary == 0 { memory_limit() } else { memory_limit().min(ordinary) },
            processes: PROCESSES_BYTES + cores as u64 * (core + volumes as u64 * VOLUME_BYTES),
        }
    }

    /// `needed` is the sum of [`ram_cost`]s.
    pub fn admit(&self, needed: u64) -> Result<(), Excess> {
        let allowed = (self.limit / 10 * 9).saturating_sub(self.processes);
        if needed <= allowed { Ok(()) } else { Err(Excess { needed, allowed }) }
    }
}

/// The length of each of a core's mappings. The receive pool is the same on either provider.
pub fn core_mappings(rdma_addresses: usize) -> impl Iterator<Item = u64> + Clone {
    let pools = std::iter::repeat_n(RECEIVE_POOL_BYTES, rdma_addresses);
    [Resources::ARENA_BYTES, Tcp::MEMORY_BYTES].into_iter().chain(pools).map(|bytes| bytes as u64)
}

pub fn ram_cost(size: u64, block_size: u32) -> u64 {
    cost_of_length(ram_length(size, block_size))
}

pub(crate) fn cost_of_length(length: u64) -> u64 {
    length.saturating_add(length / PAGE_TABLE_SHARE)
}

/// Zero if the kernel has no such field, or `/proc` hides it.
pub fn meminfo(field: &str) -> u64 {
    let text = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let value =
        |line: &str| line.strip_prefix(field)?.strip_prefix(':')?.split_whitespace().next()?.parse().ok();
    text.lines().find_map(value).unwrap_or(0)
}
