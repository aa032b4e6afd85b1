//! The label that makes a directory a bucket, and making one. Nothing below the directory is reached by a link.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, AtFlags, Dir, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Loss, Result, StoreError, bodies, cannot, index, now, purge};

pub const FORMAT: u32 = 2;
pub const LABEL: &str = "bucket.json";
/// The label of a bucket that has never been served.
pub const LABEL_DRAFT: &str = "bucket.json.new";
/// The label of one whose files are being deleted.
pub const LABEL_PURGED: &str = "bucket.json.purged";
const LABEL_BYTES_MAX: u64 = 4096;

#[derive(Serialize, Deserialize)]
pub struct Label {
    format: u32,
    pub id: Uuid,
    pub created: u64,
}

impl Label {
    pub fn is_current(&self) -> bool {
        self.format == FORMAT
    }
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

/// Locks the directory for as long as it is open, and gives its label if it has one.
pub fn examine(directory: &OwnedFd) -> Result<Option<Label>> {
    match fs::flock(directory, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK) => return Err(StoreError::Busy),
        locked => locked.map_err(cannot("lock the directory"))?,
    }
    label(directory)
}

fn label(directory: &OwnedFd) -> Result<Option<Label>> {
    match open_file(directory, LABEL, OFlags::RDONLY) {
        Err(Errno::NOENT) => Ok(None),
        file => read(file.map_err(cannot("open bucket.json"))?).map(Some),
    }
}

fn label_with(id: Uuid, directory: &OwnedFd, name: &str) -> Option<Label> {
    read(open_file(directory, name, OFlags::RDONLY).ok()?).ok().filter(|label| label.id == id)
}

fn has(directory: &OwnedFd, name: &str) -> bool {
    fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW).is_ok()
}

/// For a directory without a label: whether it has what may be objects, or the rest of a bucket that was served.
fn is_used(directory: &OwnedFd) -> bool {
    match open_directory(directory, bodies::DIRECTORY).and_then(names) {
        Err(Errno::NOENT | Errno::NOTDIR) => false,
        Ok(data) if data.is_empty() => has(directory, index::FILE) && !has(directory, LABEL_DRAFT),
        _ => true,
    }
}

/// Why a directory without a label is not the bucket that was served from it.
fn unlabelled(directory: &OwnedFd) -> StoreError {
    if is_used(directory) { StoreError::Unlabelled } else { StoreError::Replaced }
}

/// Takes no lock. A label goes from draft to named to purged, and is looked for in that order.
pub fn inspect(directory: &OwnedFd, id: Uuid) -> Result<()> {
    if label_with(id, directory, LABEL_DRAFT).is_some() {
        return Ok(());
    }
    let error = match label(directory)? {
        None => unlabelled(directory),
        Some(label) if label.id != id => return Err(StoreError::Replaced),
        Some(_) if !has(directory, bodies::DIRECTORY) => StoreError::Damaged("the directory data"),
        Some(_) if !has(directory, index::FILE) => StoreError::Damaged(index::FILE),
        Some(_) => return Ok(()),
    };
    label_with(id, directory, LABEL_PURGED).map(drop).ok_or(error)
}

/// Gives a label to a bucket that lacks nothing else. Also locks the directory.
pub fn relabel(directory: &OwnedFd, known: Option<Uuid>) -> Result<()> {
    let is_whole = || has(directory, index::FILE) && is_used(directory) && !has(directory, LABEL_PURGED);
    if examine(directory)?.is_none() && is_whole() {
        write_draft(directory, known.unwrap_or_else(Uuid::new_v4), now())?;
        name_draft(directory)?;
    }
    Ok(())
}

/// Also locks the directory. If no bucket is `known` to be there and none is, one is made.
pub fn open(directory: &OwnedFd, known: Option<Uuid>) -> Result<Label> {
    let label = match (examine(directory)?, known) {
        (Some(label), _) if known.is_none_or(|known| known == label.id) => {
            // From before the bucket was restored. It must not take effect if the label goes missing.
            _ = purge::remove(directory, LABEL_PURGED, 0);
            return Ok(label);
        }
        (None, None) => draft(directory)?,
        (None, Some(id)) if label_with(id, directory, LABEL_PURGED).is_some() => {
            return Err(Loss::Purged.into());
        }
        (None, Some(id)) => label_with(id, directory, LABEL_DRAFT).ok_or_else(|| unlabelled(directory))?,
        (Some(_), _) => return Err(StoreError::Replaced),
    };
    name_draft(directory).map(|()| label)
}

/// Replaces the label of an earlier format, so that the version which wrote it refuses the bucket.
pub fn upgrade(directory: &OwnedFd, label: &Label) -> Result<()> {
    write_draft(directory, label.id, label.created)?;
    name_draft(directory)
}

fn name_draft(directory: &OwnedFd) -> Result<()> {
    let named = fs::renameat(directory, LABEL_DRAFT, directory, LABEL).and_then(|()| fs::fsync(directory));
    named.map_err(cannot("name bucket.json"))
}

fn read(file: File) -> Result<Label> {
    #[derive(Deserialize)]
    struct AnyFormat {
        format: u32,
    }

    let mut text = Vec::new();
    file.take(LABEL_BYTES_MAX).read_to_end(&mut text).map_err(cannot("read bucket.json"))?;
    match serde_json::from_slice(&text) {
        Ok(AnyFormat { format }) if !(1..=FORMAT).contains(&format) => Err(StoreError::Format(format)),
        _ => serde_json::from_slice(&text).map_err(|_| StoreError::Damaged(LABEL)),
    }
}

/// Makes all of a bucket but its label's name. The label is written first, so a directory with the draft of one
/// holds no object, and counts as empty. So does one that a purge has not finished with.
pub fn draft(directory: &OwnedFd) -> Result<Label> {
    if open_file(directory, LABEL_PURGED, OFlags::RDONLY).is_ok() {
        purge::erase(directory)?;
        purge::remove(directory, LABEL_PURGED, 0).map_err(cannot("delete the label"))?;
    }
    let found = names(directory).map_err(cannot("read the directory"))?;
    if is_used(directory) {
        return Err(StoreError::Unlabelled);
    }
    let was_cut_short = found.iter().any(|name| name == LABEL_DRAFT);
    let is_ours = |name: &str| was_cut_short && [LABEL_DRAFT, index::FILE, bodies::DIRECTORY].contains(&name);
    if let Some(foreign) = found.into_iter().find(|name| name != "lost+found" && !is_ours(name)) {
        return Err(StoreError::NotEmpty(foreign));
    }
    let label = write_draft(directory, Uuid::new_v4(), now())?;
    index::make(directory)?;
    bodies::make(directory).map(|()| label)
}

fn write_draft(directory: &OwnedFd, id: Uuid, created: u64) -> Result<Label> {
    let label = Label { format: FORMAT, id, created };
    let write = || {
        let mut file = open_file(directory, LABEL_DRAFT, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
        file.write_all(&serde_json::to_vec(&label)?)?;
        file.sync_all()?;
        std::io::Result::Ok(fs::fsync(directory)?)
    };
    write().map_err(cannot("write bucket.json")).map(|()| label)
}
