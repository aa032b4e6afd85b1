//! Repeats a change, with each fault before each of its steps, and checks what is left.

use std::thread;

use support::steps::{Step, Steps, with_steps};

use crate::common::*;

pub const BYTES: u64 = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    KillControl,
    KillDataplane,
    /// The step fails.
    DiskError,
    PowerCut,
    KillAll,
}

/// The last two start a new supervisor, which forgets the delay that crashes have earned.
const FAULTS: [Fault; 4] = [Fault::KillControl, Fault::KillDataplane, Fault::DiskError, Fault::KillAll];

/// The volume `db` holds `current`. Its snapshot `s` holds `old`.
pub struct World<'a> {
    pub site: &'a Site,
    pub old: Vec<u8>,
    pub current: Vec<u8>,
    uuid: Value,
}

impl World<'_> {
    /// Whether it is there. If so, it must hold this.
    pub fn has(&self, route: &str, data: &[u8]) -> bool {
        let (status, answer) = send(self.site, &format!("GET {route}"), NONE);
        assert!(
            status == 404 || status == 200 && answer["size"] == data.len() && image(&answer) == data,
            "{answer}"
        );
        status == 200
    }

    pub fn db(&self) -> Vec<u8> {
        assert_eq!(get(self.site, "volumes/db")["uuid"], self.uuid);
        let mut drive = Drive::connect(self.site, "db", Transport::Tcp);
        let data = drive.read_all();
        // No pause may have been left in force.
        drive.write(0, &data[..BLOCK]);
        data
    }

    /// Waits until nothing is under way, and the pool has no file but those of what is listed.
    fn settle(&self) {
        let site = self.site;
        when(site, "status", |status| {
            status["health"] == "ok" && status["listeners"][1]["state"] == "listening"
        });
        when(site, "volumes", |volumes| {
            let (volumes, snapshots) = (volumes.as_array().unwrap(), get(site, "snapshots"));
            let stored =
                volumes.iter().chain(snapshots.as_array().unwrap()).filter_map(|it| it["stored_at"].as_str());
            let entries = |directory: &str| {
                let prefix = format!("{}/", site.path(directory).display());
                Vec::from_iter(
                    stored.clone().filter_map(|it| it.strip_prefix(&prefix)?.strip_suffix("/data")),
                )
            };
            let [pool, beside] =
                [POOL, "data/file.img.snapshots"].map(|it| (files(&site.path(it)), entries(it)));
            let state = fs::read_to_string(site.path("state/state.json")).unwrap();
            volumes.iter().all(|it| it["state"] == "online")
                && pool.0 == files_of(&pool.1)
                && if beside.1.is_empty() { beside.0.is_empty() } else { beside.0 == files_of(&beside.1) }
                && serde_json::from_str::<Value>(&state).unwrap()["unfinished"] == json!([])
                && state.contains("\"new\"") == volumes.iter().any(|it| it["name"] == "new")
        });
    }
}

