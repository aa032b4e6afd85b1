//! Snapshots and rollback of file volumes, on real XFS and btrfs.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, mpsc};
use std::thread;

use rocewell_engine::Time;
use rocewell_volume::{
    Demand, Operation, Pause, RollbackSource, SnapshotError, SnapshotPlace, SyncRecord, Volume, reflink,
    shortfalls,
};
use support::filesystem::{Filesystem, Kind, SMALLEST_BYTES};

use crate::harness::*;

const PAGE: u64 = 4096;

pub fn on(kinds: &[Kind], test: impl Fn(&Path, &mut Filesystem)) {
    for &kind in kinds {
        let directory = directory();
        let place = directory.path().canonicalize().unwrap().join("mounted");
        let Some(mut filesystem) = Filesystem::mount(kind, SMALLEST_BYTES, &place) else { continue };
        println!("on {kind:?}");
        test(&place, &mut filesystem);
    }
}

pub const BOTH: &[Kind] = &[Kind::Xfs, Kind::Btrfs];

/// Every other page has data, and so is an extent. So has the last byte.
fn fragmented(path: &Path, size: u64, block_size: u32) -> Arc<Volume> {
    let file = File::create_new(path).unwrap();
    reflink::disable_cow(&file).unwrap();
    file.write_all_at(&[0xee], size - 1).unwrap();
    for offset in (0..size - PAGE).step_by(2 * PAGE as usize) {
        file.write_all_at(&[0xee; PAGE as usize], offset).unwrap();
    }
    file.sync_all().unwrap();
    drop(file);
    open_file(path, None, block_size, false).unwrap().into()
}

fn new_place(path: &Path) -> SnapshotPlace {
    SnapshotPlace::File(File::create_new(path).unwrap())
}

/// Of a volume that no core serves.
pub fn snapshot(volume: &Volume, path: &Path) -> Result<PathBuf, SnapshotError> {
    volume.snapshot(&new_place(path), &Pause::new(volume.size(), 0), || {}).and(Ok(path.into()))
}

fn roll_back(volume: &Volume, path: &Path) -> Result<(), SnapshotError> {
    volume.roll_back(&RollbackSource::File(File::open(path).unwrap()), &Pause::new(volume.size(), 0), || {})
}

fn overwrite(volume: &Arc<Volume>) {
    let mut core = Core::serving(volume);
    let data = core.buffer(MIB as usize, 7);
    for offset in (0..volume.size()).step_by(MIB as usize) {
        core.run(offset, MIB.min(volume.size() - offset), write(data)).unwrap();
    }
}

fn exclusive_bytes(path: &Path) -> u64 {
    reflink::exclusive_bytes(&File::open(path).unwrap()).unwrap()
}

const CHAINS: usize = 8;

/// Each chain has blocks of its own, and its write `n` begins on core `n % 2` once `n - 1` is acknowledged.
#[derive(Default)]
struct Chains {
    acknowledged: [AtomicU64; CHAINS],
    is_over: AtomicBool,
}

impl Chains {
    fn offset(volume: &Volume, chain: usize, stamp: u64) -> u64 {
        let block_size = u64::from(volume.block_size());
        let place = fastrand::Rng::with_seed(stamp << 8 | chain as u64)
            .u64(..volume.size() / block_size / CHAINS as u64);
        (place * CHAINS as u64 + chain as u64) * block_size
    }

    fn now(&self) -> [u64; CHAINS] {
        self.acknowledged.each_ref().map(|stamp| stamp.load(SeqCst))
    }

    fn write_on(&self, parity: u64, volume: &Arc<Volume>, pauses: &mpsc::Receiver<Arc<Pause>>) {
        let (mut core, length) = (Core::serving(volume), volume.block_size() as usize);
        let (buffers, mut is_busy) = ([(); CHAINS].map(|()| core.buffer(length, 0)), [false; CHAINS]);
        while !self.is_over.load(SeqCst) || is_busy.contains(&true) {
            pauses.try_iter().for_each(|pause| core.volumes.pause(ID, pause));
            for (chain, stamp) in self.now().map(|stamp| stamp + 1).into_iter().enumerate() {
                if stamp % 2 == parity && !is_busy[chain] && !self.is_over.load(SeqCst) {
                    (0..length).step_by(8).for_each(|offset| buffers[chain].write(offset, &stamp));
                    core.start(
                        chain as u64,
                        Self::offset(volume, chain, stamp),
                        length as u64,
                        write(buffers[chain]),
                    );
                    is_busy[chain] = true;
                }
            }
            if core.progress(Time::now()) == 0 {
                thread::sleep(std::time::Duration::from_micros(50));
            }
            while let Some(completion) = core.volumes.next_completion(OWNER) {
                completion.result.unwrap();
                is_busy[completion.tag as usize] = false;
                self.acknowledged[completion.tag as usize].fetch_add(1, SeqCst);
            }
        }
    }

