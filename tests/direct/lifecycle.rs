//! The TCP channel: the order of a session, and every way to get it wrong.

use std::io::Write;

use support::direct::client::*;
use support::direct::*;

fn states(appliance: &Appliance<'_>) -> Vec<(String, usize)> {
    let state = |each: &Value| (each["state"].as_str().unwrap().to_owned(), length(&each["queue_pairs"]));
    connections(appliance).iter().map(state).collect()
}

#[test]
fn a_session_of_two_cores_goes_through_its_whole_life() {
    let site = direct_site(&[&two_cores(), SCRATCH]);
    let appliance = serve(&site);
    let baseline = Resources::baseline(&appliance);
    let (mut nic, mut channel) = (Nic::new(), ControlChannel::open(&site));
    let welcome = channel.call(HELLO, &[hello(0x80, 0, "scratch", "me"), b"a later field".to_vec()].concat());
    assert_eq!(welcome, Ok(words(&[1, 0, 1, 0, 1 << 20, 0, 256, 128])));
    assert_eq!(channel.call(QUERY, &[]), Ok(words(&[0, SCRATCH_BYTES as u32, 4096])));

    assert_eq!(channel.call(INIT, &init(8, 2, &nic.memory_blob())), Ok(Vec::new()));
    assert_eq!(states(&appliance), [("reserved".into(), 0), ("reserved".into(), 0)]);
    [(0, DATA), (0, CONTROL), (1, DATA)]
        .into_iter()
        .for_each(|(core, role)| nic.connect(&mut channel, core, role));
    assert_eq!(states(&appliance), [("live".into(), 2), ("reserved".into(), 1)]);
    nic.connect(&mut channel, 1, CONTROL);
    assert_eq!(nic.request(0, &message(READ, 4096, 0, 0)), (18, 7), "it is not started");

    assert_eq!(channel.call(START, &[]), Ok(Vec::new()));
    (0..2).for_each(|core| nic.prove_alive(core));
    let [first, second] = &connections(&appliance)[..] else { panic!() };
    assert_eq!([&first["protocol"], &first["host"], &first["subsystem"]], ["direct", "me", &nqn("scratch")]);
    assert!(first["core"] != second["core"] && [&first["queue"], &second["queue"]] == [1, 2]);
    let counted = &appliance.stats()["connections"][1]["commands"];
    assert_eq!([&counted["read"]["bytes"], &counted["write"]["operations"]], [8192, 1]);

    assert_eq!(channel.call(STOP, &[]), Ok(Vec::new()));
    assert_eq!(states(&appliance), []);
    assert_eq!(channel.call(SHUTDOWN, &[]), Ok(Vec::new()));
    assert_eq!(channel.frame(), None);
    baseline.expect_again(&appliance);
    expect_retired(&appliance, 4);
}

