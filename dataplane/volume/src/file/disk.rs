//! Opens the file or block device behind a `file` volume.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::Duration;

use rustix::fs::{AtFlags, FallocateFlags, OFlags, StatxFlags};
use rustix::io::Errno;

use super::durability::{Durability, Verdict};
use super::place::{Place, failed};
use super::{fingerprint, system};
use crate::{GrowError, OpenError};

/// What callers align their buffers to.
const BUFFER_ALIGNMENT: u32 = 4096;
const OTHER_SYNC_POLL: Duration = Duration::from_millis(1);

pub(crate) struct Disk {
    pub(crate) file: File,
    /// When it was opened.
    pub(crate) size: u64,
    pub(crate) fingerprint: String,
    pub(crate) is_device: bool,
    pub(crate) is_direct: bool,
    pub(crate) punches_holes: bool,
    /// Whether the kernel starts a read without sleeping, so that the core itself may issue it.
    pub(crate) reads_inline: bool,
    pub(crate) writes_inline: bool,
    pub(crate) durability: Durability,
}

impl Disk {
    pub(crate) fn open(
        place: &Place,
        create_size: Option<u64>,
        block_size: u32,
        read_only: bool,
    ) -> Result<Disk, OpenError> {
        let path = place.path();
        let mut file = match (place.open_exclusive(read_only), create_size) {
            (Err(OpenError::Missing(_)), Some(size)) => {
                crate::volume::check_size(size, block_size)?;
                place.create(size).map_err(failed("create", path))?;
                place.open_exclusive(read_only)?
            }
            (opened, _) => opened?,
        };
        let bytes = file.seek(SeekFrom::End(0)).map_err(failed("measure", path))?;
        if bytes < u64::from(block_size) {
            return Err(OpenError::TooSmall { path: path.into(), size: bytes });
        }
        Disk::examine(file, bytes, block_size).map_err(failed("identify", path))
    }

    pub(crate) fn flush(&self) -> io::Result<()> {
        let goal = self.durability.goal();
        loop {
            match self.durability.pursue(goal) {
                Verdict::Durable => return Ok(()),
                Verdict::Failed(errno) => return Err(io::Error::from_raw_os_error(errno)),
                Verdict::Sync => {
                    let synced = rustix::io::retry_on_intr(|| rustix::fs::fdatasync(&self.file));
                    self.durability.finish(synced.map_err(Errno::raw_os_error));
                }
                Verdict::Wait => std::thread::sleep(OTHER_SYNC_POLL),
            }
        }
    }

    fn examine(file: File, bytes: u64, block_size: u32) -> io::Result<Disk> {
        let metadata = file.metadata()?;
        let is_device = metadata.file_type().is_block_device();
        let is_direct = direct_alignment(&file, is_device)
            .is_some_and(|unit| block_size.is_multiple_of(unit))
            && rustix::fs::fcntl_setfl(&file, OFlags::DIRECT).is_ok();
        let kind = system::filesystem_kind(&file)?;
        let maps_without_sleeping = is_device
            || kind == libc::XFS_SUPER_MAGIC as u32
            || (kind == libc::EXT4_SUPER_MAGIC as u32 && system::cache_extents(&file).is_ok());
        // The probe lies beyond the end, where there is no data.
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(Disk {
            size: bytes - bytes % u64::from(block_size),
            fingerprint: match is_device {
                true => fingerprint::of_device(metadata.rdev())?,
                false => fingerprint::of_file(&file)?,
            },
            is_device,
            is_direct,
            punches_holes: !is_device && rustix::fs::fallocate(&file, punch, bytes, 1).is_ok(),
            reads_inline: is_direct && maps_without_sleeping,
            // A write to a file may sleep in the journal, if only to update the modification time.
            writes_inline: is_direct && is_device,
            durability: Durability::default(),
            file,
        })
    }

    /// Makes a file at least `size` bytes long, and returns the length of the file or device, which is durable.
    pub(crate) fn grow(&self, served: u64, size: u64, read_only: bool) -> Result<u64, GrowError> {
        let bytes = (&self.file).seek(SeekFrom::End(0))?;
        // Lengthening it again would turn read errors into zeroes.
        if bytes < served {
            return Err(GrowError::Shrunk(bytes));
        }
        if size > bytes {
            if self.is_device || read_only {
                return Err(GrowError::Fixed(bytes));
            }
            self.file.set_len(size)?;
        }
        if !self.is_device && bytes.max(size) != self.size {
            // An open file hears of a failed write-back once, and on `self.file` a Flush must be what hears.
            File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd()))?.sync_all()?;
        }
        Ok(bytes.max(size))
    }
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
