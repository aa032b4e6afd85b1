//! Makes real system calls fail or stall, without root and without hooks in the product.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::ioctl::opcode::read_write;

/// A system call, and perhaps the index of an argument with the value that it must have.
pub(crate) type Pattern = (libc::c_long, Option<(usize, u32)>);

/// The descriptor by which this process has `path` open.
pub fn descriptor_of(path: &Path) -> RawFd {
    let mut entries = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let entry = entries.find(|entry| fs::read_link(entry.path()).is_ok_and(|target| target == path)).unwrap();
    entry.file_name().to_str().unwrap().parse().unwrap()
}

/// Until it is dropped, a volume's descriptor leads somewhere else.
pub struct Swap {
    descriptor: RawFd,
    original: OwnedFd,
}

impl Swap {
    pub fn new(path: &Path, stand_in: impl AsFd) -> Swap {
        let descriptor = descriptor_of(path);
        // SAFETY: the test keeps the volume, and so the descriptor, open for longer than the swap.
        let original = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned().unwrap();
        redirect(descriptor, stand_in.as_fd());
        Swap { descriptor, original }
    }

    pub fn for_device(path: &Path, device: &str) -> Swap {
        Swap::new(path, File::options().read(true).write(true).open(device).unwrap())
    }
}

impl Drop for Swap {
    fn drop(&mut self) {
        redirect(self.descriptor, self.original.as_fd());
    }
}

fn redirect(descriptor: RawFd, to: BorrowedFd<'_>) {
    // SAFETY: the descriptor stays open throughout, so its owner closes it as usual.
    assert_eq!(unsafe { libc::dup3(to.as_raw_fd(), descriptor, libc::O_CLOEXEC) }, descriptor);
}

/// For this thread and those that it starts.
pub fn forbid_io_uring() {
    filter(&[(libc::SYS_io_uring_setup, None)], libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0);
}

/// On this thread and those that it starts, `call` on `descriptor`, or on any, hangs. Once the result is dropped it fails.
pub fn stall(call: libc::c_long, descriptor: Option<RawFd>) -> OwnedFd {
    Listener::new(&[(call, descriptor.map(|descriptor| (0, descriptor as u32)))]).0
}

/// Gets the calls of this thread, and of those that it starts. Each waits for its answer.
pub(crate) struct Listener(OwnedFd);

impl Listener {
    pub fn new(calls: &[Pattern]) -> Self {
        let listener = filter(calls, libc::SECCOMP_RET_USER_NOTIF, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
        // SAFETY: with that flag the result is a new descriptor.
        Self(unsafe { OwnedFd::from_raw_fd(listener) })
    }

    /// Waits for a moment at most.
    pub fn take_call(&self) -> Option<libc::seccomp_notif> {
        let mut ready = [PollFd::new(&self.0, PollFlags::IN)];
        let _ = poll(&mut ready, Some(&Timespec { tv_sec: 0, tv_nsec: 20_000_000 }));
        // SAFETY: it is plain numbers.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        (ready[0].revents().contains(PollFlags::IN) && self.ioctl(0, &mut call)).then_some(call)
    }

    /// Lets the call go ahead, or fails it. Its caller may have been killed.
    pub fn answer(&self, id: u64, errno: Option<i32>) {
        let (error, flags) = errno.map_or((0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32), |it| (-it, 0));
        self.ioctl(1, &mut libc::seccomp_notif_resp { id, val: 0, error, flags });
    }

    /// SECCOMP_IOCTL_NOTIF_RECV is number 0, and SECCOMP_IOCTL_NOTIF_SEND is number 1.
    fn ioctl<T>(&self, number: u8, argument: &mut T) -> bool {
        let request = read_write::<T>(b'!', number);
        // SAFETY: the request holds the argument's size, and both kinds of argument are plain numbers.
        unsafe { libc::ioctl(self.0.as_raw_fd(), request as _, std::ptr::from_mut(argument)) == 0 }
    }
}

fn filter(calls: &[Pattern], action: u32, flags: libc::c_ulong) -> RawFd {
    let step = |code: u32, k: u32, jt: u8, jf: u8| sock_filter { code: code as u16, jt, jf, k };
    let (load, equal) = (BPF_LD | BPF_W | BPF_ABS, BPF_JMP | BPF_JEQ | BPF_K);
    let test = |&(call, argument): &Pattern| {
        let (index, value) = argument.unwrap_or_default();
        [
            step(load, std::mem::offset_of!(libc::seccomp_data, nr) as u32, 0, 0),
            step(equal, call as u32, 0, 3),
            step(load, (std::mem::offset_of!(libc::seccomp_data, args) + 8 * index) as u32, 0, 0),
            step(equal, value, 0, argument.is_some().into()),
            step(BPF_RET | BPF_K, action, 0, 0),
        ]
    };
    let mut steps = Vec::from_iter(calls.iter().flat_map(test));
    steps.push(step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0, 0));
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel only reads the program, which outlives the call.
    let result = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    assert!(result >= 0, "seccomp: {}", std::io::Error::last_os_error());
    result as RawFd
}
