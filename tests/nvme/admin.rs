//! Properties, features, asynchronous events and Abort.

use rocewell_wire::nvme::event::{AsyncEvent, ENABLE_NAMESPACE_CHANGED};
use rocewell_wire::nvme::fabrics::Property;
use rocewell_wire::nvme::feature::{self, select};
use rocewell_wire::nvme::identify::cns;
use rocewell_wire::nvme::log::page;
use rocewell_wire::nvme::property::{self, Capabilities, Configuration, csts};

use support::nvme::*;

const INVALID_FIELD: Status = Status::INVALID_FIELD.do_not_retry();

fn get_features(id: u8, select: u8) -> Command {
    Command { cdw10: (u32::from(id) | u32::from(select) << 8).into(), ..Command::new(admin::GET_FEATURES, 0) }
}

fn get(controller: &mut Controller, id: u8, select: u8) -> u32 {
    controller.admin.run(get_features(id, select), Data::None).ok().result as u32
}

#[test]
fn properties_read_back_and_refuse_what_is_not_there() {
    on_both(&[SCRATCH], |_, host| {
        let mut controller = host.try_connect(&nqn("scratch")).unwrap();
        assert_eq!(controller.status(), 0);
        let mut run = |command| controller.admin.run(command, Data::None);
        let capabilities = Capabilities(run(Property::get(property::CAP, Property::EIGHT_BYTES)).ok().result);
        assert_eq!((capabilities.queue_entries(), capabilities.page_shift_min()), (256, 12));
        assert_eq!(run(Property::get(property::VS, Property::FOUR_BYTES)).ok().result, 0x1_04_00);
        for command in [
            Property::get(property::CAP, Property::FOUR_BYTES),
            Property::get(property::CC, Property::EIGHT_BYTES),
            Property::get(0x1000, Property::FOUR_BYTES),
            Property::set(property::CSTS, 1),
            Property::set(property::NSSR, 0x4e56_4d65),
        ] {
            assert_eq!(run(command).status, INVALID_FIELD);
        }

        // 8 KiB pages are not offered, and a reset clears the failure.
        controller.configure(Configuration(Configuration::ENABLED.0 | 1 << 7));
        assert_eq!(controller.status(), csts::FATAL);
        controller.configure(Configuration(0));
        let mut controller = controller.enabled();
        let stored = controller.admin.run(Property::get(property::CC, Property::FOUR_BYTES), Data::None);
        assert_eq!(stored.result, u64::from(Configuration::ENABLED.0));
    });
}

#[test]
fn features_read_back_until_a_reset() {
    let settings = [
        (feature::ARBITRATION, 3),
        (feature::TEMPERATURE_THRESHOLD, 350),
        (feature::ERROR_RECOVERY, 20),
        (feature::VOLATILE_WRITE_CACHE, 0),
        (feature::NUMBER_OF_QUEUES, feature::queues_value(3)),
        (feature::WRITE_ATOMICITY, 1),
        (feature::ASYNC_EVENT_CONFIGURATION, ENABLE_NAMESPACE_CHANGED),
    ];
    on_both(&[CACHED], |_, host| {
        let mut controller = host.connect("mixed");
        let all = |controller: &mut Controller, select| settings.map(|(id, _)| get(controller, id, select));
        let defaults = all(&mut controller, select::CURRENT);
        for (id, value) in settings {
            controller.set_feature(id, value).ok();
        }
        assert_eq!(all(&mut controller, select::CURRENT), settings.map(|(_, value)| value));
        assert_eq!(all(&mut controller, select::DEFAULT), defaults);
        assert_eq!(all(&mut controller, select::CAPABILITIES), [feature::capability::CHANGEABLE; 7]);
        controller.configure(Configuration(0));
        assert_eq!(all(&mut controller.enabled(), select::CURRENT), defaults);
    });
}

#[test]
fn features_have_limits() {
    on_both(&[SCRATCH], |_, host| {
        let mut controller = host.connect("scratch");
        let granted = controller.set_feature(feature::NUMBER_OF_QUEUES, feature::queues_value(1000)).ok();
        assert_eq!(granted.result, u64::from(feature::queues_value(128)));
        for (id, value) in
            [(feature::NUMBER_OF_QUEUES, u32::MAX), (feature::POWER_MANAGEMENT, 1), (feature::TIMESTAMP, 0)]
        {
            assert_eq!(controller.set_feature(id, value).status, INVALID_FIELD);
        }
        let mut save = Command::set_features(feature::ARBITRATION, 0);
        save.cdw10 |= 1 << 31;
        assert_eq!(
            controller.admin.run(save, Data::None).status,
            Status::FEATURE_NOT_SAVEABLE.do_not_retry()
        );
        let extended = Command { cdw11: 1.into(), ..get_features(feature::HOST_IDENTIFIER, select::CURRENT) };
        assert_eq!(controller.admin.run(extended, Data::In(16)).ok().data, host.id);
        let _queue = controller.io_queue();
        assert_eq!(
            controller.set_feature(feature::NUMBER_OF_QUEUES, 0).status,
            Status::COMMAND_SEQUENCE_ERROR
        );
    });
}

