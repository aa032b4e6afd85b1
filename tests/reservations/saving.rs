//! A change is saved before its reply, and outlasts the appliance's processes.

use std::fs;
use std::path::PathBuf;
use std::sync::mpsc;

use support::commands::run;
use support::steps::{Steps, with_steps};

use crate::common::*;

/// Host 1 has been fenced, host 2 holds the reservation, and host 3 is registered.
fn fence_the_first(site: &Site, nsid: u32, persists: bool) -> State {
    let [mut first, mut second, mut third] = nodes(site, nsid);
    first.reserve(WriteExclusive);
    [&mut second, &mut third].into_iter().for_each(Node::register);
    set_feature(&mut second, PERSISTENCE, nsid, persists.into()).ok();
    second.fence(1, ExclusiveAccessRegistrantsOnly);
    second.report()
}

/// The fenced host's write is the first command that the appliance gets.
#[track_caller]
fn expect_kept(site: &Site, nsid: u32, state: &State) {
    assert_eq!(Node::new(site, 1, Tcp, ("mixed", nsid)).try_write(), CONFLICT);
    let mut nodes = nodes::<3>(site, nsid);
    assert_eq!(nodes.each_mut().map(Node::access), [NOTHING, EVERYTHING, EVERYTHING]);
    assert_eq!(nodes[0].report(), *state);
}

#[test]
fn a_fence_survives_a_kill_of_each_process_and_a_restart_even_without_persistence() {
    let site = site(&[MIXED]);
    let appliance = serve(&site);
    let states = [RAM, FILE].map(|nsid| (nsid, fence_the_first(&site, nsid, nsid == RAM)));
    for process in ["dataplane", "control", "all"] {
        match process {
            "all" => assert!(site.command("restart").output().unwrap().status.success()),
            _ => appliance.crash(process),
        }
        appliance.status_when("the listeners", |status| status["health"] == "ok");
        states.iter().for_each(|(nsid, state)| expect_kept(&site, *nsid, state));
    }
}

#[test]
fn a_persistent_fence_survives_a_kill_of_everything_and_a_stop() {
    let site = site(&[MIXED]);
    let appliance = serve(&site);
    let state = fence_the_first(&site, FILE, true);
    appliance.kill();
    let appliance = serve(&site);
    expect_kept(&site, FILE, &state);
    appliance.stop();
    let appliance = serve(&site);
    expect_kept(&site, FILE, &state);

    Node::new(&site, 3, Tcp, ("mixed", FILE)).clear();
    appliance.kill();
    let _appliance = serve(&site);
    let [mut first] = nodes(&site, FILE);
    assert_eq!(first.access(), EVERYTHING);
    assert_eq!(
        first.report(),
        State { generation: state.generation + 1, persists: true, ..State::default() }
    );
}

fn only_record(site: &Site) -> PathBuf {
    fs::read_dir(site.path("state/reservations")).unwrap().next().unwrap().unwrap().path()
}

/// The record is made to be one of another boot.
#[test]
fn only_a_persistent_fence_survives_a_reboot() {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    for persists in [true, false] {
        let site = site(&[MIXED]);
        let appliance = serve(&site);
        let state = fence_the_first(&site, FILE, persists);
        appliance.kill();
        let record = fs::read_to_string(only_record(&site)).unwrap();
        fs::write(only_record(&site), record.replace(boot.trim(), "11111111-2222-4333-8444-555555555555"))
            .unwrap();
        let _appliance = serve(&site);
        if persists {
            expect_kept(&site, FILE, &state);
        } else {
            let [mut first] = nodes(&site, FILE);
            assert_eq!((first.access(), first.report().keys.len()), (EVERYTHING, 0));
        }
    }
}

#[test]
fn a_fence_stays_with_a_file_whose_volume_is_renamed() {
    let site = site(&[MIXED]);
    let mut appliance = serve(&site);
    let mut state = fence_the_first(&site, FILE, true);
    for (name, nsid) in [("second", 3), ("third", 4), ("file", FILE)] {
        appliance.stop();
        let volume = format!("[[volume]]\nname = '{name}'\nbackend = 'file'\npath = 'file'\n");
        let export = format!(
            "[[export]]\nname = 'mixed'\nvolumes = [{{ name = '{name}', nsid = {nsid} }}]\nhosts = 'any'\n"
        );
        site.configure(&[RDMA_LISTENER, TCP_LISTENER, &volume, &export]);
        appliance = serve(&site);
        nodes::<3>(&site, nsid).iter_mut().for_each(|node| identify(node, nsid));
        expect_kept(&site, nsid, &state);
        if name == "third" {
            let mut holder = Node::new(&site, 2, Tcp, ("mixed", nsid));
            holder.register();
            state = holder.report();
        }
    }
    assert_eq!(fs::read_dir(site.path("state/reservations")).unwrap().count(), 1);
}

