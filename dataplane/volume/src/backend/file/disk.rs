//! Opens the file or block device behind a `file` volume.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::fs::{AtFlags, FallocateFlags, OFlags, StatxFlags};
use rustix::io::Errno;

use super::device::Device;
use super::durability::{Durability, SyncStatus};
use super::fingerprint::{self, Fingerprint};
use super::place::{Place, failed};
use super::truncation::TruncationDetector;
use super::{SyncRecord, lock, reflink, system};
use crate::{Allocation, GrowError, Layout, OpenError};

/// What callers align their buffers to.
const BUFFER_ALIGNMENT: u32 = 4096;
/// A larger block is a filesystem's size of transfer, which hosts should not take for a sector.
const WRITE_UNIT_MAX: u32 = 64 << 10;
const OTHER_SYNC_POLL: Duration = Duration::from_millis(1);

/// A file or block device, as it was found.
#[derive(Clone, Debug)]
pub struct StoreFacts {
    pub fingerprint: String,
    /// What state files of format 1 have for it, if that differs.
    pub former_fingerprint: Option<String>,
    /// False for a device that has nothing but its kernel name.
    pub is_certain: bool,
    pub length: u64,
    pub is_device: bool,
    /// A file to which nothing has been written.
    pub is_blank: bool,
    /// The most bytes that the device beneath writes whole or not at all, if it says. Only a drive is sure to.
    pub atomic_unit: Option<u32>,
    /// Stores that have the same one stall together.
    pub filesystem: u64,
}

/// Who starts a store's reads and writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Starter {
    /// For direct I/O on a block device, which the kernel promises to start without sleeping.
    Core,
    /// For direct I/O on ext4 and XFS, which sleeps only when the disk is behind.
    Issuer,
    KernelWorker,
}

pub struct Disk {
    pub(crate) file: File,
    pub(super) path: PathBuf,
    pub(super) block_size: u32,
    pub(crate) facts: StoreFacts,
    /// Whether it bypasses the page cache.
    pub is_direct: bool,
    pub(crate) punches_holes: bool,
    /// What a range must be aligned to for the file to share its blocks, if it can.
    pub(crate) clone_unit: Option<u64>,
    pub(crate) layout: Layout,
    pub(crate) starter: Starter,
    /// Whether FUA makes a write durable for less than a share of a sync.
    pub(crate) prefers_fua: bool,
    pub(crate) durability: Durability,
    has_cache: AtomicBool,
    has_had_cache: AtomicBool,
    record: OnceLock<SyncRecord>,
    /// `None` on a device, and where files cannot be mapped.
    detector: Option<TruncationDetector>,
    /// The other ways to its data, which stay locked.
    pub(super) other_paths: Vec<File>,
}

