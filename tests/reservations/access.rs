//! Who may do what under each type, by every path.

use rocewell_wire::nvme::property::{Configuration, csts};
use support::direct::client::{self, Nic, message};

use crate::common::*;

const VERIFY: u8 = 0x0c;

/// Figure 645: what a registrant that did not acquire it may do, and what a stranger may.
const RIGHTS: [(Type, [bool; 2], [bool; 2]); 6] = [
    (WriteExclusive, READS, READS),
    (ExclusiveAccess, NOTHING, NOTHING),
    (WriteExclusiveRegistrantsOnly, EVERYTHING, READS),
    (ExclusiveAccessRegistrantsOnly, EVERYTHING, NOTHING),
    (WriteExclusiveAllRegistrants, EVERYTHING, READS),
    (ExclusiveAccessAllRegistrants, EVERYTHING, NOTHING),
];

/// The first block holds `old`.
fn try_reading(Node { queue, nsid, .. }: &mut Node, old: &[u8]) -> [Status; 4] {
    let io = |opcode, blocks| Command::io(opcode, *nsid, 0, blocks);
    [
        queue.run(io(nvm::READ, 1), Data::In(BLOCK)),
        queue.run(io(nvm::READ, 64), Data::In(64 * BLOCK)),
        queue.run(io(nvm::COMPARE, 1), Data::InCapsule(&old[..BLOCK])),
        queue.run(io(VERIFY, 1), Data::None),
    ]
    .map(|answer| answer.status)
}

/// Each but Flush changes one of the blocks 1 to 7.
fn try_writing(Node { queue, nsid, .. }: &mut Node, old: &[u8]) -> [Status; 7] {
    let (nsid, new) = (*nsid, pattern(2, 2 * BLOCK));
    let fused =
        |flag, opcode| Command { flags: Command::FLAGS_SGL | flag, ..Command::io(opcode, nsid, 7, 1) };
    let pair = [
        queue.submit(fused(Command::FLAGS_FUSE_FIRST, nvm::COMPARE), Data::InCapsule(&old[7 * BLOCK..])),
        queue.submit(fused(Command::FLAGS_FUSE_SECOND, nvm::WRITE), Data::InCapsule(&new[..BLOCK])),
    ];
    let [compared, written] = pair.map(|cid| queue.wait(cid).status);
    [
        if written.cause() == Status::ABORTED_FAILED_FUSED { compared } else { written },
        queue.write(nsid, 1, &new[..BLOCK]).status,
        queue.write(nsid, 2, &new).status,
        queue.run(Command::io(nvm::WRITE_ZEROES, nsid, 4, 1), Data::None).status,
        deallocate(queue, nsid, &[(5, 1)]).status,
        // An entry of zeroes names the first block.
        queue.run(Command::io(COPY, nsid, 6, 1), Data::InCapsule(&[0; 32])).status,
        queue.run(Command::new(nvm::FLUSH, nsid), Data::None).status,
    ]
}

#[test]
fn each_type_admits_each_command_of_holders_registrants_and_strangers_as_specified() {
    with_appliance(&[], |site, _| {
        let old = pattern(1, 8 * BLOCK);
        let verdict = |is_allowed| if is_allowed { Status::SUCCESS } else { CONFLICT };
        for (nsid, transport) in [(RAM, Tcp), (RAM, Rdma), (FILE, Tcp), (FILE, Rdma)] {
            let mut nodes = [1, 2, 3].map(|number| Node::new(site, number, transport, ("mixed", nsid)));
            for (kind, registrant, stranger) in RIGHTS {
                nodes[1].register();
                nodes[0].reserve(kind);
                for (role, [reads, writes]) in [EVERYTHING, registrant, stranger].into_iter().enumerate() {
                    let case = format!("{kind:?}, host {}, namespace {nsid}, {transport:?}", role + 1);
                    nodes[0].queue.write(nsid, 0, &old).ok();
                    assert_eq!(try_reading(&mut nodes[role], &old), [verdict(reads); 4], "{case}");
                    assert_eq!(try_writing(&mut nodes[role], &old), [verdict(writes); 7], "{case}");
                    assert_eq!(nodes[0].queue.read(nsid, 0, 8) != old, writes, "{case}");
                    assert_eq!(nodes[role].report().kind, Some(kind), "{case}");
                }
                prove_alive(&mut nodes[2].queue, RAM + FILE - nsid);
                nodes[0].clear();
                assert_eq!(nodes[2].access(), EVERYTHING);
            }
        }
    });
}

