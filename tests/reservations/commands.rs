//! What Register, Acquire, Release and Report answer.

use std::collections::HashSet;
use std::mem::discriminant;

use rocewell_wire::nvme::identify::cns;

use crate::common::*;

#[test]
fn identify_states_every_type_persistence_and_long_host_ids() {
    with_appliance(&[], |site, _| {
        let [mut node] = nodes(site, RAM);
        let controller: [u8; 4096] = node.controller.identify(cns::CONTROLLER, 0);
        // ONCS and CTRATT.
        assert_eq!([controller[520] & 1 << 5, controller[96] & 1], [1 << 5, 1]);
        for nsid in [RAM, FILE] {
            // RESCAP.
            assert_eq!(node.controller.identify::<[u8; 4096]>(cns::NAMESPACE, nsid)[31], 0xff);
        }
    });
}

/// Three hosts, of which the first has two paths.
#[test]
fn random_commands_get_the_models_statuses_reports_notifications_and_access() {
    with_appliance(&[], |site, _| {
        let mut nodes = Vec::from(nodes::<3>(site, RAM));
        nodes.push(Node::new(site, 1, Rdma, ("mixed", RAM)));
        let (mut model, mut seen) = (State::default(), HashSet::new());
        fastrand::seed(18);
        for step in 0..1000 {
            let node = fastrand::choice(&mut nodes).unwrap();
            let request = Request::random(model.keys.get(&node.id).copied(), model.kind);
            let case = format!("step {step}: {request:x?} from host {} in {model:x?}", node.key);
            let outcome = model.apply(node.id, request);
            let due = outcome.as_ref().map_or_else(|status| status.do_not_retry(), |_| Status::SUCCESS);
            assert_eq!(node.send(request).status, due, "{case}");
            seen.insert((discriminant(&request), due));
            let notices = outcome.unwrap_or_default();
            for node in &mut nodes {
                let told = notices.iter().filter(|(host, _)| *host == node.id).map(|(_, notice)| *notice);
                let (told, case) = (Vec::from_iter(told), format!("{case}, as host {} sees it", node.key));
                assert_eq!(node.notices(), told, "{case}");
                assert_eq!(node.access(), [model.may_read(node.id), model.may_write(node.id)], "{case}");
            }
            assert_eq!(fastrand::choice(&mut nodes).unwrap().report(), model, "{case}");
        }
        assert_eq!(seen.len(), 7 * 2 + 2, "each succeeds and conflicts, and two meet an invalid field");
    });
}

#[test]
fn of_hosts_that_race_to_acquire_or_to_fence_each_other_one_wins() {
    with_appliance(&[], |site, _| {
        let mut nodes = nodes::<2>(site, FILE);
        let race = |nodes: &mut [Node; 2], request: fn(&Node) -> Request| {
            let cids = nodes.each_mut().map(|node| node.start(request(node)));
            let statuses = [0, 1].map(|index| nodes[index].queue.wait(cids[index]).status);
            let winner = statuses.iter().position(|status| status.is_success()).unwrap();
            assert_eq!(statuses[1 - winner], CONFLICT);
            winner
        };
        for _ in 0..20 {
            nodes.iter_mut().for_each(Node::register);
            race(&mut nodes, |node| Request::Acquire { key: node.key, kind: WriteExclusiveRegistrantsOnly });
            let winner = race(&mut nodes, |node| node.fencing(3 - node.key, WriteExclusiveRegistrantsOnly));
            assert_eq!([nodes[winner].access(), nodes[1 - winner].access()], [EVERYTHING, READS]);
            nodes[winner].clear();
        }
    });
}

#[test]
fn of_full_queues_of_commands_each_counts_or_may_be_sent_again() {
    with_appliance(&[], |site, _| {
        let mut nodes = nodes::<2>(site, RAM);
        let replace = |new| Request::Replace { key: None, new, persists: None };
        let cids = nodes.each_mut().map(|node| Vec::from_iter((1..128).map(|new| node.start(replace(new)))));
        let mut done = 0;
        for (node, cids) in nodes.iter_mut().zip(cids) {
            for status in cids.into_iter().map(|cid| node.queue.wait(cid).status) {
                assert!([Status::SUCCESS, Status::NAMESPACE_NOT_READY].contains(&status), "{status}");
                done += u32::from(status.is_success());
            }
        }
        assert!(done > 1 && nodes[0].report().generation == done);
    });
}

#[test]
fn a_volume_has_room_for_128_registrants() {
    with_appliance(&[], |site, _| {
        let node = |number| Node::new(site, number, Tcp, ("mixed", RAM));
        (1..=128).for_each(|number| node(number).register());
        let (mut late, request) = (node(129), Request::Register { key: 129, persists: None });
        assert_eq!(late.send(request).status, Status::INTERNAL_ERROR.do_not_retry());
        let state = State::parse(&late.try_report(64 + 128 * 64).ok().data);
        assert!(state.keys.into_iter().eq((1..=128).map(|number| (host_id(number), number.into()))));
        node(1).fence(2, WriteExclusive);
        late.send(request).ok();
    });
}