impl Disk {
    pub(crate) fn open(
        place: &Place,
        create_size: Option<u64>,
        block_size: u32,
        read_only: bool,
    ) -> Result<Disk, OpenError> {
        let path = place.path();
        let file = match (place.open(read_only, true), create_size) {
            (Err(OpenError::Missing(_)), Some(size)) => {
                crate::backend::check_size(size, block_size)?;
                place.create(size).map_err(failed("create", path))?;
                place.open(read_only, true)?
            }
            (opened, _) => opened?,
        };
        let other_paths = lock::claim(&file, path, read_only)?;
        let facts = Disk::describe(&file, place).map_err(failed("identify", path))?;
        let StoreFacts { length, is_device, .. } = facts;
        if length < u64::from(block_size) {
            return Err(OpenError::TooSmall { path: path.into(), size: length });
        }
        let is_direct = direct_alignment(&file, is_device)
            .is_some_and(|unit| block_size.is_multiple_of(unit))
            && rustix::fs::fcntl_setfl(&file, OFlags::DIRECT).is_ok();
        let kind = system::filesystem_kind(&file).map_err(failed("identify", path))?;
        let starter = match kind {
            _ if !is_direct => Starter::KernelWorker,
            _ if is_device => Starter::Core,
            _ if kind == libc::XFS_SUPER_MAGIC as u32 => Starter::Issuer,
            _ if kind == libc::EXT4_SUPER_MAGIC as u32 && system::cache_extents(&file).is_ok() => {
                Starter::Issuer
            }
            _ => Starter::KernelWorker,
        };
        if starter == Starter::Issuer {
            // Saves a read after a write its trip through the journal. Only the file's owner may ask.
            _ = rustix::fs::fcntl_setfl(&file, OFlags::DIRECT | OFlags::NOATIME);
        }
        // The probe lies beyond the end, where there is no data.
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let size = length - length % u64::from(block_size);
        let can_clone = !is_device && !read_only && reflink::suits_copies(&file).unwrap_or(false);
        if can_clone {
            reflink::limit_cow(&file);
        }
        Ok(Disk {
            path: path.into(),
            block_size,
            is_direct,
            punches_holes: !is_device && rustix::fs::fallocate(&file, punch, length, 1).is_ok(),
            clone_unit: can_clone.then(|| reflink::block_size(&file).ok()).flatten(),
            layout: layout(&file, &facts, is_direct).map_err(failed("identify", path))?,
            starter,
            prefers_fua: is_direct
                && is_device
                && Device::numbered(facts.filesystem).is_ok_and(|device| device.has_cheap_fua()),
            durability: Durability::default(),
            has_cache: false.into(),
            has_had_cache: false.into(),
            record: OnceLock::new(),
            detector: (!is_device).then(|| TruncationDetector::new(&file, size).ok()).flatten(),
            facts,
            file,
            other_paths,
        })
    }

    pub(super) fn describe(mut file: &File, place: &Place) -> io::Result<StoreFacts> {
        let metadata = file.metadata()?;
        let is_device = metadata.file_type().is_block_device();
        let filesystem = if is_device { metadata.rdev() } else { super::reflink::space_id(file)? };
        let device = Device::numbered(if is_device { metadata.rdev() } else { metadata.dev() });
        let sector =
            device.as_ref().ok().and_then(|device| device.disk().attribute("queue/physical_block_size"));
        let Fingerprint { current, former, is_certain } = match is_device {
            true => fingerprint::of_device(&device?, place.link()),
            false => Fingerprint { current: fingerprint::of_file(file)?, former: None, is_certain: true },
        };
        Ok(StoreFacts {
            fingerprint: current,
            former_fingerprint: former,
            is_certain,
            length: file.seek(SeekFrom::End(0))?,
            is_device,
            // Some filesystems call a whole file data, and others leave out of `blocks` what they have yet to place.
            is_blank: !is_device
                && match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(0)) {
                    Ok(_) => metadata.blocks() == 0,
                    Err(errno) => errno == Errno::NXIO,
                },
            atomic_unit: sector.and_then(|bytes| bytes.parse().ok()),
            filesystem,
        })
    }

    /// Once it has been truncated, nothing that is read from it can be trusted.
    #[inline]
    pub(crate) fn was_truncated(&self) -> bool {
        self.detector.as_ref().is_some_and(|detector| !detector.is_intact())
    }

    /// Asked before a request that reaches `end`, which could hide a truncation within the last page.
    #[inline]
    pub(crate) fn is_truncated_for(&self, end: u64) -> bool {
        self.detector.iter().for_each(|detector| detector.check_last_page(&self.file, end, self.block_size));
        self.was_truncated()
    }

    #[inline]
    pub(crate) fn has_cache(&self) -> bool {
        self.has_cache.load(Ordering::SeqCst)
    }

    /// Whether it may have acknowledged writes that are not durable.
    pub fn has_had_cache(&self) -> bool {
        self.has_had_cache.load(Ordering::SeqCst)
    }

    pub(crate) fn set_cache(&self, is_on: bool) {
        self.has_had_cache.fetch_or(is_on, Ordering::SeqCst);
        self.has_cache.store(is_on, Ordering::SeqCst);
    }

    /// Opens it once more, for reading and without a lock.
    pub fn reopen(&self) -> io::Result<File> {
        super::reopen(&self.file)
    }

    /// Takes over the record's sync failure, and puts any later one there: the kernel reports it once.
    pub fn attach_record(&self, record: SyncRecord) {
        record.failure().into_iter().for_each(|errno| self.durability.lose(errno));
        _ = self.record.set(record);
    }

    /// The record has a loss before anybody else hears of it.
    pub(crate) fn finish_sync(&self, result: Result<(), i32>) {
        if let Err(errno) = result
            && self.has_had_cache()
        {
            _ = self.record.get().map(|record| record.set(errno));
            self.durability.lose(errno);
        }
        self.durability.finish(result);
    }

    pub(crate) fn flush(&self) -> io::Result<()> {
        let target = self.durability.target(self.durability.epoch());
        loop {
            match self.durability.poll(target) {
                SyncStatus::Durable => return Ok(()),
                SyncStatus::Failed(errno) => return Err(io::Error::from_raw_os_error(errno)),
                SyncStatus::Sync => {
                    let synced = rustix::io::retry_on_intr(|| rustix::fs::fdatasync(&self.file));
                    self.finish_sync(synced.map_err(Errno::raw_os_error));
                }
                SyncStatus::Wait => std::thread::sleep(OTHER_SYNC_POLL),
            }
        }
    }

    /// Makes a file at least `size` bytes long, and returns the length of the file or device, which is durable.
    pub(crate) fn grow(&self, served: u64, size: u64, read_only: bool) -> Result<u64, GrowError> {
        let inspection = self.inspect(served)?;
        if let Some(damage) = inspection.damage {
            return Err(GrowError::Damaged(damage));
        }
        if size > inspection.size {
            if self.facts.is_device || read_only {
                return Err(GrowError::Fixed(inspection.size));
            }
            self.file.set_len(size)?;
        }
        let size = size.max(inspection.size);
        if !self.facts.is_device && size != served {
            // An open file hears of a failed write-back once, and on `self.file` a Flush must be what hears.
            self.reopen()?.sync_all()?;
            self.detector.iter().try_for_each(|detector| detector.follow_growth(&self.file, size))?;
        }
        Ok(size)
    }
}

