//! Copy and Verify.

use rocewell_wire::nvme::CopyRange;
use rocewell_wire::nvme::identify::{Controller as Id, Namespace, NvmController, cns};

use support::disk::{DiskState, with_disk, with_disk_at};
use support::nvme::*;

/// A command and its list. Ranges are a first block and a count.
pub fn copy_command(nsid: u32, to: u64, ranges: &[(u64, u32)]) -> (Command, Vec<u8>) {
    let range = |&(lba, blocks): &(u64, u32)| CopyRange {
        lba: lba.into(),
        nlb: ((blocks - 1) as u16).into(),
        ..CopyRange::default()
    };
    let list = Vec::from_iter(ranges.iter().map(range));
    (Command::io(nvm::COPY, nsid, to, list.len() as u32), list.as_bytes().to_vec())
}

pub fn copy(queue: &mut Queue, nsid: u32, to: u64, ranges: &[(u64, u32)]) -> Answer {
    let (command, list) = copy_command(nsid, to, ranges);
    let carry = if list.len() <= BLOCK && fastrand::bool() { Data::InCapsule } else { Data::Out };
    queue.run(command, carry(&list))
}

pub fn verify(queue: &mut Queue, nsid: u32, lba: u64, blocks: u32) -> Status {
    queue.run(Command::io(nvm::VERIFY, nsid, lba, blocks), Data::None).status
}

#[test]
fn ranges_are_copied_in_order_each_as_if_it_were_read_first() {
    const SPAN: usize = 1024;
    on_both(&[MIXED], |_, host| {
        let (mut controller, mut random) = (host.connect("mixed"), fastrand::Rng::with_seed(7));
        let mut queue = controller.io_queue();
        for nsid in [RAM, FILE] {
            let mut model = pattern(nsid.into(), SPAN * BLOCK);
            for (index, part) in model.chunks(MIB).enumerate() {
                queue.write(nsid, (index * MIB / BLOCK) as u64, part).ok();
            }
            for (count, longest) in [(1, 1), (1, 700), (1, 700), (3, 300), (128, 4)] {
                let ranges = Vec::from_iter((0..count).map(|_| {
                    let blocks = random.usize(longest / 2 + 1..=longest);
                    (random.usize(..=SPAN - blocks) as u64, blocks as u32)
                }));
                let total = ranges.iter().map(|(_, blocks)| *blocks as usize).sum::<usize>();
                let mut to = random.usize(..=SPAN - total);
                assert_eq!(copy(&mut queue, nsid, to as u64, &ranges).ok().result, 0);
                for (from, blocks) in ranges.iter().map(|&(from, blocks)| (from as usize, blocks as usize)) {
                    model.copy_within(from * BLOCK..(from + blocks) * BLOCK, to * BLOCK);
                    to += blocks;
                }
                let stored = (0..SPAN as u64).step_by(256).flat_map(|lba| queue.read(nsid, lba, 256));
                assert!(Vec::from_iter(stored) == model, "namespace {nsid}, {count} ranges");
            }
        }
    });
}

