//! Holds the appliance just before any one of the system calls by which it changes its files, so that a test can kill
//! it at each in turn. Hosts' I/O is not among them.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use crate::appliance::{program, wait_for};
use crate::syscalls::{Listener, Pattern};

/// Each has a name, and the index of its path if it has no descriptor.
const CALLS: &[(&str, Pattern, Option<usize>)] = &[
    ("reflink", (libc::SYS_ioctl, Some((1, libc::FICLONE as u32))), None),
    ("reflink", (libc::SYS_ioctl, Some((1, libc::FICLONERANGE as u32))), None),
    ("sync", (libc::SYS_fsync, None), None),
    ("sync", (libc::SYS_fdatasync, None), None),
    ("sync", (libc::SYS_syncfs, None), None),
    ("truncate", (libc::SYS_ftruncate, None), None),
    ("fallocate", (libc::SYS_fallocate, None), None),
    ("link", (libc::SYS_linkat, None), Some(3)),
    ("mkdir", (libc::SYS_mkdirat, None), Some(1)),
    ("remove", (libc::SYS_unlinkat, None), Some(1)),
    ("rename", (libc::SYS_renameat, None), Some(3)),
    ("rename", (libc::SYS_renameat2, None), Some(3)),
    #[cfg(target_arch = "x86_64")]
    ("mkdir", (libc::SYS_mkdir, None), Some(0)),
    #[cfg(target_arch = "x86_64")]
    ("remove", (libc::SYS_unlink, None), Some(0)),
    #[cfg(target_arch = "x86_64")]
    ("remove", (libc::SYS_rmdir, None), Some(0)),
    #[cfg(target_arch = "x86_64")]
    ("rename", (libc::SYS_rename, None), Some(1)),
];

#[derive(Clone, Debug)]
pub struct Step {
    pub call: &'static str,
    pub path: String,
}

type Choice = Box<dyn FnMut(&Step) -> bool + Send>;

enum Trap {
    Off,
    Set(Choice),
    /// With the call's id.
    Sprung(Step, u64),
}

pub struct Steps {
    listener: Listener,
    trap: Mutex<Trap>,
}

/// The steps are those of every appliance that `test` starts. It gets a thread of its own, as a filter is for life.
pub fn with_steps(test: impl FnOnce(&Steps) + Send) {
    thread::scope(|scope| {
        scope.spawn(|| {
            let listener = Listener::new(&Vec::from_iter(CALLS.iter().map(|call| call.1)));
            let steps = Arc::new(Steps { listener, trap: Mutex::new(Trap::Off) });
            let watched = Arc::downgrade(&steps);
            scope.spawn(move || std::iter::from_fn(|| Weak::upgrade(&watched)).for_each(|it| it.take_call()));
            test(&steps);
        });
    });
}

impl Steps {
    /// The first step from now on that is chosen waits for [`Steps::release`]. All others go ahead.
    pub fn hold(&self, is_chosen: impl FnMut(&Step) -> bool + Send + 'static) {
        *self.trap.lock().unwrap() = Trap::Set(Box::new(is_chosen));
    }

    pub fn held(&self) -> Option<Step> {
        let Trap::Sprung(step, _) = &*self.trap.lock().unwrap() else { return None };
        Some(step.clone())
    }

    #[track_caller]
    pub fn wait_until_held(&self) -> Step {
        wait_for("the chosen step", || self.held())
    }

    /// Holds no more. A step that has been held goes ahead, or fails with `errno`.
    pub fn release(&self, errno: Option<i32>) {
        if let Trap::Sprung(_, id) = std::mem::replace(&mut *self.trap.lock().unwrap(), Trap::Off) {
            self.listener.answer(id, errno);
        }
    }

    fn take_call(&self) {
        let Some(call) = self.listener.take_call() else { return };
        let mut trap = self.trap.lock().unwrap();
        if let Trap::Set(is_chosen) = &mut *trap
            && let Some(step) = describe(&call).filter(|step| is_chosen(step))
        {
            *trap = Trap::Sprung(step, call.id);
        } else {
            self.listener.answer(call.id, None);
        }
    }
}

/// `None` for the test's own calls, and for those that change no file.
fn describe(call: &libc::seccomp_notif) -> Option<Step> {
    let (thread, arguments) = (format!("/proc/{}", call.pid), call.data.args);
    if fs::read_link(format!("{thread}/exe")).ok()? != fs::canonicalize(program()).ok()? {
        return None;
    }
    let &(name, _, path) = CALLS.iter().find(|known| known.1.0 == libc::c_long::from(call.data.nr))?;
    let path = match path {
        None => fs::read_link(format!("{thread}/fd/{}", arguments[0])).ok()?.display().to_string(),
        Some(index) => {
            let mut bytes = [0; 512];
            _ = File::open(format!("{thread}/mem")).ok()?.read_at(&mut bytes, arguments[index]).ok()?;
            String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next()?).into_owned()
        }
    };
    let is_absent = || match path.strip_prefix("/proc/self") {
        Some(own) => fs::symlink_metadata(format!("{thread}{own}")).is_err(),
        None => path.starts_with('/') && fs::symlink_metadata(format!("{thread}/root{path}")).is_err(),
    };
    let changes_nothing = path.starts_with("/memfd:") || name == "remove" && is_absent();
    (!changes_nothing).then_some(Step { call: name, path })
}
