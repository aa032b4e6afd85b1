//! Reading a file, an object or a volume from its start to its end.

use std::fs::{File, Metadata};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use crc_fast::{CrcAlgorithm, checksum, checksum_combine};
use rocewell::block::Disk;
use rocewell::object::{Bucket, Object, Verifier};
use rustix::io::Errno;

use super::error::{Error, Result, refused};
use super::progress::Progress;
use super::stop;

/// As long as an upload's parts, which can then be sent from where they are.
pub const CHUNK_BYTES: usize = 16 << 20;
const CRC: CrcAlgorithm = CrcAlgorithm::Crc64Nvme;

pub enum Source {
    /// Or a block device. With what it was when it was opened.
    File(File, Box<Metadata>, u64),
    Object(Bucket, Object, Option<Box<Verifier>>),
    /// With how much of it to read.
    Volume(Box<Disk>, u64),
}

impl Source {
    pub fn open_file(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for its writer.
        Self::of_file(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?)
    }

    pub fn of_file(mut file: File) -> Result<Self> {
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            return refused("it is a directory; copy a tree with -r");
        } else if !metadata.is_file() && !metadata.file_type().is_block_device() {
            return refused("it is neither a regular file nor a block device");
        }
        let size = if metadata.is_file() { metadata.len() } else { file.seek(SeekFrom::End(0))? };
        Ok(Self::File(file, metadata.into(), size))
    }

    pub fn open_object(bucket: &Bucket, key: &str) -> Result<Self> {
        let (object, verifier) = bucket.verifier(key).map_err(as_changed)?;
        Ok(Self::Object(bucket.clone(), object, verifier.map(Box::new)))
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::File(.., size) | Self::Volume(_, size) | Self::Object(_, Object { size, .. }, _) => *size,
        }
    }

    /// What offsets must be multiples of.
    pub fn block_size(&self) -> usize {
        if let Self::Volume(disk, _) = self { disk.volume().block_size } else { 1 }
    }

    /// For a new file that is a copy of it. A disk's image is private.
    pub fn mode(&self) -> u32 {
        match self {
            Self::File(_, metadata, _) if metadata.is_file() => metadata.mode() & 0o777,
            Self::Object(..) => 0o666,
            _ => 0o600,
        }
    }

    /// Hands each chunk and its length to `take`, which returns a buffer for the next. A chunk is empty if it is a
    /// hole. Returns the CRC of them all.
    pub fn read_all(
        &mut self,
        chunk_bytes: usize,
        mut take: impl FnMut(Vec<u8>, usize) -> Result<Vec<u8>>,
    ) -> Result<u64> {
        // With the length and the CRC of the latest hole.
        let (mut crc, mut chunk, mut zeroes) = (checksum(CRC, &[]), Vec::new(), (0, 0));
        for offset in (0..self.size()).step_by(chunk_bytes) {
            if stop::is_asked() {
                return Err(Error::Interrupted);
            }
            let length = (self.size() - offset).min(chunk_bytes as u64) as usize;
            if self.is_hole(offset, length) {
                if zeroes.0 != length {
                    zeroes = (length, checksum(CRC, &vec![0; length]));
                }
                crc = checksum_combine(CRC, crc, zeroes.1, length as u64);
                take(Vec::new(), length)?;
                continue;
            }
            if chunk.len() < length {
                chunk = vec![0; length];
            }
            chunk.truncate(length);
            self.read(&mut chunk, offset)?;
            crc = checksum_combine(CRC, crc, checksum(CRC, &chunk), length as u64);
            chunk = take(chunk, length)?;
        }
        Ok(crc)
    }

    /// Shows each chunk to `look`.
    pub fn scan(&mut self, progress: &Progress, look: impl Fn(&[u8]) -> Result<()>) -> Result<u64> {
        self.read_all(CHUNK_BYTES.next_multiple_of(self.block_size()), |chunk, length| {
            progress.add(length);
            look(&chunk).map(|()| chunk)
        })
    }

    /// Fails unless what was read, with this CRC, was all of the source at one moment.
    pub fn confirm(&mut self, crc: u64, shows_progress: bool) -> Result<()> {
        let is_unchanged = match self {
            // Each read has named the ETag.
            Self::Object(.., verifier) => {
                return verifier.take().is_none_or(|it| it.matches()).then_some(()).ok_or(Error::Corrupt);
            }
            Self::File(file, before, size) if before.is_file() => {
                let stamp =
                    |it: &Metadata| (it.len(), it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec());
                // The files of /proc state no size.
                stamp(&file.metadata()?) == stamp(before) && file.read_at(&mut [0], *size)? == 0
            }
            // A disk keeps no record of when it was written.
            _ => {
                if let Self::File(file, ..) = self {
                    forget_cached(file);
                }
                self.scan(&Progress::new("rereading", self.size(), shows_progress), |_| Ok(()))? == crc
            }
        };
        is_unchanged.then_some(()).ok_or(Error::Changed)
    }

    fn is_hole(&self, offset: u64, length: usize) -> bool {
        let Self::File(file, ..) = self else { return false };
        match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(offset)) {
            Ok(data) => data >= offset + length as u64,
            Err(errno) => errno == Errno::NXIO,
        }
    }

    fn read(&mut self, chunk: &mut Vec<u8>, offset: u64) -> Result<()> {
        let length = chunk.len();
        match self {
            Self::File(file, ..) => {
                file.read_exact_at(chunk, offset).map_err(|error| match error.kind() {
                    std::io::ErrorKind::UnexpectedEof => Error::Changed,
                    _ => error.into(),
                })?
            }
            Self::Object(bucket, Object { key, etag, .. }, verifier) => {
                if bucket.get_if_match(key, etag, offset, chunk).map_err(as_changed)?.bytes != length {
                    return Err(Error::Changed);
                }
                verifier.iter_mut().for_each(|verifier| verifier.update(chunk));
            }
            Self::Volume(disk, _) => {
                chunk.resize(length.next_multiple_of(disk.volume().block_size), 0);
                disk.read_at(chunk, offset)?;
                chunk.truncate(length);
            }
        }
        Ok(())
    }
}

fn as_changed(error: rocewell::Error) -> Error {
    if error.kind() == rocewell::ErrorKind::Changed { Error::Changed } else { error.into() }
}

/// So that the next read comes from the disk.
pub fn forget_cached(file: &File) {
    _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
}
