//! Opens the file or block device behind a `file` volume.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{AtFlags, FallocateFlags, FlockOperation, OFlags, RenameFlags, StatxFlags};
use rustix::io::Errno;

use super::durability::{Durability, Verdict};
use super::{fingerprint, system};
use crate::OpenError;

/// What callers align their buffers to.
const BUFFER_ALIGNMENT: u32 = 4096;
const OTHER_SYNC_POLL: Duration = Duration::from_millis(1);

pub(crate) struct Disk {
    pub(crate) file: File,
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
        path: &Path,
        create_size: Option<u64>,
        block_size: u32,
        read_only: bool,
    ) -> Result<Disk, OpenError> {
        let mut file = match (open_exclusive(path, read_only), create_size) {
            (Err(OpenError::Missing(_)), Some(size)) => {
                crate::volume::check_size(size, block_size)?;
                create(path, size).map_err(failed("create", path))?;
                open_exclusive(path, read_only)?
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
}

fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> OpenError {
    move |source| OpenError::File { action, path: path.into(), source }
}

fn open_exclusive(path: &Path, read_only: bool) -> Result<File, OpenError> {
    let refused = |error: io::Error| match error.kind() {
        ErrorKind::NotFound => OpenError::Missing(path.into()),
        ErrorKind::ResourceBusy | ErrorKind::WouldBlock => OpenError::Busy(path.into()),
        _ => failed("open", path)(error),
    };
    // Look first: merely opening a FIFO or a character device can hang or have effects.
    let kind = fs::metadata(path).map_err(refused)?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return Err(OpenError::NotStorage(path.into()));
    }
    let flags = if kind.is_block_device() { libc::O_EXCL } else { 0 };
    let file =
        OpenOptions::new().read(true).write(!read_only).custom_flags(flags).open(path).map_err(refused)?;
    if file.metadata().map_err(refused)?.file_type() != kind {
        return Err(OpenError::Busy(path.into()));
    }
    if kind.is_file() {
        rustix::fs::flock(&file, FlockOperation::NonBlockingLockExclusive).map_err(|e| refused(e.into()))?;
    }
    Ok(file)
}

/// The file gets its name only once it has its size, so a crash cannot leave an empty one there.
fn create(path: &Path, size: u64) -> io::Result<()> {
    let directory = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    let draft = directory.join(format!(".rocewell-{:032x}", crate::volume::random_id()?));
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
    let named = file.set_len(size).and_then(|()| file.sync_all()).and_then(|()| {
        match rustix::fs::renameat_with(
            rustix::fs::CWD,
            &draft,
            rustix::fs::CWD,
            path,
            RenameFlags::NOREPLACE,
        ) {
            Err(Errno::INVAL | Errno::NOSYS) => fs::hard_link(&draft, path),
            renamed => Ok(renamed?),
        }
    });
    _ = fs::remove_file(&draft);
    match named {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => File::open(directory)?.sync_all(),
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
