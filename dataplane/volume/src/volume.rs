//! An open volume, shared by all cores. Opening one blocks, so no core does it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use rocewell_engine::{Hugepages, Span};

use crate::backend::file::Disk;
use crate::backend::ram::Ram;
use crate::backend::{Backend, check_size, locked, whole_blocks};
use crate::range_lock::RangeLocks;
use crate::{
    Allocation, GrowError, Inspection, Layout, OpenError, Place, Rbd, RbdImage, RecentErrors, StoreFacts,
};

/// RAM is held briefly, so few stripes do, and they stay in the cache.
pub(crate) const RAM_GRANULE: u64 = 64 << 10;
const RAM_STRIPES: u64 = 4096;
/// A file's stripes are held while the device works, so neighbours must not share one.
const FILE_GRANULE: u64 = 4096;
const FILE_STRIPES: u64 = 65536;
/// BlueStore's unit of allocation and of checksums.
const RBD_WRITE_UNIT: u32 = 4096;

pub struct Volume {
    size: AtomicU64,
    growth: Mutex<()>,
    block_size: u32,
    read_only: bool,
    pub(crate) locks: RangeLocks,
    pub(crate) backend: Backend,
    layout: Layout,
    /// An RBD volume's.
    pub(crate) image: Option<RbdImage>,
    pub recent_errors: RecentErrors,
}

impl Volume {
    /// A RAM volume of zeroes, with a new fingerprint.
    pub fn create_ram(
        size: u64,
        block_size: u32,
        read_only: bool,
        pages: Hugepages,
    ) -> Result<Self, OpenError> {
        check_size(size, block_size)?;
        Ok(Volume::new(size, block_size, read_only, Backend::Ram(Ram::create(size, block_size, pages)?)))
    }

    /// Takes over the [`Volume::descriptor`] of a RAM volume that nobody serves any more, and finishes the
    /// writes that were under way.
    pub fn reopen_ram(fd: OwnedFd, size: u64, block_size: u32, read_only: bool) -> Result<Self, OpenError> {
        check_size(size, block_size)?;
        Ok(Volume::new(size, block_size, read_only, Backend::Ram(Ram::reopen(fd, size, block_size)?)))
    }

    /// A volume that forgets what is written and reads as zeroes.
    pub fn null(size: u64, block_size: u32, read_only: bool) -> Result<Self, OpenError> {
        check_size(size, block_size)?;
        Ok(Volume::new(size, block_size, read_only, Backend::Null))
    }

    /// Opens a file or block device exclusively, at the size that it has. Only a missing file is created,
    /// and only if `create_size` is given.
    pub fn open_file(
        place: &Place,
        create_size: Option<u64>,
        block_size: u32,
        read_only: bool,
    ) -> Result<Self, OpenError> {
        check_size(block_size.into(), block_size)?;
        let disk = Disk::open(place, create_size, block_size, read_only)?;
        let size = whole_blocks(disk.facts.length, block_size);
        Ok(Volume::new(size, block_size, read_only, Backend::File(Arc::new(disk))))
    }

    /// Opens an image at the size that it has, as a standby: see [`Rbd::set_policy`]. Ceph's threads inherit the
    /// caller's CPUs. Another thread calls `on_change` when the [`Rbd::lock_state`] or the image's size has changed.
    pub fn open_rbd(
        image: &RbdImage,
        block_size: u32,
        read_only: bool,
        on_change: impl FnMut() + Send + 'static,
    ) -> Result<Self, OpenError> {
        check_size(block_size.into(), block_size)?;
        let rbd = Rbd::open(image, block_size, read_only, on_change)?;
        let size = whole_blocks(rbd.size(), block_size);
        Ok(Volume {
            image: Some(image.clone()),
            ..Volume::new(size, block_size, read_only, Backend::Rbd(rbd))
        })
    }

    fn new(size: u64, block_size: u32, read_only: bool, backend: Backend) -> Volume {
        let locks = match backend {
            Backend::Ram(_) => RangeLocks::new(size, RAM_GRANULE, RAM_STRIPES),
            Backend::File(_) | Backend::Rbd(_) => RangeLocks::new(size, FILE_GRANULE, FILE_STRIPES),
            Backend::Null => RangeLocks::new(size, RAM_GRANULE, 1),
        };
        let layout = match &backend {
            Backend::File(disk) => disk.layout.clone(),
            // It counts as full until it has been counted.
            Backend::Rbd(_) => {
                Layout { write_unit: RBD_WRITE_UNIT, atomic_unit: 0, allocation: Some(Allocation::new(size)) }
            }
            Backend::Ram(_) | Backend::Null => Layout::default(),
        };
        Volume {
            size: size.into(),
            growth: Mutex::default(),
            block_size,
            read_only,
            locks,
            backend,
            layout,
            image: None,
            recent_errors: RecentErrors::default(),
        }
    }

