//! Times commands without a clock read for each.
//!
//! A command's time runs from the start of the pass that finds it to the end of its poll group's part in the pass
//! that answers it. So commands answered together are counted together, after their responses have left.

use rocewell_core::{ConnectionIndex, Resources};
use rocewell_engine::Time;
use rocewell_engine::io_stats::{IoCounts, IoKind, IoStats, Latency};
use rocewell_volume::{VolumeId, Volumes};
use rocewell_wire::nvme::{Command, opcode};

use crate::queue::Queue;

/// A pass that has more reads the clock early.
const SAMPLES_MAX: usize = 1024;
const NOBODY: (ConnectionIndex, VolumeId) = (ConnectionIndex(u32::MAX), VolumeId(u16::MAX));

/// The connection's I/O stats, and the volume's.
type Targets = [Option<IoStats>; 2];

/// Answered commands that differ in nothing that is counted.
struct Sample {
    io_stats: Targets,
    kind: IoKind,
    found: Time,
    counts: IoCounts,
}

pub(super) struct LatencyBatch {
    /// Whose reads and writes, found in one pass, are being answered, and how many so far.
    run_of: (ConnectionIndex, VolumeId),
    run: [IoCounts; 2],
    run_found: Time,
    run_targets: Targets,
    samples: Vec<Sample>,
    answered: u64,
}

impl LatencyBatch {
    pub fn new() -> Self {
        Self {
            run_of: NOBODY,
            run: Default::default(),
            run_found: Time(0),
            run_targets: Targets::default(),
            samples: Vec::with_capacity(SAMPLES_MAX),
            answered: 0,
        }
    }

    /// A read or a write that succeeded.
    #[inline(always)]
    pub fn transferred(
        &mut self,
        queue: &Queue,
        resources: &Resources,
        volume: VolumeId,
        found: Time,
        kind: IoKind,
        bytes: u32,
    ) {
        if self.run_of != (queue.index, volume) || self.run_found != found {
            self.begin_run(queue, resources, volume, found);
        }
        let counts = &mut self.run[kind as usize];
        counts.operations += 1;
        counts.bytes += u64::from(bytes);
    }

    /// Any other command. `moved` is its data's length, or `None` if it failed.
    pub fn answered(
        &mut self,
        queue: &Queue,
        volumes: &Volumes,
        command: &Command,
        found: Time,
        moved: Option<u32>,
    ) {
        let is_io = queue.id != 0 && command.opcode != opcode::FABRICS;
        let kind = match command.opcode {
            opcode::nvm::READ if is_io => IoKind::Read,
            opcode::nvm::WRITE if is_io => IoKind::Write,
            opcode::nvm::FLUSH if is_io => IoKind::Flush,
            _ => IoKind::Other,
        };
        let namespace = queue.attachment.namespace(command.nsid.get()).ok().filter(|_| is_io);
        let io_stats = [queue.io_stats, namespace.and_then(|namespace| volumes.io_stats(namespace.volume))];
        let counts =
            IoCounts { operations: 1, errors: moved.is_none().into(), bytes: moved.unwrap_or(0).into() };
        match self.samples.last_mut() {
            Some(last) if (last.found, last.kind, last.io_stats) == (found, kind, io_stats) => {
                last.counts.operations += counts.operations;
                last.counts.errors += counts.errors;
                last.counts.bytes += counts.bytes;
            }
            _ => self.push(Sample { io_stats, kind, found, counts }),
        }
    }

    /// Ends a poll group's part in a pass, and returns how many commands it answered.
    #[inline]
    pub fn stop(&mut self) -> u64 {
        if self.run_of == NOBODY && self.samples.is_empty() {
            return 0;
        }
        self.end_run();
        self.record();
        std::mem::take(&mut self.answered)
    }

    #[inline(never)]
    fn begin_run(&mut self, queue: &Queue, resources: &Resources, volume: VolumeId, found: Time) {
        self.end_run();
        self.run_found = found;
        (self.run_of, self.run_targets) =
            ((queue.index, volume), [queue.io_stats, resources.volumes.io_stats(volume)]);
    }

    #[inline]
    fn end_run(&mut self) {
        self.run_of = NOBODY;
        for kind in [IoKind::Read, IoKind::Write] {
            if self.run[kind as usize].operations > 0 {
                let counts = std::mem::take(&mut self.run[kind as usize]);
                self.push(Sample { io_stats: self.run_targets, kind, found: self.run_found, counts });
            }
        }
    }

    #[inline]
    fn push(&mut self, sample: Sample) {
        if self.samples.len() == SAMPLES_MAX {
            self.record();
        }
        self.samples.push(sample);
    }

    #[inline(never)]
    fn record(&mut self) {
        let now = Time::now();
        for Sample { io_stats, kind, found, counts } in &self.samples {
            let latency = Latency::new(now.nanos_since(*found));
            io_stats.iter().flatten().for_each(|io_stats| io_stats.record(*kind, *counts, latency));
            self.answered += u64::from(counts.operations);
        }
        self.samples.clear();
    }
}

#[cfg(test)]
mod tests {
    use rocewell_engine::io_stats::IoTotals;
    use rocewell_engine::{Counters, Mapping};

    use super::*;
    use crate::TargetCounter;

    #[test]
    fn interleaved_connections_are_told_apart_and_a_long_pass_loses_none() {
        let (arena, volumes) =
            (Mapping::anonymous(Resources::ARENA_BYTES).unwrap(), Volumes::new(0, &[], &[]));
        let mut resources = Resources::new(volumes.unwrap(), &mut arena.span(), 1, Counters::unlisted());
        let counters = [(); 2].map(|()| Counters::<TargetCounter>::unlisted());
        let queues = [0, 1].map(|key| {
            let mut queue = Queue::new(ConnectionIndex(key), 4096).unwrap();
            queue.io_stats = Some(counters[key as usize].io_stats());
            queue
        });
        let mut batch = LatencyBatch::new();
        resources.now = Time(Time::now().0 - 1_000_000);
        for _ in 0..SAMPLES_MAX {
            batch.transferred(&queues[0], &resources, VolumeId(0), resources.now, IoKind::Read, 512);
            batch.transferred(&queues[0], &resources, VolumeId(0), resources.now, IoKind::Read, 512);
            batch.transferred(&queues[1], &resources, VolumeId(0), resources.now, IoKind::Write, 4096);
        }
        let count = SAMPLES_MAX as u64;
        assert_eq!((batch.stop(), batch.stop()), (3 * count, 0));
        assert_eq!(batch.samples.capacity(), SAMPLES_MAX);

        let read = |queue: usize, kind| {
            let mut reading = IoTotals::default();
            counters[queue].io_stats().add_to(kind, &mut reading);
            assert!(reading.nanoseconds >= reading.operations() * 1_000_000);
            (reading.operations(), reading.bytes)
        };
        assert_eq!([read(0, IoKind::Read), read(0, IoKind::Write)], [(2 * count, 1024 * count), (0, 0)]);
        assert_eq!([read(1, IoKind::Read), read(1, IoKind::Write)], [(0, 0), (count, 4096 * count)]);
    }
}
