//! When a file volume syncs, with and without a write cache, and what hosts are told.

use std::thread;

use rocewell_wire::nvme::feature::VOLATILE_WRITE_CACHE;
use rocewell_wire::nvme::identify::{Controller as Id, cns};
use rocewell_wire::nvme::property::{Configuration, csts};

use support::disk::{Disk, DiskState, with_disk_at};
use support::nvme::*;

use crate::copy::copy_command;

const DATA: Data<'static> = Data::InCapsule(&[1; BLOCK]);
const SHUT_DOWN: Configuration = Configuration(Configuration::ENABLED.0 | 1 << 14);

fn with_syncs(test: impl FnOnce(&Disk) + Send) {
    with_disk_at(libc::SYS_fdatasync, test);
}

fn write() -> Command {
    Command::io(nvm::WRITE, FILE, 0, 1)
}

fn with_fua(command: Command) -> Command {
    Command { cdw12: Command::FORCE_UNIT_ACCESS.into(), ..command }
}

fn has_cache(controller: &mut Controller) -> bool {
    controller.identify::<Id>(cns::CONTROLLER, 0).vwc & Id::VWC_PRESENT != 0
}

#[track_caller]
fn expect_sync(disk: &Disk, queue: &mut Queue, command: Command, data: Data<'_>) {
    disk.set(DiskState::Stalled);
    let cid = queue.submit(command, data);
    disk.wait_for_stalled_call();
    prove_alive(queue, RAM);
    assert_eq!(queue.unclaimed(), 0);
    disk.set(DiskState::Working);
    queue.wait(cid).ok();
}

#[test]
fn by_default_there_is_no_cache_and_every_change_waits_for_a_sync() {
    with_syncs(|disk| {
        on_both(&[MIXED], |_, host| {
            let mut controller = host.connect("mixed");
            assert!(!has_cache(&mut controller));
            assert_eq!(
                controller.set_feature(VOLATILE_WRITE_CACHE, 1).status,
                Status::INVALID_FIELD.do_not_retry()
            );
            let mut queue = controller.io_queue();
            expect_sync(disk, &mut queue, write(), DATA);
            expect_sync(disk, &mut queue, Command::io(nvm::WRITE_ZEROES, FILE, 0, 1), Data::None);
            let (copy, list) = copy_command(FILE, 8, &[(0, 1)]);
            expect_sync(disk, &mut queue, copy, Data::InCapsule(&list));
            disk.set(DiskState::Failing(libc::EIO));
            assert_eq!(queue.run(write(), DATA).status, Status::WRITE_FAULT);
            assert_eq!(deallocate(&mut queue, FILE, &[(0, 8)]).status, Status::WRITE_FAULT);
            disk.set(DiskState::Working);
            prove_alive(&mut queue, FILE);
        });
    });
}

#[test]
fn with_a_cache_flush_and_fua_wait_for_a_sync_and_so_does_turning_it_off() {
    with_syncs(|disk| {
        on_both(&[CACHED], |_, host| {
            let mut controller = host.connect("mixed");
            assert!(has_cache(&mut controller));
            let mut queue = controller.io_queue();
            let (copy, list) = copy_command(FILE, 8, &[(0, 1)]);
            for (command, data) in [
                (with_fua(copy), Data::InCapsule(&list)),
                (with_fua(Command::io(nvm::VERIFY, FILE, 0, 1)), Data::None),
                (Command::new(nvm::FLUSH, FILE), Data::None),
                (with_fua(write()), DATA),
                (with_fua(Command::io(nvm::READ, FILE, 0, 1)), Data::In(BLOCK)),
            ] {
                disk.set(DiskState::Stalled);
                queue.run(write(), DATA).ok();
                queue.run(copy, Data::InCapsule(&list)).ok();
                expect_sync(disk, &mut queue, command, data);
            }
            disk.set(DiskState::Stalled);
            let cid = controller.admin.submit(Command::set_features(VOLATILE_WRITE_CACHE, 0), Data::None);
            disk.wait_for_stalled_call();
            controller.status();
            assert_eq!(controller.admin.unclaimed(), 0);
            disk.set(DiskState::Working);
            controller.admin.wait(cid).ok();
            expect_sync(disk, &mut queue, write(), DATA);
            expect_sync(disk, &mut queue, copy, Data::InCapsule(&list));
        });
    });
}