pub struct Change {
    pub request: &'static str,
    pub body: Value,
    /// Makes things so that the request changes them.
    pub prepare: fn(&World<'_>),
    /// Fails unless it has happened either in full or not at all.
    pub has_happened: fn(&World<'_>) -> bool,
}

struct Bench<'a> {
    world: World<'a>,
    steps: &'a Steps,
    appliance: Appliance<'a>,
    /// The pool's, and the state's.
    disks: [&'a mut Filesystem; 2],
}

impl Bench<'_> {
    /// Has the fault strike before the step that has so many before it. Returns that step, or `None` if the change
    /// has no more, so that the fault came after the reply.
    fn trial(&mut self, change: &Change, earlier: usize, fault: Fault) -> Option<Step> {
        let (site, steps) = (self.world.site, self.steps);
        let pids = ["control", "dataplane"].map(|process| self.appliance.pid(process));
        let mut earlier = 0..earlier;
        steps.hold(move |step| !step.path.contains("/audit/") && earlier.next().is_none());
        let (step, reply) = thread::scope(|scope| {
            let call = scope.spawn(|| site.try_send(change.request, &change.body));
            wait_for("the step or the reply", || {
                (steps.held().is_some() || call.is_finished()).then_some(())
            });
            let step = steps.held();
            eprintln!("{fault:?} before {step:?}");
            if step.is_none() {
                steps.release(None);
            }
            self.strike(fault, pids);
            (step, call.join().unwrap())
        });
        if fault != Fault::DiskError {
            self.world.settle();
        } else {
            when(site, "volumes", |all| all.as_array().unwrap().iter().all(|it| it["state"] == "online"));
        }
        let has_happened = (change.has_happened)(&self.world);
        match reply {
            Some((200..300, _)) => assert!(has_happened, "{reply:?}"),
            Some(_) if fault != Fault::DiskError => assert!(!has_happened && step.is_some(), "{reply:?}"),
            _ => assert!(step.is_some(), "{reply:?}"),
        }
        if fault == Fault::DiskError {
            // What the operator has been shown must not change at the next start.
            self.strike(Fault::KillAll, pids);
            self.world.settle();
            assert_eq!((change.has_happened)(&self.world), has_happened, "after a restart; {reply:?}");
        }
        assert!(self.world.has("snapshots/s", &self.world.old));
        if !change.request.ends_with("rollback") {
            assert!(self.world.db() == self.world.current);
        }
        if has_happened {
            (change.prepare)(&self.world);
        }
        if has_happened || fault == Fault::DiskError {
            self.world.settle();
        }
        when(site, "connections", |all| length(all) == 0);
        step
    }

    fn strike(&mut self, fault: Fault, [control, dataplane]: [u32; 2]) {
        let site = self.world.site;
        match fault {
            Fault::DiskError => self.steps.release(Some(libc::EIO)),
            // A step of the dataplane's goes ahead only once the next control has begun.
            Fault::KillControl => {
                signal(control, Signal::KILL);
                when(site, "status", |status| status["processes"]["control"] != control);
                self.steps.release(None);
            }
            Fault::KillDataplane => {
                signal(dataplane, Signal::KILL);
                wait_for("its end", || has_ended(dataplane).then_some(()));
                self.steps.release(None);
                when(site, "status", |it| {
                    it["processes"]["dataplane"].as_u64().is_some_and(|pid| pid != u64::from(dataplane))
                });
            }
            Fault::KillAll | Fault::PowerCut => {
                self.appliance.kill();
                self.steps.release(None);
                for disk in self.disks.iter_mut().filter(|_| fault == Fault::PowerCut) {
                    disk.cut_power();
                    disk.restore_power();
                }
                self.appliance = site.serve();
            }
        }
    }
}

/// `calls` must be among its steps, which shows that the steps are seen.
pub fn is_all_or_nothing(change: Change, calls: &[&str]) {
    with_steps(|steps| {
        on(Kind::Xfs, &[&pool("p")], |site, disk| {
            let mut state = Filesystem::mount(Kind::Ext4, 16 * MIB, &site.path("state")).unwrap();
            let (appliance, free) = (start(site), disk.free());
            let uuid = create(site, "db", BYTES)["uuid"].take();
            let old = Drive::open(site, "db").fill(1);
            snapshot(site, "s", "db");
            let world = World { site, old, current: Drive::open(site, "db").fill(2), uuid };
            (change.prepare)(&world);
            world.settle();
            when(site, "connections", |all| length(all) == 0);

            let (mut bench, mut seen) =
                (Bench { world, steps, appliance, disks: [disk, &mut state] }, Vec::new());
            // A volume follows its file's length, so a growth whose sync has failed can still come about.
            let applies = |fault: &Fault| *fault != Fault::DiskError || !change.request.starts_with("PATCH");
            for earlier in 0.. {
                let faults = FAULTS.into_iter().filter(applies);
                let reached = Vec::from_iter(faults.map(|fault| bench.trial(&change, earlier, fault)));
                let is_over = reached.iter().all(Option::is_none);
                // What is durable changes only at a sync.
                if is_over || reached.iter().flatten().any(|step| step.call == "sync") {
                    bench.trial(&change, earlier, Fault::PowerCut);
                }
                if is_over {
                    break;
                }
                seen.extend(reached.into_iter().flatten().map(|step| step.call));
            }
            assert!(calls.iter().all(|call| seen.contains(call)), "{seen:?}");

            // An orphan, or a descriptor of one, would keep blocks.
            delete(site, "exports/db");
            for (list, query) in [("snapshots", ""), ("volumes", "?delete_file=true")] {
                names(&get(site, list))
                    .iter()
                    .for_each(|name| delete(site, &format!("{list}/{name}{query}")));
            }
            wait_for("all space to be free", || (bench.disks[0].free() + BYTES / 2 > free).then_some(()));
            assert!(!site.log().contains("panicked"));
        });
    });
}
