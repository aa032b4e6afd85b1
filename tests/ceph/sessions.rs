//! Sessions of the library, as their image moves between two gateways.

use rocewell::block::{Disk, Options};

use crate::cluster::*;
use support::direct::*;

#[test]
fn sessions_follow_their_image_through_a_hand_over_and_a_kill() {
    let cluster = Cluster::new(&["a"]);
    let sites = [(); 2].map(|()| site(&[]));
    let referral = |protocol| {
        String::from_iter(
            sites
                .iter()
                .map(|site| format!("{{ protocol = '{protocol}', address = '{}' }},", site.address(4420))),
        )
    };
    let referrals = ["nvme-rdma", "nvme-tcp"].map(referral).concat();
    for (id, site) in (1..).zip(&sites) {
        let gateway = format!("[gateway]\nid = {id}\ntakeover_seconds = 3\nreferrals = [{referrals}]\n");
        site.configure(&[
            RDMA_LISTENER,
            TCP_LISTENER,
            DIRECT_LISTENER,
            &gateway,
            &cluster.volume("a"),
            &shared(&["a"]),
        ]);
    }
    let (_first, second) = (serve_as(&sites[0], "online"), serve_as(&sites[1], "standby"));

    // Each is given the standby's address. NVMe finds the owner's by discovery.
    let (options, [direct, rdma, tcp]) = (Options::new().reconnect(TIMEOUT), every_url(&sites[1], "shared"));
    let direct = Disk::open_with(&direct, &options.clone().gateway(sites[0].address(DIRECT_PORT)));
    let mut disks =
        [direct, Disk::open_with(&rdma, &options), Disk::open_with(&tcp, &options)].map(Result::unwrap);
    let (mut found, mut stored) = (vec![0; BLOCK], vec![0; BLOCK]);
    let mut use_all = |round: u64| {
        for (index, disk) in (0..).zip(&mut disks) {
            let data = pattern(3 * round + index, BLOCK);
            disk.read_at(&mut found, 0).unwrap();
            disk.write_at(&data, 0).unwrap();
            assert!(
                found == std::mem::replace(&mut stored, data) && disk.reconnections() >= round,
                "{disk:?}"
            );
        }
    };
    use_all(0);
    succeed(&sites[0], &["volume", "hand-over", "a"]);
    use_all(1);
    second.kill();
    use_all(2);
    assert!(cluster.export("a")[..BLOCK] == stored);
}