#[test]
fn a_refused_request_names_its_cause_and_changes_nothing() {
    let site = direct_site(&[SCRATCH]);
    let _appliance = serve(&site);
    let (mut nic, mut channel) = (Nic::new(), ControlChannel::open(&site));
    let (memory, good) = (nic.memory_blob(), connection_blob(loopback_address(), 9, 9));
    channel.expect_refusal(START, &[], 22, "start is out of order; the session expects hello, query or init");
    channel.expect_refusal(HELLO, &words(&[2]), 19, "version 2");
    channel.expect_refusal(HELLO, &hello(0, 0, "scratch", &"h".repeat(224)), 6, "host's name");
    channel.call(HELLO, &hello(0, 0, "scratch", "")).unwrap();
    for (kind, payload, code, cause) in [
        (HELLO, hello(0, 0, "scratch", ""), 22, "expects init"),
        (CONNECT, connect(0, DATA, &good), 22, "expects init"),
        (99, Vec::new(), 22, "type 99"),
        (QUERY + 1, Vec::new(), 22, "type 2"),
        (QUERY, vec![0], 6, "1 bytes after"),
        (INIT, words(&[1, 1, 1, 4000]), 6, "ends before its memory blob"),
        (INIT, init(0, 1, &memory), 6, "task count must be from 1 to 256, and is 0"),
        (INIT, init(0x5555_5556, 1, &memory), 6, "task count"),
        (INIT, init(1, 0, &memory), 6, "core count"),
        (INIT, init(1, 129, &memory), 6, "core count must be from 1 to 128"),
        (INIT, init(1, 1, b"made by DOCA"), 6, "DOCA's own blobs"),
        (INIT, init(1, 1, &memory_blob(u64::MAX, 2, 1)), 6, "past the last address"),
    ] {
        channel.expect_refusal(kind, &payload, code, cause);
    }
    channel.call(INIT, &init(4, 1, &memory)).unwrap();
    let no_reads = [&good[..7], &[0], &good[8..]].concat();
    for (kind, payload, code, cause) in [
        (INIT, init(4, 1, &memory), 22, "expects create connection"),
        (START, Vec::new(), 22, "expects create connection"),
        (CONNECT, connect(1, DATA, &good), 6, "context index 1 is out of range"),
        (CONNECT, connect(0, 2, &good), 6, "role 2"),
        (CONNECT, connect(0, CONTROL, &good), 22, "data connection before"),
        (CONNECT, connect(0, DATA, &good[..20]), 6, "has 20 bytes, and needs 36"),
        (CONNECT, connect(0, DATA, &no_reads), 6, "at least one READ"),
        (CONNECT, connect(0, DATA, &connection_blob(loopback_address(), 1, 9)), 6, "number is reserved"),
        (CONNECT, connect(0, DATA, &connection_blob([192, 0, 2, 1].into(), 9, 9)), 6, "names 192.0.2.1"),
    ] {
        channel.expect_refusal(kind, &payload, code, cause);
    }
    nic.connect(&mut channel, 0, DATA);
    channel.expect_refusal(CONNECT, &connect(0, DATA, &good), 3, "has that connection already");
    nic.connect(&mut channel, 0, CONTROL);
    channel.expect_refusal(STOP, &[], 22, "expects start");
    channel.call(START, &[]).unwrap();
    channel.expect_refusal(SHUTDOWN, &[], 22, "expects stop");
    nic.prove_alive(0);
    channel.call(STOP, &[]).unwrap();
    channel.expect_refusal(START, &[], 22, "expects shutdown");
    channel.call(SHUTDOWN, &[]).unwrap();
}

#[test]
fn a_hello_is_checked_against_the_export() {
    let exports = "[[volume]]\nname = 'small'\nbackend = 'null'\nsize = '1MiB'\nread_only = true\n\
                   [[export]]\nname = 'private'\nvolumes = ['scratch', 'small']\nhosts = ['nqn.2026-12.a:b']\n\
                   [[export]]\nname = 'elsewhere'\nvolumes = ['scratch']\nlisteners = ['tcp']\nhosts = 'any'\n";
    let site = direct_site(&[SCRATCH, exports]);
    let appliance = serve(&site);
    for (kind, payload, code, cause) in [
        (QUERY, Vec::new(), 22, "must begin with a hello"),
        (HELLO, hello(0, 0, "absent\n", ""), 16, "no export \"absent\\n\""),
        (HELLO, hello(0, 0, "elsewhere", ""), 16, "no export"),
        (HELLO, hello(0, 0, "private", ""), 2, "does not allow the host \"\""),
        (HELLO, hello(0, 0, "private", "nqn.2026-12.a:c"), 2, "does not allow the host"),
        (HELLO, hello(0, 3, "private", "nqn.2026-12.a:b"), 16, "no such volume"),
    ] {
        let mut channel = ControlChannel::open(&site);
        channel.expect_refusal(kind, &payload, code, cause);
        assert_eq!(channel.frame(), None);
        let told =
            if payload == hello(0, 0, "elsewhere", "") { "not offered on this listener" } else { cause };
        assert!(appliance.status()["recent_disconnects"][0]["reason"].as_str().unwrap().contains(told));
    }
    let mut channel = ControlChannel::open(&site);
    let welcome = channel.call(HELLO, &hello(3, 2, &nqn("private"), "nqn.2026-12.a:b"));
    assert_eq!(welcome, Ok(words(&[1, 3, 2, 1, 1 << 20, 4096, 256, 128])));
    assert_eq!(channel.call(QUERY, &[]), Ok(words(&[0, 1 << 20, 4096])));
}

