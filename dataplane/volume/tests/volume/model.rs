//! Every operation, on every backend, against a byte array.

use std::sync::Arc;

use rocewell_engine::allocations;
use rocewell_volume::{Operation, Request, Volume, VolumeError, VolumeId};

use crate::harness::*;

const TRANSFER_MAX: usize = 400 << 10;

/// Starts from zeroes, and returns what the volume should hold at the end.
pub fn agrees_with_model(volume: &Arc<Volume>) -> Vec<u8> {
    let seed = fastrand::u64(..);
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let mut core = Core::serving(volume);
    let buffers = [core.buffer(TRANSFER_MAX, 0), core.buffer(TRANSFER_MAX, 0)];
    let (size, block) = (volume.size() as usize, volume.block_size() as usize);
    let mut noise = vec![0; 2 * TRANSFER_MAX];
    random.fill(&mut noise);
    let mut model = vec![0u8; size];
    let allocated = allocations::on_this_thread();
    for _ in 0..400 {
        let kind = random.u8(..11);
        let longest = if random.bool() {
            4 * block
        } else if kind >= 6 {
            size
        } else {
            TRANSFER_MAX
        };
        let length = random.usize(1..=longest / block) * block;
        let offset = random.usize(..=(size - length) / block) * block;
        let near = (offset + random.usize(..8) * block).saturating_sub(4 * block).min(size - length);
        let from = if random.bool() { near } else { random.usize(..=(size - length) / block) * block };
        if kind >= 8 {
            model.copy_within(from..from + length, offset);
        }
        let stored = &mut model[offset..offset + length];
        let mut run = |operation| core.run(offset as u64, length as u64, operation);
        let (durable, first) = (random.u8(..16) == 0, random.usize(..2));
        let (old, new) = (buffers[first], buffers[1 - first]);
        let start = random.usize(..TRANSFER_MAX);
        new.write(0, &noise[start..start + TRANSFER_MAX]);
        match kind {
            0 | 1 => {
                run(Operation::Read { into: new }).unwrap();
                old.write(0, stored);
                assert!(new.first(length).same_bytes(old.first(length)));
            }
            2 | 3 => {
                run(Operation::Write { from: new, durable }).unwrap();
                new.first(length).copy_to_slice(stored);
            }
            4 | 5 => {
                old.write(0, stored);
                let (differs, at) = (random.bool(), random.usize(..length));
                old.write(at, &(stored[at] ^ u8::from(differs)));
                let expected = if differs { Err(VolumeError::Miscompare) } else { Ok(()) };
                assert_eq!(run(Operation::Compare { with: old }), expected);
                assert_eq!(run(Operation::CompareAndWrite { expect: old, replace: new, durable }), expected);
                if !differs {
                    new.first(length).copy_to_slice(stored);
                }
            }
            8.. => {
                run(Operation::Copy { from: from as u64, durable }).unwrap();
                run(Operation::Verify).unwrap();
            }
            _ => {
                if kind == 6 {
                    run(Operation::Discard).unwrap();
                }
                if kind == 7 || !volume.discard_reads_zeroes() {
                    run(Operation::Zero { deallocate: random.bool(), durable }).unwrap();
                }
                stored.fill(0);
            }
        }
    }
    core.run(0, 0, Operation::Flush).unwrap();
    assert_eq!(allocations::on_this_thread(), allocated, "the core allocated");
    model
}

/// Two cores copy two ranges over each other, and write them. Each range must always hold one write's bytes.
pub fn crossing_copies_end_and_tear_nothing(volume: &Arc<Volume>) {
    const LENGTH: u64 = 256 << 10;
    volume.set_write_cache(true);
    std::thread::scope(|scope| {
        for (from, to) in [(0, MIB), (MIB, 0)] {
            scope.spawn(move || {
                let mut core = Core::serving(volume);
                let data = core.buffer(LENGTH as usize, 0);
                for round in 0..100 {
                    data.fill(2 * round + u8::from(from == 0));
                    core.run(from, LENGTH, write(data)).unwrap();
                    core.run(to, LENGTH, copy(from)).unwrap();
                    core.run(to, LENGTH, Operation::Read { into: data }).unwrap();
                    assert!(data.to_vec() == vec![data.read::<u8>(0); LENGTH as usize], "it is torn");
                }
            });
        }
    });
}

