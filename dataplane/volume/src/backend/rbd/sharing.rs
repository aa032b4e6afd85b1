//! What a client that does maintenance must know of the others that have the image open.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::heartbeat::Heartbeat;
use super::{ImageHandle, RadosClient, RbdError};

/// For a client that is closing the image, or has opened it for a moment's work.
const GRACE: Duration = Duration::from_secs(5);
/// Ceph forgets a dead client after 30 s, unless it has been told otherwise.
const SILENCE_MAX: Duration = Duration::from_secs(45);
const POLL: Duration = Duration::from_millis(50);

impl ImageHandle {
    /// The lock's owner does what this is asked to. If there is none, this has the lock until it is dropped.
    pub fn open_for_maintenance(client: &Arc<RadosClient>, id: &str) -> Result<Self, RbdError> {
        let image = Self::open_by_id(client, id)?;
        image.fence_forgotten_owner().map(|()| image)
    }

    /// librbd would break such a gateway's lock by itself, and blocklist it for only an hour.
    pub(super) fn fence_forgotten_owner(&self) -> Result<(), RbdError> {
        let Some(holder) = self.holder()? else { return Ok(()) };
        let is_gateway = Heartbeat::parse(&self.heartbeat()?).is_some_and(|last| last.address == holder);
        if is_gateway && self.has_forgotten(&holder)? { self.client.blocklist(&holder) } else { Ok(()) }
    }

    /// Whether Ceph has stopped hearing from the other client that has the lock.
    pub(super) fn has_forgotten(&self, holder: &str) -> Result<bool, RbdError> {
        let is_watching = self.other_watchers()?.iter().any(|address| address == holder);
        // One that has just closed the image has no watch either.
        Ok(!is_watching && self.holder()?.as_deref() == Some(holder))
    }

    /// Whether more than `expected` other clients keep it open. A silent one counts until Ceph has forgotten it,
    /// which this waits for.
    pub fn is_open_elsewhere(&self, expected: usize) -> Result<bool, RbdError> {
        let (began, mut have_answered) = (Instant::now(), false);
        while self.other_watchers()?.len() > expected {
            if have_answered || began.elapsed() >= SILENCE_MAX {
                return Ok(true);
            }
            have_answered = began.elapsed() >= GRACE && self.do_all_watchers_answer()?;
            thread::sleep(POLL);
        }
        Ok(false)
    }
}