    /// Makes the volume at least `size` bytes, or as large as its file or device has become, and returns its
    /// size. It can block. Each core reaches the new part after [`crate::Volumes::follow_growth`].
    pub fn grow(&self, size: u64) -> Result<u64, GrowError> {
        let _alone = locked(&self.growth);
        let size = size.max(self.size());
        check_size(size, self.block_size)?;
        let size = match &self.backend {
            Backend::File(disk) => disk.grow(self.size(), size, self.read_only)?,
            Backend::Rbd(rbd) if self.read_only && size > rbd.size() => {
                return Err(GrowError::Fixed(rbd.size()));
            }
            Backend::Rbd(rbd) => whole_blocks(rbd.grow(size).map_err(OpenError::Rbd)?, self.block_size),
            Backend::Ram(ram) if size > self.size() => ram.grow(size).map(|()| size)?,
            Backend::Ram(_) | Backend::Null => size,
        };
        Ok(self.size.fetch_max(size, Ordering::AcqRel).max(size))
    }

    /// Takes in what an RBD image has been grown by elsewhere. Unlike [`Volume::grow`], it never blocks.
    pub fn follow_image(&self) {
        if let Some(rbd) = self.rbd() {
            self.size.fetch_max(whole_blocks(rbd.size(), self.block_size), Ordering::AcqRel);
        }
    }

    pub fn disk(&self) -> Option<&Disk> {
        if let Backend::File(disk) = &self.backend { Some(disk) } else { None }
    }

    pub fn rbd(&self) -> Option<&Rbd> {
        if let Backend::Rbd(rbd) = &self.backend { Some(rbd) } else { None }
    }

    #[inline]
    pub fn size(&self) -> u64 {
        self.size.load(Ordering::Acquire)
    }

    #[inline]
    pub fn block_size(&self) -> u32 {
        self.block_size
    }

    #[inline]
    pub fn read_only(&self) -> bool {
        self.read_only
    }

    /// Whether Flush and `durable` make a difference.
    pub fn has_volatile_cache(&self) -> bool {
        self.disk().is_some_and(Disk::has_cache)
    }

    /// A file volume opens without one. After turning it off, [`Volume::flush`] for the writes that it holds.
    pub fn set_write_cache(&self, is_on: bool) {
        self.disk().into_iter().for_each(|disk| disk.set_cache(is_on && !self.read_only));
    }

    /// Of a file volume's store, when it was opened.
    pub fn facts(&self) -> Option<&StoreFacts> {
        self.disk().map(|disk| &disk.facts)
    }

    /// [`Volume::inspect`] keeps a file's allocation current, and a [`crate::ImageCensus`] an image's.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Looks at a file volume's store as it is now. It blocks.
    pub fn inspect(&self) -> Option<Inspection> {
        self.disk()?.inspect(self.size()).ok()
    }

    /// Whether a discarded range is sure to read as zeroes. If not, its content is unspecified.
    pub fn discard_reads_zeroes(&self) -> bool {
        self.rbd().is_none() && self.disk().is_none_or(|disk| disk.punches_holes)
    }

    /// A RAM volume's data, for a NIC to register. Read it only under a [`crate::Loan`].
    ///
    /// It never moves, so it leaves out what the volume has grown by since it was opened.
    pub fn memory(&self) -> Option<Span> {
        self.ram().map(Ram::data)
    }

    /// A RAM volume's memfd. The content lives as long as any process holds it.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.ram().map(|ram| ram.memfd.as_fd())
    }

    /// Whether a RAM volume is on reserved hugepages, as opposed to ordinary or transparent ones.
    pub fn on_hugepages(&self) -> bool {
        self.ram().is_some_and(|ram| ram.on_hugepages)
    }

    /// Identifies the backing store, across restarts and reboots.
    pub fn fingerprint(&self) -> String {
        match &self.backend {
            Backend::Ram(ram) => ram.header.fingerprint(),
            Backend::File(disk) => disk.facts.fingerprint.clone(),
            Backend::Rbd(rbd) => rbd.fingerprint(),
            Backend::Null => "null".into(),
        }
    }

    /// Makes every completed write durable. It blocks, so it is not for a core.
    pub fn flush(&self) -> io::Result<()> {
        self.disk().map_or(Ok(()), Disk::flush)
    }

    /// The errno of the sync that lost acknowledged writes, after which no Flush or durable request succeeds.
    pub fn sync_failure(&self) -> Option<i32> {
        self.disk()?.durability.loss()
    }

    /// Whether the range is whole blocks inside the volume's first `size` bytes.
    #[inline]
    pub(crate) fn holds(&self, size: u64, offset: u64, length: u64) -> bool {
        let block = u64::from(self.block_size);
        let whole = match block.is_power_of_two() {
            true => (offset | length) & (block - 1) == 0,
            false => offset.is_multiple_of(block) && length.is_multiple_of(block),
        };
        whole && offset <= size && length <= size - offset
    }

    fn ram(&self) -> Option<&Ram> {
        if let Backend::Ram(ram) = &self.backend { Some(ram) } else { None }
    }
}

impl std::fmt::Debug for Volume {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Volume({}, {} bytes)", self.fingerprint(), self.size())
    }
}
