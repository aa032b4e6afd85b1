//! Placing memory near the core that will use it, from any thread.
//!
//! Linux takes a page from the node of the thread that first touches it, and registering memory with an RDMA device
//! touches all of it.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_ulong};
use std::fs;
use std::marker::PhantomData;

/// As many nodes as Linux can have.
const NODES_MAX: usize = 1024;
const WORD_BITS: usize = c_ulong::BITS as usize;

type Mask = [c_ulong; NODES_MAX / WORD_BITS];

/// A NUMA node. The default is an unknown one, which places nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Node(Option<usize>);

impl Node {
    pub fn of_cpu(cpu: usize) -> Self {
        let mut entries =
            fs::read_dir(format!("/sys/devices/system/cpu/cpu{cpu}")).into_iter().flatten().flatten();
        let number = entries.find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok());
        Self(number.filter(|number| *number < NODES_MAX))
    }

    /// While the result lives, this thread takes new pages from this node if it has any. A policy that is set
    /// already, as by `numactl`, stays.
    #[must_use]
    pub fn prefer(self) -> Preference {
        let is_set = self.0.is_some_and(|number| {
            let mut mask = Mask::default();
            mask[number / WORD_BITS] = 1 << (number % WORD_BITS);
            policy() == Some(libc::MPOL_DEFAULT) && set_policy(libc::MPOL_PREFERRED, &mask)
        });
        Preference { is_set, _thread: PhantomData }
    }
}

pub struct Preference {
    is_set: bool,
    _thread: PhantomData<*const ()>,
}

impl Drop for Preference {
    fn drop(&mut self) {
        if self.is_set {
            set_policy(libc::MPOL_DEFAULT, &Mask::default());
        }
    }
}

/// `None` if the kernel has no NUMA, or a container forbids asking.
fn policy() -> Option<c_int> {
    let mut mode: c_int = 0;
    // SAFETY: the call writes only the mode, as it is given no mask.
    let status =
        unsafe { libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, 0usize, 0usize, 0usize, 0usize) };
    (status == 0).then_some(mode)
}

fn set_policy(mode: c_int, mask: &Mask) -> bool {
    // SAFETY: the call reads one bit fewer than it is told, and moves no page.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, mask.as_ptr(), NODES_MAX + 1) == 0 }
}