#[test]
fn a_command_that_takes_no_nsid_is_refused_with_one() {
    on_both(&[SCRATCH], |_, host| {
        let mut controller = host.connect("scratch");
        let mut run = |command: Command, nsid: u32, length| {
            let data = if length == 0 { Data::None } else { Data::In(length) };
            controller.admin.run(Command { nsid: nsid.into(), ..command }, data).status
        };
        let invalid = Status::INVALID_FIELD.do_not_retry();
        for nsid in [1, NSID_ALL] {
            for opcode in [admin::KEEP_ALIVE, admin::ABORT, admin::ASYNC_EVENT_REQUEST] {
                assert_eq!(run(Command::new(opcode, 0), nsid, 0), invalid, "{opcode:#x}");
            }
            for cns in [cns::CONTROLLER, cns::COMMAND_SET_CONTROLLER] {
                assert_eq!(run(Command::identify(cns, 0), nsid, 4096), invalid, "CNS {cns}");
            }
        }
        for page in [
            page::ERROR,
            page::FIRMWARE_SLOT,
            page::CHANGED_NAMESPACES,
            page::EFFECTS,
            page::ANA,
            page::RESERVATION_NOTIFICATION,
        ] {
            let statuses = [0, NSID_ALL, 1].map(|nsid| run(Command::get_log_page(page, 0, 0, 64), nsid, 64));
            assert_eq!(statuses, [Status::SUCCESS, Status::SUCCESS, invalid], "page {page:#x}");
        }
        let (get, set) =
            (get_features(feature::ARBITRATION, 0), Command::set_features(feature::ARBITRATION, 0));
        assert_eq!([run(get, 1, 0), run(set, NSID_ALL, 0)], [Status::SUCCESS; 2]);
        assert_eq!(run(set, 1, 0), Status::FEATURE_NOT_PER_NAMESPACE.do_not_retry());
        assert_eq!(run(get, 1025, 0), Status::INVALID_NAMESPACE.do_not_retry());
        assert_eq!(run(Command::set_features(feature::ERROR_RECOVERY, 0), 1, 0), Status::SUCCESS);
    });
}

#[test]
fn no_admin_command_can_be_fused() {
    on_both(&[SCRATCH], |_, host| {
        let mut controller = host.connect("scratch");
        for command in [Command::new(admin::KEEP_ALIVE, 0), get_features(feature::ARBITRATION, 0)] {
            let fused = Command { flags: Command::FLAGS_SGL | Command::FLAGS_FUSE_FIRST, ..command };
            assert_eq!(controller.admin.run(fused, Data::None).status, INVALID_FIELD);
        }
    });
}

#[test]
fn four_event_requests_wait_and_abort_ends_one() {
    on_both(&[SCRATCH], |_, host| {
        let mut controller = host.connect("scratch");
        let requests = [(); 5].map(|()| controller.request_event());
        assert_eq!(controller.admin.wait(requests[4]).status, Status::EVENT_LIMIT_EXCEEDED);
        let mut abort = |queue: u32, cid: u16| {
            let command =
                Command { cdw10: (queue | u32::from(cid) << 16).into(), ..Command::new(admin::ABORT, 0) };
            controller.admin.run(command, Data::None).ok().result & 1 == 0
        };
        assert!(
            !abort(1, requests[1]) && !abort(0, 0x7777) && abort(0, requests[1]) && !abort(0, requests[1])
        );
        assert_eq!(controller.admin.wait(requests[1]).status, Status::ABORT_REQUESTED);
        controller.keep_alive();
        assert_eq!(controller.admin.unclaimed(), 0);
    });
}

#[test]
fn a_volume_that_comes_online_is_announced_once_the_last_event_has_been_read() {
    let volume = |name: &str| format!("[[volume]]\nname = '{name}'\nbackend = 'file'\npath = '{name}'\n");
    let site =
        site(&[&volume("a"), &volume("b"), "[[export]]\nname = 'e'\nvolumes = ['a', 'b']\nhosts = 'any'\n"]);
    let rename = |from: &str, to: &str| std::fs::rename(site.path(from), site.path(to)).unwrap();
    for name in ["a-away", "b-away"] {
        std::fs::File::create(site.path(name)).unwrap().set_len(16 << 20).unwrap();
    }
    let _appliance = serve(&site);
    let mut hosts = Transport::BOTH.map(|transport| {
        let mut controller = Host::new(&site, transport).connect("e");
        assert!(controller.active_namespaces().is_empty());
        controller.set_feature(feature::ASYNC_EVENT_CONFIGURATION, ENABLE_NAMESPACE_CHANGED).ok();
        ([controller.request_event(), controller.request_event()], controller.io_queue(), controller)
    });
    let expect_event = |controller: &mut Controller, request| {
        assert_eq!(
            AsyncEvent::parse(controller.admin.wait(request).ok().result),
            AsyncEvent::NAMESPACE_CHANGED
        );
    };

    rename("a-away", "a");
    for (requests, queue, controller) in &mut hosts {
        expect_event(controller, requests[0]);
        prove_alive(queue, 1);
    }
    rename("b-away", "b");
    for (requests, _, controller) in &mut hosts {
        wait_for("the second volume", || (controller.active_namespaces() == [1, 2]).then_some(()));
        assert_eq!(controller.admin.unclaimed(), 0, "the event is masked");
        let changed = |controller: &mut Controller| {
            controller.log::<[u32; 3]>(page::CHANGED_NAMESPACES, NSID_ALL, 0).map(u32::from_le)
        };
        assert_eq!(changed(controller), [1, 2, 0]);
        expect_event(controller, requests[1]);
        assert_eq!(changed(controller), [0; 3]);
    }
}
