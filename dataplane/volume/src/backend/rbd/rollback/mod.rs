//! Rolls an image back under its lock. Whoever has the lock finishes a rollback that has begun, before it serves.
//!
//! The owner writes its proposal and then lists the watchers. Any client that a rollback would harm watches the image
//! and then reads the record. So one of the two sees the other.

mod record;
mod restore;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TryRecvError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use self::record::{Record, Stage};
use self::restore::restore;
use super::heartbeat::PERIOD;
use super::lock_manager::OpenImage;
use super::{ImageHandle, RadosClient, Rbd, RbdError, Role};
use crate::backend::locked;

/// After this, the caller is told to ask again.
const LOCK_WAIT_MAX: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(5);
const OPEN_ELSEWHERE: &str = "another gateway or Ceph client has its image open; close it there first";
const INTERRUPTED: &str = "it was interrupted before it had changed anything; ask again if you still want it";

type Outcome = Result<(), RbdError>;

struct Rollback {
    snapshot: Option<String>,
    id: String,
}

/// From [`Rbd::roll_back`] to the lock manager.
#[derive(Default)]
pub(super) struct RollbackQueue {
    one_at_a_time: Mutex<()>,
    waiting: Mutex<Option<(Rollback, SyncSender<Outcome>)>>,
}

impl RollbackQueue {
    pub fn is_waiting(&self) -> bool {
        locked(&self.waiting).is_some()
    }
}

impl Rbd {
    /// Makes the image what a snapshot holds, at its present size. `id` is the same for every attempt: a rollback that
    /// any gateway has finished is not done again. Without a snapshot, it only finishes one that has begun.
    ///
    /// It needs a [policy](Self::set_policy), and takes the lock whatever that says. After any error but
    /// [`RbdError::NotBegun`], ask again.
    pub fn roll_back(&self, snapshot: Option<&str>, id: &str) -> Outcome {
        if self.shared.read_only {
            return Err(RbdError::NotBegun("it is read-only".into()));
        }
        let (queue, (reply, answer)) = (&self.shared.rollback, mpsc::sync_channel(1));
        let _alone = locked(&queue.one_at_a_time);
        *locked(&queue.waiting) =
            Some((Rollback { snapshot: snapshot.map(Into::into), id: id.into() }, reply));
        self.shared.unconfirmed.wake_manager();
        let began = Instant::now();
        loop {
            match answer.recv_timeout(PERIOD) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Disconnected) => return Err(RbdError::LockBroken),
                Err(RecvTimeoutError::Timeout) if !queue.is_waiting() => continue,
                Err(RecvTimeoutError::Timeout) => {}
            }
            let outcome = self.outcome_without_lock(id, began).transpose();
            if let Some(outcome) = outcome.filter(|_| locked(&queue.waiting).take().is_some()) {
                return outcome;
            }
        }
    }

    /// `None` while there is reason to wait for the lock.
    fn outcome_without_lock(&self, id: &str, began: Instant) -> Result<Option<()>, RbdError> {
        let image = &self.shared.image;
        let record = || Record::read(&image.client, &image.id);
        if record()?.has_finished(id) {
            Ok(Some(()))
        } else if !record()?.has_begun(id) && image.is_open_elsewhere(0)? && !record()?.has_begun(id) {
            Err(RbdError::NotBegun(OPEN_ELSEWHERE.into()))
        } else if began.elapsed() >= LOCK_WAIT_MAX || self.lock_state().role == Role::Lost {
            Err(RbdError::RollingBack)
        } else {
            Ok(None)
        }
    }
}

impl RadosClient {
    /// The snapshot that an unfinished rollback of this image needs.
    pub fn rollback_source(&self, image_id: &str) -> Result<Option<String>, RbdError> {
        match Record::read(self, image_id).map(|record| record.stage) {
            Ok(Stage::Begun(snapshot)) => Ok(Some(snapshot)),
            Err(error) if error.errno() != Some(libc::ENOENT) => Err(error),
            _ => Ok(None),
        }
    }
}

pub(super) fn is_unfinished(image: &ImageHandle) -> Result<bool, RbdError> {
    match Record::read(&image.client, &image.id) {
        Err(RbdError::RollbackFormat) => Ok(true),
        record => Ok(record?.stage != Stage::Idle),
    }
}

/// The lock manager's part. Another thread does the work, so that the heartbeat goes on.
#[derive(Default)]
pub(super) struct RollbackDriver {
    is_unfinished: bool,
    worker: Option<Worker>,
    /// Why the latest attempt failed, and when.
    failure: Option<(String, Instant)>,
}

