//! What is wrong with a bucket that is still served.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::bodies::path_of;
use super::records::{Body, BodyId};
use super::{Bucket, Result, StoreError, cannot};

/// A disk that fails now and then passes most probes, so its failure is reported for long enough to be seen.
pub const FAILURE_HOLD: Duration = Duration::from_secs(60);
/// For one use of the disk, which may be the sync of a large body.
pub const STALL: Duration = Duration::from_secs(30);
const UNREADABLE_MAX: usize = 64;
const PROBE_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum HealthIssue {
    #[error("its disk is full")]
    Full,
    #[error("its disk is failing: {0}")]
    Failing(String),
    #[error("its disk has not answered for {} s", STALL.as_secs())]
    Stalled,
    #[error("an object's file, {file}, cannot be read: {cause}")]
    Unreadable { file: String, cause: String },
}

impl HealthIssue {
    fn of(error: &StoreError) -> Self {
        if error.is_full() { Self::Full } else { Self::Failing(error.to_string()) }
    }
}

/// Those that requests have met, until they are found to be over.
#[derive(Default)]
pub struct Failures(Mutex<Recorded>);

#[derive(Default)]
struct Recorded {
    latest: Option<(HealthIssue, Instant)>,
    /// With the offset that failed.
    unreadable: BTreeMap<BodyId, (Body, u64)>,
    /// When each use of the disk that is under way began.
    waiting: Vec<Instant>,
}

impl Failures {
    fn lock(&self) -> MutexGuard<'_, Recorded> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A check alone would miss a stalled disk, since the kernel answers it from its caches.
    pub fn timed<T>(&self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        self.lock().waiting.push(start);
        let outcome = work();
        let waiting = &mut self.lock().waiting;
        waiting.swap_remove(waiting.iter().position(|each| *each == start).expect("it was added"));
        outcome
    }

    pub fn note(&self, error: &StoreError) {
        self.lock().latest = Some((HealthIssue::of(error), Instant::now()));
    }

    pub fn note_unreadable(&self, body: Body, offset: u64) {
        let unreadable = &mut self.lock().unreadable;
        if unreadable.len() < UNREADABLE_MAX {
            unreadable.insert(body.id, (body, offset));
        }
    }
}

impl Bucket {
    /// To be called every second or so. After an error the bucket serves nothing more, and is to be opened again;
    /// but after [`StoreError::Unrescued`] it has the only copy of its index, and is to be checked again.
    pub fn check(&self, now: Instant) -> Result<Option<HealthIssue>> {
        self.index.check().and_then(|()| self.issue(now)).or_else(|error| {
            self.index.rescue()?;
            self.bodies.failures.note(&error);
            Ok(Some(HealthIssue::of(&error)))
        })
    }

    fn issue(&self, now: Instant) -> Result<Option<HealthIssue>> {
        let failures = &self.bodies.failures;
        if failures.lock().waiting.iter().any(|start| *start + STALL <= now) {
            return Ok(Some(HealthIssue::Stalled));
        }
        self.bodies.require_room(0)?;
        let latest = failures.lock().latest.clone();
        match &latest {
            Some((issue @ HealthIssue::Failing(_), time)) if now < *time + FAILURE_HOLD => {
                return Ok(Some(issue.clone()));
            }
            Some(_) if self.bodies.require_open().is_ok() => self.probe()?,
            _ => {}
        }
        failures.lock().latest.take_if(|found| Some(&*found) == latest.as_ref());
        let unreadable = Vec::from_iter(failures.lock().unreadable.values().copied());
        for (body, offset) in unreadable {
            let read = |file: std::fs::File| file.read_at(&mut [0], offset).map_err(cannot("read a body"));
            match self.bodies.read(body).and_then(read) {
                Err(error) if self.index.names(body.id)? => {
                    let (file, cause) = (path_of(body.id), error.to_string());
                    return Ok(Some(HealthIssue::Unreadable { file, cause }));
                }
                _ => failures.lock().unreadable.remove(&body.id),
            };
        }
        Ok(None)
    }

    /// All that a PUT does, for no key.
    fn probe(&self) -> Result<()> {
        self.try_file(&[0; PROBE_BYTES])?;
        self.index.write(|_| Ok(Ok::<_, Infallible>(()))).map(drop)
    }
}
