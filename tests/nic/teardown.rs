//! The target ends its connections while they are busy.

use support::model_nic::{ModelNic, VERBS_LISTENER};
use support::nvme::*;

fn load_both_volumes(nic: &ModelNic) {
    for (host, nsid) in [RAM, FILE].into_iter().enumerate() {
        nic.connect("mixed", &format!("host={host} nsid={nsid} queues=2 depth=8"));
        nic.verify(&format!("host={host} writes=50 ios=100 span=262144"));
        nic.request(&format!("start host={host} verify=1 writes=50 size=16384 span=1048576 seconds=600"));
    }
}

/// Every write that was acknowledged before the end must be there.
fn read_back(nic: &ModelNic) {
    for (host, nsid) in [RAM, FILE].into_iter().enumerate() {
        nic.request(&format!("disconnect host={host} abrupt=1"));
        nic.connect("mixed", &format!("host={host} nsid={nsid} depth=8"));
        nic.verify(&format!("host={host} sequential=1 ios=512 span=1048576"));
    }
}

pub fn a_listener_removed_under_load_gives_back_every_object(nic: &ModelNic) {
    let cores = two_cores();
    let site = Site::new(&[&cores, VERBS_LISTENER, TCP_LISTENER, CACHED]);
    let appliance = nic.serve(&site);
    let reload = |listener| {
        site.configure(&[&cores, listener, TCP_LISTENER, CACHED]);
        signal(appliance.pid("supervisor"), Signal::HUP);
    };
    load_both_volumes(nic);

    reload("");
    assert_eq!(nic.try_request("wait").unwrap_err(), "the target ended the connection");
    wait_for("every object to go", || {
        nic.report()["live"].as_object().unwrap().values().all(|count| *count == 0).then_some(())
    });

    reload(VERBS_LISTENER);
    read_back(nic);
    nic.report();
}

/// The dataplane leaves its device to the kernel as it exits, so the log is all that is left to read.
pub fn a_stop_under_load_is_clean(nic: &ModelNic) {
    let site = Site::new(&[&two_cores(), VERBS_LISTENER, CACHED]);
    let appliance = nic.serve(&site);
    load_both_volumes(nic);
    appliance.stop();
    let log = site.log();
    assert!(!log.contains("model-nic:") && !log.contains("did not drain") && !log.contains("ERROR"), "{log}");
}
