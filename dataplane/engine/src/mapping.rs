//! Owners of mapped memory.
//!
//! Dropping a mapping frees its pages but keeps its addresses, backed by fresh zero pages, for a later
//! mapping of the same size. That is what lets a [`Span`] be `Copy` and still never dangle.
#![allow(unsafe_code)]

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::{Mutex, PoisonError};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use serde::{Deserialize, Serialize};

use crate::Span;

const TRANSPARENT_HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const LAZY: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// Address ranges that hold no pages, by length.
static RETIRED: Mutex<BTreeMap<usize, Vec<Span>>> = Mutex::new(BTreeMap::new());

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
    on_hugepages: bool,
}

impl Mapping {
    /// Zeroed, page-aligned memory that costs nothing until it is touched.
    pub fn anonymous(length: usize) -> Result<Self, MemoryError> {
        let rounded = length.max(1).next_multiple_of(rustix::param::page_size());
        let recycled =
            RETIRED.lock().unwrap_or_else(PoisonError::into_inner).get_mut(&rounded).and_then(Vec::pop);
        let mapped = match recycled {
            Some(span) => span,
            None => {
                // SAFETY: the kernel chooses the address.
                let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), rounded, READ_WRITE, LAZY) };
                adopt(start, rounded)?
            }
        };
        let mapping = Self { mapped, length, on_hugepages: false };
        // Otherwise neighbouring mappings merge, and one touched byte can cost a whole huge page.
        mapping.advise(Advice::LinuxNoHugepage);
        Ok(mapping)
    }

    /// A core's private arena: reserved huge pages if the policy and the machine allow, else ordinary
    /// pages that the kernel may merge.
    pub fn arena(length: usize, policy: Hugepages) -> Result<Self, MemoryError> {
        if policy != Hugepages::Off {
            if let Some(mapped) = reserve_hugepages(length) {
                return Ok(Self { mapped, length, on_hugepages: true });
            }
            if policy == Hugepages::Require {
                return Err(MemoryError::NoHugepages(length));
            }
        }
        let mapping = Self::anonymous(length.next_multiple_of(TRANSPARENT_HUGE_PAGE))?;
        if policy == Hugepages::Auto {
            mapping.advise(Advice::LinuxHugepage);
        }
        Ok(mapping.shortened_to(length))
    }

    /// The first `length` bytes of a memfd, which must never shrink.
    pub fn shared(memfd: BorrowedFd<'_>, length: usize) -> Result<Self, MemoryError> {
        let failed = |errno: rustix::io::Errno| MemoryError::Map { length, source: errno.into() };
        let page = rustix::fs::fstatfs(memfd).map_err(failed)?.f_bsize as usize;
        let rounded = length.max(1).next_multiple_of(page);
        let hint = aligned_gap(rounded).unwrap_or(ptr::null_mut());
        // SAFETY: the address is only a hint, which the kernel ignores if anything is there.
        let start = unsafe { mm::mmap(hint, rounded, READ_WRITE, MapFlags::SHARED, memfd, 0) };
        Ok(Self { mapped: adopt(start, rounded)?, length, on_hugepages: page > rustix::param::page_size() })
    }

    #[inline]
    pub fn span(&self) -> Span {
        self.mapped.first(self.length)
    }

    pub fn on_hugepages(&self) -> bool {
        self.on_hugepages
    }

    /// Gives the pages of an anonymous mapping back to the system. They then read as zeroes.
    pub fn wipe(&self) {
        // SAFETY: the range stays mapped, and no reference points into it.
        let _ = unsafe { mm::madvise(self.mapped.as_ptr().cast(), self.mapped.len(), Advice::LinuxDontNeed) };
    }

    fn shortened_to(mut self, length: usize) -> Self {
        self.length = length;
        self
    }

    fn advise(&self, advice: Advice) {
        // SAFETY: callers give only advice about page sizes, which changes no byte. A kernel without
        // transparent huge pages refuses it, harmlessly.
        let _ = unsafe { mm::madvise(self.mapped.as_ptr().cast(), self.mapped.len(), advice) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Self { mapped, .. } = *self;
        // SAFETY: the range is ours, and is replaced in one step by memory that is just as accessible.
        let replaced = unsafe {
            mm::mmap_anonymous(mapped.as_ptr().cast(), mapped.len(), READ_WRITE, LAZY | MapFlags::FIXED)
        };
        if replaced.is_ok() {
            RETIRED
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .entry(mapped.len())
                .or_default()
                .push(mapped);
        }
    }
}

/// The machine's default huge page size, if it has huge pages.
pub fn huge_page_size() -> Option<usize> {
    let meminfo = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = meminfo.lines().find_map(|line| line.strip_prefix("Hugepagesize:"))?;
    Some(line.trim().strip_suffix("kB")?.trim().parse::<usize>().ok()? * 1024)
}

fn reserve_hugepages(length: usize) -> Option<Span> {
    // Asked first, because hugepage-rs panics on a kernel that has none.
    let page = huge_page_size()?;
    let rounded = length.max(1).next_multiple_of(page);
    let layout = Layout::from_size_align(rounded, page).ok()?;
    // SAFETY: the layout is not empty. The result is a private mapping that is never unmapped.
    unsafe { NonNull::new(hugepage_rs::alloc(layout)).map(|start| Span::new(start, rounded)) }
}

/// Free addresses at which a memfd's transparent huge pages can be mapped whole. The kernel does not
/// choose such addresses by itself unless `shmem_enabled` is on.
fn aligned_gap(length: usize) -> Option<*mut std::ffi::c_void> {
    let padded = length.checked_add(TRANSPARENT_HUGE_PAGE)?;
    // SAFETY: the kernel chooses the range, and nothing refers to it when it is unmapped.
    let start = unsafe {
        let start = mm::mmap_anonymous(ptr::null_mut(), padded, ProtFlags::empty(), LAZY).ok()?;
        mm::munmap(start, padded).ok()?;
        start
    };
    Some(start.map_addr(|address| address.next_multiple_of(TRANSPARENT_HUGE_PAGE)))
}

fn adopt(start: rustix::io::Result<*mut std::ffi::c_void>, length: usize) -> Result<Span, MemoryError> {
    let start = start.map_err(|errno| MemoryError::Map { length, source: errno.into() })?;
    let start = NonNull::new(start.cast()).expect("mmap never chooses address zero");
    // SAFETY: callers pass a fresh mapping, and this module never unmaps one.
    Ok(unsafe { Span::new(start, length) })
}

#[cfg(test)]
mod tests {
    use super::*;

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
    fn an_arena_falls_back_unless_huge_pages_are_required() {
        let more_than_any_test_machine_reserves = 1 << 40;
        let refused = Mapping::arena(more_than_any_test_machine_reserves, Hugepages::Require);
        assert!(matches!(refused, Err(MemoryError::NoHugepages(_))));
        assert_eq!(Mapping::arena(5000, Hugepages::Auto).unwrap().span().len(), 5000);
        assert!(!Mapping::arena(5000, Hugepages::Off).unwrap().on_hugepages());
    }
}
