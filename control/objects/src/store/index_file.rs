//! The index's file, as redb reaches it. redb trusts what it reads, and would write over a file that somebody has
//! copied into its place, so each access first makes sure that the file is as redb left it.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use redb::{BackendError, StorageBackend};

use super::Loss;

/// Covers redb's header, which each commit changes.
const HEADER_BYTES: usize = 512;

#[derive(Debug, PartialEq)]
struct Shape {
    length: u64,
    header: [u8; HEADER_BYTES],
}

impl Shape {
    fn of(mut file: &File) -> io::Result<Self> {
        // After a `stat`, the next write would have to give the file a finer time, and so change its inode.
        let mut shape = Self { length: file.seek(SeekFrom::End(0))?, header: [0; HEADER_BYTES] };
        match file.read_exact_at(&mut shape.header, 0) {
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
            _ => Ok(shape),
        }
    }
}

#[derive(Debug)]
pub struct IndexFile {
    file: File,
    left: RwLock<Shape>,
    /// Once it is set, redb neither reads nor writes.
    loss: OnceLock<Loss>,
    /// Whether each of the next syncs, from the last to the first, finds the disk full.
    #[cfg(test)]
    pub full_syncs: std::sync::Mutex<Vec<bool>>,
}

impl IndexFile {
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self {
            left: RwLock::new(Shape::of(&file)?),
            file,
            loss: OnceLock::new(),
            #[cfg(test)]
            full_syncs: Default::default(),
        })
    }

    pub fn loss(&self) -> Option<Loss> {
        self.loss.get().copied()
    }

    /// Returns the first loss.
    pub fn lose(&self, loss: Loss) -> Loss {
        *self.loss.get_or_init(|| loss)
    }

    pub fn verify(&self) -> io::Result<()> {
        self.require(&self.left.read().unwrap_or_else(PoisonError::into_inner))
    }

    fn require(&self, left: &Shape) -> io::Result<()> {
        if self.loss().is_none() && Shape::of(&self.file)? != *left {
            self.lose(Loss::Overwritten);
        }
        self.loss().map_or(Ok(()), |loss| Err(io::Error::other(loss)))
    }

    /// After a loss.
    pub fn copy_to(&self, copy: &mut File) -> io::Result<()> {
        let _no_write_is_under_way = self.left.write();
        (&self.file).rewind()?;
        io::copy(&mut &self.file, copy).map(drop)
    }

    fn change(&self, work: impl FnOnce(&mut Shape) -> io::Result<()>) -> Result<(), BackendError> {
        let mut left = self.left.write().unwrap_or_else(PoisonError::into_inner);
        self.require(&left)?;
        if let Err(error) = work(&mut left) {
            // Some of it may have happened.
            *left = Shape::of(&self.file)?;
            return Err(error.into());
        }
        Ok(())
    }
}

#[derive(Debug)]
pub struct Backend(pub Arc<IndexFile>);

impl StorageBackend for Backend {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.left.read().unwrap_or_else(PoisonError::into_inner).length)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let outcome = self.0.file.read_exact_at(out, offset);
        self.0.verify()?;
        // No page in use is all zeroes, as those of a file that was shortened and then lengthened are.
        let is_cut = match &outcome {
            Ok(()) => out.iter().all(|byte| *byte == 0),
            Err(error) => error.kind() == io::ErrorKind::UnexpectedEof,
        };
        Ok(if is_cut { Err(io::Error::other(self.0.lose(Loss::Overwritten))) } else { outcome }?)
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.0.change(|left| self.0.file.set_len(length).map(|()| left.length = length))
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        #[cfg(test)]
        if self.0.full_syncs.lock().unwrap().pop() == Some(true) {
            return Err(io::Error::from(io::ErrorKind::StorageFull).into());
        }
        Ok(self.0.file.sync_data()?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.0.change(|left| {
            self.0.file.write_all_at(data, offset)?;
            left.length = left.length.max(offset + data.len() as u64);
            let header = left.header.iter_mut().skip(offset.min(HEADER_BYTES as u64) as usize);
            header.zip(data).for_each(|(byte, new)| *byte = *new);
            Ok(())
        })
    }
}
