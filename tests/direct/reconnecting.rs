//! Sessions of the library that outlive their connections.
#![allow(unsafe_code)]

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rocewell::block::{Disk, Options, Request, Session};
use rocewell::{ErrorKind, Memory, interruptible};
use rocewell_wire::claim::SIGNATURE;

use support::direct::*;
use support::disk::{DiskState, with_disk};

const SECOND: Duration = Duration::from_secs(1);
const FILE: &str = "[[export]]\nname = 'file'\nvolumes = ['file']\nhosts = 'any'\n\
                    [[volume]]\nname = 'file'\nbackend = 'file'\npath = 'file.img'\nsize = '16MiB'\n";

fn patient() -> Options {
    Options::new().reconnect(TIMEOUT)
}

fn open_all(site: &Site, export: &str, options: &Options) -> [Disk; 3] {
    every_url(site, export).map(|url| Disk::open_with(&url, options).unwrap())
}

#[track_caller]
fn read(disk: &mut Disk, offset: u64, length: usize) -> Vec<u8> {
    let mut found = vec![0xee; length];
    disk.read_at(&mut found, offset).unwrap();
    found
}

type HeldWrite = (TcpStream, Vec<u8>);

/// Between a host and the NVMe/TCP listener.
struct Relay {
    url: String,
    /// How many more writes end their connections. The last of them is kept, with its connection to the target, which stays open.
    cuts: Arc<AtomicUsize>,
    held: Arc<Mutex<Option<HeldWrite>>>,
}

impl Relay {
    /// Without `shows_signature`, the target looks like another vendor's.
    fn new(site: &Site, shows_signature: bool) -> Self {
        let (listener, target) = (TcpListener::bind(site.address(0)).unwrap(), site.address(4420));
        let url = site
            .url("tcp", "scratch")
            .replace(&target.to_string(), &listener.local_addr().unwrap().to_string());
        let relay = Self { url, cuts: Arc::default(), held: Arc::default() };
        let (cuts, held) = (relay.cuts.clone(), relay.held.clone());
        thread::spawn(move || {
            for mut host in listener.incoming().flatten() {
                let mut target = TcpStream::connect(target).unwrap();
                host.set_nodelay(true).and_then(|()| target.set_nodelay(true)).unwrap();
                let (mut to_host, mut from_target) = (host.try_clone().unwrap(), target.try_clone().unwrap());
                thread::spawn(move || {
                    while let Some(mut bytes) = receive(&mut from_target) {
                        let found = bytes.windows(SIGNATURE.len()).position(|part| part == SIGNATURE);
                        found.into_iter().filter(|_| !shows_signature).for_each(|at| bytes[at] = 0);
                        _ = to_host.write_all(&bytes);
                    }
                    _ = to_host.shutdown(Shutdown::Both);
                });
                let (cuts, held) = (cuts.clone(), held.clone());
                // The target is never told that the host has gone.
                thread::spawn(move || {
                    while let Some(bytes) = receive(&mut host) {
                        if bytes.len() > BLOCK
                            && cuts.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok()
                        {
                            if cuts.load(SeqCst) > 0 {
                                _ = target.shutdown(Shutdown::Both);
                            }
                            *held.lock().unwrap() = Some((target, bytes));
                            _ = host.shutdown(Shutdown::Both);
                            return;
                        }
                        _ = target.write_all(&bytes);
                    }
                });
            }
        });
        relay
    }

    fn release(&self) {
        let (mut target, bytes) = self.held.lock().unwrap().take().expect("a write was held");
        _ = target.write_all(&bytes);
    }
}

fn receive(stream: &mut TcpStream) -> Option<Vec<u8>> {
    let mut bytes = vec![0; 64 << 10];
    let length = stream.read(&mut bytes).ok().filter(|length| *length > 0)?;
    Some(bytes[..length].to_vec())
}

