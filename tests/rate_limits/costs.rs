//! No protocol, core or kind of command is a way round a limit.

use std::process::Stdio;

use rocewell_wire::nvme::{CopyRange, Status};
use support::nvme::deallocate;
use zerocopy::{FromZeros, IntoBytes};

use super::*;

fn allocations(appliance: &Appliance<'_>) -> u64 {
    let stats = appliance.stats();
    stats["cores"].as_object().unwrap().values().map(|core| core["allocations"].as_u64().unwrap()).sum()
}

#[test]
fn one_limit_holds_across_protocols_hosts_and_cores_and_after_a_crash() {
    let site = direct_site(&[&two_cores()]);
    let appliance = serve_limited(&site, json!({ "max_iops": 1000 }));
    let read_by_all = |load: &str| {
        let benches = every_url(&site, "both").map(|url| {
            let (mut command, name) = (rocewell(), format!("nqn.2026-12.com.example:{}", url.len()));
            command
                .args(["bench", &url, "--once", "--queues", "2", "--hostnqn", &name])
                .args(load.split(' '));
            command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
        });
        benches.into_iter().for_each(|mut bench| assert!(bench.wait().unwrap().success()));
    };
    expect_no_sooner("3 x 512 reads", 1.534, || read_by_all("--span 2MiB"));
    done(&site, "PATCH volumes/limited", json!({ "max_iops": null, "max_bandwidth": "20MiB" }));
    appliance.crash("dataplane");
    appliance.status_when("the volume", |status| named(&status["volumes"], "limited")["state"] == "online");
    expect_no_sooner("3 x 8 MiB", 1.18, || read_by_all("--span 8MiB --size 128KiB --pattern write"));
}

#[test]
fn every_kind_of_command_pays_for_its_bytes() {
    let site = direct_site(&[&one_core()]);
    let _appliance = serve_limited(&site, json!({}));
    let mut controller = Host::new(&site, Transport::Tcp).connect("both");
    let (mut queue, data) = (controller.io_queue(), pattern(1, 256 * BLOCK));
    queue.write(LIMITED, 0, &data).ok();
    done(&site, "PATCH volumes/limited", lowest_bandwidth());

    for (name, opcode, count) in [("Write Zeroes", nvm::WRITE_ZEROES, 1), ("Verify", nvm::VERIFY, 4)] {
        let command = Command::io(opcode, LIMITED, 256, 1024 / count);
        expect_no_sooner(name, 0.3, || (0..count).for_each(|_| drop(queue.run(command, Data::None).ok())));
    }
    expect_no_sooner("Compare", 0.3, || {
        (0..4)
            .for_each(|_| drop(queue.run(Command::io(nvm::COMPARE, LIMITED, 0, 256), Data::Out(&data)).ok()))
    });
    let range = CopyRange { nlb: 255.into(), ..CopyRange::new_zeroed() };
    let list = [range, range];
    for (to, ranges) in [(2048, Data::Out(list.as_bytes())), (4096, Data::InCapsule(list.as_bytes()))] {
        let copy = Command { cdw12: 1.into(), ..Command::io(nvm::COPY, LIMITED, to, 1) };
        expect_no_sooner("Copy", 0.3, || drop(queue.run(copy, ranges).ok()));
        assert!(queue.read(LIMITED, to + 256, 256) == data);
    }
    deallocate(&mut queue, LIMITED, &[(0, 65_536)]).ok();
    let stats = done(&site, "GET stats", NONE);
    assert_eq!(
        stats["volumes"]["limited"]["limit"]["overruns"], 0,
        "deallocating a whole volume costs no bytes"
    );
}

#[test]
fn flushes_ranges_and_fused_pairs_count_as_operations_and_waiting_allocates_nothing() {
    for transport in Transport::BOTH {
        let site = direct_site(&[&one_core()]);
        let appliance = serve_limited(&site, json!({ "max_iops": 200 }));
        let mut controller = Host::new(&site, transport).connect("both");
        let mut queue = controller.io_queue();
        expect_no_sooner("60 ranges", 0.25, || drop(deallocate(&mut queue, LIMITED, &[(0, 1); 60]).ok()));
        expect_no_sooner("Flush", 0.245, || {
            let cids = [(); 50].map(|()| queue.submit(Command::new(nvm::FLUSH, LIMITED), Data::None));
            cids.into_iter().for_each(|cid| drop(queue.wait(cid).ok()));
        });

        let (before, zeroes) = (allocations(&appliance), [0; BLOCK]);
        expect_no_sooner("30 fused pairs", 0.29, || {
            let pairs = (0..30).map(|lba| {
                let carry = if lba % 2 == 0 { Data::InCapsule } else { Data::Out };
                let half = |flag, opcode| Command {
                    flags: Command::FLAGS_SGL | flag,
                    ..Command::io(opcode, LIMITED, lba, 1)
                };
                let compare = queue.submit(half(Command::FLAGS_FUSE_FIRST, nvm::COMPARE), Data::Out(&zeroes));
                [
                    compare,
                    queue.submit(half(Command::FLAGS_FUSE_SECOND, nvm::WRITE), carry(&pattern(lba, BLOCK))),
                ]
            });
            let cids = Vec::from_iter(pairs.flatten());
            cids.into_iter().for_each(|cid| assert_eq!(queue.wait(cid).status, Status::SUCCESS));
        });
        assert_eq!(allocations(&appliance), before);
        assert!(queue.read(LIMITED, 0, 30) == Vec::from_iter((0..30).flat_map(|lba| pattern(lba, BLOCK))));
    }
}
