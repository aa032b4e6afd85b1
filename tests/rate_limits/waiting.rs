//! A command that waits holds nothing, holds up nothing, and ends as any other would.

use rocewell_wire::nvme::Status;
use support::nvme::{expect_connections, is_zero};

use super::*;

fn start_writes(queue: &mut Queue) -> Vec<u16> {
    let small = (0..40).map(|lba| (lba, 1));
    let writes = small.chain((1..9).map(|number| (40 * number, 40)));
    Vec::from_iter(writes.map(|(lba, blocks)| queue.start_write(LIMITED, lba, &pattern(lba, blocks * BLOCK))))
}

fn written() -> Vec<u8> {
    let small = (0..40).flat_map(|lba| pattern(lba, BLOCK));
    Vec::from_iter(small.chain((1..9).flat_map(|number| pattern(40 * number, 40 * BLOCK))))
}

fn stored(site: &Site) -> Vec<u8> {
    let mut bytes = vec![0; 360 * BLOCK];
    let mut file = std::fs::File::open(site.path("data/limited.img")).unwrap();
    std::io::Read::read_exact(&mut file, &mut bytes).unwrap();
    bytes
}

#[test]
fn it_holds_no_buffer_and_a_higher_limit_or_none_lets_it_go() {
    for (transport, limit) in Transport::BOTH.into_iter().zip([json!("100GiB"), NONE]) {
        let site = direct_site(&[&one_core()]);
        let appliance = serve_limited(&site, lowest_bandwidth());
        let mut controller = host(&site, transport, "deep").connect("both");
        let mut queue = controller.io_queue();
        let mut cids = vec![block_host(&mut queue)];
        cids.extend(start_writes(&mut queue));
        cids.push(queue.submit(Command::io(nvm::READ, LIMITED, 1000, 64), Data::In(64 * BLOCK)));
        pass_those_that_wait(&mut queue);
        controller.keep_alive();
        let report =
            Command { cdw10: 1023.into(), cdw11: 1.into(), ..Command::new(nvm::RESERVATION_REPORT, LIMITED) };
        queue.run(report, Data::In(4096)).ok();

        // The gauge is some time old. A buffer that is taken now shows when it is new enough.
        let mut other_controller = host(&site, Transport::Tcp, "shallow").connect("both");
        let mut other = other_controller.io_queue();
        (0..20).for_each(|_| drop(other.read(LIMITED, 0, 1)));
        other.start_write(FREE, 100, &pattern(1, 2 * BLOCK));
        let in_use = || appliance.stats()["pools"].as_object()?.values().next()?["buffers_in_use"].as_u64();
        wait_for("that buffer to be the only one", || (in_use()? == 1).then_some(()));
        pass_those_that_wait(&mut queue);

        done(&site, "PATCH volumes/limited", json!({ "max_bandwidth": limit }));
        cids.into_iter().for_each(|cid| drop(queue.wait(cid).ok()));
        assert!(stored(&site) == written());
        assert_eq!(appliance.stats()["volumes"]["limited"]["limit"]["overruns"], 0);
    }
}

#[test]
fn it_fails_when_its_volume_leaves_the_export_or_becomes_read_only_there() {
    let changes = [
        ("DELETE exports/both/volumes/limited", Status::INVALID_NAMESPACE),
        ("PUT exports/both/volumes/limited?read_only=true", Status::WRITE_PROTECTED),
    ];
    for (transport, (request, status)) in Transport::BOTH.into_iter().zip(changes) {
        let site = direct_site(&[&one_core()]);
        let _appliance = serve_limited(&site, lowest_bandwidth());
        let mut controller = Host::new(&site, transport).connect("both");
        let mut queue = controller.io_queue();
        let cids = [vec![block_host(&mut queue)], start_writes(&mut queue)].concat();
        pass_those_that_wait(&mut queue);
        done(&site, request, NONE);
        cids.into_iter().for_each(|cid| assert_eq!(queue.wait(cid).status, status.do_not_retry()));
        assert!(is_zero(&stored(&site)));
    }
}

#[test]
fn it_fails_when_another_host_reserves_the_volume() {
    let site = direct_site(&[&two_cores()]);
    let _appliance = serve_limited(&site, lowest_bandwidth());
    let mut controllers = ["victim", "holder"].map(|name| host(&site, Transport::Tcp, name).connect("both"));
    let [mut victim, mut holder] = controllers.each_mut().map(Controller::io_queue);
    let cids = [vec![block_host(&mut victim)], start_writes(&mut victim)].concat();
    pass_those_that_wait(&mut victim);

    let keys = |current: u64, other: u64| [current.to_le_bytes(), other.to_le_bytes()].concat();
    holder.run(Command::new(nvm::RESERVATION_REGISTER, LIMITED), Data::InCapsule(&keys(0, 1))).ok();
    let write_exclusive =
        Command { cdw10: (1 << 8).into(), ..Command::new(nvm::RESERVATION_ACQUIRE, LIMITED) };
    holder.run(write_exclusive, Data::InCapsule(&keys(1, 0))).ok();
    cids.into_iter()
        .for_each(|cid| assert_eq!(victim.wait(cid).status.cause(), Status::RESERVATION_CONFLICT));
    assert!(is_zero(&stored(&site)));
    expect_no_sooner("reads under the reservation", 0.3, || {
        (0..4).for_each(|_| drop(victim.read(LIMITED, 0, 256)))
    });
}

#[test]
fn it_ends_with_its_connection_and_its_host_owes_nothing() {
    for transport in Transport::BOTH {
        let site = direct_site(&[&one_core()]);
        let appliance = serve_limited(&site, lowest_bandwidth());
        let mut controller = Host::new(&site, transport).connect("both");
        let (mut lost, mut kept) = (controller.io_queue(), controller.io_queue());
        (0..60).for_each(|_| _ = block_host(&mut lost));
        start_writes(&mut lost);
        pass_those_that_wait(&mut lost);
        drop(lost);
        expect_connections(&appliance, 2);
        assert!(is_zero(&kept.read(LIMITED, 0, 256)));
        assert_eq!(appliance.stats()["volumes"]["limited"]["limit"]["overruns"], 0);
        done(&site, "PATCH volumes/limited", json!({ "max_bandwidth": null }));
        assert!(is_zero(&stored(&site)));
    }
}

#[test]
fn a_stop_carries_it_out_at_once() {
    let site = direct_site(&[&one_core()]);
    let appliance = serve_limited(&site, lowest_bandwidth());
    let mut controller = Host::new(&site, Transport::Tcp).connect("both");
    let mut queue = controller.io_queue();
    let cids = [vec![block_host(&mut queue)], start_writes(&mut queue)].concat();
    pass_those_that_wait(&mut queue);
    std::thread::scope(|scope| {
        scope.spawn(|| cids.into_iter().for_each(|cid| drop(queue.wait(cid).ok())));
        appliance.stop();
    });
    assert!(stored(&site) == written());
}
