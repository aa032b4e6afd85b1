//! The label that makes a directory a bucket, and making one. Nothing below the directory is reached by a link.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, Dir, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{StoreError, bodies, cannot, index, now};

pub const FORMAT: u32 = 1;
const LABEL: &str = "bucket.json";
const LABEL_DRAFT: &str = "bucket.json.new";
const LABEL_BYTES_MAX: u64 = 4096;

#[derive(Serialize, Deserialize)]
pub struct Label {
    format: u32,
    pub id: Uuid,
    pub created: u64,
}

pub fn open_file(directory: impl AsFd, name: &str, flags: OFlags) -> Result<File, Errno> {
    fs::openat(directory, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR)
        .map(File::from)
}

pub fn open_directory(parent: impl AsFd, name: &str) -> Result<File, Errno> {
    open_file(parent, name, OFlags::RDONLY | OFlags::DIRECTORY)
}

pub fn names(directory: impl AsFd) -> Result<Vec<String>, Errno> {
    let names = Dir::read_from(directory)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    names.filter(|name| !matches!(name.as_deref(), Ok("." | ".."))).collect()
}

/// Also locks the directory, for as long as it is open.
pub fn open(directory: &OwnedFd, known: Option<Uuid>) -> Result<Label, StoreError> {
    match fs::flock(directory, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK) => return Err(StoreError::Busy),
        locked => locked.map_err(cannot("lock the directory"))?,
    }
    let label = match (open_file(directory, LABEL, OFlags::RDONLY), known) {
        (Err(Errno::NOENT), None) => make(directory)?,
        (Err(Errno::NOENT), Some(_)) => return Err(StoreError::Replaced),
        (file, _) => read(file.map_err(cannot("open bucket.json"))?)?,
    };
    if known.is_some_and(|known| known != label.id) { Err(StoreError::Replaced) } else { Ok(label) }
}

fn read(file: File) -> Result<Label, StoreError> {
    #[derive(Deserialize)]
    struct AnyFormat {
        format: u32,
    }

    let mut text = Vec::new();
    file.take(LABEL_BYTES_MAX).read_to_end(&mut text).map_err(cannot("read bucket.json"))?;
    match serde_json::from_slice(&text) {
        Ok(AnyFormat { format }) if format != FORMAT => Err(StoreError::Format(format)),
        _ => serde_json::from_slice(&text).map_err(|_| StoreError::Damaged(LABEL)),
    }
}

/// The label is written first and named last, so only an attempt that a crash cut short has its draft.
fn make(directory: &OwnedFd) -> Result<Label, StoreError> {
    let found = names(directory).map_err(cannot("read the directory"))?;
    let was_cut_short = found.iter().any(|name| name == LABEL_DRAFT);
    let is_ours = |name: &str| was_cut_short && [LABEL_DRAFT, index::FILE, bodies::DIRECTORY].contains(&name);
    if let Some(stranger) = found.into_iter().find(|name| name != "lost+found" && !is_ours(name)) {
        return Err(StoreError::NotEmpty(stranger));
    }
    let label = Label { format: FORMAT, id: Uuid::new_v4(), created: now() };
    let write = || {
        let mut file = open_file(directory, LABEL_DRAFT, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
        file.write_all(&serde_json::to_vec(&label)?)?;
        file.sync_all()?;
        std::io::Result::Ok(fs::fsync(directory)?)
    };
    write().map_err(cannot("write bucket.json"))?;
    index::make(directory)?;
    bodies::make(directory)?;
    let name = || fs::fsync(directory).and_then(|()| fs::renameat(directory, LABEL_DRAFT, directory, LABEL));
    name().and_then(|()| fs::fsync(directory)).map_err(cannot("name bucket.json"))?;
    Ok(label)
}
