//! A disk that stalls or fails on demand. Seccomp denies the appliance io_uring, as a container would, and hands
//! one system call of its threads to the test.

use std::sync::{Arc, Mutex, Weak};
use std::thread;

use crate::appliance::wait_for;
use crate::syscalls::{self, Listener};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DiskState {
    Working,
    Stalled,
    /// With this errno.
    Failing(i32),
}

pub struct Disk {
    listener: Listener,
    /// With the ids of the calls that are waiting.
    state: Mutex<(DiskState, Vec<u64>)>,
}

/// The disk is that of every appliance that `test` starts, and its state applies to writes.
pub fn with_disk(test: impl FnOnce(&Disk) + Send) {
    with_disk_at(libc::SYS_pwrite64, test);
}

/// The state applies to this system call. The test gets a thread of its own, as a filter is for life.
pub fn with_disk_at(call: libc::c_long, test: impl FnOnce(&Disk) + Send) {
    thread::scope(|scope| {
        scope.spawn(|| {
            syscalls::forbid_io_uring();
            let listener = Listener::new(&[(call, None)]);
            let disk = Arc::new(Disk { listener, state: Mutex::new((DiskState::Working, Vec::new())) });
            let watched = Arc::downgrade(&disk);
            scope.spawn(move || {
                std::iter::from_fn(|| Weak::upgrade(&watched)).for_each(|disk| disk.take_call())
            });
            test(&disk);
        });
    });
}

impl Disk {
    pub fn set(&self, state: DiskState) {
        self.state.lock().unwrap().0 = state;
        self.answer_calls();
    }

    pub fn wait_for_stalled_call(&self) {
        wait_for("a call to reach the disk", || self.state.lock().unwrap().1.first().copied());
    }

    fn take_call(&self) {
        if let Some(call) = self.listener.take_call() {
            self.state.lock().unwrap().1.push(call.id);
            self.answer_calls();
        }
    }

    fn answer_calls(&self) {
        let mut state = self.state.lock().unwrap();
        let errno = match state.0 {
            DiskState::Stalled => return,
            DiskState::Working => None,
            DiskState::Failing(errno) => Some(errno),
        };
        state.1.drain(..).for_each(|id| self.listener.answer(id, errno));
    }
}
