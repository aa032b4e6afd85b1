//! A RAM volume's memfd: a header, a redo slot for each core, and the data.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use rocewell_engine::mapping::huge_page_size;
use rocewell_engine::{Hugepages, Mapping, MemoryError, Span, memory_limit};
use rustix::fs::{MemfdFlags, SealFlags};

use super::redo::Redo;
use super::warm;
use crate::OpenError;
use crate::volume::{random_id, whole_blocks};

const MAGIC: u64 = u64::from_le_bytes(*b"ROCEWRAM");
const VERSION: u64 = 1;
/// Magic, version, size, block size, and the content id's low and high halves.
type Header = [u64; 6];
const SIZE_WORD: usize = 2;

/// As many as leave the data starting at 2 MiB.
pub(super) const SLOTS: usize = 120;
const RECORDS_OFFSET: usize = 4096;
/// Two cache lines, because processors fetch them in pairs.
const RECORD_BYTES: usize = 128;
const CHUNKS_OFFSET: usize = 32 << 10;
/// Small enough to stay in the first-level cache between its two copies.
const CHUNK_BYTES: u64 = 16 << 10;
const DATA_ALIGNMENT: usize = 2 << 20;

pub(crate) struct Ram {
    memfd: OwnedFd,
    mapping: Mapping,
    /// Ever longer mappings of the same pages. Each stays, as a core may still be using it.
    grown: Mutex<Vec<Mapping>>,
    chunk_bytes: usize,
    content_id: u128,
    slots_in_use: [AtomicBool; SLOTS],
}

fn chunk_bytes(block_size: u32) -> usize {
    whole_blocks(CHUNK_BYTES, block_size) as usize
}

fn data_offset(chunk_bytes: usize) -> usize {
    (CHUNKS_OFFSET + SLOTS * chunk_bytes).next_multiple_of(DATA_ALIGNMENT)
}

fn memfd_failed(errno: rustix::io::Errno) -> OpenError {
    OpenError::Memfd(errno.into())
}

impl Ram {
    pub(crate) fn create(size: u64, block_size: u32, pages: Hugepages) -> Result<Arc<Ram>, OpenError> {
        check_memory(size)?;
        let length = data_offset(chunk_bytes(block_size)) + size as usize;
        // Mapping reserves every hugepage, so a shortage shows here and never as a fault later.
        let huge = || allocate(MemfdFlags::HUGETLB, length, huge_page_size()?).ok();
        let ordinary = || allocate(MemfdFlags::empty(), length, DATA_ALIGNMENT);
        let (memfd, mapping) = match pages {
            Hugepages::Require => huge().ok_or(MemoryError::NoHugepages(length))?,
            Hugepages::Auto => huge().map_or_else(ordinary, Ok)?,
            Hugepages::Off => ordinary()?,
        };
        let id = random_id().map_err(OpenError::Memfd)?;
        let header: Header = [MAGIC, VERSION, size, block_size.into(), id as u64, (id >> 64) as u64];
        mapping.span().write(0, &header);
        let ram = Ram::new(memfd, mapping, block_size, id);
        warm::start(&ram, ram.whole(), pages != Hugepages::Off);
        Ok(ram)
    }

    pub(crate) fn reopen(memfd: OwnedFd, size: u64, block_size: u32) -> Result<Arc<Ram>, OpenError> {
        if !rustix::fs::fcntl_get_seals(&memfd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return Err(OpenError::Format("it is not a sealed memfd"));
        }
        let mut words = [[0; 8]; 6];
        rustix::io::pread(&memfd, words.as_flattened_mut(), 0).map_err(memfd_failed)?;
        let [magic, version, kept_size, kept_block_size, low, high] = words.map(u64::from_ne_bytes);
        if (magic, version) != (MAGIC, VERSION) {
            return Err(OpenError::Format("its header has another magic number or version"));
        }
        if (kept_size, kept_block_size) != (size, block_size.into()) {
            return Err(OpenError::Geometry { size: kept_size, block_size: kept_block_size as u32 });
        }
        let length = data_offset(chunk_bytes(block_size)).saturating_add(size as usize);
        if (rustix::fs::fstat(&memfd).map_err(memfd_failed)?.st_size as usize) < length {
            return Err(OpenError::Format("it is shorter than its header says"));
        }
        let mapping = Mapping::shared(memfd.as_fd(), length)?;
        let ram = Ram::new(memfd, mapping, block_size, u128::from(high) << 64 | u128::from(low));
        for slot in 0..SLOTS {
            ram.redo(slot).replay(ram.data())?;
        }
        warm::start(&ram, ram.whole(), false);
        Ok(ram)
    }