    /// How many writes of each chain `content` has, which must be all up to the latest.
    fn prefixes(volume: &Volume, mut expected: Vec<u8>, content: &[u8]) -> [u64; CHAINS] {
        let (length, mut latest) = (volume.block_size() as usize, [0; CHAINS]);
        for (index, block) in content.chunks(length).enumerate() {
            let stamp = u64::from_ne_bytes(block[..8].try_into().unwrap());
            latest[index % CHAINS] = latest[index % CHAINS].max(if stamp >> 32 == 0 { stamp } else { 0 });
        }
        for (chain, stamp) in
            (0..CHAINS).flat_map(|chain| (1..=latest[chain]).map(move |stamp| (chain, stamp)))
        {
            let offset = Self::offset(volume, chain, stamp) as usize;
            expected[offset..offset + length].copy_from_slice(&stamp.to_ne_bytes().repeat(length / 8));
        }
        assert!(expected == content, "it is not the volume as it was after {latest:?}");
        latest
    }
}

struct End<'a>(&'a Chains);

impl Drop for End<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
    }
}

#[test]
fn a_snapshot_under_writes_on_two_cores_is_a_prefix_of_their_history() {
    on(BOTH, |place, _| {
        for (size, block_size, has_cache) in [(16 * MIB, 4096, false), (16 * MIB + 1536, 512, true)] {
            let (path, chains) = (place.join(block_size.to_string()), &Chains::default());
            let volume = &fragmented(&path, size, block_size);
            let original = fs::read(&path).unwrap();
            volume.set_write_cache(has_cache);
            let taken = thread::scope(|scope| {
                let _end = End(chains);
                let cores = [0, 1].map(|parity| {
                    let (sender, pauses) = mpsc::channel();
                    scope.spawn(move || chains.write_on(parity, volume, &pauses));
                    sender
                });
                [0, 1, 2, 3, 4, 5].map(|round| {
                    let (copy, pause) =
                        (path.with_extension(round.to_string()), Arc::new(Pause::new(size, 2)));
                    let (earlier, deadline) = (chains.now(), Time::now() + TIME_LIMIT);
                    while chains.now().iter().zip(earlier).any(|(now, earlier)| *now < earlier + 4) {
                        assert!(Time::now() < deadline, "the writes do not go on");
                        thread::yield_now();
                    }
                    let (before, announce) =
                        (chains.now(), || cores.iter().for_each(|core| core.send(pause.clone()).unwrap()));
                    volume.snapshot(&new_place(&copy), &pause, announce).unwrap();
                    (copy, before, chains.now())
                })
            });
            for (copy, before, after) in taken {
                let has = Chains::prefixes(volume, original.clone(), &fs::read(copy).unwrap());
                let is_in_time = |chain: usize| (before[chain]..=after[chain] + 1).contains(&has[chain]);
                assert!((0..CHAINS).all(is_in_time), "{has:?} is not between {before:?} and {after:?}");
            }
            assert_eq!(Chains::prefixes(volume, original, &fs::read(&path).unwrap()), chains.now());
        }
    });
}

#[test]
fn a_rollback_restores_data_and_holes_in_place_and_zeroes_the_rest() {
    on(BOTH, |place, _| {
        for size in [4 * MIB, 4 * MIB + 1536] {
            let path = place.join(size.to_string());
            let volume = fragmented(&path, size, 512);
            let (mut expected, fingerprint) = (fs::read(&path).unwrap(), volume.fingerprint());
            let copy = snapshot(&volume, &path.with_extension("snapshot")).unwrap();
            for size in [size, 6 * MIB + 512] {
                expected.resize(volume.grow(size).unwrap() as usize, 0);
                overwrite(&volume);
                for _repeated in 0..2 {
                    roll_back(&volume, &copy).unwrap();
                    assert!(fs::read(&path).unwrap() == expected);
                    assert!(
                        exclusive_bytes(&path) <= PAGE
                            && fs::metadata(&path).unwrap().blocks() * 512 < 3 * MIB
                    );
                }
                let mut core = Core::serving(&volume);
                let with = core.buffer(512, 0xee);
                core.run(0, 512, Operation::Compare { with }).unwrap();
            }
            assert_eq!(volume.inspect().unwrap().damage, None);
            drop(volume);
            assert_eq!(open(&path, None).fingerprint(), fingerprint);
        }
    });
}

