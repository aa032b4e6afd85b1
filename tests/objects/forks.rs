//! What a forked child does with its parent's bucket.
#![allow(unsafe_code)]

use rocewell::object::Request;
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::library::connect;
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
