//! When a preempt completes, none of the victim's writes can still land.

use std::thread;

use support::direct::client::{self, Nic, Reply, message, word};
use support::disk::{DiskState, with_disk};

use crate::common::*;

/// The first host holds it, and the second is registered.
fn victim_and_survivor(site: &Site, transport: Transport, nsid: u32, kind: Type) -> [Node; 2] {
    let [mut victim, mut survivor] = [1, 2].map(|number| Node::new(site, number, transport, ("mixed", nsid)));
    victim.reserve(kind);
    survivor.register();
    [victim, survivor]
}

#[test]
fn a_preempt_waits_for_a_write_that_is_with_the_disk_even_if_its_host_has_left() {
    with_disk(|disk| {
        with_appliance(&[], |site, _| {
            for (aborts, leaves) in [(true, false), (false, false), (true, true)] {
                let [mut victim, mut survivor] = victim_and_survivor(site, Tcp, FILE, ExclusiveAccess);
                let (mut watcher, data) = (Node::new(site, 1, Rdma, ("mixed", FILE)), pattern(1, BLOCK));
                victim.queue.write(FILE, 9, &[0; BLOCK]).ok();
                disk.set(DiskState::Stalled);
                victim.queue.start_write(FILE, 9, &data);
                disk.wait_for_stalled_call();
                let _stays = (!leaves).then_some(victim);
                let preempt =
                    survivor.start(Request::Preempt { key: 2, victim: 1, kind: ExclusiveAccess, aborts });
                wait_for("new commands to be refused", || (watcher.try_read() == CONFLICT).then_some(()));
                expect_no_answer_yet(&mut survivor);

                let [mut neighbour] = nodes(site, RAM);
                neighbour.reserve(WriteExclusive);
                prove_alive(&mut neighbour.queue, RAM);
                disk.set(DiskState::Working);
                survivor.queue.wait(preempt).ok();
                assert!(std::fs::read(site.path("file")).unwrap()[9 * BLOCK..][..BLOCK] == data);
                survivor.clear();
            }
        });
    });
}

#[test]
fn a_copy_that_is_under_way_goes_no_further_after_a_preempt() {
    with_disk(|disk| {
        with_appliance(&[], |site, _| {
            let [mut victim, mut survivor] = victim_and_survivor(site, Tcp, FILE, ExclusiveAccess);
            victim.queue.write(FILE, 0, &pattern(1, BLOCK)).ok();
            disk.set(DiskState::Stalled);
            // Eight ranges, each of the first block.
            let copy = victim.queue.submit(Command::io(COPY, FILE, 100, 8), Data::InCapsule(&[0; 8 * 32]));
            disk.wait_for_stalled_call();
            let preempt = survivor.start(survivor.fencing(1, ExclusiveAccess));
            wait_for("new commands to be refused", || (victim.try_read() == CONFLICT).then_some(()));
            expect_no_answer_yet(&mut survivor);
            disk.set(DiskState::Working);
            survivor.queue.wait(preempt).ok();
            assert_eq!(victim.queue.wait(copy).status.cause(), PREEMPTED);
            assert!(is_zero(&survivor.queue.read(FILE, 101, 7)));
        });
    });
}

/// A victim that hangs must not hold the preempt up. That it is admitted again must not revive what was aborted.
#[test]
fn a_write_whose_data_is_still_to_come_never_lands_even_if_its_host_registers_again() {
    with_appliance(&[], |site, appliance| {
        let kind = WriteExclusiveRegistrantsOnly;
        for (nsid, transport) in [(RAM, Tcp), (RAM, Rdma), (FILE, Tcp), (FILE, Rdma)] {
            for returns in [false, true] {
                let [mut victim, mut survivor] = victim_and_survivor(site, transport, nsid, kind);
                let (stale, new) = (pattern(1, 16 * BLOCK), pattern(2, 16 * BLOCK));
                let buffers = || buffers_in_use(appliance);
                wait_for("the buffers to come back", || (buffers() == 0).then_some(()));
                victim.queue.listen(false);
                let write = victim.queue.start_write(nsid, 0, &stale);
                wait_for("the write to wait for its data", || (buffers() > 0).then_some(()));
                survivor.fence(1, kind);
                survivor.queue.write(nsid, 0, &new).ok();
                if returns {
                    Node::new(site, 1, Tcp, ("mixed", nsid)).register();
                }
                victim.queue.listen(true);
                let case = format!("namespace {nsid}, {transport:?}, registers again: {returns}");
                assert_eq!(victim.queue.wait(write).status.cause(), PREEMPTED, "{case}");
                assert!(survivor.queue.read(nsid, 0, 16) == new, "{case}");
                survivor.clear();
            }
        }
    });
}

fn buffers_in_use(appliance: &Appliance<'_>) -> u64 {
    let stats = appliance.stats();
    stats["pools"].as_object().unwrap().values().map(|pool| pool["buffers_in_use"].as_u64().unwrap()).sum()
}

#[test]
fn the_first_half_of_a_fused_pair_does_not_carry_the_second_past_a_preempt() {
    with_appliance(&[], |site, _| {
        let [mut victim, mut survivor] = victim_and_survivor(site, Tcp, RAM, WriteExclusive);
        let half =
            |flag, opcode| Command { flags: Command::FLAGS_SGL | flag, ..Command::io(opcode, RAM, 0, 1) };
        let queue = &mut victim.queue;
        let compare = queue.submit(half(Command::FLAGS_FUSE_FIRST, nvm::COMPARE), Data::Out(&[0; BLOCK]));
        let write = queue.submit(half(Command::FLAGS_FUSE_SECOND, nvm::WRITE), Data::InCapsule(&[1; BLOCK]));
        let r2t = queue.tcp().r2t();
        survivor.fence(1, WriteExclusive);
        queue.tcp().send_data(&r2t);
        let statuses = [compare, write].map(|cid| queue.wait(cid).status);
        assert!(statuses.iter().all(|status| !status.is_success()), "{statuses:?}");
        assert!(is_zero(&survivor.queue.read(RAM, 0, 1)));
    });
}