#[test]
fn a_rollback_needs_no_free_space_and_survives_a_power_cut() {
    on(&[Kind::Xfs], |place, filesystem| {
        let path = place.join("volume");
        let volume = fragmented(&path, 16 * MIB, 4096);
        let (expected, copy) =
            (fs::read(&path).unwrap(), snapshot(&volume, &place.join("snapshot")).unwrap());
        overwrite(&volume);
        // Cloning the first half then frees nothing, and needs room for the records of its extents.
        Core::serving(&volume).run(0, 8 * MIB, Operation::Discard).unwrap();
        let (filler, mut end) = (File::create_new(place.join("filler")).unwrap(), 0);
        for step in [MIB, PAGE] {
            while rustix::fs::fallocate(&filler, rustix::fs::FallocateFlags::empty(), end, step).is_ok() {
                end += step;
            }
        }
        roll_back(&volume, &copy).unwrap();
        filesystem.cut_power();
        drop((volume, filler));
        filesystem.restore_power();
        assert!(fs::read(&path).unwrap() == expected);
    });
}

#[test]
fn a_rollback_that_cannot_succeed_changes_nothing() {
    on(BOTH, |place, _| {
        let (path, larger, elsewhere) = (place.join("volume"), place.join("larger"), file(MIB, 4096));
        let volume = fragmented(&path, MIB, 4096);
        let before = fs::read(&path).unwrap();
        fs::write(&larger, vec![1; 2 * MIB as usize]).unwrap();
        assert!(matches!(roll_back(&volume, &larger), Err(SnapshotError::TooLarge { .. })));
        assert!(matches!(roll_back(&volume, &elsewhere.path), Err(SnapshotError::File(_))));
        drop(volume);
        let volume = open_file(&path, None, 4096, true).unwrap();
        let copy = snapshot(&volume, &place.join("snapshot")).unwrap();
        assert!(matches!(roll_back(&volume, &copy), Err(SnapshotError::ReadOnly)));
        assert!(fs::read(&path).unwrap() == before && fs::read(copy).unwrap() == before);
    });
}

#[test]
fn a_volume_that_has_lost_writes_gets_no_snapshot() {
    on(BOTH, |place, _| {
        let path = place.join("truncated");
        let volume = fragmented(&path, MIB, 4096);
        let shorten = || {
            [PAGE, MIB]
                .map(|length| File::options().write(true).open(&path).unwrap().set_len(length).unwrap())
        };
        let outcome =
            volume.snapshot(&new_place(&place.join("during")), &Pause::new(MIB, 0), || _ = shorten());
        assert!(matches!(outcome, Err(SnapshotError::Damaged)));
        assert!(matches!(snapshot(&volume, &place.join("after")), Err(SnapshotError::Damaged)));

        let volume = fragmented(&place.join("unsynced"), MIB, 4096);
        let record = SyncRecord::new(tempfile::tempfile().unwrap().into());
        record.set(libc::EIO).unwrap();
        volume.disk().unwrap().attach_record(record);
        assert!(matches!(snapshot(&volume, &place.join("lost")), Err(SnapshotError::SyncFailed(_))));
    });
}

#[test]
fn ext4_has_no_snapshots() {
    on(&[Kind::Ext4], |place, _| {
        let path = place.join("volume");
        let volume = fragmented(&path, MIB, 4096);
        assert!(!reflink::support(&File::open(place).unwrap()).unwrap());
        assert!(matches!(snapshot(&volume, &place.join("snapshot")), Err(SnapshotError::Unsupported)));
        assert!((MIB / 2..MIB).contains(&exclusive_bytes(&path)));
    });
}

#[test]
fn shared_blocks_are_still_to_be_written_and_a_write_takes_no_more_than_its_own() {
    on(BOTH, |place, _| {
        let (path, clone) = (place.join("volume"), place.join("clone"));
        let volume = fragmented(&path, 8 * MIB, 4096);
        let needed = || {
            let demand = |path: &Path, size| Demand { path: path.into(), size, overcommit: false };
            shortfalls(&[demand(&path, None), demand(&place.join("new"), Some(SMALLEST_BYTES))])[1]
                .unwrap()
                .needed
        };
        assert!(reflink::support(&File::open(place).unwrap()).unwrap());
        assert_eq!((exclusive_bytes(&path), needed()), (4 * MIB + PAGE, SMALLEST_BYTES + 4 * MIB - PAGE));
        let copy = File::open(snapshot(&volume, &place.join("snapshot")).unwrap()).unwrap();
        assert_eq!((exclusive_bytes(&path), needed()), (0, SMALLEST_BYTES + 8 * MIB));

        let file = File::create_new(&clone).unwrap();
        reflink::match_cow(&file, &copy).and_then(|()| reflink::clone_file(&file, &copy)).unwrap();
        for (path, volume) in [(&path, volume), (&clone, open(&clone, None).into())] {
            let (mut core, blocks) = (Core::serving(&volume), || fs::metadata(path).unwrap().blocks());
            let (data, before) = (core.buffer(PAGE as usize, 1), blocks());
            (0..8).for_each(|index| core.run(index * MIB, PAGE, write(data)).unwrap());
            assert_eq!(exclusive_bytes(path), 8 * PAGE);
            assert!(blocks().abs_diff(before) * 512 < 16 * PAGE, "{before} sectors have become {}", blocks());
        }
    });
}
