//! Two appliances on the same images.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use rocewell_wire::nvme::event::{self, AsyncEvent};
use rocewell_wire::nvme::feature;
use rocewell_wire::nvme::identify::{self, cns};
use rocewell_wire::nvme::log::AnaGroup;

use crate::cluster::*;
use support::nvme::*;

const HERE: u8 = AnaGroup::OPTIMIZED;
const AWAY: u8 = AnaGroup::INACCESSIBLE;

#[test]
fn gateways_agree_on_identity_and_images_move_one_by_one_or_by_a_drain() {
    let cluster = Cluster::new(&["a", "b"]);
    let sites = [1, 2].map(|id| cluster.gateway(id, &["a", "b"]));
    let first = serve_as(&sites[0], "online");
    volume_when(&first, "b", "online");
    assert!(refusal(sites[0].admin(&["volume", "hand-over", "a"])).contains("no other gateway took"));
    let second = serve_as(&sites[1], "standby");
    assert!(volume_when(&second, "b", "standby")["holder"].as_str().unwrap().starts_with("gateway 1 on "));
    let (mut one, mut near) = connect(&sites[0], Transport::Tcp);
    let (mut two, mut far) = connect(&sites[1], Transport::Rdma);

    assert!((1..=2047).contains(&one.id) && (2048..=4094).contains(&two.id));
    let [left, right] =
        [&mut one, &mut two].map(|each| each.identify::<identify::Controller>(cns::CONTROLLER, 0));
    assert_eq!((left.sn, left.mn, left.cmic), (right.sn, right.mn, right.cmic));
    // Each counts an image's use in its own time.
    let [left, right] = [&mut one, &mut two]
        .map(|each| identify::Namespace { nuse: 0.into(), ..each.identify(cns::NAMESPACE, 1) });
    assert_eq!(left, right);
    for nsid in [1, 2] {
        let what = cns::NAMESPACE_DESCRIPTORS;
        assert!(one.identify::<[u8; 4096]>(what, nsid) == two.identify::<[u8; 4096]>(what, nsid));
    }
    assert_eq!([ana_states(&mut one), ana_states(&mut two)], [[HERE, HERE], [AWAY, AWAY]]);
    let data = pattern(1, BLOCK);
    near.write(2, 7, &data).ok();
    assert_eq!(far.write(2, 7, &pattern(2, BLOCK)).status, Status::ANA_INACCESSIBLE);
    assert_eq!(far.run(Command::io(nvm::READ, 2, 7, 1), Data::In(BLOCK)).status, Status::ANA_INACCESSIBLE);

    two.set_feature(feature::ASYNC_EVENT_CONFIGURATION, event::ENABLE_ANA_CHANGED).ok();
    let request = two.request_event();
    assert_eq!(succeed(&sites[0], &["volume", "hand-over", "b"])["state"], "standby");
    assert_eq!(two.admin.wait(request).ok().result, AsyncEvent::ANA_CHANGED.result());
    assert_eq!([ana_states(&mut one), ana_states(&mut two)], [[HERE, AWAY], [AWAY, HERE]]);
    assert!(far.read(2, 7, 1) == data);
    assert_eq!(near.write(2, 7, &data).status, Status::ANA_INACCESSIBLE);

    assert_eq!(succeed(&sites[0], &["gateway", "drain"])["owned"], serde_json::json!([]));
    volume_when(&second, "a", "online");
    prove_alive(&mut far, 1);
    second.stop();
    first.stop();
    assert_eq!(cluster.rbd(&["status", "a"]).trim_ascii(), b"Watchers: none");
    let first = serve_as(&sites[0], "standby");
    assert_eq!(first.status()["gateway"]["drained"], true);
    succeed(&sites[0], &["gateway", "resume"]);
    volume_when(&first, "a", "online");
    assert_eq!(cluster.blocklist(), "", "nobody had to be fenced");
}