#[test]
fn a_direct_write_whose_data_is_still_to_come_never_lands() {
    with_appliance(&[], |site, appliance| {
        let ([mut holder], mut nic) = (nodes(site, RAM), Nic::new());
        let _channel = nic.session(site, "mixed", 0, 4);
        nic.memory().fill(7);
        nic.send(0, &message(client::WRITE, 16 * BLOCK as u32, 0, 0));
        wait_for("the write to wait for its data", || (buffers_in_use(appliance) > 0).then_some(()));
        holder.reserve(WriteExclusive);
        let Reply::Message(reply) = nic.reply() else { panic!("the reply is not a message") };
        assert_eq!((word(&reply, 16), word(&reply, 40)), DIRECT_CONFLICT);
        assert!(is_zero(&holder.queue.read(RAM, 0, 16)));
    });
}

#[test]
fn writes_that_wait_for_a_rate_limit_do_not_land_after_a_preempt() {
    let site = site(&[&MIXED.replace("size =", "max_iops = 100\nsize =")]);
    let _appliance = serve(&site);
    let [mut victim, mut survivor] = victim_and_survivor(&site, Tcp, RAM, WriteExclusive);
    (0..127).for_each(|lba| _ = victim.queue.start_write(RAM, lba, &[1; BLOCK]));
    victim.queue.next_answer().unwrap().ok();
    survivor.fence(1, WriteExclusive);
    let left = survivor.queue.read(RAM, 0, 127);
    let landed = 1 + (1..127).filter(|_| victim.queue.next_answer().unwrap().status.is_success()).count();
    assert!(survivor.queue.read(RAM, 0, 127) == left);
    assert_eq!(left.chunks(BLOCK).filter(|block| !is_zero(block)).count(), landed);
}

/// Writes ever new data to the first 32 blocks, eight commands at a time, until one is refused.
fn write_until_fenced(queue: &mut Queue, nsid: u32) {
    loop {
        let start = |index: u64| {
            queue.start_write(nsid, 4 * index, &[fastrand::u8(1..); 4 * BLOCK][..BLOCK << (index % 3)])
        };
        let cids = Vec::from_iter((0..8).map(start));
        let statuses = Vec::from_iter(cids.into_iter().map(|cid| queue.wait(cid).status));
        let is_due =
            |status: &Status| [Status::SUCCESS, CONFLICT].contains(status) || status.cause() == PREEMPTED;
        assert!(statuses.iter().all(is_due), "{statuses:?}");
        if statuses.contains(&CONFLICT) {
            return;
        }
    }
}

#[test]
fn what_the_survivor_writes_stays_though_the_victim_was_writing_on_every_core() {
    with_appliance(&[], |site, appliance| {
        for nsid in [RAM, FILE] {
            let mut survivor = Node::new(site, 2, Tcp, ("mixed", nsid));
            let mut paths =
                [Tcp, Tcp, Rdma, Rdma].map(|transport| Node::new(site, 1, transport, ("mixed", nsid)));
            appliance
                .status_when("both cores", |status| io_queues_by_core(status).iter().all(|count| *count > 1));
            survivor.reserve(WriteExclusiveAllRegistrants);
            for _ in 0..15 {
                paths[0].register();
                thread::scope(|scope| {
                    paths
                        .iter_mut()
                        .for_each(|path| _ = scope.spawn(|| write_until_fenced(&mut path.queue, nsid)));
                    wait_for("the load", || (!is_zero(&survivor.queue.read(nsid, 28, 1))).then_some(()));
                    survivor.fence(1, WriteExclusiveAllRegistrants);
                    survivor.queue.run(Command::io(nvm::WRITE_ZEROES, nsid, 0, 32), Data::None).ok();
                });
                assert!(is_zero(&survivor.queue.read(nsid, 0, 32)));
            }
        }
    });
}

#[test]
fn a_host_that_floods_a_volume_with_changes_cannot_refuse_its_own_preempt() {
    with_disk(|disk| {
        with_appliance(&[], |site, _| {
            let [mut victim, mut survivor] = victim_and_survivor(site, Tcp, FILE, ExclusiveAccess);
            disk.set(DiskState::Stalled);
            victim.queue.start_write(FILE, 9, &pattern(1, BLOCK));
            disk.wait_for_stalled_call();
            // A preempt waits for the disk, so all after it wait too.
            victim.start(Request::Preempt { key: 1, victim: 9, kind: ExclusiveAccess, aborts: false });
            let flood =
                Vec::from_iter((0..100).map(|_| victim.start(Request::Register { key: 1, persists: None })));
            assert_eq!(victim.queue.wait(flood[99]).status, Status::NAMESPACE_NOT_READY);
            let preempt = survivor.start(survivor.fencing(1, ExclusiveAccess));
            expect_no_answer_yet(&mut survivor);
            disk.set(DiskState::Working);
            survivor.queue.wait(preempt).ok();
            assert_eq!(survivor.report().keys.len(), 1);
        });
    });
}