#[test]
fn busy_disks_go_on_through_a_crash_a_restart_and_a_kill() {
    let site = direct_site(&[FILE]);
    let (appliance, is_over) = (serve(&site), AtomicBool::new(false));
    let rounds = Mutex::new([0; 3]);
    let await_progress = || {
        let before = *rounds.lock().unwrap();
        wait_for("I/O", || {
            rounds.lock().unwrap().iter().zip(before).all(|(now, before)| *now > before + 1).then_some(())
        });
    };
    let disks = open_all(&site, "file", &patient());
    thread::scope(|scope| {
        for (index, mut disk) in disks.into_iter().enumerate() {
            let (is_over, rounds, offset, began) =
                (&is_over, &rounds, index as u64 * 4 * MIB, Instant::now());
            scope.spawn(move || {
                let patterns = [pattern(1, (1 << 20) + BLOCK), pattern(2, BLOCK), pattern(3, 16 * BLOCK)];
                for data in patterns
                    .iter()
                    .cycle()
                    .take_while(|_| !is_over.load(SeqCst) && began.elapsed() < 4 * TIMEOUT)
                {
                    disk.write_at(data, offset).unwrap();
                    assert!(read(&mut disk, offset, data.len()) == *data);
                    disk.flush().unwrap();
                    rounds.lock().unwrap()[index] += 1;
                    thread::sleep(Duration::from_millis(5));
                }
                assert!(disk.reconnections() >= 3, "{disk:?}");
            });
        }
        await_progress();
        appliance.crash("dataplane");
        await_progress();
        assert!(site.command("restart").status().unwrap().success());
        await_progress();
        appliance.kill();
        let _appliance = serve(&site);
        await_progress();
        is_over.store(true, SeqCst);
        // The threads need the appliance until their last round has ended.
        wait_for("the disks to close", || connections(&_appliance).is_empty().then_some(()));
    });
}

#[test]
fn a_ram_volume_that_starts_afresh_is_never_written() {
    let site = direct_site(&[SCRATCH]);
    let appliance = serve(&site);
    let disks = open_all(&site, "scratch", &patient());
    appliance.stop();
    let _appliance = serve(&site);
    for mut disk in disks {
        let error = disk.write_at(&[1; BLOCK], 0).unwrap_err();
        assert!(
            error.kind() == ErrorKind::DataLost && error.to_string().contains("another volume"),
            "{error}"
        );
        assert_eq!(disk.flush().unwrap_err().kind(), ErrorKind::DataLost);
    }
    assert!(read(&mut Disk::open(&site.url("tcp", "scratch")).unwrap(), 0, BLOCK) == [0; BLOCK]);
}

#[test]
fn the_limit_counts_only_while_a_request_waits() {
    let site = direct_site(&[FILE]);
    let appliance = serve(&site);
    let (memory, limit) = (Memory::new(BLOCK).unwrap(), 2 * SECOND);
    let connect = |url: String| Session::connect(&url, &memory, &Options::new().reconnect(limit)).unwrap();
    let (busy, mut idle) = (every_url(&site, "file").map(connect), connect(direct_url(&site, "file")));
    appliance.stop();
    for mut session in busy {
        let (mut completions, began) = (Vec::new(), Instant::now());
        session.submit(Request::write(0, memory.buffer(BLOCK).unwrap())).unwrap();
        let mut polls = 0;
        while session.poll(&mut completions, Duration::ZERO) == 0 {
            assert_eq!(idle.poll(&mut completions, Duration::ZERO), 0);
            polls += 1;
            thread::sleep(Duration::from_millis(10));
        }
        let error = completions.pop().unwrap().result.unwrap_err();
        assert!(error.kind() == ErrorKind::TimedOut && error.to_string().contains("within 2s"), "{error}");
        assert!(began.elapsed() >= limit && polls > 3 && session.failure().is_some());
    }
    assert!(idle.failure().is_none());
    idle.close().unwrap();
    let refused = Disk::open_with(&site.url("tcp", "file"), &Options::new().reconnect(Duration::MAX));
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unavailable, "a first connection is not waited for");
}

