//! What the kernel is asked about a backing store that `rustix` has no safe call for.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::io::Errno;
use rustix::ioctl::{Opcode, opcode};

pub(super) fn filesystem_kind(file: &File) -> io::Result<u32> {
    Ok(rustix::fs::fstatfs(file)?.f_type as u32)
}

pub(super) fn inode_generation(file: &File) -> Option<u32> {
    const FS_IOC_GETVERSION: Opcode = opcode::read::<libc::c_long>(b'v', 1);
    // Filesystems store an `int`, whatever the request says.
    let mut generation = [0u32; 2];
    // SAFETY: the request writes a `long` at most.
    unsafe { ioctl(file, FS_IOC_GETVERSION, &mut generation) }.ok().map(|()| generation[0])
}

/// `struct xfs_fsop_geom_v1`.
#[repr(C)]
#[derive(Default)]
pub(super) struct XfsGeometry {
    _sizes: [u64; 8],
    pub uuid: [u8; 16],
    _stripes_and_version: [u32; 3],
    pub flags: u32,
    _more_sizes: [u32; 3],
}

pub(super) fn xfs_geometry(file: &File) -> io::Result<XfsGeometry> {
    const _: () = assert!(size_of::<XfsGeometry>() == 112);
    let mut geometry = XfsGeometry::default();
    // SAFETY: XFS_IOC_FSGEOMETRY_V1 writes one `XfsGeometry`.
    unsafe { ioctl(file, opcode::read::<XfsGeometry>(b'X', 100), &mut geometry) }?;
    Ok(geometry)
}

/// Sets how much XFS allocates for a write to a shared block, unless somebody has set that.
pub(super) fn set_cow_extent_size(file: &File, bytes: u32) -> io::Result<()> {
    const FS_XFLAG_COWEXTSIZE: u32 = 1 << 16;
    /// `struct fsxattr`, which begins with the flags, and has this size fifth.
    type Attributes = [u32; 7];
    let mut attributes = Attributes::default();
    // SAFETY: FS_IOC_FSGETXATTR writes one `Attributes`.
    unsafe { ioctl(file, opcode::read::<Attributes>(b'X', 31), &mut attributes) }?;
    if attributes[0] & FS_XFLAG_COWEXTSIZE != 0 {
        return Ok(());
    }
    (attributes[0], attributes[4]) = (attributes[0] | FS_XFLAG_COWEXTSIZE, bytes);
    // SAFETY: FS_IOC_FSSETXATTR reads one `Attributes`.
    unsafe { ioctl(file, opcode::write::<Attributes>(b'X', 32), &mut attributes) }
}

/// Gives `to` what `from` has in this range, holes included.
pub(super) fn clone_range(to: &File, from: &File, range: Range<u64>) -> io::Result<()> {
    // To the kernel, a length of 0 is all the rest.
    if range.is_empty() {
        return Ok(());
    }
    // `struct file_clone_range`: the source, its offset, the length, and the offset in `to`.
    let mut request = [from.as_raw_fd() as u64, range.start, range.end - range.start, range.start];
    // SAFETY: FICLONERANGE reads those four numbers.
    unsafe { ioctl(to, opcode::write::<[u64; 4]>(0x94, 13), &mut request) }
}

/// `struct fiemap_extent`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Extent {
    offset: u64,
    _physical: u64,
    length: u64,
    _reserved: [u64; 2],
    flags: u32,
    _more_reserved: [u32; 3],
}

impl Extent {
    /// The part of it that is in `range`.
    pub(super) fn within(&self, range: &Range<u64>) -> Range<u64> {
        let clamp = |offset: u64| offset.clamp(range.start, range.end);
        clamp(self.offset)..clamp(self.offset + self.length)
    }

    pub(super) fn is_shared(&self) -> bool {
        const FIEMAP_EXTENT_SHARED: u32 = 0x2000;
        self.flags & FIEMAP_EXTENT_SHARED != 0
    }
}

pub(super) const EXTENTS_MAX: usize = 256;

/// The first [`EXTENTS_MAX`] that reach into `range`, which is not empty.
pub(super) fn extents(file: &File, range: &Range<u64>) -> io::Result<Vec<Extent>> {
    /// `struct fiemap`, which is 32 bytes without its extents.
    #[repr(C)]
    struct Map {
        range: [u64; 2],
        _flags: u32,
        found: u32,
        _room: [u32; 2],
        extents: [Extent; EXTENTS_MAX],
    }
    let mut map = Map {
        range: [range.start, range.end - range.start],
        _flags: 0,
        found: 0,
        _room: [EXTENTS_MAX as u32, 0],
        extents: [Extent::default(); EXTENTS_MAX],
    };
    // SAFETY: FS_IOC_FIEMAP writes the header, and no more extents than it is told there is room for.
    unsafe { ioctl(file, opcode::read_write::<[u64; 4]>(b'f', 11), &mut map) }?;
    Ok(map.extents[..map.found as usize].to_vec())
}

/// Has ext4 load the file's extent tree now, so that reads do not have to.
pub(super) fn cache_extents(file: &File) -> io::Result<()> {
    // SAFETY: EXT4_IOC_PRECACHE_EXTENTS ignores its argument.
    unsafe { ioctl(file, opcode::none(b'f', 18), &mut 0u64) }
}

/// Takes an OFD lock of this kind. A length of 0 is to the end, wherever that comes to be.
pub(super) fn lock_bytes(file: &File, kind: libc::c_int, start: i64, length: i64) -> Result<(), Errno> {
    byte_lock(file, libc::F_OFD_SETLK, kind, start, length).map(drop)
}

/// Through any other open file.
pub(super) fn is_byte_locked(file: &File, byte: i64) -> Result<bool, Errno> {
    byte_lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte, 1).map(|kind| kind != libc::F_UNLCK)
}

fn byte_lock(file: &File, command: i32, kind: i32, l_start: i64, l_len: i64) -> Result<i32, Errno> {
    let mut lock = libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 };
    // SAFETY: both commands touch one `flock`, and nothing else.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } {
        0.. => Ok(lock.l_type.into()),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

/// # Safety
/// `request` touches no memory beyond `argument`, and leaves a valid `T` there.
unsafe fn ioctl<T>(file: &File, request: Opcode, argument: &mut T) -> io::Result<()> {
    // SAFETY: the caller's promise.
    match unsafe { libc::ioctl(file.as_raw_fd(), request as _, std::ptr::from_mut(argument)) } {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
