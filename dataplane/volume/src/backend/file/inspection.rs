//! Whether an open store is still what its path names, and whole.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;

use super::Disk;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inspection {
    pub damage: Option<Damage>,
    /// In whole blocks.
    pub size: u64,
    /// What a file takes on its filesystem, whether or not it shares that.
    pub allocated: Option<u64>,
    /// On the filesystem of a file that has holes.
    pub free: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// Its path leads to another file or none, or its device or a loop device's file has gone.
    Displaced,
    /// It has been shortened. It has this length now, which may be the whole again.
    Truncated { to: u64 },
}

impl Disk {
    /// `served` is the size that it had before the call.
    pub(crate) fn inspect(&self, served: u64) -> io::Result<Inspection> {
        let is_device = self.facts.is_device;
        let (length, open) = ((&self.file).seek(SeekFrom::End(0))?, self.file.metadata()?);
        let is_deleted = |beneath: &File| beneath.metadata().is_ok_and(|it| it.is_file() && it.nlink() == 0);
        // udev takes a device's links away for a moment when it looks at it.
        let is_displaced = match is_device {
            true => length == 0 || self.other_paths.iter().any(is_deleted),
            false => match fs::metadata(&self.path) {
                Ok(named) => (named.dev(), named.ino()) != (open.dev(), open.ino()),
                Err(error) => matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory),
            },
        };
        let is_truncated = self.was_truncated() || length < served && !(is_device && length == 0);
        let free = (!is_device && open.blocks() * 512 < length)
            .then(|| rustix::fs::fstatvfs(&self.file).ok())
            .flatten();
        self.layout.allocation.iter().for_each(|allocation| allocation.set(open.blocks() * 512));
        Ok(Inspection {
            damage: is_truncated
                .then_some(Damage::Truncated { to: length })
                .or(is_displaced.then_some(Damage::Displaced)),
            size: length - length % u64::from(self.block_size),
            allocated: (!is_device).then(|| (open.blocks() * 512).min(length)),
            free: free.filter(|found| found.f_blocks != 0).map(|found| found.f_bavail * found.f_frsize),
        })
    }
}
