//! The cases of Distbench's driver tests, under their names, and then those that it leaves out.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use rocewell::rpc;

use crate::local::*;

const MEMORY: usize = 4 << 20;

/// Gives the number of requests that it has had.
fn echo_on(node: &mut Node) -> impl Fn() -> usize + use<> {
    let count = Arc::new(AtomicUsize::new(0));
    let counted = count.clone();
    node.set_handler(move |request| {
        counted.fetch_add(1, Ordering::SeqCst);
        request.responder.respond(request.data);
    });
    move || count.load(Ordering::SeqCst)
}

fn defer_on(node: &mut Node) -> mpsc::Receiver<rpc::Request> {
    let (sender, requests) = mpsc::channel();
    node.set_handler(move |request| sender.send(request).unwrap());
    requests
}

fn join_itself(node: &mut Node) {
    let offer = node.offer().unwrap();
    let answer = node.accept(offer.bytes()).unwrap();
    node.set_peers(1);
    node.connect(0, offer, &answer).unwrap();
}

fn shut_down(mut node: Node) -> Vec<Completion> {
    let mut done = Vec::new();
    node.shutdown_client(&mut done);
    node.shutdown_server();
    assert_eq!(statistic(node.statistics(), "endpoints"), 0);
    done
}

fn kinds(done: &[Completion]) -> Vec<Option<ErrorKind>> {
    done.iter().map(|each| each.result.as_ref().err().map(|error| error.kind())).collect()
}

#[test]
fn allocate() {
    assert!(shut_down(node(MEMORY)).is_empty());
}

#[test]
fn set_num_peers() {
    let mut node = node(MEMORY);
    let requests = echo_on(&mut node);
    node.set_peers(1);
    [0, 1].into_iter().for_each(|peer| node.call(peer, Call::new(b"")));
    assert_eq!(
        (kinds(&shut_down(node)), requests()),
        (vec![Some(ErrorKind::Disconnected), Some(ErrorKind::InvalidInput)], 0)
    );
}

#[test]
fn get_connection_handle() {
    let mut node = node(MEMORY);
    let (requests, offer) = (echo_on(&mut node), node.offer().unwrap());
    assert!(!node.accept(offer.bytes()).unwrap().is_empty());
    node.progress(&mut Vec::new(), Duration::from_millis(10));
    assert_eq!(requests(), 0);
}

#[test]
fn handle_connect() {
    let mut node = node(MEMORY);
    let requests = echo_on(&mut node);
    join_itself(&mut node);
    assert_eq!((statistic(node.statistics(), "endpoints"), shut_down(node).len(), requests()), (2, 0, 0));
}

#[test]
fn invoke() {
    for is_deferred in [false, true] {
        let mut node = node(MEMORY);
        let requests = defer_on(&mut node);
        let answered_at_once = (!is_deferred).then(|| echo_on(&mut node));
        let later = std::thread::spawn(move || {
            let all = Vec::from_iter(requests.iter().take(1000));
            std::thread::sleep(Duration::from_millis(100));
            all.into_iter().map(|request| request.responder.respond(b"")).count()
        });
        join_itself(&mut node);
        (0..1000).for_each(|tag| node.call(0, Call::new(b"").tag(tag)));
        let done = shut_down(node);
        assert!(done.iter().map(|each| each.tag).eq(0..1000) && kinds(&done) == [None; 1000]);
        assert_eq!(answered_at_once.map_or(0, |count| count()) + later.join().unwrap(), 1000);
    }
}

fn self_echo_of(data: &[u8]) {
    let mut node = node(MEMORY);
    let requests = echo_on(&mut node);
    join_itself(&mut node);
    node.call(0, Call::new(data));
    let done = shut_down(node);
    assert!(done.len() == 1 && requests() == 1 && **done[0].result.as_ref().unwrap() == *data);
}

#[test]
fn self_echo() {
    self_echo_of(b"ping!");
}

#[test]
fn large_self_echo() {
    [32 << 10, 256 << 10]
        .into_iter()
        .for_each(|size| self_echo_of(&Vec::from_iter((0..size).map(|index| index as u8))));
}

#[test]
fn echo() {
    let (mut a, mut b) = (node(MEMORY), node(MEMORY));
    let requests_of_a = echo_on(&mut a);
    b.set_handler(|request| drop(std::thread::spawn(move || request.responder.respond(request.data))));
    join(&mut a, 0, &mut b);
    join(&mut b, 0, &mut a);
    let response = serving(&mut b, || one_call(&mut a, 0, Call::new(b"ping!"))).unwrap();
    assert_eq!((&response[..], requests_of_a()), (&b"ping!"[..], 0));
}

#[test]
fn double_barrel() {
    let (mut barrels, mut server) = ([node(MEMORY), node(MEMORY)], node(MEMORY));
    let requests = echo_on(&mut server);
    barrels.iter_mut().for_each(|barrel| join(barrel, 0, &mut server));
    (0..1000).for_each(|index| barrels[index % 2].call(0, Call::new(b"")));
    assert_eq!(barrels.each_mut().map(|barrel| statistic(barrel.statistics(), "calls")), [500, 500]);
    let done = serving(&mut server, || barrels.map(shut_down));
    assert!(done.iter().all(|done| kinds(done) == [None; 500]) && requests() == 1000);
}

