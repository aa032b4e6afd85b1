//! Backing stores that fail, fill up or stall.

use std::any::Any;
use std::fs::File;

use rocewell_engine::{Counters, Rest, Time};
use rocewell_volume::{
    Operation, Owner, Request, Submitted, TASKS_PER_VOLUME, VolumeError, VolumeId, Volumes,
};

use crate::harness::*;
use crate::interpose::{self, Swap};

/// `/dev/zero` takes every read and write, and refuses to sync.
const SYNC_FAILED: Result<(), VolumeError> = Err(VolumeError::Io(libc::EINVAL));

#[test]
fn flush_and_durable_requests_report_the_result_of_a_real_sync() {
    on_both_paths(|| {
        for which in 0..4 {
            let file = file(MIB, 4096);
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
fn a_failed_sync_is_never_followed_by_success_on_any_core() {
    on_both_paths(|| {
        let file = file(MIB, 4096);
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
        successor.volume.inherit_sync_failure(file.volume.sync_failure().unwrap());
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
fn a_short_read_is_continued_and_never_passed_off_as_whole() {
    on_both_paths(|| {
        let file = file(MIB, 4096);
        let mut core = Core::serving(&file.volume);
        let data = core.buffer(8192, 0);
        File::options().write(true).open(&file.path).unwrap().set_len(4096).unwrap();
        for operation in [Operation::Read { into: data }, Operation::Compare { with: data }] {
            assert_eq!(core.run(0, 8192, operation), Err(VolumeError::Io(libc::EIO)));
            assert_eq!(core.run(0, 4096, operation), Ok(()));
        }
    });
}

/// Reads of the file hang until the first result is dropped, and then fail.
fn stall_reads(file: &FileVolume) -> (Box<dyn Any>, Option<Swap>) {
    if Volumes::new(0, &[], &[]).unwrap().fallback().is_some() {
        return (
            Box::new(interpose::stall(libc::SYS_pread64, Some(interpose::descriptor_of(&file.path)))),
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
        core.settle();
        assert!(!core.volumes.has_completions(OWNER));

        core.volumes.cancel(OWNER, |_| true);
        let parked = core.volumes.next_completion(OWNER).unwrap();
        assert_eq!((parked.tag, parked.result), (reads, Err(VolumeError::Cancelled)));
        core.volumes.retire(ID);
        core.settle();
        assert!(!core.volumes.has_completions(OWNER) && core.volumes.next_retired().is_none());
        assert_eq!(core.volumes.rest(Time::now()), Rest::FOREVER);

        drop(stall);
        (0..reads).for_each(|_| assert!(matches!(core.wait(OWNER).result, Err(VolumeError::Io(_)))));
        assert!(core.volumes.next_retired().is_some());
    });
}
