//! Hosts that leave, politely or in the middle of their I/O.

use rocewell_core::limits::SHARED_RECEIVES;
use support::model_nic::{ModelNic, VERBS_LISTENER};
use support::nvme::*;

const QUEUES: u32 = 32;
/// Each queue that is lost leaves one receive half filled.
const ROUNDS: u32 = SHARED_RECEIVES / QUEUES + 2;

/// The live objects and the posted receives.
fn holdings(nic: &ModelNic) -> [Value; 2] {
    let report = nic.report();
    [report["live"].clone(), report["posted_receives"].clone()]
}

fn lose_hosts(nic: &ModelNic) {
    for round in 0..ROUNDS {
        nic.connect("mixed", &format!("queues={QUEUES} depth=2 nsid={}", [RAM, FILE][round as usize % 2]));
        nic.request(&format!("start writes=50 fetch={} seconds=600", round / 2 % 2));
        nic.request("disconnect abrupt=1");
    }
    assert_eq!(nic.report()["dropped_flushes"] != 0, nic.profile == "broadcom");
}

pub fn hosts_come_and_go_and_leave_nothing(nic: &ModelNic) {
    let site = Site::new(&[&one_core(), VERBS_LISTENER, CACHED]);
    let appliance = nic.serve(&site);
    let receives = if nic.has_shared_receives() { SHARED_RECEIVES } else { 0 };
    wait_for("the shared receives", || (nic.report()["posted_receives"] == receives).then_some(()));
    let visit = || {
        nic.connect("mixed", "queues=4 depth=8");
        nic.verify("writes=50 ios=100 span=262144");
        let connected = holdings(nic);
        nic.request("start writes=50 verify=1 seconds=600");
        nic.request("disconnect");
        expect_connections(&appliance, 0);
        connected
    };
    let [connected, _] = visit();
    // Each of the five queues had an id, and a region if it had receives of its own.
    let regions = if nic.has_shared_receives() { 1 } else { 5 };
    let has_fallen = |live: &Value, kind, by| live[kind] == connected[kind].as_u64().unwrap() - by;
    let idle = wait_for("the queues to go", || {
        Some(holdings(nic)).filter(|[live, posted]| {
            let has_freed = has_fallen(live, "cm_ids", 5) && has_fallen(live, "mrs", regions);
            live["qps"] == 0 && has_freed && *posted == receives
        })
    });
    lose_hosts(nic);
    for _ in 0..4 {
        visit();
    }
    // A device that drops receives gets a new queue once a quarter of them may be lost.
    let is_lossy = nic.profile == "broadcom";
    let least = if is_lossy { receives * 3 / 4 } else { receives };
    wait_for("all to be given back", || {
        let [live, posted] = holdings(nic);
        (live == idle[0] && (least..=receives).contains(&(posted.as_u64().unwrap() as u32))).then_some(())
    });
    assert!(!is_lossy || counter(&appliance, "transports", "verbs", "shared_queue_renewals") > 0);
}

/// Each queue that is lost may take a shared receive, and here there are more of them than there are receives.
pub fn a_host_outlives_a_crowd_that_is_lost_at_once(nic: &ModelNic) {
    const CROWD: std::ops::RangeInclusive<u32> = 1..=SHARED_RECEIVES / 128 + 1;
    let site = Site::new(&[&one_core(), VERBS_LISTENER, CACHED, SCRATCH]);
    let appliance = nic.serve(&site);
    nic.connect("scratch", "depth=16");
    for host in CROWD {
        nic.connect("mixed", &format!("host={host} queues=128 depth=2 nsid={RAM}"));
    }
    for host in CROWD {
        nic.request(&format!("start host={host} writes=100 seconds=600"));
        nic.request(&format!("disconnect host={host} abrupt=1"));
    }
    expect_connections(&appliance, 2);
    nic.verify("writes=50 ios=1000 span=262144");
}

/// The shared queue is never unused, so it cannot simply be replaced.
pub fn lost_hosts_cost_a_remaining_host_no_receive(nic: &ModelNic) {
    let site = Site::new(&[&one_core(), VERBS_LISTENER, CACHED, SCRATCH]);
    let _appliance = nic.serve(&site);
    nic.connect("scratch", "host=1 depth=16");
    let work = || nic.verify("host=1 writes=50 ios=1000 span=262144");
    work();
    let [live, _] = holdings(nic);
    let receives = wait_for("the receives", || {
        // The admin queue has 32 of its own, and so has the I/O queue one for each entry if none are shared.
        let expected = 32 + if nic.has_shared_receives() { SHARED_RECEIVES } else { 17 };
        Some(holdings(nic)[1].clone()).filter(|posted| *posted == expected)
    });
    lose_hosts(nic);
    wait_for("all to be given back", || {
        work();
        let [live_now, receives_now] = holdings(nic);
        (live_now == live && receives_now == receives).then_some(())
    });
}
