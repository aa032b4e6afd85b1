//! What the supervisor holds for a file volume, by the volume's name.
//!
//! A second open file keeps a deleted file's data within reach, and hears of a failed write-back by itself: Linux
//! tells each open file once. A volume with a write cache has a [`SyncRecord`] too.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rocewell_boundary::{Backend, Orphan, RAM_PREFIX, Release};
use rocewell_volume::{SyncRecord, Volume};

use super::{OpenVolume, State, VolumeTable};
use crate::supervisor::Supervisor;

const FILE_PREFIX: &str = "file:";
const RECORD_PREFIX: &str = "sync:";
/// Hand-over format 1 also has a loss as an empty memfd, named with this, a fingerprint, `:` and the errno.
const NOTE_PREFIX: &str = "sync-failed:";

fn file_name(volume: &str) -> String {
    format!("{FILE_PREFIX}{volume}")
}

fn record_name(volume: &str) -> String {
    format!("{RECORD_PREFIX}{volume}")
}

/// Where the file that a volume was last served from can be read, if it has been deleted. `/proc` tells that
/// without asking a filesystem, which might be stalled.
pub(super) fn deleted_file(volume: &str, supervisor: &Supervisor) -> Option<PathBuf> {
    let is_deleted = |target: PathBuf| target.to_string_lossy().ends_with(" (deleted)");
    supervisor.path_of(&file_name(volume)).filter(|path| path.read_link().is_ok_and(is_deleted))
}

/// Of the store that was last served under a name.
pub(super) struct StoredFiles {
    file: Option<File>,
    record: Option<SyncRecord>,
}

/// How far the supervisor is behind an open volume.
#[derive(Default)]
pub(super) struct StoreProgress {
    /// To replace the one that it has.
    file: Option<File>,
    has_record: bool,
}

impl StoredFiles {
    pub fn of(volume: &str, supervisor: &Supervisor) -> io::Result<Self> {
        Ok(Self {
            file: supervisor.kept(&file_name(volume))?.map(File::from),
            record: supervisor.kept(&record_name(volume))?.map(SyncRecord::new),
        })
    }

    /// Makes a newly opened volume durable, and tells it of what its predecessor lost. It blocks.
    pub fn recover(self, volume: &Volume) -> io::Result<StoreProgress> {
        let Some(disk) = volume.disk() else { return Ok(StoreProgress::default()) };
        let file = disk.reopen()?;
        let inode = |file: &File| file.metadata().map(|found| (found.dev(), found.ino()));
        let earlier = self.file.filter(|earlier| inode(earlier).ok() == inode(&file).ok());
        let file = earlier.is_none().then_some(file);
        let Some((earlier, record)) = earlier.zip(self.record) else {
            return if volume.read_only() { Ok(()) } else { volume.flush() }
                .map(|()| StoreProgress { file, has_record: false });
        };
        record.collect_errors(&earlier)?;
        disk.attach_record(record);
        Ok(StoreProgress { file, has_record: true })
    }
}

impl VolumeTable {
    /// Call it before hosts are given the volumes. A cache is on only once a loss would outlive this process.
    pub fn store_descriptors(&mut self, supervisor: &mut Supervisor) {
        for entry in self.entries.values_mut().filter(|entry| !entry.is_settled && entry.served().is_some()) {
            let State::Open(open) = &mut entry.state else { continue };
            let is_kept = open.store(entry.spec.write_cache, supervisor).is_ok();
            open.volume.set_write_cache(entry.spec.write_cache && is_kept);
        }
    }

    /// What the supervisor has for volumes that are not desired with that backend, by its own name for it.
    fn undesired<'a>(&self, supervisor: &'a Supervisor) -> impl Iterator<Item = (&'a str, &'a str)> {
        supervisor.names().filter_map(|kept| {
            let (prefix, volume) = kept.split_at(kept.find(':')? + 1);
            match (prefix, self.entries.get(volume).map(|entry| &entry.spec.backend)) {
                (RAM_PREFIX, Some(Backend::Ram { .. }))
                | (FILE_PREFIX | RECORD_PREFIX, Some(Backend::File { .. })) => None,
                (RAM_PREFIX | FILE_PREFIX | RECORD_PREFIX, _) => Some((kept, volume)),
                _ => None,
            }
        })
    }

    /// Returns whether any has to stay.
    pub(super) fn forget_undesired(&self, release: &Release, supervisor: &mut Supervisor) -> bool {
        let may_go = |(kept, volume): &(&str, &str)| {
            let is_only_copy = kept.starts_with(RAM_PREFIX) || deleted_file(volume, supervisor).is_some();
            !is_only_copy || release.is_all || release.volumes.iter().any(|released| released == volume)
        };
        let (going, staying): (Vec<_>, Vec<_>) = self.undesired(supervisor).partition(may_go);
        let is_any_left = !staying.is_empty();
        let going = Vec::from_iter(going.into_iter().map(|(kept, _)| kept.to_owned()));
        going.into_iter().for_each(|name| supervisor.forget(name));
        is_any_left
    }

    pub(super) fn find_orphans(&self, supervisor: &Supervisor) -> Vec<Orphan> {
        let data = self.undesired(supervisor).filter(|(kept, _)| !kept.starts_with(RECORD_PREFIX));
        let mut held = Vec::from_iter(data.map(|(kept, volume)| Orphan {
            volume: volume.to_owned(),
            deleted_file: supervisor.path_of(kept).filter(|_| kept.starts_with(FILE_PREFIX)),
        }));
        held.sort_by(|one, other| one.volume.cmp(&other.volume));
        held
    }
}

impl OpenVolume {
    fn store(&mut self, has_cache: bool, supervisor: &mut Supervisor) -> io::Result<()> {
        let mut note = None;
        if let Some(file) = &self.store_progress.file {
            let prefix = format!("{NOTE_PREFIX}{}:", self.fingerprint);
            note = supervisor
                .names()
                .find_map(|name| Some((name.to_owned(), name.strip_prefix(&prefix)?.parse().ok()?)));
            supervisor.forget(record_name(&self.name));
            supervisor.keep(file_name(&self.name), file.as_fd())?;
            self.store_progress.file.take().into_iter().for_each(crate::background::dispose);
        }
        if (has_cache || note.is_some()) && !self.store_progress.has_record {
            let record = SyncRecord::new(supervisor.kept_memory(record_name(&self.name), 0)?);
            if let Some((name, errno)) = note {
                record.set(errno)?;
                supervisor.forget(name);
            }
            if let Some(disk) = self.volume.disk() {
                disk.attach_record(record);
            }
            self.store_progress.has_record = true;
        }
        Ok(())
    }
}
