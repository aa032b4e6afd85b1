//! The memory that a config needs, against what the machine has, has reserved, and allows to be locked.

use rocewell_boundary::CONNECTIONS_MAX;
use rocewell_config::{Backend, Config, Hugepages, Key, Problem};
use rocewell_core::Resources;
use rocewell_core::limits::{OWN_RECEIVES_MAX, RECEIVE_BYTES};
use rocewell_dataplane::memory::{Budget, Excess, OWN_RECEIVE_BYTES, core_mappings, meminfo, ram_cost};
use rocewell_dataplane::rdma_options::queue_shape;
use rocewell_engine::mapping;
use rocewell_fabric::verbs::Sizes;
use rocewell_volume::ram_length;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::Findings;
use super::listeners::Endpoints;

const MIB: u64 = 1 << 20;
const ARENA_BYTES: u64 = Resources::ARENA_BYTES as u64;
/// Of Linux's queues, by default.
const ADMIN_ENTRIES: u32 = 32;
const IO_ENTRIES: u32 = 128;

fn mib(bytes: u64) -> String {
    format!("{}MiB", bytes.div_ceil(MIB))
}

/// Each one's index, size and block size.
fn ram_volumes(config: &Config) -> impl Iterator<Item = (usize, u64, u32)> {
    let ram = config.volumes.iter().enumerate().filter(|(_, volume)| volume.backend == Backend::Ram);
    ram.filter_map(|(index, volume)| Some((index, volume.size?.0, volume.block_size.0 as u32)))
}

fn buffer_bytes(receives: u32) -> u64 {
    u64::from(receives) * RECEIVE_BYTES as u64
}

fn sum(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}

/// The length of each mapping that can be on huge pages.
fn mappings(config: &Config, rdma_addresses: usize) -> Vec<u64> {
    let volumes = ram_volumes(config).map(|(_, size, block_size)| ram_length(size, block_size));
    (0..super::cores(config).len()).flat_map(|_| core_mappings(rdma_addresses)).chain(volumes).collect()
}

fn pages_for(mappings: &[u64]) -> (u64, u64) {
    let page = mapping::huge_page_size().map_or(2 * MIB, |size| size as u64);
    (sum(mappings.iter().map(|length| length.div_ceil(page))), page)
}

/// With no huge page at all, no core could start.
pub fn fatal_problem(config: &Config) -> Option<Problem> {
    let is_hopeless = config.dataplane.hugepages == Hugepages::Require && meminfo("HugePages_Total") == 0;
    is_hopeless.then(|| {
        let (pages, _) = pages_for(&mappings(config, config.listeners.len()));
        let cause =
            format!("no huge pages are reserved; run `sysctl vm.nr_hugepages={pages}`, or use \"auto\"");
        Key::new("dataplane").field("hugepages").problem(cause)
    })
}

pub fn examine(config: &Config, endpoints: &Endpoints, is_running: bool, findings: &mut Findings) {
    let mappings = mappings(config, endpoints.len());
    budget(config, endpoints, findings);
    huge_pages(config, &mappings, is_running, findings);
    locked(config, endpoints, findings);
    let has_s3 = config.listeners.iter().any(|listener| listener.protocol == rocewell_config::Protocol::S3);
    if let Some(limit) = getrlimit(Resource::Nofile).maximum.filter(|&limit| has_s3 && limit < 20_000) {
        findings.advise(format!(
            "the limit of {limit} open files is too low for 10,000 S3 connections; raise it to 65536 (ulimit -n, \
             LimitNOFILE)"
        ));
    }
    let wanted = (CONNECTIONS_MAX + 4 * config.volumes.len() + 256) as u64;
    if let Some(limit) = getrlimit(Resource::Nofile).maximum.filter(|&limit| limit < wanted) {
        findings.advise(format!(
            "the limit of {limit} open files is too low for {CONNECTIONS_MAX} TCP connections; raise it to \
             {wanted} (ulimit -n, LimitNOFILE)"
        ));
    }
}

fn budget(config: &Config, endpoints: &Endpoints, findings: &mut Findings) {
    let unshared = endpoints
        .values()
        .filter(|it| it.shared_receives == 0 || it.sizes.is_some_and(|it| it.capacity.may_not_share));
    let unshared = unshared.count();
    let budget = Budget::new(super::cores(config).len(), (endpoints.len(), unshared), config.volumes.len());
    let mut huge = if config.dataplane.hugepages == Hugepages::Off { 0 } else { meminfo("Hugetlb") << 10 };
    huge = huge.saturating_sub(budget.processes);
    let (mut ordinary, mut excess) = (0, None);
    for (index, size, block_size) in ram_volumes(config) {
        match huge.checked_sub(ram_length(size, block_size)) {
            Some(left) => huge = left,
            None => ordinary = sum([ordinary, ram_cost(size, block_size)]),
        }
        excess = excess.or(budget.admit(ordinary).err().map(|excess| (index, excess)));
    }
    let (needed, limit) = (mib(sum([ordinary, budget.processes])), budget.limit / MIB);
    let parts =
        format!("{} of RAM volumes, and about {} for the processes", mib(ordinary), mib(budget.processes));
    findings.fact("memory", format!("{needed} of {limit}MiB: {parts}"));
    for (address, endpoint) in endpoints {
        findings.detail(match endpoint.shared_receives {
            0 => format!(
                "{address} has no shared receive queue: each I/O queue has its own buffers, up to {} for each core",
                mib(OWN_RECEIVE_BYTES)
            ),
            count => format!("{count} receive buffers ({}) for each core on {address}", mib(buffer_bytes(count))),
        });
    }
    if let Some((index, excess)) = excess {
        findings
            .problem(Key::new("volume").index(index).field("size"), format!("{excess}; {}", Excess::CURE));
    } else if budget.processes > budget.limit {
        let cause =
            format!("{needed} of memory is needed and there is {limit}MiB; use fewer cores, or add memory");
        findings.problem(Key::new("dataplane").field("cores"), cause);
    }
}

