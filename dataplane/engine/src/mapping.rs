//! Owners of mapped memory.
//!
//! Dropping a mapping frees its pages but keeps its addresses, backed by fresh zero pages, for a later
//! mapping of about the same size. That is what lets a [`Span`] be `Copy` and still never dangle.
#![allow(unsafe_code)]

use std::alloc::Layout;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use serde::{Deserialize, Serialize};

use crate::Span;

const TRANSPARENT_HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const LAZY: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// The start of each address range that holds no pages.
static RETIRED: Mutex<BTreeMap<Reserved, Vec<Span>>> = Mutex::new(BTreeMap::new());

/// The addresses that a mapping has to itself, from its start. It need not fill them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Reserved {
    alignment: usize,
    length: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Hugepages {
    #[default]
    Auto,
    Require,
    Off,
}

#[derive(Debug, thiserror::Error)]
pub enum MemoryError {
    #[error("{0} bytes of huge pages are required but not free; raise vm.nr_hugepages")]
    NoHugepages(usize),
    #[error("cannot map {length} bytes: {source}")]
    Map { length: usize, source: io::Error },
}

#[derive(Debug)]
pub struct Mapping {
    /// Whole pages.
    mapped: Span,
    length: usize,
    reserved: Reserved,
    on_hugepages: bool,
}

impl Mapping {
    /// Zeroed, page-aligned memory that costs nothing until it is touched.
    pub fn anonymous(length: usize) -> Result<Self, MemoryError> {
        let page = rustix::param::page_size();
        // Eight sizes to a doubling, so that ever new lengths do not take ever new addresses.
        let step = (1 << length.max(1).ilog2() >> 3).max(page);
        let wanted = Reserved { alignment: page, length: length.max(1).next_multiple_of(step) };
        let (start, reserved) = match reuse(wanted) {
            Some(retired) => retired,
            None => {
                // SAFETY: the kernel chooses the address.
                let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), wanted.length, READ_WRITE, LAZY) };
                (empty_at(start.map_err(cannot_map(length))?), wanted)
            }
        };
        // SAFETY: all of a range with this alignment is readable and writable.
        let mapped = unsafe { span_from(start, reserved.length) };
        let mapping = Self { mapped, length, reserved, on_hugepages: false };
        // Otherwise neighbouring mappings merge, and one touched byte can cost a whole huge page.
        mapping.advise(Advice::LinuxNoHugepage);
        Ok(mapping)
    }

    /// A core's private arena: reserved huge pages if the policy and the machine allow, else ordinary
    /// pages that the kernel may merge.
    pub fn arena(length: usize, policy: Hugepages) -> Result<Self, MemoryError> {
        if policy != Hugepages::Off {
            if let Some(mapping) = reserve_hugepages(length) {
                return Ok(mapping);
            }
            if policy == Hugepages::Require {
                return Err(MemoryError::NoHugepages(length));
            }
        }
        let mut mapping = Self::anonymous(length.next_multiple_of(TRANSPARENT_HUGE_PAGE))?;
        if policy == Hugepages::Auto {
            mapping.advise(Advice::LinuxHugepage);
        }
        mapping.length = length;
        Ok(mapping)
    }

    /// The first `length` bytes of a memfd, which must never shrink. It has [room](Self::room) up to the next
    /// power of two.
    pub fn shared(memfd: BorrowedFd<'_>, length: usize) -> Result<Self, MemoryError> {
        let page = rustix::fs::fstatfs(memfd).map_err(cannot_map(length))?.f_bsize as usize;
        let wanted = Reserved {
            alignment: page.max(TRANSPARENT_HUGE_PAGE),
            length: length.max(page).next_power_of_two(),
        };
        let (mapped, reserved) =
            reuse(wanted).map_or_else(|| reserve(wanted), Ok).map_err(cannot_map(length))?;
        let mut mapping =
            Self { mapped, length: 0, reserved, on_hugepages: page > rustix::param::page_size() };
        mapping.extend(memfd, length).map(|()| mapping)
    }

    /// How far [`Self::extend`] can go.
    pub fn room(&self) -> usize {
        self.reserved.length
    }

    /// Lengthens a shared mapping where it is, with more of the same memfd.
    pub fn extend(&mut self, memfd: BorrowedFd<'_>, length: usize) -> Result<(), MemoryError> {
        let page = rustix::fs::fstatfs(memfd).map_err(cannot_map(length))?.f_bsize as usize;
        let (offset, end) = (self.mapped.len(), length.max(1).next_multiple_of(page));
        if end > offset {
            // SAFETY: the address is null, or one that `append` vouches for.
            let map =
                |at, flags| unsafe { mm::mmap(at, end - offset, READ_WRITE, flags, memfd, offset as u64) };
            // A memfd's huge pages stay reserved once it has been mapped, so a shortage shows in this trial.
            let trial = map(ptr::null_mut(), MapFlags::SHARED).map_err(cannot_map(length))?;
            // SAFETY: nothing refers to it.
            unsafe { mm::munmap(trial, end - offset) }.map_err(cannot_map(length))?;
            self.append(end - offset, |at| map(at, MapFlags::SHARED | MapFlags::FIXED))
                .map_err(cannot_map(length))?;
        }
        self.length = self.length.max(length);
        Ok(())
    }

    /// Has `map` put `added` bytes at the next of the reserved addresses.
    fn append(
        &mut self,
        added: usize,
        map: impl FnOnce(*mut c_void) -> rustix::io::Result<*mut c_void>,
    ) -> rustix::io::Result<()> {
        let (end, length) = (self.mapped.after(self.mapped.len()).as_ptr().cast(), self.mapped.len() + added);
        assert!(length <= self.reserved.length, "a mapping stays within its addresses");
        if let Err(errno) = map(end) {
            // SAFETY: this replaces nothing. It fills the hole that a failed `MAP_FIXED` can leave.
            _ = unsafe { mm::mmap_anonymous(end, added, READ_WRITE, LAZY | MapFlags::FIXED_NOREPLACE) };
            return Err(errno);
        }
        // SAFETY: that much is mapped now.
        self.mapped = unsafe { span_from(self.mapped, length) };
        Ok(())
    }

    #[inline]
    pub fn span(&self) -> Span {
        self.mapped.first(self.length)
    }

    pub fn on_hugepages(&self) -> bool {
        self.on_hugepages
    }

    /// Lets go of its pages. Those of an anonymous mapping then read as zeroes, and a memfd keeps its own.
    pub fn wipe(&self) {
        // SAFETY: the range stays mapped, and no reference points into it.
        let _ = unsafe { mm::madvise(self.mapped.as_ptr().cast(), self.mapped.len(), Advice::LinuxDontNeed) };
    }

    fn advise(&self, advice: Advice) {
        // SAFETY: callers give only advice about page sizes, which changes no byte. A kernel without
        // transparent huge pages refuses it, harmlessly.
        let _ = unsafe { mm::madvise(self.mapped.as_ptr().cast(), self.mapped.len(), advice) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Self { mapped, reserved, .. } = *self;
        // SAFETY: the range is ours, and is replaced in one step by memory that is just as accessible.
        let replace = || unsafe {
            mm::mmap_anonymous(mapped.as_ptr().cast(), mapped.len(), READ_WRITE, LAZY | MapFlags::FIXED)
        };
        if mapped.is_empty() || replace().is_ok() {
            retired().entry(reserved).or_default().push(mapped.first(0));
        }
    }
}