#[test]
fn the_limits_in_identify_are_the_true_ones_and_a_refused_copy_changes_nothing() {
    on_both(&[MIXED], |_, host| {
        let mut controller = host.connect("mixed");
        let id: Namespace = controller.identify(cns::NAMESPACE, RAM);
        assert_eq!(controller.identify::<Id>(cns::CONTROLLER, 0).ocfs, 1);
        let (longest, most) = (u32::from(id.mssrl.get()), usize::from(id.msrc) + 1);
        assert_eq!((longest, id.mcl.get(), most), (BLOCKS as u32, BLOCKS as u32, 128));
        let mut queue = controller.io_queue();
        copy(&mut queue, RAM, 0, &[(0, longest)]).ok();
        queue.write(RAM, 0, &[[0; BLOCK], [1; BLOCK]].concat()).ok();
        for (to, ranges, status) in [
            (0, vec![(1, 1), (BLOCKS, 1)], Status::LBA_OUT_OF_RANGE),
            (0, vec![(1, 1), (u64::MAX, 2)], Status::LBA_OUT_OF_RANGE),
            (BLOCKS - 1, vec![(1, 1), (1, 1)], Status::LBA_OUT_OF_RANGE),
            (u64::MAX, vec![(1, 2)], Status::LBA_OUT_OF_RANGE),
            (0, vec![(1, 1), (0, longest)], Status::COMMAND_SIZE_LIMIT_EXCEEDED),
            (0, vec![(1, 1 << 16); most], Status::COMMAND_SIZE_LIMIT_EXCEEDED),
            (0, vec![(1, 1); most + 1], Status::COMMAND_SIZE_LIMIT_EXCEEDED),
        ] {
            assert_eq!(copy(&mut queue, RAM, to, &ranges).status, status.do_not_retry(), "{to} {ranges:?}");
        }
        let (command, list) = copy_command(RAM, 0, &[(1, 1), (1, 1)]);
        let short = queue.run(command, Data::InCapsule(&list[..CopyRange::SIZE]));
        assert_eq!(short.status, Status::SGL_LENGTH_INVALID.do_not_retry());
        let in_format_2 = Command { cdw12: (1 | 2 << 8).into(), ..command };
        assert_eq!(
            queue.run(in_format_2, Data::InCapsule(&list)).status,
            Status::INVALID_FIELD.do_not_retry()
        );
        assert!(is_zero(&queue.read(RAM, 0, 1)));
    });
}

#[test]
fn verify_reads_the_store_up_to_its_stated_limit_and_write_zeroes_may_exceed_its_own() {
    with_disk_at(libc::SYS_pread64, |disk| {
        on_both(&[MIXED], |_, host| {
            let mut controller = host.connect("mixed");
            let mut queue = controller.io_queue();
            let limits: NvmController = controller.identify(cns::COMMAND_SET_CONTROLLER, 0);
            assert_eq!((limits.vsl, limits.wzsl), (8, 8));
            for nsid in [RAM, FILE] {
                assert_eq!(verify(&mut queue, nsid, 1, 256), Status::SUCCESS);
                assert_eq!(verify(&mut queue, nsid, 0, 257), Status::INVALID_FIELD.do_not_retry());
                queue.run(Command::io(nvm::WRITE_ZEROES, nsid, 0, BLOCKS as u32), Data::None).ok();
                assert_eq!(
                    verify(&mut queue, nsid, 1, BLOCKS as u32),
                    Status::LBA_OUT_OF_RANGE.do_not_retry()
                );
            }
            disk.set(DiskState::Failing(libc::EIO));
            assert_eq!(verify(&mut queue, FILE, 0, 1), Status::UNRECOVERED_READ_ERROR);
            disk.set(DiskState::Working);
        });
    });
}

#[test]
fn a_copy_that_fails_names_its_first_range_not_copied_and_one_that_stalls_holds_up_nothing_else() {
    with_disk(|disk| {
        on_both(&[MIXED], |_, host| {
            let mut controller = host.connect("mixed");
            let mut queue = controller.io_queue();
            queue.write(FILE, 1, &[7; BLOCK]).ok();
            // Zeroes are not written, so the first range needs no disk.
            let (command, list) = copy_command(FILE, 100, &[(0, 1), (1, 1)]);
            disk.set(DiskState::Failing(libc::ENOSPC));
            let answer = queue.run(command, Data::InCapsule(&list));
            assert_eq!((answer.status, answer.result), (Status::CAPACITY_EXCEEDED, 1));

            disk.set(DiskState::Stalled);
            let cid = queue.submit(command, Data::InCapsule(&list));
            disk.wait_for_stalled_call();
            prove_alive(&mut queue, RAM);
            assert_eq!(queue.read(FILE, 1, 1), [7; BLOCK], "its source can be read");
            disk.set(DiskState::Working);
            queue.wait(cid).ok();
            assert_eq!(queue.read(FILE, 101, 1), [7; BLOCK]);
        });
    });
}
