//! Backing stores that fail, fill up or stall.

use std::any::Any;
use std::fs::File;

use rocewell_engine::{Counters, Time, Wakeup};
use rocewell_volume::{
    Damage, Gate, Operation, Owner, Request, Submitted, SyncRecord, TASKS_PER_VOLUME, VolumeError, VolumeId,
    Volumes,
};

use crate::harness::*;
use support::syscalls::{self, Swap};

/// `/dev/zero` takes every read and write, and refuses to sync.
const SYNC_FAILED: Result<(), VolumeError> = Err(VolumeError::Io(libc::EINVAL));

#[test]
fn flush_and_durable_requests_report_the_result_of_a_real_sync() {
    on_both_paths(|| {
        for which in 0..4 {
            let file = file(MIB, 4096);
            file.volume.set_write_cache(true);
            let mut core = Core::serving(&file.volume);
            let zeroes = core.buffer(4096, 0);
            let operation = |durable| match which {
                0 => Operation::Write { from: zeroes, durable },
                1 => Operation::CompareAndWrite { expect: zeroes, replace: zeroes, durable },
                2 => Operation::Zero { deallocate: false, durable },
                _ if durable => Operation::Flush,
                _ => write(zeroes),
            };
            assert_eq!(core.run(0, 4096, operation(true)), Ok(()));
            let _swap = Swap::for_device(&file.path, "/dev/zero");
            assert_eq!(core.run(0, 4096, operation(false)), Ok(()));
            assert_eq!(core.run(0, 4096, operation(true)), SYNC_FAILED);
        }
    });
}

#[test]
fn without_a_cache_every_change_waits_for_a_sync_and_a_failed_one_loses_nothing_else() {
    on_both_paths(|| {
        let file = file(MIB, 4096);
        let mut core = Core::serving(&file.volume);
        let zeroes = core.buffer(4096, 0);
        for operation in [
            write(zeroes),
            Operation::CompareAndWrite { expect: zeroes, replace: zeroes, durable: false },
            Operation::Zero { deallocate: false, durable: false },
        ] {
            let swap = Swap::for_device(&file.path, "/dev/zero");
            assert_eq!(core.run(0, 4096, operation), SYNC_FAILED);
            drop(swap);
            assert_eq!(core.run(0, 4096, operation), Ok(()));
        }
        assert_eq!(file.volume.sync_failure(), None);
    });
}

#[test]
fn a_failed_sync_of_a_cache_is_never_followed_by_success_on_any_core() {
    on_both_paths(|| {
        let file = file(MIB, 4096);
        let memory = tempfile::tempfile().unwrap();
        let record = || SyncRecord::new(memory.try_clone().unwrap().into());
        file.volume.disk().unwrap().attach_record(record());
        file.volume.set_write_cache(true);
        let (mut first, mut second) = (Core::serving(&file.volume), Core::serving(&file.volume));
        let swap = Swap::for_device(&file.path, "/dev/zero");
        first.start(0, 0, 0, Operation::Flush);
        second.start(0, 0, 0, Operation::Flush);
        assert_eq!(first.wait(OWNER).result, SYNC_FAILED);
        // From here on the kernel would say that all is well.
        drop(swap);
        assert_eq!(second.wait(OWNER).result, SYNC_FAILED);
        let from = second.buffer(4096, 1);
        assert_eq!(second.run(0, 4096, write(from)), Ok(()));
        assert_eq!(second.run(0, 4096, Operation::Write { from, durable: true }), SYNC_FAILED);
        assert_eq!(first.run(0, 0, Operation::Flush), SYNC_FAILED);

        let successor = crate::harness::file(MIB, 4096);
        successor.volume.disk().unwrap().attach_record(record());
        assert_eq!(Core::serving(&successor.volume).run(0, 0, Operation::Flush), SYNC_FAILED);
    });
}

#[test]
fn a_full_store_fails_writes_until_it_has_room() {
    on_both_paths(|| {
        let file = file(MIB, 4096);
        let mut core = Core::serving(&file.volume);
        let data = core.buffer(4096, 1);
        let swap = Swap::for_device(&file.path, "/dev/full");
        assert_eq!(core.run(0, 4096, write(data)), Err(VolumeError::NoSpace));
        drop(swap);
        assert_eq!(core.run(0, 4096, Operation::Write { from: data, durable: true }), Ok(()));
    });
}