#[test]
fn a_registration_is_the_hosts_on_every_core_transport_and_export() {
    let second = "[[export]]\nname = 'second'\nvolumes = [{ name = 'file', nsid = 7 }]\nhosts = 'any'\n";
    with_appliance(&[second], |site, appliance| {
        let paths = |number| {
            let path = |(transport, disk)| Node::new(site, number, transport, disk);
            [(Tcp, ("mixed", FILE)), (Rdma, ("mixed", FILE)), (Tcp, ("second", 7)), (Rdma, ("second", 7))]
                .map(path)
        };
        let (mut first, mut other) = (paths(1), paths(2));
        appliance.status_when("queues on both cores", |status| io_queues_by_core(status) == [4, 4]);
        let expect =
            |paths: &mut [Node; 4], access| assert_eq!(paths.each_mut().map(Node::access), [access; 4]);
        first[0].register();
        first[3].send(Request::Acquire { key: 1, kind: ExclusiveAccess }).ok();
        expect(&mut first, EVERYTHING);
        expect(&mut other, NOTHING);
        expect(&mut paths(3), NOTHING);

        other[2].register();
        other[1].fence(1, WriteExclusive);
        expect(&mut first, READS);
        expect(&mut other, EVERYTHING);
        for path in &mut first {
            assert_eq!(path.report().keys, [(host_id(2), 2)].into());
            let page = path.next_notification().unwrap();
            assert_eq!((page.notice, page.nsid), (Notice::RegistrationPreempted, path.nsid));
        }
        assert!(other.iter_mut().all(|path| path.notices().is_empty()));
    });
}

#[test]
fn a_reservation_outlasts_a_reset_its_holders_connections_and_its_export() {
    with_appliance(&[], |site, appliance| {
        let [mut holder, mut stranger] = nodes(site, FILE);
        holder.reserve(WriteExclusive);
        for node in [&mut holder, &mut stranger] {
            node.controller.configure(Configuration::default());
            wait_for("the reset", || (node.controller.status() & csts::READY == 0).then_some(()));
            node.controller.configure(Configuration::ENABLED);
            node.queue = node.controller.io_queue();
        }
        assert_eq!([holder.access(), stranger.access()], [EVERYTHING, READS]);
        drop(holder);
        expect_connections(appliance, 2);
        assert_eq!(stranger.access(), READS);

        for config in [MIXED.split("[[export]]").next().unwrap(), MIXED] {
            site.configure(&[RDMA_LISTENER, TCP_LISTENER, &two_cores(), DIRECT_LISTENER, config]);
            support::commands::run(site, "reload");
        }
        assert_eq!(nodes(site, FILE).each_mut().map(Node::access), [EVERYTHING, READS]);
    });
}

#[test]
fn a_direct_session_is_a_stranger_whether_it_began_before_or_after() {
    with_appliance(&[], |site, _| {
        let [mut holder] = nodes(site, RAM);
        let (mut earlier, old) = (Nic::new(), pattern(1, BLOCK));
        let _channel = earlier.session(site, "mixed", 0, 4);
        for (kind, _, [reads, _]) in RIGHTS {
            holder.reserve(kind);
            holder.queue.write(RAM, 0, &old).ok();
            let mut later = Nic::new();
            let _channel = later.session(site, "mixed", 0, 4);
            for nic in [&mut earlier, &mut later] {
                let mut outcome = |kind| nic.request(0, &message(kind, BLOCK as u32, 0, 0));
                assert_eq!(outcome(client::WRITE), DIRECT_CONFLICT, "{kind:?}");
                assert_eq!(outcome(client::READ), if reads { (0, 0) } else { DIRECT_CONFLICT }, "{kind:?}");
                nic.memory().fill(0);
            }
            assert!(holder.queue.read(RAM, 0, 1) == old);
            holder.clear();
            earlier.prove_alive(0);
        }
    });
}