type RetiredGuard = MutexGuard<'static, BTreeMap<Reserved, Vec<Span>>>;

/// A fork waits for this lock. A child that found it held by a thread that it lacks could never map memory.
fn retired() -> RetiredGuard {
    thread_local!(static ACROSS_FORK: Cell<Option<RetiredGuard>> = const { Cell::new(None) });
    extern "C" fn before() {
        ACROSS_FORK.set(Some(retired()));
    }
    extern "C" fn after() {
        ACROSS_FORK.set(None);
    }
    // Not a `Once`, which a fork could find half done.
    static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);
    if !HAS_HANDLERS.swap(true, Ordering::Relaxed) {
        // SAFETY: the handlers only take and release the lock, which is never held around a fork.
        unsafe { libc::pthread_atfork(Some(before), Some(after), Some(after)) };
    }
    RETIRED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The start of a retired range that is at most a little longer than `wanted`.
fn reuse(wanted: Reserved) -> Option<(Span, Reserved)> {
    let longest = Reserved { length: wanted.length + wanted.length / 16, ..wanted };
    retired().range_mut(wanted..=longest).find_map(|(reserved, starts)| Some((starts.pop()?, *reserved)))
}

/// The machine's default huge page size, if it has huge pages.
pub fn huge_page_size() -> Option<usize> {
    let meminfo = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = meminfo.lines().find_map(|line| line.strip_prefix("Hugepagesize:"))?;
    Some(line.trim().strip_suffix("kB")?.trim().parse::<usize>().ok()? * 1024)
}