#[test]
fn a_frame_of_an_impossible_length_ends_only_its_own_session() {
    let site = direct_site(&[SCRATCH]);
    let appliance = serve(&site);
    let baseline = Resources::baseline(&appliance);
    let (mut bystander, mut nic) = (Nic::new(), Nic::new());
    let other = bystander.session(&site, "scratch", 0, 1);
    for (bytes, code, cause) in [
        (&b"GET / HTTP/1.1\r\n\r\n"[..], 27, "a frame of 1195725856 bytes is over the limit of 4096"),
        (&words(&[4, 1]), 6, "shorter than its header"),
    ] {
        let mut channel = nic.session(&site, "scratch", 0, 1);
        channel.stream.write_all(bytes).unwrap();
        channel.expect_end(code, cause);
        nic.reset();
        bystander.prove_alive(0);
    }
    drop(other);
    baseline.expect_again(&appliance);
}

#[test]
fn silence_ends_a_session_unless_it_is_started() {
    let site = direct_site(&[SCRATCH]);
    let appliance = serve(&site);
    let baseline = Resources::baseline(&appliance);
    let [mut resting, mut unstarted, mut stopped, mut stuttering] = [(); 4].map(|()| Nic::new());
    let rested = resting.session(&site, "scratch", 0, 1);
    let mut lines = [(); 2].map(|()| ControlChannel::open(&site));
    lines[1].call(HELLO, &hello(0, 0, "scratch", "")).unwrap();
    unstarted.prepare(&mut lines[1], 1, 1);
    let mut after_stop = stopped.session(&site, "scratch", 0, 1);
    after_stop.call(STOP, &[]).unwrap();
    let mut half_a_frame = stuttering.session(&site, "scratch", 0, 1);
    half_a_frame.stream.write_all(&words(&[12, STOP])).unwrap();

    let awaited = ["hello, query or init", "start", "shutdown", "the rest of a frame"];
    for (mut channel, awaited) in lines.into_iter().chain([after_stop, half_a_frame]).zip(awaited) {
        channel.expect_end(9, &format!("timed out waiting for {awaited}"));
    }
    resting.prove_alive(0);
    drop(rested);
    baseline.expect_again(&appliance);
}

#[test]
fn sessions_beyond_their_share_of_the_registry_are_refused_until_some_end() {
    let site = direct_site(&[SCRATCH]);
    let appliance = serve(&site);
    let (baseline, request) = (Resources::baseline(&appliance), init(1, 128, &memory_blob(1, 1, 1)));
    let greeted = || {
        let mut channel = ControlChannel::open(&site);
        channel.call(HELLO, &hello(0, 0, "scratch", "")).unwrap();
        channel
    };
    let mut lines = Vec::from_iter(std::iter::repeat_with(greeted).take(16));
    lines.iter_mut().for_each(|channel| drop(channel.call(INIT, &request).unwrap()));
    let mut late = greeted();
    late.expect_refusal(INIT, &request, 24, "the limit is 2048 connections that are not NVMe");
    Host::new(&site, Transport::Rdma).connect("scratch").io_queue().read(1, 0, 1);
    drop(lines);
    wait_for("room", || late.call(INIT, &request).ok());
    drop(late);
    baseline.expect_again(&appliance);
}
