//! Takes a snapshot of a volume, or rolls it back. Both block, so no core does them.

mod file;

use std::fs::File;
use std::io;
use std::time::Duration;

use rocewell_engine::Time;

use crate::backend::Backend;
use crate::{Pause, PauseError, RbdError, Volume};

/// Where a snapshot is.
pub enum SnapshotPlace {
    /// On the filesystem of a file volume. For a new snapshot it is empty, and not open for direct I/O.
    File(File),
    /// The name of a snapshot of an RBD volume's image.
    Image(String),
}

/// What a rollback takes its data from.
pub enum RollbackSource {
    File(File),
    /// See [`crate::Rbd::roll_back`].
    Image {
        snapshot: Option<String>,
        id: String,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("its store has no snapshots; keep it on XFS (made with reflink=1) or btrfs, or in a Ceph pool")]
    Unsupported,
    #[error("the file for the snapshot is not empty")]
    NotEmpty,
    #[error("its file has been removed, replaced or cut short")]
    Damaged,
    #[error("a sync of its cache failed, so acknowledged writes are lost: {0}")]
    SyncFailed(io::Error),
    #[error("it is read-only")]
    ReadOnly,
    #[error("the snapshot has {snapshot} bytes, and the volume only {volume}; grow the volume first")]
    TooLarge { snapshot: u64, volume: u64 },
    #[error("a host wrote to it during the rollback")]
    Written,
    #[error(transparent)]
    Pause(#[from] PauseError),
    #[error(transparent)]
    File(#[from] io::Error),
    #[error(transparent)]
    Rbd(#[from] RbdError),
}

/// Lets writes go on, however the work ends.
struct Resume<'a>(&'a Pause);

impl Drop for Resume<'_> {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

impl Volume {
    /// `announce` must have every core call [`crate::Volumes::pause`]. Returns the longest that a command can have
    /// waited. After a failure, whatever is at `place` is of no use.
    pub fn snapshot(
        &self,
        place: &SnapshotPlace,
        pause: &Pause,
        announce: impl FnOnce(),
    ) -> Result<Duration, SnapshotError> {
        match (&self.backend, place) {
            (Backend::File(disk), SnapshotPlace::File(to)) => {
                disk.prepare_snapshot(to, pause.size)?;
                let waited = while_paused(pause, announce, |began| {
                    let quiescing = Time::now() - began;
                    Ok(quiescing + disk.copy_to(to, pause)?)
                });
                // Damage is the better reason for any failure.
                disk.require_whole(pause.size)?;
                waited.and_then(|waited| disk.confirm(pause.size).and(Ok(waited)))
            }
            (Backend::Rbd(rbd), SnapshotPlace::Image(name)) => while_paused(pause, announce, |began| {
                rbd.snapshot(name)?;
                Ok(Time::now() - began)
            }),
            _ => Err(SnapshotError::Unsupported),
        }
    }

    /// Durably makes it what the snapshot holds, and zeroes beyond that. No host should be able to reach it: the
    /// pause is for the writes that they left behind. After a failure it may be a mixture, until a repeat succeeds.
    pub fn roll_back(
        &self,
        source: &RollbackSource,
        pause: &Pause,
        announce: impl FnOnce(),
    ) -> Result<(), SnapshotError> {
        if self.read_only() {
            return Err(SnapshotError::ReadOnly);
        }
        while_paused(pause, announce, |_| {
            match (&self.backend, source) {
                (Backend::File(disk), RollbackSource::File(from)) => disk.roll_back(from, self.size())?,
                (Backend::Rbd(rbd), RollbackSource::Image { snapshot, id }) => {
                    rbd.roll_back(snapshot.as_deref(), id)?
                }
                _ => return Err(SnapshotError::Unsupported),
            }
            pause.next_wanted(Duration::ZERO).map_or(Ok(()), |_| Err(SnapshotError::Written))
        })
    }
}

/// `work` is told when the pause began.
fn while_paused<T>(
    pause: &Pause,
    announce: impl FnOnce(),
    work: impl FnOnce(Time) -> Result<T, SnapshotError>,
) -> Result<T, SnapshotError> {
    let (_resume, began) = (Resume(pause), Time::now());
    pause.check()?;
    announce();
    pause.await_quiesced()?;
    let outcome = work(began)?;
    pause.finish()?;
    Ok(outcome)
}