#[test]
fn a_drain_during_an_outage_ends_when_ceph_is_back_and_loses_no_write() {
    let cluster = Cluster::new(&["a"]);
    let sites = [1, 2].map(|id| cluster.gateway(id, &["a"]));
    let (first, second) = (serve_as(&sites[0], "online"), serve_as(&sites[1], "standby"));
    let (_controller, mut queue) = connect(&sites[0], Transport::Tcp);
    cluster.signal(&["osd"], Signal::STOP);
    let data = pattern(1, BLOCK);
    let held = queue.submit(Command::io(nvm::WRITE, 1, 9, 1), Data::InCapsule(&data));
    volume_when(&first, "a", "stalled");
    std::thread::scope(|scope| {
        scope.spawn(|| succeed(&sites[0], &["gateway", "drain"]));
        let status = first.status_when("the drain", |status| status["gateway"]["drained"] == true);
        assert_eq!(status["gateway"]["owned"][0], "a");
        cluster.signal(&["osd"], Signal::CONT);
    });
    queue.wait(held).ok();
    volume_when(&second, "a", "online");
    assert!(connect(&sites[1], Transport::Tcp).1.read(1, 9, 1) == data);
}

#[test]
fn a_gateway_that_is_out_of_touch_states_no_size_and_says_when_it_can() {
    let cluster = Cluster::new(&["a"]);
    let sites = [1, 2].map(|id| cluster.gateway(id, &["a"]));
    let (_first, second) = (serve_as(&sites[0], "online"), serve_as(&sites[1], "standby"));
    let (mut controller, _queue) = connect(&sites[1], Transport::Tcp);
    controller.set_feature(feature::ASYNC_EVENT_CONFIGURATION, event::ENABLE_NAMESPACE_CHANGED).ok();
    let request = controller.request_event();
    cluster.signal(&["osd"], Signal::STOP);
    volume_when(&second, "a", "stalled");
    let answer = controller.admin.run(Command::identify(cns::NAMESPACE, 1), Data::In(4096));
    assert_eq!((answer.status, controller.active_namespaces()), (Status::NAMESPACE_NOT_READY, vec![1]));
    cluster.signal(&["osd"], Signal::CONT);
    assert_eq!(controller.admin.wait(request).ok().result, AsyncEvent::NAMESPACE_CHANGED.result());
    assert_eq!(controller.identify::<identify::Namespace>(cns::NAMESPACE, 1).nsze.get(), 4096);
}

#[test]
fn a_write_held_in_a_frozen_gateway_never_lands_even_if_that_owns_the_image_again() {
    let cluster = Cluster::new(&["a"]);
    let sites = [1, 2].map(|id| cluster.gateway(id, &["a"]));
    let (first, second) = (serve_as(&sites[0], "online"), serve_as(&sites[1], "standby"));
    let (mut controller, mut queue) = connect(&sites[0], Transport::Tcp);
    let [old, stale, new] = [1, 2, 3].map(|seed| pattern(seed, 2 * BLOCK));
    queue.write(1, 0, &old).ok();
    // This one waits for its data, which the host sends only at the very end.
    queue.submit(Command::io(nvm::WRITE, 1, 1, 1), Data::Out(&stale[BLOCK..]));
    let transfer = queue.tcp().r2t();

    let frozen = ["control", "dataplane"].map(|process| first.pid(process));
    signal_all(frozen, Signal::STOP);
    queue.submit(Command::io(nvm::WRITE, 1, 0, 1), Data::InCapsule(&stale[..BLOCK]));
    volume_when(&second, "a", "online");
    assert!(cluster.blocklisted_for().as_secs() / 86400 >= 29, "{}", cluster.blocklist());
    connect(&sites[1], Transport::Rdma).1.write(1, 0, &new).ok();
    second.stop();

    signal_all(frozen, Signal::CONT);
    expect_disconnect(&first, Transport::Tcp, "lost an image");
    volume_when(&first, "a", "online");
    let late = queue.tcp().data(&transfer, 0, &stale[BLOCK..]);
    queue.tcp().write(&late);
    while let Ok(answer) = queue.next_answer() {
        assert_eq!(answer.status, Status::ANA_INACCESSIBLE);
    }
    controller.admin.ended();
    assert!(connect(&sites[0], Transport::Tcp).1.read(1, 0, 2) == new);
    assert!(cluster.export("a").starts_with(&new));
}

