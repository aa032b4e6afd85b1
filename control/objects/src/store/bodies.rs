//! The files that hold objects' bytes: `data/XX/ID`, where XX is the id's last byte.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use rustix::fs::{self, AtFlags, MemfdFlags, Mode, OFlags};
use rustix::io::Errno;
use uuid::Uuid;

use super::directory::{names, open_directory, open_file};
use super::health::Failures;
use super::records::{Body, BodyId};
use super::{Result, StoreError, cannot};

pub const DIRECTORY: &str = "data";
/// Left free for the index, which needs room even to delete.
const RESERVE_BYTES: u64 = 16 << 20;
/// With less free, small objects get files too: deleting a file frees its space at once, and the index seldom shrinks.
const ROOMY_BYTES: u64 = 256 << 20;
const SHARDS: u64 = 256;

pub fn make(bucket: &OwnedFd) -> Result<()> {
    make_directory(bucket, DIRECTORY).map_err(cannot("make the data directory"))
}

pub fn make_directory(parent: impl std::os::fd::AsFd, name: &str) -> Result<(), Errno> {
    match fs::mkdirat(&parent, name, Mode::RWXU) {
        Ok(()) | Err(Errno::EXIST) => fs::fsync(parent),
        failed => failed,
    }
}

pub struct Bodies {
    pub directory: File,
    pub failures: Failures,
    /// Keeps the bucket locked for as long as a body is read or written.
    _lock: OwnedFd,
    /// The high half of the ids that this opening gives out, so that a sweep can leave those alone.
    pub run: u64,
    next: AtomicU64,
    /// A bit for each shard that is known to be durably there.
    made: [AtomicU64; 4],
    /// The sizes of the bodies that others are filling, whose writes are not checked for room.
    promised: AtomicU64,
    /// As the disk was when it was last asked for room.
    is_roomy: AtomicBool,
    /// While the bucket is being deleted.
    pub is_closed: AtomicBool,
}

impl Bodies {
    pub fn open(bucket: &OwnedFd) -> Result<Self> {
        let directory = match open_directory(bucket, DIRECTORY) {
            Err(Errno::NOENT) => return Err(StoreError::Damaged("the directory data")),
            opened => opened.map_err(cannot("open the data directory"))?,
        };
        let (high, low) = Uuid::new_v4().as_u64_pair();
        let _lock = bucket.try_clone().map_err(cannot("hold the directory"))?;
        let (failures, next, made, promised, is_roomy, is_closed) = Default::default();
        let bodies =
            Self { directory, failures, _lock, run: high ^ low, next, made, promised, is_roomy, is_closed };
        _ = bodies.require_room(0);
        Ok(bodies)
    }

    fn shard(&self, shard: u8) -> Result<File, Errno> {
        open_directory(&self.directory, &format!("{shard:02x}"))
    }

    /// It is made if it is not there.
    pub fn shard_for(&self, id: BodyId) -> Result<File, Errno> {
        let (word, bit) = (&self.made[usize::from(shard_of(id) / 64)], 1 << (shard_of(id) % 64));
        if word.load(Ordering::Acquire) & bit != 0
            && let Ok(shard) = self.shard(shard_of(id))
        {
            return Ok(shard);
        }
        make_directory(&self.directory, &format!("{:02x}", shard_of(id)))?;
        word.fetch_or(bit, Ordering::Release);
        self.shard(shard_of(id))
    }

    /// Writes to the disk. The bucket's status is to show a failure, unless its deletion is the cause.
    pub fn attempt<T, E: Into<io::Error>>(
        &self,
        action: &'static str,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T> {
        self.require_open()?;
        self.failures.timed(work).map_err(cannot(action)).or_else(|error| {
            self.require_open()?;
            self.failures.note(&error);
            Err(error)
        })
    }

    pub fn require_open(&self) -> Result<()> {
        if self.is_closed.load(Ordering::Acquire) { Err(StoreError::Closed) } else { Ok(()) }
    }

    pub fn require_room(&self, bytes: u64) -> Result<()> {
        let needed = RESERVE_BYTES + self.promised.load(Ordering::Relaxed) + bytes;
        if self.has_free(needed) { Ok(()) } else { Err(cannot("store more")(Errno::NOSPC)) }
    }