#[test]
fn nothing_succeeds_on_a_file_that_was_shortened_even_if_it_has_its_length_again() {
    on_both_paths(|| {
        for is_restored in [false, true] {
            let file = file(MIB, 4096);
            let mut core = Core::serving(&file.volume);
            let data = core.buffer(4096, 1);
            core.run(100 * 4096, 4096, write(data)).unwrap();
            let other = File::options().write(true).open(&file.path).unwrap();
            other.set_len(0).unwrap();
            let to = if is_restored { MIB } else { 0 };
            other.set_len(to).unwrap();
            assert_eq!(core.run(MIB - 4096, 4096, write(data)), Err(VolumeError::Truncated));
            assert_eq!(
                core.run(100 * 4096, 4096, Operation::Read { into: data }),
                Err(VolumeError::Truncated)
            );
            assert_eq!(file.volume.inspect().unwrap().damage, Some(Damage::Truncated { to }));
        }
    });
}

#[test]
fn no_write_hides_a_cut_within_the_last_page() {
    on_both_paths(|| {
        let file = file(MIB, 512);
        let mut core = Core::serving(&file.volume);
        let data = core.buffer(512, 1);
        File::options().write(true).open(&file.path).unwrap().set_len(MIB - 2048).unwrap();
        assert_eq!(core.run(MIB - 512, 512, write(data)), Err(VolumeError::Truncated));
    });
}

#[test]
fn no_write_or_erasure_of_the_last_block_passes_for_a_cut() {
    on_both_paths(|| {
        let file = file(MIB, 4096);
        let mut core = Core::serving(&file.volume);
        let data = core.buffer(4096, 1);
        let zero = |deallocate| Operation::Zero { deallocate, durable: false };
        for size in [MIB, 2 * MIB] {
            file.volume.grow(size).unwrap();
            core.volumes.follow_growth(ID);
            for operation in [write(data), Operation::Discard, write(data), zero(true), zero(false)] {
                assert_eq!(core.run(size - 4096, 4096, operation), Ok(()));
            }
        }
        assert_eq!(file.volume.inspect().unwrap().damage, None);
    });
}

/// Reads of the file hang until the first result is dropped, and then fail.
fn stall_reads(file: &FileVolume) -> (Box<dyn Any>, Option<Swap>) {
    if Volumes::new(0, &[], &[]).unwrap().fallback().is_some() {
        return (
            Box::new(syscalls::stall(libc::SYS_pread64, Some(syscalls::descriptor_of(&file.path)))),
            None,
        );
    }
    let (silent, writer) = std::io::pipe().unwrap();
    (Box::new(writer), Some(Swap::new(&file.path, silent)))
}

#[test]
fn a_stalled_volume_holds_up_nothing_else() {
    on_both_paths(|| {
        let (stalled, healthy) = (file(MIB, 4096), file(MIB, 4096));
        let (stall, _swap) = stall_reads(&stalled);
        let mut core = Core::serving(&stalled.volume);
        let (into, data) = (core.buffer(4096, 0), core.buffer(4096, 1));
        let reads = TASKS_PER_VOLUME as u64 - 1;
        (0..reads).for_each(|tag| core.start(tag, tag * 4096, 4096, Operation::Read { into }));
        core.start(reads, 0, 4096, write(data));
        assert_eq!(core.volumes.submit(request(0, 0, Operation::Flush)), Submitted::Full);

        for (id, volume) in [(VolumeId(0), healthy.volume.clone()), (VolumeId(1), ram(MIB, 4096))] {
            core.volumes.add(id, volume, Counters::unlisted()).unwrap();
            for operation in
                [Operation::Write { from: data, durable: true }, Operation::Compare { with: data }]
            {
                core.run_request(Request { volume: id, owner: Owner(0), ..request(0, 4096, operation) })
                    .unwrap();
            }
        }
        core.run_until_idle();
        assert!(!core.volumes.has_completions(OWNER));

        core.volumes.cancel(OWNER, |_| true);
        let parked = core.volumes.next_completion(OWNER).unwrap();
        assert_eq!((parked.tag, parked.result), (reads, Err(VolumeError::Cancelled)));
        core.volumes.set_gate(ID, Gate::Retired);
        core.run_until_idle();
        assert!(!core.volumes.has_completions(OWNER) && core.volumes.next_retired().is_none());
        let deadline = Time::now() + TIME_LIMIT;
        while core.arm() != Wakeup::NEVER {
            assert!(core.progress(Time::now()) == 0 && Time::now() < deadline, "the core does not sleep");
        }

        drop(stall);
        (0..reads).for_each(|_| assert!(matches!(core.wait(OWNER).result, Err(VolumeError::Io(_)))));
        assert!(core.volumes.next_retired().is_some());
    });
}