fn layout(file: &File, facts: &StoreFacts, is_direct: bool) -> io::Result<Layout> {
    let metadata = file.metadata()?;
    let is_unit = |bytes: &u32| bytes.is_power_of_two() && *bytes <= WRITE_UNIT_MAX;
    let device = Device::numbered(if facts.is_device { metadata.rdev() } else { metadata.dev() });
    let is_drive = device.as_ref().is_ok_and(Device::is_drive);
    let is_aligned = device.is_ok_and(|device| device.attribute("alignment_offset").as_deref() == Some("0"));
    let sector = facts.atomic_unit.filter(|bytes| is_unit(bytes) && is_aligned).unwrap_or(0);
    let block = match facts.is_device {
        true => sector,
        false => u32::try_from(reflink::block_size(file)?).ok().filter(is_unit).unwrap_or(BUFFER_ALIGNMENT),
    };
    Ok(Layout {
        write_unit: block.max(if is_direct { 0 } else { BUFFER_ALIGNMENT }),
        // A filesystem may put smaller blocks anywhere in a sector.
        atomic_unit: if is_drive && block >= sector { sector } else { 0 },
        allocation: (!facts.is_device).then(|| Allocation::new(metadata.blocks() * 512)),
    })
}

/// What offsets and lengths must be multiples of under `O_DIRECT`, if the store has it.
fn direct_alignment(file: &File, is_device: bool) -> Option<u32> {
    if is_device {
        return rustix::fs::ioctl_blksszget(file).ok();
    }
    match rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) {
        Ok(found) if found.stx_mask & StatxFlags::DIOALIGN.bits() != 0 => {
            (1..=BUFFER_ALIGNMENT).contains(&found.stx_dio_mem_align).then_some(found.stx_dio_offset_align)
        }
        // Before Linux 6.1, and on filesystems that do not say, only whole pages are sure to work.
        _ => Some(BUFFER_ALIGNMENT),
    }
}