#[test]
fn neither_a_host_without_an_id_nor_one_with_a_read_only_namespace_can_fence() {
    let backup =
        "[[export]]\nname = 'backup'\nvolumes = [{ name = 'ram', read_only = true }]\nhosts = 'any'\n";
    with_appliance(&[backup], |site, _| {
        let ([mut holder], mut reader) = (nodes(site, RAM), Node::new(site, 2, Tcp, ("backup", 1)));
        holder.reserve(ExclusiveAccess);
        let mut nameless = Host { id: [0; 16], ..Host::new(site, Tcp) }.connect("mixed");
        let (command, data) = Request::Replace { key: None, new: 2, persists: None }.encode(RAM);
        // Host Identifier Not Initialized.
        assert_eq!(
            nameless.io_queue().run(command, Data::InCapsule(&data)).status.cause(),
            Status::new(0, 0x27)
        );
        assert_eq!(reader.queue.run(command, Data::InCapsule(&data)).status.cause(), Status::WRITE_PROTECTED);
        assert!(!set_feature(&mut reader, PERSISTENCE, 1, 0).status.is_success());
        assert_eq!((reader.try_read(), reader.report().keys.len()), (CONFLICT, 1));
    });
}

#[test]
fn reserved_values_and_wrong_lengths_are_refused_and_change_nothing() {
    with_appliance(&[], |site, _| {
        for mut node in nodes::<2>(site, RAM) {
            node.reserve(WriteExclusive);
            let (before, key, kind) = (node.report(), node.key, WriteExclusive);
            let register = Request::Register { key, persists: None };
            let (acquire, release) = (Request::Acquire { key, kind }, Request::Release { key, kind });
            let preempt = node.fencing(key, kind);
            // Each flips bits of `cdw10`, to a reserved action, type or change of persistence.
            let spoilt = [
                (register, 3),
                (register, 1 << 30),
                (acquire, 3),
                (acquire, 1 << 8),
                (acquire, 6 << 8),
                (acquire, IGNORE_EXISTING_KEY),
                (preempt, 1 << 8),
                (preempt, 0xfe << 8),
                (preempt, IGNORE_EXISTING_KEY),
                (release, 2),
                (release, 1 << 8),
                (release, IGNORE_EXISTING_KEY),
                (Request::Clear { key }, IGNORE_EXISTING_KEY),
            ];
            for (request, bits) in spoilt {
                let (mut command, data) = request.encode(RAM);
                command.cdw10 ^= bits;
                let status = node.queue.run(command, Data::InCapsule(&data)).status;
                assert_eq!(status, INVALID_FIELD, "{request:?}, {bits:#x}");
            }
            for request in [register, preempt, release] {
                let (command, data) = request.encode(RAM);
                for short in [Data::None, Data::InCapsule(&data[4..]), Data::Out(&data[4..])] {
                    assert_eq!(node.queue.run(command, short).status.cause(), Status::SGL_LENGTH_INVALID);
                }
                for nsid in [0, 99, NSID_ALL] {
                    let status = node.queue.run(request.encode(nsid).0, Data::InCapsule(&data)).status;
                    let is_named =
                        [Status::INVALID_NAMESPACE, Status::INVALID_FIELD].contains(&status.cause());
                    assert!(is_named, "{request:?} for namespace {nsid}: {status}");
                }
                let status = node.controller.admin.run(command, Data::InCapsule(&data)).status;
                assert_eq!(status.cause(), Status::INVALID_OPCODE, "on the admin queue");
            }
            let beyond = node.queue.run(report_command(RAM, 8192), Data::In(64));
            assert_eq!(beyond.status.cause(), Status::SGL_LENGTH_INVALID);
            assert_eq!(node.report(), before);
            node.clear();
        }
    });
}

/// Section 7.8.
#[test]
fn a_report_has_128_bit_ids_and_may_be_cut_short() {
    with_appliance(&[], |site, appliance| {
        let [mut holder, mut other] = nodes(site, FILE);
        holder.reserve(ExclusiveAccess);
        let mut whole = [0; 128];
        (whole[0], whole[4], whole[5], whole[9], whole[66], whole[72]) = (1, 2, 1, 1, 1, 1);
        whole[64..66].fill(0xff);
        whole[80..96].copy_from_slice(&holder.id);
        for node in [&mut holder, &mut other] {
            for bytes in [4, 24, 64, 84, 128] {
                assert_eq!(node.try_report(bytes).ok().data, whole[..bytes]);
            }
            // Linux takes this status as its cue to ask for the other structure.
            let plain = Command { cdw11: 0.into(), ..report_command(FILE, 4096) };
            assert_eq!(node.queue.run(plain, Data::In(4096)).status.cause(), Status::HOST_ID_INCONSISTENT);
        }
        drop(holder);
        expect_connections(appliance, 2);
        let long = other.try_report(8192).ok().data;
        assert!(long.starts_with(&whole) && is_zero(&long[128..]));
    });
}

/// Section 5.1.25.1.30.
#[test]
fn persistence_is_set_by_register_or_by_its_feature_for_one_namespace_or_all() {
    with_appliance(&[], |site, _| {
        let [mut node, mut other] = nodes(site, RAM);
        let mut expect = |due: [u64; 2]| {
            assert_eq!([RAM, FILE].map(|nsid| get_feature(&mut other, PERSISTENCE, nsid).ok().result), due);
            assert_eq!(other.report().persists, due[0] == 1);
        };
        expect([0, 0]);
        node.register();
        expect([1, 0]);
        for (nsid, value, due) in
            [(FILE, 1, [1, 1]), (RAM, 0, [0, 1]), (NSID_ALL, 0, [0, 0]), (NSID_ALL, 1, [1, 1])]
        {
            set_feature(&mut node, PERSISTENCE, nsid, value).ok();
            expect(due);
        }
        assert_eq!(node.send(Request::Register { key: 9, persists: Some(false) }).status, CONFLICT);
        expect([1, 1]);
        assert_eq!(node.report().generation, 1, "only Register has counted");
        assert_eq!(get_feature(&mut node, PERSISTENCE, NSID_ALL).status, INVALID_FIELD);
        assert!(!set_feature(&mut node, PERSISTENCE, 99, 1).status.is_success());
    });
}
