//! What a forked child does with its parent's bucket.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use rocewell::object::Request;
use rocewell::{ErrorKind, interruptible};
use rustix::process::{Pid, Signal, WaitOptions, waitpid};

use crate::library::connect;
use crate::statistics::s3_after;
use support::s3::*;

#[test]
fn a_child_is_refused_and_its_drops_leave_the_parent_alone() {
    let site = s3_site(&[]);
    let (appliance, bucket) = (serve(&site), connect(&site, "rdma"));
    let (upload, queue) = (bucket.multipart("key").unwrap(), bucket.queue::<Vec<u8>>(1).unwrap());
    let buffer = bucket.register(random(1000)).unwrap();
    upload.put_part(1, &buffer).unwrap();
    queue.submit(Request::stat("key")).unwrap();
    // SAFETY: the child takes no lock but the allocator's, which libc resets.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let is_refused =
            bucket.is_inherited() && bucket.delete("key").is_err() && upload.put_part(1, b"").is_err();
        drop((upload, queue, buffer, bucket));
        // SAFETY: it ends the child without running the test's own drops.
        unsafe { libc::_exit((!is_refused).into()) }
    }
    let (_, status) = wait_for("the child", || waitpid(Pid::from_raw(child), WaitOptions::NOHANG).unwrap());
    assert_eq!(status.exit_status(), Some(0));
    upload.complete().unwrap();
    let mut read = [0; 1000];
    assert!(bucket.get_into("key", 0, &mut read).unwrap().by_rdma && read == *buffer);
    assert_eq!(transfers(&appliance)["by_channel"]["opened"], 1);
}

#[test]
fn an_interrupted_put_does_not_happen_later_though_a_child_has_its_socket() {
    let site = s3_site(&[]);
    let (appliance, bucket) = (serve(&site), connect(&site, "http"));
    bucket.put_from("key", b"kept").unwrap();
    let control = appliance.pid("control");
    signal(control, Signal::STOP);
    // SAFETY: the child only waits for its end.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: neither call takes a lock.
        unsafe { libc::_exit(libc::sleep(60) as i32) }
    }
    let end = Instant::now() + Duration::from_millis(200);
    let outcome = interruptible(move || Instant::now() > end, || bucket.put_from("key", b"late"));
    signal(control, Signal::CONT);
    s3_after(&appliance, 3);
    signal(child as u32, Signal::KILL);
    waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap();
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Interrupted);
    assert_eq!(api(&site, "writer").get("key"), b"kept");
}
