//! Copy by reflink, on real XFS and btrfs.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use rocewell_volume::{Operation, Volume, reflink};
use support::filesystem::Kind;

use crate::harness::*;
use crate::model::{agrees_with_model, crossing_copies_end_and_tear_nothing};
use crate::snapshots::{BOTH, on, snapshot};

/// Its first half has data, of which each MiB has a byte of its own.
fn half_written(path: &Path, size: u64) -> Arc<Volume> {
    let volume = Arc::new(open(path, Some(size)));
    let mut core = Core::serving(&volume);
    let data = core.buffer(MIB as usize, 0);
    for index in 0..size / 2 / MIB {
        data.fill(index as u8 + 1);
        core.run(index * MIB, MIB, write(data)).unwrap();
    }
    volume
}

#[test]
fn a_file_that_shares_its_blocks_agrees_with_the_model() {
    on(BOTH, |place, _| {
        for block_size in [512, 4096] {
            let path = place.join(block_size.to_string());
            let volume = Arc::new(open_file(&path, Some(3 * MIB), block_size, false).unwrap());
            assert!(agrees_with_model(&volume) == fs::read(&path).unwrap());
            assert_eq!(volume.inspect().unwrap().damage, None);
        }
        crossing_copies_end_and_tear_nothing(&Arc::new(open(&place.join("crossed"), Some(2 * MIB))));
    });
}

#[test]
fn a_copy_takes_no_space_and_what_it_shares_is_still_owed() {
    on(BOTH, |place, filesystem| {
        let (path, half) = (place.join("volume"), 16 * MIB);
        let volume = half_written(&path, 2 * half);
        let (before, mut core) = (filesystem.free(), Core::serving(&volume));
        let taken = snapshot(&volume, &place.join("snapshot")).unwrap();
        let first = fs::read(&path).unwrap();
        core.run(half, half, copy(0)).unwrap();
        assert!(before.saturating_sub(filesystem.free()) < half / 8);
        assert!(
            fs::read(&path).unwrap() == first[..half as usize].repeat(2) && fs::read(taken).unwrap() == first
        );
        assert_eq!(reflink::exclusive_bytes(&File::open(&path).unwrap()).unwrap(), 0);

        let data = core.buffer(4096, 0xff);
        core.run(0, 4096, write(data)).unwrap();
        core.run(half, 4096, Operation::Read { into: data }).unwrap();
        assert_eq!(data.to_vec(), [1; 4096], "a write to the source reached the copy");
    });
}

#[test]
fn copies_and_writes_never_make_a_file_of_a_pool_take_more_than_its_size() {
    on(BOTH, |place, filesystem| {
        let (path, size, before) = (place.join("volume"), 32 * MIB, filesystem.free());
        let file = File::create_new(&path).unwrap();
        reflink::disable_cow(&file).unwrap();
        file.write_all_at(&vec![1; size as usize], 0).unwrap();
        file.sync_all().unwrap();
        let mut core = Core::serving(&Arc::new(open(&path, None)));
        core.run(size - 4096, 4096, copy(0)).unwrap();
        let data = core.buffer(MIB as usize, 2);
        (0..size - MIB).step_by(MIB as usize).for_each(|offset| core.run(offset, MIB, write(data)).unwrap());
        assert!(before - filesystem.free() < size + size / 8);
    });
}

#[test]
fn an_acknowledged_copy_survives_a_power_cut() {
    on(&[Kind::Xfs], |place, filesystem| {
        // An offset of 512 cannot be shared.
        for (has_cache, from) in [(false, 0), (true, 0), (false, 512), (true, 512)] {
            let path = place.join(format!("{has_cache}-{from}"));
            let volume = half_written(&path, 8 * MIB);
            volume.set_write_cache(has_cache);
            let operation = Operation::Copy { from, durable: has_cache };
            Core::serving(&volume).run(4 * MIB, 3 * MIB, operation).unwrap();
            filesystem.cut_power();
            drop(volume);
            filesystem.restore_power();
            let (content, length) = (fs::read(&path).unwrap(), 3 * MIB as usize);
            let (source, copied) =
                (&content[from as usize..][..length], &content[4 * MIB as usize..][..length]);
            assert!(source[0] == 1 && source == copied, "{has_cache} {from}");
        }
    });
}
