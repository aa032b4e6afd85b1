//! The library's queues, and calls that are interrupted.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use rocewell::object::{Completion, Queue, Request};
use rocewell::{ErrorKind, interruptible};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;

use crate::library::connect;
use support::s3::*;

fn is_readable<B>(queue: &Queue<B>, seconds: i64) -> bool {
    let timeout = Timespec { tv_sec: seconds, tv_nsec: 0 };
    poll(&mut [PollFd::new(queue, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

/// By the descriptor alone, in the order of the tags.
fn drain<B>(queue: &Queue<B>) -> Vec<Completion<B>> {
    let mut done = Vec::new();
    while queue.in_flight() > 0 {
        assert!(is_readable(queue, 60) && queue.poll(&mut done) > 0);
    }
    assert!(!is_readable(queue, 0));
    done.sort_by_key(|completion| completion.tag);
    done
}

fn kinds<B>(done: &[Completion<B>]) -> Vec<Option<ErrorKind>> {
    done.iter().map(|completion| completion.result.as_ref().err().map(|error| error.kind())).collect()
}

#[test]
fn each_request_completes_once_with_its_own_buffer_and_result() {
    let site = s3_site(&[]);
    let appliance = serve(&site);
    for way in ["rdma", "http"] {
        let queue = connect(&site, way).queue(40).unwrap();
        let objects = Vec::from_iter((0..40).map(|number| random(number * 7000)));
        for (tag, object) in (0..).zip(&objects) {
            queue.submit(Request::put(tag.to_string(), object.clone()).tag(tag)).unwrap();
        }
        let refused = queue.submit(Request::stat("0")).unwrap_err();
        assert_eq!((refused.error.kind(), queue.room()), (ErrorKind::QueueFull, 0));
        let etags = Vec::from_iter(drain(&queue).into_iter().map(|put| put.result.unwrap().etag));
        for (tag, etag) in (0..).zip(&etags).skip(1) {
            queue.submit(Request::get(tag.to_string(), 5, vec![0; 300_000]).if_match(etag).tag(tag)).unwrap();
        }
        let gets = drain(&queue);
        assert_eq!(gets.len(), 39);
        for (get, object) in gets.into_iter().zip(&objects[1..]) {
            let got = get.result.unwrap();
            assert!(get.buffer.unwrap()[..got.bytes] == object[5..] && got.by_rdma == (way == "rdma"));
        }
        let requests = [
            Request::stat("1"),
            Request::stat("absent"),
            Request::get("1", 0, vec![0]).if_match(&etags[2]),
            Request::put("1", vec![0]).if_match(&etags[1]),
            Request::delete("2"),
        ];
        (0..).zip(requests).for_each(|(tag, request)| queue.submit(request.tag(tag)).unwrap());
        let done = drain(&queue);
        use ErrorKind::{Changed, InvalidInput, NotFound};
        assert_eq!(kinds(&done), [None, Some(NotFound), Some(Changed), Some(InvalidInput), None]);
        assert_eq!(done[0].result.as_ref().unwrap().object_size, 7000);
        assert!(!connect(&site, "http").exists("2").unwrap());
        assert_eq!(queue.wait(&mut Vec::new(), Duration::MAX), 0);
    }
    expect_nothing_held(&appliance);
}

#[test]
fn cancelling_some_requests_to_a_stalled_server_spares_the_others() {
    let site = s3_site(&[]);
    let (appliance, data) = (serve(&site), random(100_000));
    let bucket = connect(&site, "rdma");
    bucket.put_from("key", &data).unwrap();
    let queue = bucket.queue(40).unwrap();
    let control = appliance.pid("control");
    signal(control, Signal::STOP);
    (0..40).for_each(|tag| queue.submit(Request::get("key", 0, vec![0; data.len()]).tag(tag)).unwrap());
    assert_eq!(queue.wait(&mut Vec::new(), Duration::from_millis(100)), 0);
    // The first is running, and the last is not.
    queue.cancel(|tag| tag == 0 || tag == 39);
    let mut cancelled = Vec::new();
    while cancelled.len() < 2 {
        assert!(queue.wait(&mut cancelled, TIMEOUT) > 0);
    }
    signal(control, Signal::CONT);
    assert_eq!(kinds(&cancelled), [Some(ErrorKind::Interrupted); 2]);
    let others = drain(&queue);
    assert_eq!(kinds(&others), [None; 38]);
    assert!(others.into_iter().all(|get| get.buffer.unwrap() == data));
    assert!(cancelled.into_iter().all(|get| get.buffer.unwrap().iter().all(|byte| *byte == 0)));
}

#[test]
fn an_interrupted_call_leaves_its_buffer_alone_and_the_bucket_working() {
    let site = s3_site(&[]);
    let (appliance, data) = (serve(&site), random(8 << 20));
    for way in ["rdma", "http"] {
        let bucket = connect(&site, way);
        bucket.put_from("key", &data).unwrap();
        // Its key outlasts the call.
        let mut buffer = bucket.register(vec![0; data.len()]).unwrap();
        let control = appliance.pid("control");
        signal(control, Signal::STOP);
        let calls: [&mut dyn FnMut() -> Option<rocewell::Error>; 4] = [
            &mut || bucket.get_into("key", 0, &mut buffer).err(),
            &mut || bucket.put_from("other", &data).err(),
            &mut || bucket.list("").next()?.err(),
            &mut || bucket.reconnect().err(),
        ];
        let outcomes = calls.map(|call| {
            let checks = Rc::new(Cell::new(0));
            let counted = checks.clone();
            let error = interruptible(move || counted.replace(counted.get() + 1) == 1, call);
            (error.map(|error| error.kind()), checks.get())
        });
        signal(control, Signal::CONT);
        assert_eq!(outcomes, [(Some(ErrorKind::Interrupted), 2); 4]);
        let mut fresh = vec![0; data.len()];
        assert_eq!(bucket.get_into("key", 0, &mut fresh).unwrap().by_rdma, way == "rdma");
        assert!(fresh == data && buffer.iter().all(|byte| *byte == 0));
        assert!(bucket.get_into("key", 0, &mut buffer).is_ok() && *buffer == *data);
    }
}
