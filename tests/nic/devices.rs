//! What the appliance asks of a device, what `check` says of it, and how both meet its limits and faults.

use std::fs;
use std::process::Command;

use rocewell_core::limits::SHARED_RECEIVES;
use support::direct::client::Nic;
use support::model_nic::{ModelNic, VERBS_LISTENER};
use support::nvme::{CACHED, FILE, RAM, counter, expect_connections};
use support::s3::*;
use support::{DIRECT_LISTENER, skipped};

const BUCKET: &str = "[[listener]]\nname = 's3'\nprotocol = 's3'\naddress = '{ip}:9000'\n\
    [[bucket]]\nname = 'models'\npath = 'models'\n\
    [[access_key]]\nid = 'writer'\nsecret_file = 'secret'\nbuckets.models = 'read-write'\n";

/// The s3 listener comes first and sets nothing, so it follows the others.
fn every_protocol(settings: &str) -> Site {
    let direct = [DIRECT_LISTENER, "provider = 'verbs'\n", settings].concat();
    let site = Site::new(&[&one_core(), BUCKET, VERBS_LISTENER, settings, &direct, SCRATCH]);
    fs::write(site.path("secret"), SECRET).unwrap();
    site
}

/// Connects an NVMe host, a direct session and an S3 session, and gives the device's report. That has five queue pairs.
fn connect_every_protocol(nic: &ModelNic, site: &Site) -> Value {
    nic.connect("scratch", "depth=4");
    let token = rc_token(std::net::Ipv4Addr::LOCALHOST.into(), 77);
    api(site, "writer").hipobj("prepare", &plan("PUT", "key", 4096).with("-token", token)).ok();
    let _session = Nic::new().session(site, "scratch", 0, 4);
    let report = nic.report();
    assert_eq!(length(&report["qps"]), 5, "{report}");
    report
}

fn all(list: &Value, holds: impl Fn(&Value) -> bool) -> bool {
    length(list) > 0 && list.as_array().unwrap().iter().all(holds)
}

fn check(nic: &ModelNic, command: Command) -> String {
    let output = nic.install(command).output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn the_listener_s_class_and_ordering_hold_for_every_protocol() {
    for (profile, settings, class, is_relaxed) in
        [("connectx", "", 0, true), ("e810", "traffic_class = 106\nrelaxed_ordering = false\n", 106, false)]
    {
        let (nic, site) = (ModelNic::new(profile), every_protocol(settings));
        let said = check(&nic, site.command("check"));
        assert_eq!(said.contains("traffic class 0"), class == 0, "{said}");
        assert_eq!(said.contains("no shared receive queue"), profile == "e810", "{said}");
        assert!(said.ends_with("ok\n") && !said.contains("provider soft"), "{said}");
        let _appliance = nic.serve(&site);
        let report = connect_every_protocol(&nic, &site);
        assert!(all(&report["qps"], |pair| pair["traffic_class"] == class), "{report}");
        assert!(all(&report["mrs"], |region| region["relaxed_ordering"] == is_relaxed), "{report}");
    }
}

#[test]
fn all_but_a_ram_volume_is_registered_on_its_core_s_node() {
    if !fs::exists("/proc/self/numa_maps").unwrap() {
        return skipped("a NUMA policy");
    }
    let (nic, site) = (ModelNic::new("e810"), every_protocol(""));
    let _appliance = nic.serve(&site);
    let report = connect_every_protocol(&nic, &site);
    let is_volume = |region: &Value| (16 * MIB..20 * MIB).contains(&region["length"].as_u64().unwrap());
    assert!(all(&report["mrs"], |region| region["placed"] != is_volume(region)), "{report}");
}

#[test]
fn check_counts_the_completion_queue_and_the_connections_against_memlock() {
    let (nic, site) = (ModelNic::new("connectx"), Site::new(&[&one_core(), VERBS_LISTENER]));
    let said = check(&nic, site.command("check"));
    // The arena has 52 MiB, the receives 4.3, the completion queue 16, and one host's queues 0.3.
    assert!(said.contains("memlock   73MiB is needed"), "{said}");
    // 386 entries of 320 bytes, rounded up, and a page.
    assert!(said.contains("each further queue of 128 commands locks 132KiB"), "{said}");
    // Its queues are the same, but some may have 260 MiB of buffers of their own.
    let most = |said: &str| said.split("MiB in all").next()?.rsplit(' ').next()?.parse::<u32>().ok();
    let broadcom = check(&ModelNic::new("broadcom"), site.command("check"));
    assert_eq!(most(&broadcom).unwrap() - most(&said).unwrap(), 260, "{broadcom}");
    let said = check(&ModelNic::new("e810"), site.command("check"));
    assert!(said.contains("each further queue of 128 commands locks 664KiB"), "{said}");
}

#[test]
fn a_device_with_small_queues_serves_deep_ones() {
    for receives in ["", "shared_receives = false\n"] {
        let (nic, site) =
            (ModelNic::new("small"), Site::new(&[&one_core(), VERBS_LISTENER, receives, CACHED]));
        let _appliance = nic.serve(&site);
        for nsid in [RAM, FILE] {
            nic.connect("mixed", &format!("nsid={nsid} queues=2 depth=127"));
            nic.verify("writes=50 ios=1000 span=2097152");
            nic.verify("writes=50 ios=500 span=2097152 fetch=1");
            nic.request("disconnect");
        }
        assert_ne!(nic.report()["rnr"], 0);
    }
}

#[test]
fn a_dropped_receive_is_recovered_but_not_while_a_slow_host_may_be_filling_it() {
    let (nic, site) = (ModelNic::new("broadcom"), Site::new(&[&one_core(), VERBS_LISTENER, SCRATCH]));
    let appliance = nic.serve(&site);
    let recovered = || counter(&appliance, "transports", "verbs", "recovered_receives");
    let work = || nic.verify(&format!("writes=50 ios={} span=262144", 4 * SHARED_RECEIVES));
    for keys in ["host=0 depth=16", "host=1 depth=4", "host=2 depth=4 queues=3"] {
        nic.connect("scratch", keys);
    }
    nic.request("stall host=1");
    nic.request("disconnect host=2 abrupt=1");
    expect_connections(&appliance, 4);
    work();
    work();
    assert_eq!((nic.report()["dropped_flushes"].as_u64(), recovered()), (Some(3), 0));

    nic.request("disconnect host=1");
    wait_for("the four receives", || (work()["failed"] == 0 && recovered() == 4).then_some(()));
    // The admin queue has 32 of its own.
    wait_for("a full queue", || (nic.report()["posted_receives"] == SHARED_RECEIVES + 32).then_some(()));
    assert_eq!(counter(&appliance, "transports", "verbs", "shared_queue_renewals"), 0);
}