/// An owner whose cores lose time on the clocks for which the C expression `loses` holds: see `sleep.c`.
fn serve_sleepy<'a>(site: &'a Site, loses: &str) -> Appliance<'a> {
    let mut compile = std::process::Command::new("cc");
    compile.args(["-shared", "-fPIC", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/ceph/sleep.c"), "-o"]);
    compile.arg(site.path("sleep.so")).arg(format!("-DLOSES(clock)={loses}"));
    assert!(compile.arg(format!("-DSTUCK={:?}", site.path("stuck"))).status().unwrap().success());
    let mut command = site.command("serve");
    command.env("LD_PRELOAD", site.path("sleep.so"));
    let mut appliance = site.spawn_as(command);
    appliance.wait_until_healthy();
    volume_when(&appliance, "a", "online");
    appliance
}

#[test]
fn the_lease_runs_out_while_the_machine_is_suspended() {
    let cluster = Cluster::new(&["a"]);
    let site = cluster.gateway(1, &["a"]);
    let appliance = serve_sleepy(&site, "clock != CLOCK_BOOTTIME");
    let (_controller, mut queue) = connect(&site, Transport::Tcp);
    let (data, dataplane) = (pattern(1, BLOCK), appliance.pid("dataplane"));
    queue.write(1, 0, &data).ok();
    fs::write(site.path("stuck"), "").unwrap();
    signal(dataplane, Signal::STOP);
    sleep(Duration::from_secs(4));
    signal(dataplane, Signal::CONT);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            sleep(Duration::from_secs(1));
            fs::remove_file(site.path("stuck")).unwrap();
        });
        assert!(queue.read(1, 0, 1) == data);
        assert!(!site.path("stuck").exists(), "it read before its next heartbeat");
    });
}

/// librbd would answer both from its object map. As in a paused virtual machine, no clock shows the pause.
#[test]
fn a_woken_owner_neither_reads_nor_zeroes_blocks_that_it_takes_for_unwritten() {
    let cluster = Cluster::new(&["a"]);
    let sites = [1, 2].map(|id| cluster.gateway(id, &["a"]));
    let (first, second) = (serve_sleepy(&sites[0], "1"), serve_as(&sites[1], "standby"));
    let (_controller, mut queue) = connect(&sites[0], Transport::Tcp);
    let frozen = ["control", "dataplane"].map(|process| first.pid(process));
    signal_all(frozen, Signal::STOP);
    volume_when(&second, "a", "online");
    connect(&sites[1], Transport::Tcp).1.write(1, 1024, &pattern(1, BLOCK)).ok();

    // Without Ceph, it may not learn that it is fenced.
    cluster.signal(&["mon", "osd"], Signal::STOP);
    signal_all(frozen, Signal::CONT);
    queue.submit(Command::io(nvm::READ, 1, 1024, 1), Data::In(BLOCK));
    let mut zeroes = Command::io(nvm::WRITE_ZEROES, 1, 1024, 256);
    zeroes.cdw12 |= DEALLOCATE;
    queue.submit(zeroes, Data::None);
    first.status_when("its doubt", |status| status["volumes"][0]["state"] != "online");
    cluster.signal(&["mon", "osd"], Signal::CONT);
    while let Ok(answer) = queue.next_answer() {
        assert_eq!(answer.status, Status::ANA_INACCESSIBLE);
    }
}

#[test]
fn an_owner_whose_lock_was_removed_by_hand_is_fenced_all_the_same() {
    let cluster = Cluster::new(&["a"]);
    let sites = [1, 2].map(|id| cluster.gateway(id, &["a"]));
    let config = sites[1].path("rocewell.toml");
    fs::write(&config, fs::read_to_string(&config).unwrap().replace("seconds = 3", "seconds = 300")).unwrap();
    let (first, second) = (serve_as(&sites[0], "online"), serve_as(&sites[1], "standby"));
    let frozen = std::time::Instant::now();
    signal(first.pid("dataplane"), Signal::STOP);
    let locks: Value = serde_json::from_slice(&cluster.rbd(&["lock", "ls", "a", "--format=json"])).unwrap();
    let [id, locker, address] = ["id", "locker", "address"].map(|field| locks[0][field].as_str().unwrap());
    cluster.rbd(&["lock", "rm", "--rbd-blocklist-on-break-lock=false", "a", id, locker]);
    volume_when(&second, "a", "online");
    assert!(frozen.elapsed().as_secs() >= 2, "it served during the first one's lease");
    assert!(cluster.blocklist().starts_with(address));
    signal(first.pid("dataplane"), Signal::CONT);
}

