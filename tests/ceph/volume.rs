//! One appliance on an image, checked against Ceph's own tools.

use std::fs;

use rocewell_wire::nvme::CopyRange;
use rocewell_wire::nvme::identify::{self, cns};

use crate::cluster::*;
use support::nvme::*;

#[test]
fn every_operation_agrees_with_a_model_and_with_rbd_export() {
    let (cluster, seed) = (Cluster::new(&[]), fastrand::u64(..));
    println!("seed {seed}");
    let (mut random, mut model) = (fastrand::Rng::with_seed(seed), pattern(seed, 16 * MIB));
    cluster.import("a", &model);
    // Without an id.
    let site =
        site(&[&two_cores(), "[gateway]\ntakeover_seconds = 2\n", &cluster.volume("a"), &shared(&["a"])]);
    let appliance = serve_as(&site, "online");
    let mut hosts = Transport::BOTH.map(|transport| connect(&site, transport));
    for _ in 0..300 {
        let queue = &mut hosts[random.usize(..2)].1;
        let (kind, longest) = (random.u8(..7), if random.bool() { 4 } else { 256 });
        let blocks = if kind == 6 { 1 } else { random.usize(1..=longest) * if kind == 5 { 3 } else { 1 } };
        let lba = random.u64(..=BLOCKS - blocks as u64);
        let stored = &mut model[lba as usize * BLOCK..][..blocks * BLOCK];
        let (new, command) =
            (pattern(random.u64(..), stored.len()), |opcode| Command::io(opcode, 1, lba, blocks as u32));
        match kind {
            0 | 1 => assert!(queue.read(1, lba, blocks) == stored),
            2 | 3 => {
                queue.write(1, lba, &new).ok();
                stored.copy_from_slice(&new);
            }
            4 => {
                queue.run(command(nvm::COMPARE), Data::Out(stored)).ok();
                assert_eq!(
                    queue.run(command(nvm::COMPARE), Data::Out(&new)).status.cause(),
                    Status::COMPARE_FAILURE
                );
                queue.run(Command::new(nvm::FLUSH, 1), Data::None).ok();
            }
            5 => {
                if random.bool() {
                    deallocate(queue, 1, &[(lba, blocks as u32)]).ok();
                }
                let mut zeroes = command(nvm::WRITE_ZEROES);
                zeroes.cdw12 |= if random.bool() { DEALLOCATE } else { 0 };
                queue.run(zeroes, Data::None).ok();
                stored.fill(0);
            }
            _ => {
                let half = |flag: u8, opcode| Command { flags: Command::FLAGS_SGL | flag, ..command(opcode) };
                let matches = random.bool();
                let first = half(Command::FLAGS_FUSE_FIRST, nvm::COMPARE);
                let first = queue.submit(first, Data::Out(if matches { stored } else { &new }));
                let second = queue.submit(half(Command::FLAGS_FUSE_SECOND, nvm::WRITE), Data::Out(&new));
                assert_eq!([first, second].map(|cid| queue.wait(cid).status.is_success()), [matches; 2]);
                if matches {
                    stored.copy_from_slice(&new);
                }
            }
        }
    }
    let (controller, queue) = &mut hosts[0];
    let copy = |queue: &mut Queue, from: usize, to: usize, blocks: usize| {
        let range =
            CopyRange { lba: (from as u64).into(), nlb: (blocks as u16 - 1).into(), ..CopyRange::default() };
        queue.run(Command::io(nvm::COPY, 1, to as u64, 1), Data::Out(range.as_bytes())).ok();
    };
    for (from, to, blocks) in [(0, 2000, 1100), (100, 103, 700), (3003, 3000, 700)] {
        copy(queue, from, to, blocks);
        model.copy_within(from * BLOCK..(from + blocks) * BLOCK, to * BLOCK);
    }
    queue.run(Command::io(nvm::VERIFY, 1, 0, 256), Data::None).ok();
    assert!(cluster.export("a") == model);

    deallocate(queue, 1, &[(0, BLOCKS as u32)]).ok();
    copy(queue, 0, 2048, 2048);
    assert_eq!(cluster.used("a"), 0, "Copy stays thin");
    queue.write(1, 0, &[1; BLOCK]).ok();
    let used = |it: identify::Namespace| it.nuse.get() * BLOCK as u64;
    let expected = cluster.used("a");
    wait_for("the use", || (used(controller.identify(cns::NAMESPACE, 1)) == expected).then_some(()));

    deallocate(&mut hosts[0].1, 1, &[(0, BLOCKS as u32)]).ok();
    assert_eq!(cluster.used("a"), 0);
    hosts[0].1.run(Command::io(nvm::WRITE_ZEROES, 1, 1, BLOCKS as u32 - 2), Data::None).ok();
    assert_eq!(cluster.used("a"), 0, "Write Zeroes stays thin");

    // A host that connects after a crash waits for the takeover, as it has no other path.
    let dataplane = appliance.pid("dataplane");
    signal(dataplane, Signal::KILL);
    wait_for("a successor", || (appliance.pid("dataplane") != dataplane).then_some(()));
    let mut controller =
        wait_for("a controller", || Host::new(&site, Transport::Tcp).try_connect(&nqn("shared")).ok())
            .enabled();
    prove_alive(&mut controller.io_queue(), 1);

    appliance.stop();
    assert_eq!(cluster.rbd(&["lock", "ls", "a", "--format=json"]).trim_ascii(), b"[]");
    assert_eq!((site.log().matches("restarting it").count(), cluster.blocklist().lines().count()), (1, 1));
}