fn huge_pages(config: &Config, mappings: &[u64], is_running: bool, findings: &mut Findings) {
    let (needed, page) = pages_for(mappings);
    let (total, mode) = (meminfo("HugePages_Total"), config.dataplane.hugepages);
    let free = meminfo("HugePages_Free").saturating_sub(meminfo("HugePages_Rsvd"));
    findings
        .fact("hugepages", format!("{mode}: {needed} of {} would do; {free} of {total} are free", mib(page)));
    // A running appliance holds what the next will get.
    let short = needed.saturating_sub(if is_running { total } else { free });
    let cure = format!("run `sysctl vm.nr_hugepages={}`", total.saturating_add(short));
    match mode {
        Hugepages::Require if short > 0 && total > 0 => findings.problem(
            Key::new("dataplane").field("hugepages"),
            format!("{short} more huge pages are needed; {cure}, or use \"auto\""),
        ),
        Hugepages::Auto if short > 0 => {
            findings.advise(format!("ordinary pages will be used; for huge ones, {cure}"))
        }
        _ => {}
    }
}

/// What one core locks on one verbs address, in bytes.
struct Locked {
    /// With no connection.
    idle: u64,
    admin_queue: u64,
    io_queue: u64,
    /// How many of those it has room for.
    io_queues: u64,
    /// The buffers of those that a shared receive queue will not take.
    unshared: u64,
}

impl Locked {
    fn new(sizes: &Sizes) -> Self {
        let shared = sizes.capacity.shared_receives;
        let [admin, io] = [(ADMIN_ENTRIES, false), (IO_ENTRIES, shared > 0)]
            .map(|(entries, is_shared)| queue_shape(sizes.capacity, 0, entries, is_shared));
        let [admin_queue, io_queue] =
            [admin, io].map(|shape| Sizes::queue_pair_bytes(shape) + buffer_bytes(shape.receives.own()));
        let io_queues = sizes.queue_pairs_that_fit(io).min(OWN_RECEIVES_MAX / io.receives.own().max(1));
        let idle = ARENA_BYTES + buffer_bytes(shared) + sizes.worker_bytes();
        let may_be_unshared = if shared > 0 && sizes.capacity.may_not_share { io_queues } else { 0 };
        let unshared = buffer_bytes(may_be_unshared.saturating_mul(IO_ENTRIES).min(OWN_RECEIVES_MAX));
        let io_queues = u64::from(io_queues).min(CONNECTIONS_MAX as u64);
        Self { idle, admin_queue, io_queue, io_queues, unshared }
    }
}

/// A device counts each registration by itself, so every verbs address locks the same memory again.
fn locked(config: &Config, endpoints: &Endpoints, findings: &mut Findings) {
    let verbs = endpoints.values().filter_map(|each| Some((each, Locked::new(each.sizes.as_ref()?))));
    let (verbs, cores) = (Vec::from_iter(verbs), super::cores(config).len() as u64);
    // With one host on each address, and a queue of its on each core.
    let needed = sum(verbs.iter().map(|(_, each)| cores * (each.idle + each.io_queue) + each.admin_queue));
    let volumes = sum(ram_volumes(config).map(|(_, size, block_size)| ram_length(size, block_size)));
    let wanted = needed.saturating_add(volumes.saturating_mul(verbs.len() as u64));
    let queues = sum(verbs
        .iter()
        .map(|(_, each)| cores * (each.io_queue * each.io_queues.saturating_sub(1) + each.unshared)));
    let has_objects = verbs.iter().any(|(endpoint, _)| endpoint.has_objects);
    let most = sum([wanted, queues, if has_objects { config.transfers.max_staging.0 } else { 0 }]);
    // `serve` raises its limit to the hard one.
    let is_exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    let limit = getrlimit(Resource::Memlock).maximum.filter(|_| !is_exempt);
    let shown = limit.map_or("none".to_owned(), |limit| format!("{}KiB", limit >> 10));
    findings.fact(
        "memlock",
        format!("{} is needed, {} with RAM volumes; the limit is {shown}", mib(needed), mib(wanted)),
    );
    if let Some(each) = verbs.iter().map(|(_, each)| each.io_queue).max() {
        let staging = if has_objects { " and max_staging" } else { "" };
        findings.detail(format!(
            "each further queue of {IO_ENTRIES} commands locks {}KiB; {} in all with every queue{staging}",
            each >> 10,
            mib(most)
        ));
    }
    let cure = format!("raise it to over {} (ulimit -l unlimited, LimitMEMLOCK=infinity)", mib(most));
    match (limit, verbs.first()) {
        (Some(limit), Some((endpoint, _))) if limit < needed => findings.problem(
            endpoint.key.field("address"),
            format!("verbs locks {} of memory, and the memlock limit is {shown}; {cure}", mib(needed)),
        ),
        (Some(limit), _) if limit < wanted => findings
            .advise(format!("under this memlock limit, reads of RAM volumes take an extra copy; {cure}")),
        (Some(limit), _) if limit < most => {
            findings.advise(format!("under this memlock limit, some connections may be refused; {cure}"))
        }
        _ => {}
    }
}