#[test]
fn a_standby_takes_over_from_a_killed_owner_but_not_for_a_paused_osd() {
    let cluster = Cluster::new(&["a"]);
    let sites = [1, 2].map(|id| cluster.gateway(id, &["a"]));
    let (first, second) = (serve_as(&sites[0], "online"), serve_as(&sites[1], "standby"));
    cluster.signal(&["osd"], Signal::STOP);
    volume_when(&first, "a", "stalled");
    volume_when(&second, "a", "stalled");
    cluster.signal(&["osd"], Signal::CONT);
    volume_when(&second, "a", "standby");
    volume_when(&first, "a", "online");
    let data = pattern(1, MIB);
    connect(&sites[0], Transport::Rdma).1.write(1, 100, &data).ok();
    assert_eq!(cluster.blocklist(), "");

    signal_all(["supervisor", "dataplane"].map(|process| first.pid(process)), Signal::KILL);
    volume_when(&second, "a", "online");
    assert!(connect(&sites[1], Transport::Tcp).1.read(1, 100, MIB / BLOCK) == data);
    assert_eq!(cluster.blocklist().lines().count(), 1);
}

#[test]
fn a_gateway_that_may_not_blocklist_does_not_take_over() {
    let cluster = Cluster::new(&["a"]);
    let keyring = cluster.path("client.meek.keyring");
    let rights = ["mon", "allow r", "osd", "profile rbd", "-o", keyring.to_str().unwrap()];
    cluster.run("ceph", &[&["auth", "get-or-create", "client.meek"], &rights[..]].concat());
    let sites = [1, 2].map(|id| cluster.gateway(id, &["a"]));
    let config = sites[1].path("rocewell.toml");
    fs::write(&config, fs::read_to_string(&config).unwrap().replace("'gateway'", "'meek'")).unwrap();
    let (first, second) = (serve_as(&sites[0], "online"), serve_as(&sites[1], "standby"));
    let frozen = ["control", "dataplane"].map(|process| first.pid(process));
    signal_all(frozen, Signal::STOP);
    second.status_when("the refusal", |status| {
        status["volumes"][0]["reason"].as_str().unwrap().contains("cannot blocklist the old owner")
    });
    signal_all(frozen, Signal::CONT);
    volume_when(&first, "a", "online");
    prove_alive(&mut connect(&sites[0], Transport::Tcp).1, 1);
}

#[test]
fn every_gateway_serves_a_read_only_volume_even_with_a_key_that_may_only_read() {
    let (cluster, content) = (Cluster::new(&[]), pattern(1, MIB));
    cluster.import("a", &content);
    let keyring = cluster.path("client.reader.keyring");
    let rights = ["mon", "profile rbd", "osd", "profile rbd-read-only", "-o", keyring.to_str().unwrap()];
    cluster.run("ceph", &[&["auth", "get-or-create", "client.reader"], &rights[..]].concat());
    let volume = |user| cluster.volume("a").replace("'gateway'", user) + "read_only = true\n";
    let sites = ["'gateway'", "'reader'"].map(|user| site(&[&volume(user), &shared(&["a"])]));
    let _appliances = sites.each_ref().map(|site| serve_as(site, "online"));
    for site in &sites {
        let (_controller, mut queue) = connect(site, Transport::Tcp);
        assert!(queue.read(1, 0, MIB / BLOCK) == content);
        assert_eq!(queue.write(1, 0, &content[..BLOCK]).status.cause(), Status::WRITE_PROTECTED);
    }
}
