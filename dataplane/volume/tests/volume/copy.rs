//! Copy and Verify, beyond what the model shows.

use std::os::unix::fs::MetadataExt;

use rocewell_engine::Time;
use rocewell_volume::{Operation, VolumeError};

use crate::harness::*;
use crate::model::crossing_copies_end_and_tear_nothing;

#[test]
fn copies_that_cross_end_and_tear_nothing() {
    crossing_copies_end_and_tear_nothing(&ram(2 * MIB, 4096));
    on_both_paths(|| crossing_copies_end_and_tear_nothing(&file(2 * MIB, 4096).volume));
}

#[test]
fn a_pass_copies_one_step_of_ram_however_many_copies_wait() {
    let mut core = Core::serving(&ram(8 * MIB, 4096));
    (0..4).for_each(|tag| core.start(tag, tag * MIB, 4096, copy(7 * MIB)));
    for tag in 0..4 {
        assert!(!core.volumes.has_completions(OWNER));
        core.progress(Time::now());
        assert_eq!(core.volumes.next_completion(OWNER).map(|it| (it.tag, it.result)), Some((tag, Ok(()))));
    }
}

#[test]
fn copying_a_hole_takes_no_space() {
    on_both_paths(|| {
        let file = file(8 * MIB, 512);
        if !file.volume.discard_reads_zeroes() {
            return skipped("a test that needs a filesystem that punches holes");
        }
        let mut core = Core::serving(&file.volume);
        let data = core.buffer(MIB as usize, 1);
        core.run(5 * MIB, MIB, write(data)).unwrap();
        core.run(4 * MIB, 4 * MIB, copy(512)).unwrap();
        assert!(std::fs::metadata(&file.path).unwrap().blocks() * 512 < MIB / 2);
    });
}

#[test]
fn copies_that_are_cancelled_give_their_buffers_back() {
    on_both_paths(|| {
        let file = file(64 * MIB, 512);
        let mut core = Core::serving(&file.volume);
        for _ in 0..3 {
            (0..8).for_each(|tag| core.start(tag, tag * 4 * MIB, 4 * MIB, copy(48 * MIB + 512)));
            core.volumes.cancel(OWNER, |_| true);
            (0..8).for_each(|_| assert_eq!(core.wait(OWNER).result, Err(VolumeError::Cancelled)));
        }
        core.run(0, 4 * MIB, Operation::Verify).unwrap();
    });
}

#[test]
fn nothing_is_copied_from_or_verified_in_a_file_that_was_shortened() {
    on_both_paths(|| {
        let file = file(4 * MIB, 512);
        let mut core = Core::serving(&file.volume);
        std::fs::File::options().write(true).open(&file.path).unwrap().set_len(4 * MIB - 512).unwrap();
        assert_eq!(core.run(0, MIB, copy(3 * MIB)), Err(VolumeError::Truncated));
        assert_eq!(core.run(0, MIB, Operation::Verify), Err(VolumeError::Truncated));
    });
}
