//! A verifier against a disk in memory that the tests make misbehave.

use super::*;
use crate::bench::plan::Plan;

const BLOCK: usize = 512;
const UNIT: usize = 2 * BLOCK;
const UNITS: u64 = 8;
const LAYOUT: Layout = Layout { block_size: BLOCK, unit_blocks: 2, blocks: 2 * UNITS };

struct Rig {
    verifier: Verifier,
    disk: Vec<u8>,
}

impl Rig {
    fn new() -> Self {
        Self { verifier: Verifier::new(LAYOUT, false).unwrap(), disk: vec![0; UNITS as usize * UNIT] }
    }

    fn filled() -> Self {
        let mut rig = Self::new();
        (0..UNITS).for_each(|unit| rig.write(unit));
        rig
    }

    fn next_run(&mut self, only_reads: bool) {
        self.verifier = Verifier { run: self.verifier.run + 1, ..Verifier::new(LAYOUT, only_reads).unwrap() };
    }

    fn unit(&mut self, unit: u64) -> &mut [u8] {
        &mut self.disk[unit as usize * UNIT..][..UNIT]
    }

    /// The write is acknowledged, but only its first `stored` bytes reach the disk.
    fn write_partly(&mut self, unit: u64, stored: usize) {
        let (write, buffer) = (Operation { unit, writes: true }, &mut [0; UNIT]);
        self.verifier.start(write, buffer);
        self.unit(unit)[..stored].copy_from_slice(&buffer[..stored]);
        self.verifier.finish(write, buffer).unwrap();
    }

    fn write(&mut self, unit: u64) {
        self.write_partly(unit, UNIT);
    }

    /// The read succeeds, but only its first `moved` bytes reach the buffer.
    fn read_partly(&mut self, unit: u64, moved: usize) -> Result<(), Mismatch> {
        let (read, buffer) = (Operation { unit, writes: false }, &mut [0; UNIT]);
        self.verifier.start(read, buffer);
        buffer[..moved].copy_from_slice(&self.unit(unit)[..moved]);
        self.verifier.finish(read, buffer)
    }

    fn read(&mut self, unit: u64) -> Result<(), Mismatch> {
        self.read_partly(unit, UNIT)
    }

    fn read_all(&mut self) -> Result<(), Mismatch> {
        (0..UNITS).try_for_each(|unit| self.read(unit))
    }
}

#[test]
fn a_good_disk_passes_in_this_run_and_the_next() {
    let mut rig = Rig::new();
    [0, 1, 5, 1].into_iter().for_each(|unit| rig.write(unit));
    for _ in 0..2 {
        assert_eq!(rig.read_all(), Ok(()));
        assert_eq!(rig.verifier.summary(), Summary { checked_blocks: 6, unwritten_blocks: 10 });
        rig.next_run(true);
    }
}

#[test]
fn misplaced_data_is_caught() {
    let mut rig = Rig::filled();
    rig.disk.copy_within(3 * BLOCK..4 * BLOCK, 9 * BLOCK);
    assert_eq!(rig.read_all(), Err(Mismatch::Misplaced { lba: 9, found: 3 }));
    rig.next_run(true);
    assert_eq!(rig.read_all(), Err(Mismatch::Misplaced { lba: 9, found: 3 }));
}

#[test]
fn a_lost_write_is_caught_whatever_it_should_have_replaced() {
    let (mut zeros, mut this_run, mut earlier_run) = (Rig::new(), Rig::filled(), Rig::filled());
    earlier_run.next_run(false);
    for rig in [&mut zeros, &mut this_run, &mut earlier_run] {
        rig.write_partly(2, BLOCK);
        assert_eq!(rig.read(2), Err(Mismatch::Stale { lba: 5 }));
    }
}

#[test]
fn a_later_run_catches_a_lost_write_in_either_order() {
    for mut rig in [Rig::new(), Rig::filled()] {
        rig.next_run(false);
        (0..UNITS).for_each(|unit| rig.write_partly(unit, if unit == 2 { 0 } else { UNIT }));
        for order in [[2, 7], [7, 2]] {
            rig.next_run(true);
            assert_eq!(order.map(|unit| rig.read(unit)), [Ok(()), Err(Mismatch::Stale { lba: 4 })]);
        }
    }
}

#[test]
fn unmoved_data_is_caught_though_the_buffer_held_the_right_bytes() {
    for (moved, lba, offset) in [(0, 6, 0), (BLOCK, 7, 0), (UNIT - 8, 7, BLOCK - 8)] {
        let mut rig = Rig::new();
        rig.write(3);
        assert_eq!(rig.read_partly(3, moved), Err(Mismatch::Unmoved { lba, offset }));
    }
    assert_eq!(Rig::new().read_partly(0, 64), Err(Mismatch::Unmoved { lba: 0, offset: 64 }));
}

#[test]
fn a_torn_block_is_caught() {
    let mut rig = Rig::filled();
    rig.write_partly(0, 256);
    assert_eq!(rig.read(0), Err(Mismatch::Damaged { lba: 0, offset: 256 }));
}

#[test]
fn a_change_to_any_byte_is_caught() {
    let mut rig = Rig::filled();
    rig.next_run(true);
    for at in 0..UNIT {
        rig.unit(1)[at] ^= 0x10;
        assert!(rig.read(1).is_err(), "byte {at}");
        rig.unit(1)[at] ^= 0x10;
    }
}

#[test]
fn only_a_run_that_writes_accepts_foreign_data() {
    let mut rig = Rig::new();
    rig.disk.fill(7);
    assert_eq!(rig.read_all(), Ok(()));
    rig.next_run(true);
    assert_eq!(rig.read_all(), Err(Mismatch::Foreign { lba: 0 }));
}

#[test]
fn reading_back_covers_what_was_written_but_nothing_in_flight() {
    let mut rig = Rig::new();
    [6, 1, 4].into_iter().for_each(|unit| rig.write(unit));
    rig.verifier.start(Operation { unit: 4, writes: true }, &mut [0; UNIT]);
    let mut plan = Plan::read_back(LAYOUT);
    let planned: Vec<_> = std::iter::from_fn(|| plan.next(Some(&rig.verifier))).collect();
    assert_eq!(planned, [1, 6].map(|unit| Operation { unit, writes: false }));
}
