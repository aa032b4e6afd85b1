//! Every protocol at once, verified, while the appliance is killed, cut off, stormed and changed.
//! `tools/soak` runs it.

mod clients;
mod expected;
mod faults;
mod mistakes;
mod snapshots;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, panic, thread};

use clients::Clients;
use expected::Expected;
use faults::{FaultInjector, Victim};
use snapshots::Snapshots;
use support::filesystem::{Filesystem, Kind, SMALLEST_BYTES};
use support::s3::*;

/// Pools are touched bit by bit, and an allocator keeps some of what was freed.
const GROWTH_MAX_KIB: u64 = 16 << 10;

#[derive(Clone, Copy, Debug)]
struct Footprint {
    pid: u32,
    private_kib: u64,
    descriptors: usize,
}

impl Footprint {
    fn of(appliance: &Appliance<'_>, process: &str) -> Self {
        let pid = appliance.pid(process);
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let private =
            status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB"));
        // The admin API's own connections come and go.
        let count = |_| {
            thread::sleep(Duration::from_millis(20));
            fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
        };
        Self {
            pid,
            private_kib: private.unwrap().parse().unwrap(),
            descriptors: (0..5).map(count).min().unwrap(),
        }
    }
}

/// Ends with every client having read back all that it has, and left.
fn phase(clients: &mut Clients<'_>, injector: &mut FaultInjector<'_>, victim: Victim, length: Duration) {
    let (is_stopping, has_failed, end) =
        (AtomicBool::new(false), AtomicBool::new(false), Instant::now() + length);
    thread::scope(|scope| {
        let threads = Vec::from_iter(clients.iter_mut().map(|(name, client)| {
            let work = || {
                while !is_stopping.load(Ordering::Relaxed) {
                    if client.work().is_err() {
                        thread::sleep(Duration::from_millis(50));
                    }
                }
                let deadline = Instant::now() + TIMEOUT;
                while let Err(error) = client.audit_and_leave() {
                    assert!(Instant::now() < deadline && !has_failed.load(Ordering::Relaxed), "{error}");
                    thread::sleep(Duration::from_millis(50));
                }
            };
            thread::Builder::new().name(name.clone()).spawn_scoped(scope, work).unwrap()
        }));
        let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| {
            injector.round(victim);
            while Instant::now() < end && !threads.iter().any(|thread| thread.is_finished()) {
                injector.round(victim);
            }
        }));
        has_failed.store(outcome.is_err(), Ordering::Relaxed);
        is_stopping.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    injector.await_no_connections();
    for (name, client) in clients {
        client.audit_and_leave().unwrap();
        let written = Vec::from_iter(client.expected().iter_mut().map(Expected::settle));
        assert!(written.is_empty() || written.contains(&true), "no write of {name} was acknowledged");
    }
    injector.await_no_connections();
}

#[test]
fn nothing_acknowledged_is_lost_and_nothing_leaks() {
    let seconds = env::var("SOAK_SECONDS").expect("tools/soak runs this").parse().unwrap();
    let length = Duration::from_secs(seconds);
    let site = s3_site(&[DIRECT_LISTENER, SCRATCH, &clients::volumes()]);
    let xfs = Filesystem::mount(Kind::Xfs, SMALLEST_BYTES, &site.path(snapshots::POOL_PATH));
    if xfs.is_some() {
        // Before the RAM volumes, so that a config that is cut short always lacks one of those.
        rewrite(&site, |text| text.replace(SCRATCH, &(snapshots::config() + SCRATCH)));
    }
    let mut injector = FaultInjector::start(&site);
    let mut clients = clients::all(&site);
    if xfs.is_some() {
        clients.push(("snapshots".into(), Box::new(Snapshots::new(&site))));
    }
    let mut phase = |injector: &mut FaultInjector<'_>, victim, length| {
        let before = snapshots::CHECKED.load(Ordering::Relaxed);
        phase(&mut clients, injector, victim, length);
        assert!(
            xfs.is_none() || snapshots::CHECKED.load(Ordering::Relaxed) > before,
            "no snapshot was taken"
        );
    };

    // A leak shows only in a process that lives on, so each of the two has its turn.
    for (victim, survivor) in [(Victim::Control, "dataplane"), (Victim::Dataplane, "control")] {
        let [early, late] = [(); 2].map(|()| {
            phase(&mut injector, victim, length / 6);
            ["supervisor", survivor].map(|process| (process, Footprint::of(&injector.appliance, process)))
        });
        for ((process, early), (_, late)) in early.into_iter().zip(late) {
            println!("while {victim:?} is killed, {process} went from {early:?} to {late:?}");
            assert_eq!(late.pid, early.pid, "{process} died by itself");
            assert!(
                late.descriptors <= early.descriptors
                    && late.private_kib < early.private_kib + GROWTH_MAX_KIB
            );
        }
    }
    phase(&mut injector, Victim::Any, length / 3);

    println!("{:?}, and {:?} snapshots", injector.counts, snapshots::CHECKED);
    for (name, client) in &clients {
        println!("{name}: {} verified", client.verified());
    }
    assert!(!site.log().contains("panicked"));
    injector.appliance.stop();
}
