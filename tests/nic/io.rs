//! Verified I/O of every shape, on a RAM volume and on a file.

use support::model_nic::{ModelNic, VERBS_LISTENER};
use support::nvme::*;

const LOADS: [&str; 4] = [
    // Writes in their capsules, on full queues.
    "size=4096 ios=500 span=2097152",
    "size=4096 ios=500 span=2097152 fetch=1",
    "size=131072 ios=32 depth=8 span=4194304",
    // The largest transfer.
    "size=1048576 ios=8 depth=2 span=4194304",
];

fn read_back_what_was_written(nic: &ModelNic, cores: &str, core_count: usize) {
    let site = Site::new(&[cores, VERBS_LISTENER, CACHED]);
    let appliance = nic.serve(&site);
    for nsid in [RAM, FILE] {
        // A queue that has yet to close would count when the new ones are given their cores.
        expect_connections(&appliance, 0);
        let controller = nic.connect("mixed", &format!("nsid={nsid} queues=2"));
        assert_eq!(controller["in_capsule_max"], 4096);
        for load in LOADS {
            let result = nic.verify(&format!("writes=50 {load}"));
            assert_eq!(result["cores"].as_array().unwrap().len(), core_count);
        }
        // Each block is read by another size than wrote it, and after a new connection.
        nic.request("disconnect");
        nic.connect("mixed", &format!("nsid={nsid} depth=16"));
        nic.verify("size=32768 ios=128 sequential=1 span=4194304");
        nic.request("disconnect");
    }
    nic.report();
}

pub fn one_core_reads_back_what_was_written(nic: &ModelNic) {
    read_back_what_was_written(nic, &one_core(), 1);
}

pub fn two_cores_read_back_what_was_written(nic: &ModelNic) {
    read_back_what_was_written(nic, &two_cores(), 2);
}
