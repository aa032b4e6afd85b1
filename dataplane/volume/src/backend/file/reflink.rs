//! Files that share their blocks until one of them is written to, on XFS and btrfs.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{IFlags, Mode, OFlags, ioctl_getflags, ioctl_setflags};

use super::system;

const XFS: u32 = libc::XFS_SUPER_MAGIC as u32;
const BTRFS: u32 = libc::BTRFS_SUPER_MAGIC as u32;
const XFS_FSOP_GEOM_FLAGS_REFLINK: u32 = 1 << 20;
/// One extent can have a reference count for each of its blocks, which FIEMAP does not show.
const STEP_BYTES_MAX: u64 = 128 << 20;

/// Whether the filesystem of this file or directory has reflinks that can be relied on. ZFS's may wait for a whole
/// transaction group, or fail for data that is fresh.
pub fn support(file: &File) -> io::Result<bool> {
    Ok(match system::filesystem_kind(file)? {
        XFS => system::xfs_geometry(file)?.flags & XFS_FSOP_GEOM_FLAGS_REFLINK != 0,
        kind => kind == BTRFS,
    })
}

/// Whether a Copy may share blocks within this file. Once any part of an extent is shared, btrfs no longer overwrites
/// the rest in place, and keeps the old extent too. A host could so make a NOCOW file take twice its size.
pub(super) fn suits_copies(file: &File) -> io::Result<bool> {
    Ok(support(file)?
        && !(system::filesystem_kind(file)? == BTRFS && ioctl_getflags(file)?.contains(IFlags::NOCOW)))
}

/// The same for all files that take their space from one filesystem. btrfs gives each subvolume a device number, and
/// puts the subvolume's id in only the high half of `f_fsid`.
pub fn space_id(file: &File) -> io::Result<u64> {
    match system::filesystem_kind(file)? {
        BTRFS => Ok(1 << 63 | u64::from(rustix::fs::fstatvfs(file)?.f_fsid as u32)),
        _ => Ok(file.metadata()?.dev()),
    }
}

/// Has `statvfs` count all that has been written. btrfs leaves out what its open transaction has allocated.
pub fn settle_space(file: &File) -> io::Result<()> {
    if system::filesystem_kind(file)? == BTRFS { Ok(rustix::fs::syncfs(file)?) } else { Ok(()) }
}

/// The [`space_id`] of a file that exists, or that is to be made.
pub fn space_id_at(path: &Path) -> Option<u64> {
    let open = |path: &Path| rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok();
    space_id(&open(path).or_else(|| open(path.parent()?))?.into()).ok()
}

/// Makes the empty file `to` a copy of `from`. Writes to `from` wait for as long as that takes.
pub fn clone_file(to: &File, from: &File) -> io::Result<()> {
    limit_cow(to);
    Ok(rustix::fs::ioctl_ficlone(to, from)?)
}

/// The bytes within its length that can be written without taking more space.
pub fn exclusive_bytes(file: &File) -> io::Result<u64> {
    let metadata = file.metadata()?;
    if !support(file)? {
        return Ok((metadata.blocks() * 512).min(metadata.len()));
    }
    let (mut rest, mut total) = (0..metadata.len(), 0);
    while !rest.is_empty() {
        let extents = system::extents(file, &rest)?;
        let own = extents.iter().filter(|extent| !extent.is_shared()).map(|extent| extent.within(&rest));
        total += own.map(|range| range.end - range.start).sum::<u64>();
        rest.start = extents.get(system::EXTENTS_MAX - 1).map_or(rest.end, |last| last.within(&rest).end);
    }
    Ok(total)
}

/// Has btrfs overwrite this file in place, except for what it shares. The file must be empty.
pub fn disable_cow(file: &File) -> io::Result<()> {
    if system::filesystem_kind(file)? == BTRFS { set_nocow(file, true) } else { Ok(()) }
}

/// Prepares the empty file `to` for blocks of `from`: btrfs shares none unless both have checksums, or neither.
pub fn match_cow(to: &File, from: &File) -> io::Result<()> {
    if system::filesystem_kind(from)? != BTRFS {
        return Ok(());
    }
    set_nocow(to, ioctl_getflags(from)?.contains(IFlags::NOCOW))
}

fn set_nocow(file: &File, is_on: bool) -> io::Result<()> {
    let mut flags = ioctl_getflags(file)?;
    // A file can inherit compression, which btrfs wants gone before it takes the other flag.
    if is_on && flags.contains(IFlags::COMPRESSED) {
        flags.remove(IFlags::COMPRESSED);
        ioctl_setflags(file, flags)?;
    }
    flags.set(IFlags::NOCOW, is_on);
    Ok(ioctl_setflags(file, flags)?)
}

/// By default XFS sets 32 blocks aside for a write to a shared one, even over blocks that the file has to itself, so
/// a volume could take more than its size. Only the file's owner may change that.
pub(crate) fn limit_cow(file: &File) {
    if system::filesystem_kind(file).is_ok_and(|kind| kind == XFS) {
        _ = block_size(file).and_then(|bytes| system::set_cow_extent_size(file, bytes as u32));
    }
}

pub(crate) fn block_size(file: &File) -> io::Result<u64> {
    Ok(rustix::fs::fstatvfs(file)?.f_frsize)
}

/// Gives `to` what `from` has in a range that begins at a block's boundary. A last part of a block cannot be shared,
/// so it is written unless it is zeroes: `to` must have a hole there, and must not be open for direct I/O.
pub(crate) fn share(to: &File, from: &File, range: Range<u64>) -> io::Result<()> {
    let whole = range.end - range.end % block_size(from)?;
    system::clone_range(to, from, range.start..whole)?;
    if whole < range.end {
        let mut part = vec![0; (range.end - whole) as usize];
        super::reopen(from)?.read_exact_at(&mut part, whole)?;
        if part.iter().any(|byte| *byte != 0) {
            to.write_all_at(&part, whole)?;
        }
    }
    Ok(())
}

/// How far into `range` one short call to [`share`] can go. Its time goes by extents, and holes cost nothing.
pub(crate) fn step_end(file: &File, range: Range<u64>) -> io::Result<u64> {
    let (extents, mut budget) = (system::extents(file, &range)?, STEP_BYTES_MAX);
    for part in extents.iter().map(|extent| extent.within(&range)) {
        if part.end - part.start > budget {
            return Ok(part.start + budget);
        }
        budget -= part.end - part.start;
    }
    Ok(extents.get(system::EXTENTS_MAX - 1).map_or(range.end, |last| last.within(&range).end))
}