#[test]
fn cephs_threads_keep_off_the_polling_core() {
    let cluster = Cluster::new(&["a"]);
    let site = cluster.gateway(1, &["a"]);
    let appliance = serve_as(&site, "online");
    prove_alive(&mut connect(&site, Transport::Tcp).1, 1);
    let core = appliance.status()["cores"][0]["cpu"].as_u64().unwrap() as usize;
    let mut workers = 0;
    for task in fs::read_dir(format!("/proc/{}/task", appliance.pid("dataplane"))).unwrap().flatten() {
        let id = task.file_name().to_str().unwrap().parse().unwrap();
        let Ok(name) = fs::read_to_string(task.path().join("comm")) else { continue };
        if ["msgr-worker", "io_context_pool", "rbd-keeper"].iter().any(|prefix| name.starts_with(prefix)) {
            let cpus = rustix::thread::sched_getaffinity(rustix::process::Pid::from_raw(id)).unwrap();
            assert!(!cpus.is_set(core), "{name} may run on CPU {core}");
            workers += 1;
        }
    }
    assert!(workers >= 3);
}

#[test]
fn it_grows_by_api_and_by_rbd_resize_and_a_shrunk_image_waits_for_the_operator() {
    let cluster = Cluster::new(&["a", "b"]);
    let site = site(&[&cluster.volume("b")]);
    let appliance = serve(&site);
    let config = cluster.path("ceph.conf");
    let create = |config| {
        let fields = [
            "--backend=rbd",
            "--pool=rbd",
            "--image=a",
            "--ceph-user=client.gateway",
            "--ceph-config",
            config,
        ];
        [&["volume", "create", "a"][..], &fields].concat()
    };
    assert!(refusal(site.admin(&create("/tmp/ceph.conf"))).contains("it must be in /etc/ceph"));
    succeed(&site, &create(config.to_str().unwrap()));
    succeed(&site, &["export", "create", "shared", "--volumes=a", "--hosts=any"]);
    volume_when(&appliance, "a", "online");
    assert!(named(&appliance.status()["volumes"], "b")["holder"].is_null(), "b is in no export");

    let (mut controller, mut queue) = connect(&site, Transport::Tcp);
    let mut reach = |mebibytes: u64| {
        wait_for("the size", || {
            let namespace: identify::Namespace = controller.identify(cns::NAMESPACE, 1);
            (namespace.nsze.get() == mebibytes * 256).then_some(())
        });
        let data = pattern(mebibytes, BLOCK);
        queue.write(1, mebibytes * 256 - 1, &data).ok();
        assert!(cluster.export("a").ends_with(&data));
    };
    assert_eq!(succeed(&site, &["volume", "set", "a", "--size=24MiB"])["size"], 24 * MIB);
    reach(24);
    cluster.rbd(&["resize", "--size=32M", "a"]);
    reach(32);

    cluster.rbd(&["resize", "--size=8M", "--allow-shrink", "a"]);
    appliance.status_when("the objection", |status| {
        named(&status["volumes"], "a")["reason"].as_str().is_some_and(|reason| reason.contains("cut from"))
    });
    succeed(&site, &["volume", "accept", "a"]);
    assert_eq!(volume_when(&appliance, "a", "online")["size"], 8 * MIB);
}

#[test]
fn another_image_of_the_same_name_is_not_served_until_it_is_accepted() {
    let cluster = Cluster::new(&["a"]);
    let site = cluster.gateway(1, &["a"]);
    let appliance = serve(&site);
    let first = volume_when(&appliance, "a", "online");
    appliance.stop();
    cluster.rbd(&["rename", "a", "old"]);
    cluster.rbd(&["copy", "old", "a"]);
    let appliance = serve(&site);
    assert!(volume_when(&appliance, "a", "offline")["reason"].as_str().unwrap().contains("has changed"));
    let (_controller, mut queue) = connect(&site, Transport::Tcp);
    assert_eq!(queue.write(1, 0, &[1; BLOCK]).status, Status::ANA_INACCESSIBLE);
    succeed(&site, &["volume", "accept", "a"]);
    assert_ne!(volume_when(&appliance, "a", "online")["uuid"], first["uuid"]);
}