#[test]
fn a_connection_that_fails_holds_nothing() {
    let (toward, options) = place();
    let mut client = Node::open(toward, &Memory::new(MEMORY).unwrap(), &options.endpoints_max(1)).unwrap();
    let mut server = node(MEMORY);
    let requests = echo_on(&mut server);
    client.set_peers(1);
    for _ in 0..10 {
        let offer = client.offer().unwrap();
        for bad in [&b""[..], &offer.bytes()[..20]] {
            assert_eq!(server.accept(bad).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        assert_eq!(client.connect(0, offer, b"not an answer").unwrap_err().kind(), ErrorKind::InvalidInput);
        drop(client.offer().unwrap());
    }
    join(&mut client, 0, &mut server);
    serving(&mut server, || one_call(&mut client, 0, Call::new(b""))).unwrap();
    assert_eq!((requests(), statistic(server.statistics(), "endpoints")), (1, 1));
}

#[test]
fn several_peers_each_get_their_own_calls_and_fail_alone() {
    let (mut client, mut servers) = (node(MEMORY), [0u8, 1, 2].map(|_| node(MEMORY)));
    for (peer, server) in servers.iter_mut().enumerate() {
        server.set_handler(move |request| request.responder.respond(&[peer as u8, request.argument as u8]));
        join(&mut client, peer, server);
    }
    let [first, mut second, mut third] = servers;
    (0..30).for_each(|tag| client.call(tag % 3, Call::new(b"").argument(tag as u32).tag(tag as u64)));
    drop(first);
    for each in serving(&mut second, || serving(&mut third, || completions(&mut client, 30))) {
        let expected = if each.peer == 0 {
            Err(ErrorKind::Disconnected)
        } else {
            Ok(vec![each.peer as u8, each.tag as u8])
        };
        assert_eq!(each.result.map(|data| data.to_vec()).map_err(|error| error.kind()), expected);
    }
    assert_eq!(*serving(&mut third, || one_call(&mut client, 2, Call::new(b""))).unwrap(), [2, 0]);
}

#[test]
fn churn_under_load_loses_no_call() {
    let (mut client, mut server) = (node(MEMORY), node(MEMORY));
    let requests = echo_on(&mut server);
    join(&mut client, 0, &mut server);
    let calls = serving(&mut server, || {
        let mut calls = 0;
        while statistic(client.statistics(), "churns") < 10 {
            let all = [10, 9000, 0, 3000].map(bytes);
            for (tag, data) in (0..).zip(&all) {
                client.call(0, Call::new(&data[..]).tag(tag));
                client.churn(0).unwrap();
            }
            completions(&mut client, 4)
                .into_iter()
                .for_each(|each| assert!(*each.result.unwrap() == all[each.tag as usize]));
            calls += 4;
        }
        assert!(shut_down(client).is_empty());
        calls
    });
    assert_eq!(requests(), calls);
}

#[test]
fn a_server_shutdown_answers_what_it_took_and_refuses_the_rest() {
    let (mut client, mut server) = (node(MEMORY), node(MEMORY));
    let requests = defer_on(&mut server);
    join(&mut client, 0, &mut server);
    (0..100).for_each(|_| client.call(0, Call::new(bytes(5000))));
    let mut taken = Vec::new();
    while taken.len() < 100 {
        [&mut client, &mut server]
            .into_iter()
            .for_each(|node| node.progress(&mut Vec::new(), Duration::from_millis(1)));
        taken.extend(requests.try_iter());
    }
    std::thread::scope(|scope| {
        scope.spawn(|| server.shutdown_server());
        assert_eq!(one_call(&mut client, 0, Call::new(b"")).unwrap_err().kind(), ErrorKind::Unavailable);
        taken.into_iter().for_each(|request| request.responder.respond(request.data));
        assert_eq!(kinds(&completions(&mut client, 100)), [None; 100]);
        while statistic(client.statistics(), "endpoints") > 0 {
            client.progress(&mut Vec::new(), Duration::from_millis(10));
        }
    });
    assert_eq!(one_call(&mut client, 0, Call::new(b"")).unwrap_err().kind(), ErrorKind::Disconnected);
    assert_eq!(server.accept(client.offer().unwrap().bytes()).unwrap_err().kind(), ErrorKind::Unavailable);
}

#[test]
fn a_late_response_completes_no_other_call() {
    let (mut client, mut server) = (node(MEMORY), node(MEMORY));
    let requests = defer_on(&mut server);
    join(&mut client, 0, &mut server);
    serving(&mut server, || {
        let hasty = Call::new(b"first").deadline(Duration::from_millis(20));
        assert_eq!(one_call(&mut client, 0, hasty).unwrap_err().kind(), ErrorKind::TimedOut);
        client.call(0, Call::new(b"second"));
        client.progress(&mut Vec::new(), Duration::ZERO);
        requests.iter().take(2).for_each(|request| request.responder.respond(request.data));
        assert_eq!(*completions(&mut client, 1).remove(0).result.unwrap(), *b"second");
        assert!(shut_down(client).is_empty());
    });
}

#[test]
fn each_way_to_fail_a_call_reaches_its_caller() {
    let (mut client, mut server) = (node(100_000), node(200_000));
    join(&mut client, 0, &mut server);
    assert_eq!(
        serving(&mut server, || one_call(&mut client, 0, Call::new(b""))).unwrap_err().kind(),
        ErrorKind::NotFound
    );
    server.set_handler(|request| match request.argument {
        0 => request.responder.fail("no such\nmethod"),
        1 => {}
        length => request.responder.respond(vec![0; length as usize]),
    });
    for (argument, kind, cause) in [
        (0, ErrorKind::Handler, "no such method"),
        (1, ErrorKind::Handler, "without an answer"),
        (150_000, ErrorKind::InvalidInput, "longer than"),
        (250_000, ErrorKind::Unavailable, "its response"),
    ] {
        let error =
            serving(&mut server, || one_call(&mut client, 0, Call::new(b"").argument(argument))).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{error}");
    }
    assert_eq!(statistic(client.statistics(), "calls_failed"), 5);
}
