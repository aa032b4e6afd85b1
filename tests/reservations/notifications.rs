//! The notification log (section 5.1.12.1.32), its event and its mask. `commands` checks who is told what.

use rocewell_wire::nvme::property::{Configuration, csts};

use crate::common::*;

/// Of the type for I/O commands, about log page 80h.
const LOG_PAGE_AVAILABLE: u64 = 0x80_00_06;
const EACH: [Notice; 3] =
    [Notice::ReservationReleased, Notice::RegistrationPreempted, Notice::ReservationPreempted];

/// The other host is told each of `EACH`.
fn cause_each(node: &mut Node, other: &mut Node) {
    let (key, kind) = (node.key, WriteExclusiveRegistrantsOnly);
    other.register();
    node.reserve(kind);
    node.send(Request::Release { key, kind }).ok();
    node.fence(other.key, kind);
    other.register();
    node.clear();
}

#[test]
fn pages_come_oldest_first_with_their_namespace_and_count_from_a_reset() {
    with_appliance(&[], |site, _| {
        let [mut node, mut told] = nodes(site, RAM);
        for nsid in [RAM, FILE] {
            (node.nsid, told.nsid) = (nsid, nsid);
            cause_each(&mut node, &mut told);
        }
        for index in 0..6 {
            let (count, notice, nsid) = (index as u64 + 1, EACH[index % 3], [RAM, FILE][index / 3]);
            let due = Notification { count, notice, more: 5 - index as u8, nsid };
            assert_eq!(told.next_notification(), Some(due));
        }
        assert_eq!([told.next_notification(), node.next_notification()], [None, None]);
        cause_each(&mut node, &mut told);
        assert_eq!(told.next_notification().unwrap().count, 7);

        told.controller.configure(Configuration::default());
        wait_for("the reset", || (told.controller.status() & csts::READY == 0).then_some(()));
        told.controller.configure(Configuration::ENABLED);
        told.queue = told.controller.io_queue();
        assert_eq!(told.next_notification(), None);
        cause_each(&mut node, &mut told);
        assert_eq!(told.next_notification().unwrap().count, 1);
    });
}

#[test]
fn an_event_needs_no_enabling_and_comes_again_once_the_log_has_been_read() {
    with_appliance(&[], |site, _| {
        let [mut node, mut told] = nodes(site, RAM);
        let [first, second] = [(); 2].map(|()| told.controller.request_event());
        cause_each(&mut node, &mut told);
        let event = told.controller.admin.next_answer().unwrap().ok();
        assert!([first, second].contains(&event.cid) && event.result == LOG_PAGE_AVAILABLE, "{event:?}");
        told.controller.active_namespaces();
        assert_eq!(told.controller.admin.unclaimed(), 0, "the event is masked until its log is read");
        assert_eq!(told.notices(), EACH);
        cause_each(&mut node, &mut told);
        assert_eq!(told.controller.admin.next_answer().unwrap().ok().result, LOG_PAGE_AVAILABLE);

        assert_eq!(told.notices(), EACH);
        cause_each(&mut node, &mut told);
        let late = told.controller.request_event();
        assert_eq!(told.controller.admin.wait(late).ok().result, LOG_PAGE_AVAILABLE);
    });
}

/// Section 5.1.25.1.29.
#[test]
fn a_mask_hides_its_types_for_one_namespace_of_one_controller() {
    with_appliance(&[], |site, _| {
        let [mut node, mut told] = nodes(site, RAM);
        let mut other_path = Node::new(site, 2, Tcp, ("mixed", RAM));
        for masked in EACH {
            let mask = 1 << masked as u32;
            set_feature(&mut told, NOTIFICATION_MASK, RAM, mask).ok();
            let masks = [RAM, FILE].map(|nsid| get_feature(&mut told, NOTIFICATION_MASK, nsid).ok().result);
            assert_eq!(masks, [mask.into(), 0]);
            for nsid in [RAM, FILE] {
                (node.nsid, told.nsid) = (nsid, nsid);
                cause_each(&mut node, &mut told);
                let due = EACH.into_iter().filter(|notice| nsid == FILE || *notice != masked);
                assert_eq!(told.notices(), Vec::from_iter(due));
                assert_eq!(other_path.notices(), EACH);
            }
        }
        set_feature(&mut told, NOTIFICATION_MASK, NSID_ALL, 0b1110).ok();
        told.controller.request_event();
        cause_each(&mut node, &mut told);
        assert_eq!((told.next_notification(), told.controller.admin.unclaimed()), (None, 0));
        assert_eq!(get_feature(&mut told, NOTIFICATION_MASK, NSID_ALL).status, INVALID_FIELD);
        assert!(!set_feature(&mut told, NOTIFICATION_MASK, 99, 0).status.is_success());
    });
}

#[test]
fn a_log_that_nobody_reads_is_bounded_and_its_last_count_shows_the_loss() {
    const CAUSED: u64 = 300;
    with_appliance(&[], |site, _| {
        let [mut node, mut told] = nodes(site, RAM);
        let (key, kind) = (node.key, WriteExclusiveRegistrantsOnly);
        [&mut node, &mut told].into_iter().for_each(Node::register);
        for _ in 0..CAUSED {
            node.send(Request::Acquire { key, kind }).ok();
            node.send(Request::Release { key, kind }).ok();
        }
        let counts = Vec::from_iter(std::iter::from_fn(|| told.next_notification()).map(|page| page.count));
        assert!(counts.len() < CAUSED as usize);
        assert_eq!(counts, Vec::from_iter((1..counts.len() as u64).chain([CAUSED])));
    });
}