#[test]
fn another_appliances_export_of_the_same_name_is_never_used() {
    let other = direct_site(&[FILE]);
    let referral = format!("{{ protocol = 'nvme-tcp', address = '{}' }}", other.address(4420));
    let site = direct_site(&[&format!("[gateway]\nid = 1\nreferrals = [{referral}]\n"), FILE]);
    let (_other, appliance, url) = (serve(&other), serve(&site), site.url("tcp", "file"));
    let mut disk = Disk::open_with(&url, &patient().timeout(SECOND)).unwrap();
    disk.write_at(&[1; BLOCK], 0).unwrap();

    // The time-out makes the session try the other first.
    let dataplane = appliance.pid("dataplane");
    signal(dataplane, Signal::STOP);
    let reading = thread::spawn(move || read(&mut disk, 0, BLOCK));
    wait_for("the other to be tried again", || {
        let is_attempt = |line: &&str| line.contains("host connected") && line.contains(&nqn("file"));
        (reading.is_finished() || other.log().lines().filter(is_attempt).count() > 1).then_some(())
    });
    signal(dataplane, Signal::CONT);
    assert!(reading.join().unwrap() == [1; BLOCK]);

    appliance.stop();
    std::fs::remove_file(site.path("file.img")).unwrap();
    let _offline = serve(&site);
    let error = Disk::open_with(&url, &Options::new().reconnect(SECOND)).unwrap_err();
    assert!(error.to_string().contains("reaching the volume"), "{error}");
}

#[test]
fn another_address_is_tried() {
    let site = direct_site(&[SCRATCH]);
    let _appliance = serve(&site);
    for (url, port) in every_url(&site, "scratch").iter().zip([DIRECT_PORT, 4420, 4420]) {
        let options = patient().gateway(SocketAddr::from((site.ip, port)));
        read(&mut Disk::open_with(&url.replace(":44", ":55"), &options).unwrap(), 0, BLOCK);
    }
}

#[test]
fn a_write_that_the_network_holds_never_lands_after_its_repeat() {
    let site = direct_site(&[SCRATCH]);
    let appliance = serve(&site);
    let (relay, [old, new]) = (Relay::new(&site, true), [1, 2].map(|seed| pattern(seed, BLOCK)));
    let mut disk = Disk::open_with(&relay.url, &patient()).unwrap();
    relay.cuts.store(1, SeqCst);
    disk.write_at(&old, 0).unwrap();
    disk.write_at(&new, 0).unwrap();
    let io_queues = || connections(&appliance).iter().filter(|each| each["queue"] == 1).count();
    wait_for("the old queue to go", || (io_queues() == 1).then_some(()));
    relay.release();
    assert!(read(&mut disk, 0, BLOCK) == new && disk.reconnections() == 1);
    assert!(site.log().contains("its session has connected again"));
}

#[test]
fn a_write_that_ends_every_connection_is_not_repeated_beyond_the_limit() {
    let site = direct_site(&[SCRATCH]);
    let _appliance = serve(&site);
    let relay = Relay::new(&site, true);
    // It is over before the first new connection has been made.
    let limit = Duration::from_millis(15);
    let mut disk = Disk::open_with(&relay.url, &Options::new().reconnect(limit)).unwrap();
    relay.cuts.store(3, SeqCst);
    let error = disk.write_at(&[1; BLOCK], 0).unwrap_err();
    assert!(error.kind() == ErrorKind::TimedOut && disk.reconnections() <= 1, "{error}");
}

#[test]
fn a_target_that_grants_no_claim_gets_reads_again_but_no_write() {
    let site = direct_site(&[SCRATCH]);
    let appliance = serve(&site);
    let (relay, data) = (Relay::new(&site, false), pattern(1, BLOCK));
    let mut disk = Disk::open_with(&relay.url, &patient()).unwrap();
    relay.cuts.store(1, SeqCst);
    let error = disk.write_at(&data, 0).unwrap_err();
    assert!(error.to_string().contains("may still land") && disk.failure().is_some(), "{error}");

    let mut disk = Disk::open_with(&relay.url, &patient()).unwrap();
    assert!(read(&mut disk, 0, BLOCK) == [0; BLOCK]);
    relay.release();
    wait_for("the held write to land", || (read(&mut disk, 0, BLOCK) == data).then_some(()));
    appliance.crash("dataplane");
    assert!(read(&mut disk, 0, BLOCK) == data && disk.reconnections() == 1);
}