#[test]
fn a_shutdown_syncs_the_cache_and_is_fatal_if_that_fails() {
    with_syncs(|disk| {
        let site = site(&[CACHED]);
        let _appliance = serve(&site);
        for (mood, end) in
            [(DiskState::Working, csts::SHUTDOWN_COMPLETE), (DiskState::Failing(libc::EIO), csts::FATAL)]
        {
            let mut controller = Host::new(&site, Transport::Tcp).connect("mixed");
            controller.io_queue().run(write(), DATA).ok();
            disk.set(DiskState::Stalled);
            controller.configure(SHUT_DOWN);
            disk.wait_for_stalled_call();
            let ending = |status: u32| status & (csts::SHUTDOWN_COMPLETE | csts::FATAL);
            assert_eq!(ending(controller.status()), 0);
            disk.set(mood);
            assert_eq!(
                wait_for("the shutdown", || Some(ending(controller.status())).filter(|it| *it != 0)),
                end
            );
        }
    });
}

#[test]
fn a_cache_is_synced_when_its_volume_loses_it_or_its_export_or_is_removed() {
    let unexported = CACHED.replace(", 'file']", "]");
    for after in [MIXED, &unexported, SCRATCH] {
        with_syncs(|disk| {
            let site = site(&[CACHED]);
            let _appliance = serve(&site);
            Host::new(&site, Transport::Tcp).connect("mixed").io_queue().run(write(), DATA).ok();
            site.configure(&[RDMA_LISTENER, TCP_LISTENER, &after.replace("scratch", "ram")]);
            disk.set(DiskState::Stalled);
            thread::scope(|scope| {
                let reload = scope.spawn(|| site.admin(&["reload"]));
                disk.wait_for_stalled_call();
                disk.set(DiskState::Working);
                assert!(reload.join().unwrap().status.success());
            });
        });
    }
}

#[test]
fn a_host_that_was_told_of_no_cache_writes_through_one_that_comes_later() {
    with_syncs(|disk| {
        let site = site(&[MIXED]);
        let _appliance = serve(&site);
        let mut controller = Host::new(&site, Transport::Tcp).connect("mixed");
        let mut queue = controller.io_queue();
        site.configure(&[RDMA_LISTENER, TCP_LISTENER, CACHED]);
        assert!(site.admin(&["reload"]).status.success());
        expect_sync(disk, &mut queue, write(), DATA);
        assert!(has_cache(&mut Host::new(&site, Transport::Tcp).connect("mixed")));
    });
}

#[test]
fn a_failed_sync_outlives_the_dataplane() {
    with_syncs(|disk| {
        let site = site(&[CACHED]);
        let appliance = serve(&site);
        let host = Host::new(&site, Transport::Tcp);
        let flush =
            || host.connect("mixed").io_queue().run(Command::new(nvm::FLUSH, FILE), Data::None).status;
        assert_eq!(flush(), Status::SUCCESS);
        let mut controller = host.connect("mixed");
        let mut queue = controller.io_queue();
        disk.set(DiskState::Failing(libc::EIO));
        assert_eq!(queue.run(with_fua(write()), DATA).status, Status::WRITE_FAULT);
        disk.set(DiskState::Working);
        appliance.crash("dataplane");
        assert_eq!(flush(), Status::WRITE_FAULT);
    });
}

#[test]
fn a_stop_flushes_caches_and_says_so_if_that_fails() {
    with_syncs(|disk| {
        let site = site(&[CACHED]);
        serve(&site).stop();
        let mut appliance = serve(&site);
        let supervisor = appliance.pid("supervisor");
        disk.set(DiskState::Failing(libc::EIO));
        signal(supervisor, Signal::TERM);
        assert_eq!(appliance.wait().code(), Some(1));
        assert!(site.log().contains("cannot flush volume file: Input/output error"));
    });
}