struct Worker {
    outcome: Receiver<Outcome>,
    /// `None` if it only finishes what another has begun.
    reply: Option<SyncSender<Outcome>>,
    is_cancelled: Arc<AtomicBool>,
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.is_cancelled.store(true, SeqCst);
    }
}

impl RollbackDriver {
    /// Call it with the lock, once the last owner can write no more.
    pub fn take_over(&mut self, image: &ImageHandle) -> Outcome {
        (self.is_unfinished, self.failure) = (is_unfinished(image)?, None);
        Ok(())
    }

    pub fn trouble(&self) -> Option<String> {
        match (&self.failure, &self.worker) {
            (Some((cause, _)), _) => Some(format!("its rollback is unfinished: {cause}")),
            (None, Some(Worker { reply: None, .. })) => {
                Some("it is finishing a rollback that was cut short".into())
            }
            _ => None,
        }
    }

    /// Call it with the lock. It returns whether that must be kept, and the image not served.
    pub fn advance(&mut self, shared: &Arc<OpenImage>, wants_to_serve: bool) -> Result<bool, RbdError> {
        if let Some(worker) = &self.worker {
            let outcome = match worker.outcome.try_recv() {
                Err(TryRecvError::Empty) => {
                    worker.is_cancelled.fetch_or(worker.reply.is_none() && !wants_to_serve, SeqCst);
                    return Ok(true);
                }
                outcome => outcome.unwrap_or(Err(RbdError::RollingBack)),
            };
            self.is_unfinished = is_unfinished(&shared.image)?;
            let failure = outcome.as_ref().err().filter(|_| self.is_unfinished);
            self.failure = failure.map(|error| (error.to_string(), Instant::now()));
            _ = worker.reply.as_ref().map(|reply| reply.send(outcome));
            self.worker = None;
        }
        let is_asked = shared.rollback.is_waiting();
        if !(is_asked || self.is_unfinished && wants_to_serve) {
            self.failure = None;
            return Ok(false);
        }
        let is_due = is_asked || self.failure.as_ref().is_none_or(|(_, at)| at.elapsed() >= RETRY);
        if shared.fence.close() && is_due {
            self.worker = Some(Worker::start(shared.clone())?);
        }
        Ok(true)
    }
}

impl Worker {
    fn start(shared: Arc<OpenImage>) -> Result<Self, RbdError> {
        let (rollback, reply) = locked(&shared.rollback.waiting).take().unzip();
        let (report, outcome) = mpsc::sync_channel(1);
        let worker = Self { outcome, reply, is_cancelled: Arc::default() };
        let is_cancelled = worker.is_cancelled.clone();
        let work = move || {
            _ = report.send(carry_out(&shared.image, rollback, &is_cancelled));
            shared.unconfirmed.wake_manager();
        };
        thread::Builder::new().name("rbd-rollback".into()).spawn(work).map_err(RbdError::Thread)?;
        Ok(worker)
    }
}

fn carry_out(image: &ImageHandle, rollback: Option<Rollback>, is_cancelled: &AtomicBool) -> Outcome {
    let mut record = Record::read(&image.client, &image.id)?;
    finish(image, &mut record, is_cancelled)?;
    let Some(Rollback { snapshot, id }) = rollback.filter(|it| !record.has_begun(&it.id)) else {
        return Ok(());
    };
    let snapshot = snapshot.ok_or_else(|| RbdError::NotBegun(INTERRUPTED.into()))?;
    record.store(Stage::Proposed, image)?;
    if let Some(objection) = objection(image, &snapshot, &id)? {
        record.store(Stage::Idle, image)?;
        return Err(RbdError::NotBegun(objection.into()));
    }
    record.add(&id);
    record.store(Stage::Begun(snapshot), image)?;
    finish(image, &mut record, is_cancelled)
}

fn objection(image: &ImageHandle, snapshot: &str, id: &str) -> Result<Option<&'static str>, RbdError> {
    if image.is_open_elsewhere(0)? {
        return Ok(Some(OPEN_ELSEWHERE));
    }
    let (snapshots, size) = (image.snapshots()?, image.size()?);
    Ok(match snapshots.iter().find(|each| each.name == snapshot && !each.is_hidden) {
        None => Some("its image has no such snapshot"),
        Some(found) if found.size > size => Some("the snapshot is larger than the volume; grow that first"),
        Some(_) => (!Record::can_hold(snapshot, id)).then_some("the request is malformed"),
    })
}

fn finish(image: &ImageHandle, record: &mut Record, is_cancelled: &AtomicBool) -> Outcome {
    match &record.stage {
        Stage::Idle => return Ok(()),
        Stage::Proposed => {}
        Stage::Begun(snapshot) => restore(image, snapshot, is_cancelled)?,
    }
    record.store(Stage::Idle, image)
}