#[test]
fn a_write_is_not_repeated_while_the_disk_has_the_first() {
    with_disk(|store| {
        let site = direct_site(&[FILE]);
        let _appliance = serve(&site);
        let disks = open_all(&site, "file", &Options::new().timeout(3 * SECOND).reconnect(4 * SECOND));
        store.set(DiskState::Stalled);
        thread::scope(|scope| {
            for (index, mut disk) in (0..).zip(disks) {
                scope.spawn(move || {
                    let error = disk.write_at(&[1; BLOCK], index * MIB).unwrap_err();
                    assert!(error.kind() == ErrorKind::TimedOut && disk.reconnections() == 0, "{error}");
                });
            }
        });
        store.set(DiskState::Working);
    });
}

#[test]
fn an_interrupted_call_gives_its_slice_back_and_a_frozen_target_is_waited_for() {
    let site = direct_site(&[SCRATCH]);
    let appliance = serve(&site);
    let (dataplane, new) = (appliance.pid("dataplane"), pattern(2, 16 * BLOCK));
    let mut disks = open_all(&site, "scratch", &patient());
    let mut plain = Disk::open(&site.url("tcp", "scratch")).unwrap();
    let mut hasty = Disk::open_with(&site.url("tcp", "scratch"), &patient().timeout(SECOND)).unwrap();
    let mut slices = [(); 3].map(|()| vec![7; 16 * BLOCK]);
    signal(dataplane, Signal::STOP);
    let waiting = thread::spawn(move || hasty.write_at(&[3; BLOCK], 8 * MIB).map(|()| hasty.reconnections()));
    for ((offset, disk), slice) in (0..).step_by(1 << 20).zip(&mut disks).zip(&mut slices) {
        let read = interruptible(|| true, || disk.read_at(slice, offset));
        assert_eq!(read.unwrap_err().kind(), ErrorKind::Interrupted);
        let written = interruptible(|| true, || disk.write_at(&[1; BLOCK], offset));
        assert_eq!(written.unwrap_err().kind(), ErrorKind::Interrupted);
    }
    assert_eq!(interruptible(|| true, || plain.flush()).unwrap_err().kind(), ErrorKind::Interrupted);
    assert_eq!(plain.flush().unwrap_err().kind(), ErrorKind::Disconnected);
    thread::sleep(3 * SECOND);
    signal(dataplane, Signal::CONT);
    assert!(waiting.join().unwrap().unwrap() >= 1);
    for (offset, disk) in (0..).step_by(1 << 20).zip(&mut disks) {
        disk.write_at(&new, offset).unwrap();
        assert!(read(disk, offset, new.len()) == new);
    }
    assert!(slices.concat().iter().all(|byte| *byte == 7));
}

#[test]
fn a_flush_never_vouches_for_a_cache_that_may_be_lost() {
    let site = direct_site(&[FILE, "write_cache = true\n"]);
    let appliance = serve(&site);
    let [mut flushed, mut unflushed] = [(); 2].map(|()| open_all(&site, "file", &patient()));
    flushed.iter_mut().chain(&mut unflushed).for_each(|disk| disk.write_at(&[1; BLOCK], 0).unwrap());
    // The cache outlives a connection.
    for connection in connections(&appliance) {
        site.try_send(&format!("DELETE connections/{}", connection["id"]), &Value::Null).unwrap();
    }
    for disk in &mut flushed {
        disk.flush().unwrap();
        assert_eq!(disk.reconnections(), 1);
    }
    appliance.crash("dataplane");
    flushed.iter_mut().for_each(|disk| disk.flush().unwrap());
    for disk in &mut unflushed {
        for _ in 0..2 {
            assert_eq!(disk.flush().unwrap_err().kind(), ErrorKind::DataLost);
            disk.write_at(&[2; BLOCK], 0).unwrap();
        }
    }
}

#[test]
fn a_forked_child_leaves_its_parents_disks_alone() {
    let site = direct_site(&[SCRATCH]);
    let _appliance = serve(&site);
    let (mut disks, mut status) = (open_all(&site, "scratch", &patient()), 1);
    // SAFETY: the child takes no lock but the allocator's, which the C library prepares, and never returns.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let is_refused = disks.iter_mut().all(|disk| disk.flush().is_err());
            drop(disks);
            libc::_exit(i32::from(!is_refused));
        }
        libc::waitpid(child, &raw mut status, 0);
    }
    assert_eq!(status, 0);
    for mut disk in disks {
        disk.flush().unwrap();
        assert_eq!(disk.reconnections(), 0);
    }
}