    fn new(memfd: OwnedFd, mapping: Mapping, block_size: u32, content_id: u128) -> Arc<Ram> {
        let slots_in_use = [const { AtomicBool::new(false) }; SLOTS];
        let (grown, chunk_bytes) = (Mutex::default(), chunk_bytes(block_size));
        Arc::new(Ram { memfd, mapping, grown, chunk_bytes, content_id, slots_in_use })
    }

    /// One call at a time, each with a larger size.
    pub(crate) fn grow(self: &Arc<Self>, size: u64) -> Result<(), OpenError> {
        check_memory(size)?;
        let length = data_offset(self.chunk_bytes) + size as usize;
        let stat = rustix::fs::fstat(&self.memfd).map_err(memfd_failed)?;
        let pages = length.next_multiple_of(DATA_ALIGNMENT.max(stat.st_blksize as usize));
        // An attempt that failed may have left it longer.
        rustix::fs::ftruncate(&self.memfd, pages.max(stat.st_size as usize) as u64).map_err(memfd_failed)?;
        let mapping = Mapping::shared(self.memfd.as_fd(), length)?;
        let whole = mapping.span();
        self.grown.lock().unwrap_or_else(PoisonError::into_inner).push(mapping);
        self.whole().first(size_of::<Header>()).atomics()[SIZE_WORD].store(size, Ordering::Release);
        warm::start(self, whole, false);
        Ok(())
    }

    /// All of the data, where [`Self::data`] is as much as there was at first.
    pub(super) fn grown_data(&self) -> Span {
        let grown = self.grown.lock().unwrap_or_else(PoisonError::into_inner);
        grown.last().unwrap_or(&self.mapping).span().after(data_offset(self.chunk_bytes))
    }

    pub(crate) fn data(&self) -> Span {
        self.mapping.span().after(data_offset(self.chunk_bytes))
    }

    fn whole(&self) -> Span {
        self.mapping.span()
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.memfd.as_fd()
    }

    pub(crate) fn on_hugepages(&self) -> bool {
        self.mapping.on_hugepages()
    }

    pub(crate) fn content_id(&self) -> u128 {
        self.content_id
    }

    pub(super) fn claim_slot(&self, preferred: usize) -> Option<usize> {
        let mut slots = (0..SLOTS).map(|n| (preferred % SLOTS + n) % SLOTS);
        slots.find(|&slot| !self.slots_in_use[slot].swap(true, Ordering::Acquire))
    }

    pub(super) fn release_slot(&self, slot: usize) {
        self.slots_in_use[slot].store(false, Ordering::Release);
    }

    pub(super) fn redo(&self, slot: usize) -> Redo {
        let record = self.whole().slice(RECORDS_OFFSET + slot * RECORD_BYTES, RECORD_BYTES);
        Redo::new(record, self.whole().slice(CHUNKS_OFFSET + slot * self.chunk_bytes, self.chunk_bytes))
    }
}

fn check_memory(size: u64) -> Result<(), OpenError> {
    let memory = memory_limit();
    if size > memory { Err(OpenError::ExceedsMemory { size, memory }) } else { Ok(()) }
}

fn allocate(flags: MemfdFlags, length: usize, page: usize) -> Result<(OwnedFd, Mapping), OpenError> {
    let flags = flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let memfd = rustix::fs::memfd_create("rocewell-volume", flags).map_err(memfd_failed)?;
    rustix::fs::ftruncate(&memfd, length.next_multiple_of(page) as u64).map_err(memfd_failed)?;
    rustix::fs::fcntl_add_seals(&memfd, SealFlags::SHRINK).map_err(memfd_failed)?;
    let mapping = Mapping::shared(memfd.as_fd(), length)?;
    Ok((memfd, mapping))
}
