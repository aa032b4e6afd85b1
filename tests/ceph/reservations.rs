//! A reservation is kept with its image, so that it holds on whichever gateway owns that.

use crate::cluster::*;
use support::nvme::Transport::{Rdma, Tcp};
use support::nvme::*;
use support::reservations::Type::*;
use support::reservations::*;

fn node(site: &Site, number: u16, transport: Transport) -> Node {
    Node::new(site, number, transport, ("shared", 1))
}

/// Sends writes from before a takeover until one gets an answer from the new owner.
fn first_answer(node: &mut Node) -> Status {
    wait_for("the takeover", || Some(node.try_write()).filter(|status| !status.is_path_related()))
}

#[test]
fn a_fence_holds_from_the_first_command_after_each_hand_over_and_takeover() {
    let cluster = Cluster::new(&["a"]);
    let sites = [1, 2].map(|id| cluster.gateway(id, &["a"]));
    let (first, second) = (serve_as(&sites[0], "online"), serve_as(&sites[1], "standby"));
    let [mut near, mut far] = sites.each_ref().map(|site| [node(site, 1, Tcp), node(site, 2, Rdma)]);
    near[0].send(Request::Register { key: 1, persists: Some(false) }).ok();
    near[0].send(Request::Acquire { key: 1, kind: WriteExclusive }).ok();
    let state = near[0].report();
    let register = Request::Register { key: 2, persists: None };
    assert_eq!([far[1].send(register).status, far[1].try_report(64).status], [Status::ANA_INACCESSIBLE; 2]);

    std::thread::scope(|scope| {
        scope.spawn(|| succeed(&sites[0], &["volume", "hand-over", "a"]));
        assert_eq!(first_answer(&mut far[1]), CONFLICT);
    });
    // The reservation is enforced a moment before the volume is served.
    volume_when(&second, "a", "online");
    assert_eq!((far[0].report(), far[0].try_write()), (state, Status::SUCCESS));
    far[1].send(register).ok();
    far[1].fence(1, ExclusiveAccess);
    assert_eq!(far[1].try_write(), Status::SUCCESS);
    let state = far[1].report();
    assert_eq!(near[0].try_write(), Status::ANA_INACCESSIBLE);

    // The first gateway last knew of host 1 as the holder.
    second.kill();
    assert_eq!(first_answer(&mut near[0]), CONFLICT);
    volume_when(&first, "a", "online");
    assert_eq!((near[1].report(), near[1].access()), (state, [true, true]));
    assert_eq!(succeed(&sites[0], &["reservation", "show", "a"])["type"], "exclusive-access");
    assert!(cluster.export("a").starts_with(&[2; BLOCK]));

    let _second = serve_as(&sites[1], "standby");
    assert!(!sites[1].admin(&["reservation", "clear", "a", "--yes"]).status.success(), "it is not the owner");
    succeed(&sites[0], &["reservation", "clear", "a", "--yes"]);
    first.stop();
    assert_eq!(first_answer(&mut node(&sites[1], 1, Tcp)), Status::SUCCESS);
}

#[test]
fn a_preempt_held_in_a_frozen_gateway_does_not_undo_a_later_one() {
    let cluster = Cluster::new(&["a"]);
    let sites = [1, 2].map(|id| cluster.gateway(id, &["a"]));
    let (first, second) = (serve_as(&sites[0], "online"), serve_as(&sites[1], "standby"));
    let mut loser = node(&sites[0], 1, Tcp);
    node(&sites[0], 2, Tcp).reserve(WriteExclusive);
    loser.register();
    let frozen = ["control", "dataplane"].map(|process| first.pid(process));
    signal_all(frozen, Signal::STOP);
    loser.start(loser.fencing(2, WriteExclusive));

    volume_when(&second, "a", "online");
    let mut winner = node(&sites[1], 2, Tcp);
    winner.fence(1, WriteExclusive);
    let state = winner.report();
    signal_all(frozen, Signal::CONT);
    while let Ok(answer) = loser.queue.next_answer() {
        assert!(answer.status.is_path_related(), "{answer:?}");
    }
    second.stop();
    volume_when(&first, "a", "online");
    let mut loser = node(&sites[0], 1, Tcp);
    assert_eq!((first_answer(&mut loser), loser.report()), (CONFLICT, state));
}

/// They copy the image's metadata.
#[test]
fn a_copy_or_a_clone_that_cephs_own_tools_make_starts_without() {
    let cluster = Cluster::new(&["a"]);
    let site = cluster.gateway(1, &["a"]);
    let _appliance = serve_as(&site, "online");
    node(&site, 1, Tcp).reserve(ExclusiveAccess);
    cluster.rbd(&["snap", "create", "a@s"]);
    cluster.rbd(&["clone", "--rbd-default-clone-format=2", "a@s", "b"]);
    cluster.rbd(&["copy", "a@s", "c"]);
    let elsewhere = cluster.gateway(2, &["b", "c"]);
    let appliance = serve(&elsewhere);
    for (nsid, name) in [(1, "b"), (2, "c")] {
        volume_when(&appliance, name, "online");
        let mut stranger = Node::new(&elsewhere, 2, Tcp, ("shared", nsid));
        assert_eq!((first_answer(&mut stranger), stranger.report()), (Status::SUCCESS, State::default()));
    }
    assert_eq!(node(&site, 2, Tcp).try_read(), CONFLICT);
}