#[test]
fn ram_agrees_with_the_model() {
    for block_size in [192, 512, 4096, 65536] {
        let volume = ram(3 * MIB, block_size);
        assert!(agrees_with_model(&volume) == volume.memory().unwrap().to_vec());
    }
}

#[test]
fn a_file_agrees_with_the_model() {
    on_both_paths(|| {
        for block_size in [192, 512, 4096] {
            let file = file(3 * MIB, block_size);
            assert!(agrees_with_model(&file.volume) == std::fs::read(&file.path).unwrap());
        }
    });
}

#[test]
fn a_test_that_cannot_have_io_uring_fails_or_is_listed_as_left_out() {
    const NAME: &str = "model::a_file_agrees_with_the_model";
    let directory = directory();
    let (list, mut test) = (directory.path().join("skips"), child(NAME));
    assert!(!test.env("ROCEWELL_IO_URING", "off").env_remove("TEST_SKIPS").status().unwrap().success());
    assert!(test.env("TEST_SKIPS", &list).status().unwrap().success());
    assert!(std::fs::read_to_string(list).unwrap().starts_with(&format!("{NAME}: the io_uring half")));
}

/// tmpfs has no `FALLOC_FL_ZERO_RANGE`.
#[test]
fn a_file_that_must_be_written_to_be_zeroed_agrees_with_the_model() {
    on_both_paths(|| {
        let file = file_in(tempfile::tempdir_in("/dev/shm").unwrap(), 3 * MIB, 512);
        assert!(agrees_with_model(&file.volume) == std::fs::read(&file.path).unwrap());
    });
}

#[test]
fn null_forgets_and_reads_zeroes() {
    let mut core = Core::serving(&Arc::new(Volume::null(1 << 50, 512, false).unwrap()));
    let data = core.buffer(4096, 7);
    assert!(core.volumes.try_write(ID, 0, data) && core.volumes.lend(ID, 0, 512).is_none());
    assert_eq!(core.run(0, 4096, Operation::Compare { with: data }), Err(VolumeError::Miscompare));
    core.run(0, 1 << 50, Operation::Discard).unwrap();
    core.run(0, 1 << 40, Operation::Copy { from: 1 << 40, durable: true }).unwrap();
    core.run(0, 1 << 50, Operation::Verify).unwrap();
    core.run(0, 4096, Operation::Read { into: data }).unwrap();
    assert_eq!(data.to_vec(), [0; 4096]);
    core.run(0, 4096, Operation::Compare { with: data }).unwrap();
}

#[test]
fn bad_requests_are_refused_on_every_backend() {
    let directory = directory();
    for volume in [
        Volume::create_ram(MIB, 512, true, rocewell_engine::Hugepages::Auto),
        Volume::null(MIB, 512, true),
        open_file(&directory.path().join("volume"), Some(MIB), 512, true),
    ] {
        let mut core = Core::serving(&Arc::new(volume.unwrap()));
        let data = core.buffer(1024, 1);
        for (offset, length) in
            [(MIB, 512), (MIB - 512, 1024), (u64::MAX - 511, 1024), (1, 512), (0, 1), (0, 2048)]
        {
            assert_eq!(
                core.run(offset, length, Operation::Read { into: data }),
                Err(VolumeError::OutOfRange)
            );
        }
        let swap = Operation::CompareAndWrite { expect: data, replace: data, durable: false };
        for from in [MIB, u64::MAX - 511, 1] {
            assert_eq!(core.run(0, 512, copy(from)), Err(VolumeError::OutOfRange));
        }
        assert_eq!(core.run(0, MIB, Operation::Verify), Ok(()));
        let zero = Operation::Zero { deallocate: true, durable: true };
        for operation in [write(data), swap, Operation::Discard, zero, copy(512)] {
            assert_eq!(core.run(0, 512, operation), Err(VolumeError::ReadOnly));
        }
        assert!(!core.volumes.try_write(ID, 0, data) && core.volumes.lend(ID, MIB - 512, 1024).is_none());
        assert_eq!(core.run(MIB, 0, Operation::Read { into: data }), Ok(()));
        assert_eq!(core.run(u64::MAX, 1, Operation::Flush), Ok(()));
        let elsewhere = Request { volume: VolumeId(9), ..request(0, 0, Operation::Flush) };
        assert_eq!(core.run_request(elsewhere), Err(VolumeError::Gone));
    }
}