#[test]
fn a_ram_volumes_fence_ends_with_its_data() {
    let site = site(&[MIXED]);
    let appliance = serve(&site);
    fence_the_first(&site, RAM, true);
    appliance.stop();
    let _appliance = serve(&site);
    let [mut first] = nodes(&site, RAM);
    identify(&mut first, RAM);
    assert_eq!((first.access(), first.report()), (EVERYTHING, State::default()));
}

/// The calls by which a preempt is saved, before its reply.
fn calls_of_a_preempt(site: &Site, steps: &Steps) -> Vec<&'static str> {
    let [mut first, mut second] = nodes(site, FILE);
    first.reserve(WriteExclusive);
    second.register();
    let (sender, calls) = mpsc::channel();
    steps.hold(move |step| sender.send(step.call).is_err());
    second.fence(1, WriteExclusive);
    steps.release(None);
    second.clear();
    calls.try_iter().collect()
}

/// Holds a preempt of host 1 by host 2 at one call. Returns them, its command id, and the states before and after it.
fn hold_a_preempt(site: &Site, steps: &Steps, call: usize) -> ([Node; 2], u16, [State; 2]) {
    let [mut first, mut second] = nodes(site, FILE);
    first.reserve(WriteExclusive);
    second.register();
    let (before, request, mut calls) = (second.report(), second.fencing(1, WriteExclusive), 0..);
    let mut after = before.clone();
    after.apply(second.id, request).unwrap();
    steps.hold(move |_| calls.next() == Some(call));
    let cid = second.start(request);
    steps.wait_until_held();
    ([first, second], cid, [before, after])
}

/// The report is one of these, and hosts may do what it says. Leaves no registrant.
#[track_caller]
fn expect_one_of(site: &Site, states: &[State]) {
    let mut nodes = nodes::<2>(site, FILE);
    let state = nodes[0].report();
    assert!(states.contains(&state), "{state:x?}");
    nodes.iter_mut().for_each(|node| assert_eq!(node.access(), [true, state.may_write(node.id)]));
    nodes[1].clear();
}

#[test]
fn the_reply_waits_for_each_step_of_the_save_and_a_kill_there_leaves_the_old_state_or_the_new() {
    with_steps(|steps| {
        let site = site(&[MIXED]);
        let mut appliance = serve(&site);
        let calls = calls_of_a_preempt(&site, steps);
        assert!(calls.ends_with(&["sync", "rename", "sync"]), "{calls:?}");
        for call in 0..calls.len() {
            let ([mut first, mut second], _, states) = hold_a_preempt(&site, steps, call);
            expect_no_answer_yet(&mut second);
            prove_alive(&mut first.queue, FILE);
            appliance.kill();
            steps.release(None);
            appliance = serve(&site);
            expect_one_of(&site, &states);
        }
    });
}

#[test]
fn a_save_that_fails_fails_its_command_which_can_be_sent_again() {
    with_steps(|steps| {
        let site = site(&[MIXED]);
        let appliance = serve(&site);
        for call in 0..calls_of_a_preempt(&site, steps).len() {
            let ([mut first, mut second], cid, [before, after]) = hold_a_preempt(&site, steps, call);
            steps.release(Some(libc::ENOSPC));
            assert_eq!(second.queue.wait(cid).status.cause(), Status::INTERNAL_ERROR);
            assert_eq!((second.report(), first.notices()), (before, vec![]));
            assert_eq!([first.access(), second.access()], [EVERYTHING, READS]);
            second.fence(1, WriteExclusive);
            appliance.crash("dataplane");
            appliance.status_when("the listeners", |status| status["health"] == "ok");
            expect_one_of(&site, &[after]);
        }
        assert!(site.log().contains("No space left on device"), "the log names the cause");
    });
}

#[test]
fn a_damaged_record_admits_nobody_until_the_operator_clears_it() {
    let site = site(&[MIXED]);
    let mut appliance = serve(&site);
    for kept in [0.5, 0.0] {
        fence_the_first(&site, FILE, true);
        appliance.stop();
        let record = only_record(&site);
        let whole = fs::read(&record).unwrap();
        fs::write(&record, &whole[..(whole.len() as f64 * kept) as usize]).unwrap();
        appliance = serve(&site);
        let tells = |status: &Value| status["problems"].to_string().contains("reservation clear file");
        let problems = appliance.status_when("the cure", tells)["problems"].to_string();
        assert!(problems.contains(record.file_name().unwrap().to_str().unwrap()), "{problems}");
        let [mut fenced, mut holder] = nodes(&site, FILE);
        assert_eq!([fenced.try_write(), holder.try_write()], [Status::ANA_INACCESSIBLE; 2]);
        identify(&mut holder, RAM);
        prove_alive(&mut holder.queue, RAM);

        run(&site, "reservation clear file --yes");
        appliance.status_when("health", |status| status["health"] == "ok");
        assert_eq!(nodes::<1>(&site, FILE)[0].access(), EVERYTHING);
    }
}