fn reserve_hugepages(length: usize) -> Option<Mapping> {
    // Asked first, because hugepage-rs panics on a kernel that has none.
    let page = huge_page_size()?;
    let wanted = Reserved { alignment: page, length: length.max(1).next_multiple_of(page) };
    let layout = Layout::from_size_align(wanted.length, page).ok()?;
    // SAFETY: the layout is not empty.
    let fresh = NonNull::new(unsafe { hugepage_rs::alloc(layout) })?;
    let Some((mapped, reserved)) = reuse(wanted) else {
        // SAFETY: it is a private mapping that is never unmapped.
        let mapped = unsafe { Span::new(fresh, wanted.length) };
        return Some(Mapping { mapped, length, reserved: wanted, on_hugepages: true });
    };
    // SAFETY: nothing refers to it. It has shown that the pages can be had.
    unsafe { hugepage_rs::dealloc(fresh.as_ptr(), layout) };
    let mut mapping = Mapping { mapped, length, reserved, on_hugepages: true };
    let flags = MapFlags::PRIVATE | MapFlags::HUGETLB | MapFlags::FIXED;
    // SAFETY: `append` vouches for the address.
    let map = |at| unsafe { mm::mmap_anonymous(at, wanted.length, READ_WRITE, flags) };
    mapping.append(wanted.length, map).ok()?;
    Some(mapping)
}

/// New addresses, with nothing behind them. Aligned, a memfd's transparent huge pages can be mapped whole;
/// the kernel does not align them by itself unless `shmem_enabled` is on.
fn reserve(wanted: Reserved) -> rustix::io::Result<(Span, Reserved)> {
    let padded = wanted.length + wanted.alignment;
    // SAFETY: the kernel chooses the address, and the range is never accessed as it is.
    let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), padded, ProtFlags::empty(), LAZY) }?;
    Ok((empty_at(start.map_addr(|address| address.next_multiple_of(wanted.alignment))), wanted))
}

fn empty_at(start: *mut c_void) -> Span {
    // SAFETY: it holds no byte.
    unsafe { Span::new(NonNull::new(start.cast()).expect("mmap never chooses address zero"), 0) }
}

/// # Safety
/// That many bytes from the start of `start` are readable and writable. This module never unmaps any.
unsafe fn span_from(start: Span, length: usize) -> Span {
    // SAFETY: the caller's promise, and no span is at address zero.
    unsafe { Span::new(NonNull::new_unchecked(start.as_ptr()), length) }
}

fn cannot_map(length: usize) -> impl Fn(rustix::io::Errno) -> MemoryError {
    move |errno| MemoryError::Map { length, source: errno.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forked_child_maps_memory_whatever_other_threads_were_doing() {
        let (is_held, held) = std::sync::mpsc::channel();
        let holder = std::thread::spawn(move || {
            let _guard = retired();
            is_held.send(()).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(100));
        });
        held.recv().unwrap();
        let mut status = -1;
        // SAFETY: the child only maps memory, and exits. The alarm ends it if it waits for the lock.
        unsafe {
            match libc::fork() {
                0 => {
                    libc::alarm(30);
                    libc::_exit(Mapping::anonymous(1).is_err().into())
                }
                child => libc::waitpid(child, &raw mut status, 0),
            };
        }
        assert_eq!(status, 0);
        holder.join().unwrap();
    }

    #[test]
    fn a_dropped_mapping_is_wiped_and_its_addresses_are_reused() {
        let length = 37 * rustix::param::page_size();
        let first = Mapping::anonymous(length).unwrap();
        let stale = first.span();
        stale.fill(7);
        drop(first);
        assert_eq!(stale.read::<u8>(length - 1), 0);
        assert_eq!(Mapping::anonymous(length).unwrap().span(), stale);
    }

    #[test]
    fn ever_new_lengths_take_few_addresses() {
        let memfd = rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&memfd, 1 << 30).unwrap();
        let starts = |map: &dyn Fn(usize) -> Result<Mapping, MemoryError>| {
            let starts = (513..=1024).map(|mebibytes| map(mebibytes << 20).unwrap().span().address());
            std::collections::BTreeSet::from_iter(starts).len()
        };
        assert_eq!(starts(&|length| Mapping::shared(std::os::fd::AsFd::as_fd(&memfd), length)), 1);
        assert!(starts(&Mapping::anonymous) <= 8);
    }

    #[test]
    fn an_arena_falls_back_unless_huge_pages_are_required() {
        let more_than_any_test_machine_reserves = 1 << 40;
        let refused = Mapping::arena(more_than_any_test_machine_reserves, Hugepages::Require);
        assert!(matches!(refused, Err(MemoryError::NoHugepages(_))));
        assert_eq!(Mapping::arena(5000, Hugepages::Auto).unwrap().span().len(), 5000);
        assert!(!Mapping::arena(5000, Hugepages::Off).unwrap().on_hugepages());
    }
}