    pub fn has_free(&self, bytes: u64) -> bool {
        let Ok(disk) = fs::fstatvfs(&self.directory) else { return true };
        // Some filesystems state no size, or no number of files.
        let free = if disk.f_blocks > 0 { disk.f_bavail.saturating_mul(disk.f_frsize) } else { u64::MAX };
        self.is_roomy.store(free >= ROOMY_BYTES, Ordering::Relaxed);
        free >= bytes && (disk.f_files == 0 || disk.f_ffree > 0)
    }

    pub fn is_roomy(&self) -> bool {
        self.is_roomy.load(Ordering::Relaxed)
    }

    /// Keeps room for a body while somebody else fills it.
    pub fn promise<T, E: From<StoreError>>(
        &self,
        size: u64,
        fill: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        self.promised.fetch_add(size, Ordering::Relaxed);
        let filled = self.require_room(0).map_err(E::from).and_then(|()| fill());
        self.promised.fetch_sub(size, Ordering::Relaxed);
        filled
    }

    /// New ones, for which one sync of a directory will do.
    pub fn ids_in_one_shard(&self, count: usize) -> impl Iterator<Item = BodyId> {
        let first = self.next.fetch_add(count as u64 * SHARDS + 1, Ordering::Relaxed);
        (0..count as u64).map(move |step| BodyId::from_u64_pair(self.run, first + step * SHARDS))
    }

    pub fn create(&self) -> Result<(File, BodyId)> {
        self.require_room(0)?;
        let id = BodyId::from_u64_pair(self.run, self.next.fetch_add(1, Ordering::Relaxed));
        let create = |shard| open_file(shard, &name_of(id), OFlags::RDWR | OFlags::CREATE | OFlags::EXCL);
        Ok((self.attempt("make a body's file", || self.shard_for(id).and_then(create))?, id))
    }

    pub fn link(&self, owner: &Self, from: BodyId, to: BodyId) -> Result<(), Errno> {
        self.failures.timed(|| {
            let (source, target) = (owner.shard(shard_of(from))?, self.shard_for(to)?);
            fs::linkat(source, name_of(from), target, name_of(to), AtFlags::empty())
        })
    }

    pub fn sync_shard_of(&self, id: BodyId) -> Result<()> {
        self.attempt("sync a body's directory", || self.shard(shard_of(id)).and_then(fs::fsync))
    }

    pub fn read(&self, body: Body) -> Result<File> {
        let (id, size) = (body.id, body.file_size());
        let open = |shard| open_file(shard, &name_of(id), OFlags::RDONLY);
        let file = self.failures.timed(|| self.shard(shard_of(id)).and_then(open));
        let file = file.map_err(cannot("open a body's file"))?;
        let length = file.metadata().map_err(cannot("open a body's file"))?.len();
        if length == size { Ok(file) } else { Err(StoreError::Damaged("a body")) }
    }

    /// If this fails, the next opening's sweep tries again.
    pub fn delete(&self, id: BodyId) {
        match self.shard(shard_of(id)).and_then(|shard| fs::unlinkat(shard, name_of(id), AtFlags::empty())) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(error) => log::warn!("cannot delete the body {}: {error}", name_of(id)),
        }
    }

    pub fn of_earlier_runs(&self, shard: u8) -> Result<Vec<BodyId>> {
        let found = match self.shard(shard).and_then(names) {
            Err(Errno::NOENT) => Vec::new(),
            found => found.map_err(cannot("list the bodies"))?,
        };
        let ids = found.iter().filter_map(|name| BodyId::try_parse(name).ok());
        Ok(ids.filter(|id| run_of(*id) != self.run).collect())
    }
}

fn shard_of(id: BodyId) -> u8 {
    id.as_u128() as u8
}

pub fn run_of(id: BodyId) -> u64 {
    id.as_u64_pair().0
}

pub fn name_of(id: BodyId) -> String {
    id.simple().to_string()
}

/// From the bucket's directory.
pub fn path_of(id: BodyId) -> String {
    format!("{DIRECTORY}/{:02x}/{}", shard_of(id), name_of(id))
}

/// For the dataplane, which takes a small object's bytes as a file too.
pub fn memory_file(content: &[u8]) -> Result<File> {
    let make = || {
        let file = File::from(fs::memfd_create("object", MemfdFlags::CLOEXEC)?);
        file.write_all_at(content, 0).map(|()| file)
    };
    make().map_err(cannot("make a file in memory"))
}
