//! Volumes on a Ceph RBD image. `docs/reference/ceph.md` states what ownership guarantees.
//!
//! Each has a RADOS client to itself, as blocklisting ends a whole client. A client that has lost its image is
//! never used again: the volume is closed, and opened anew.

mod aio;
mod client;
mod error;
mod fence;
mod heartbeat;
mod lock_manager;
mod reservation;
mod rollback;
mod sharing;
mod sys;
mod unconfirmed;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rocewell_engine::Time;

pub(crate) use self::aio::RbdChannel;
pub use self::client::{ImageHandle, ImageSnapshot, RadosClient};
pub use self::error::RbdError;
pub(crate) use self::fence::{Fenced, Permit};
use self::lock_manager::OpenImage;
pub use self::lock_manager::{LockState, Role};
use crate::OpenError;
use crate::backend::locked;

/// The clusters that [`crate::Volumes::cluster_of`] tells apart.
pub const CLUSTERS_MAX: usize = 64;
const EXAMINE_TIMEOUT_SECONDS: u32 = 5;

/// Where an image is, and as whom to reach it.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct RbdImage {
    pub ceph_config: PathBuf,
    /// Without `client.` in front.
    pub user: String,
    pub pool: String,
    pub image: String,
}

/// How this gateway shares an image with others.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LockPolicy {
    /// What other gateways call this one.
    pub label: String,
    /// How long an owner may be silent before it is fenced.
    pub takeover: Duration,
    /// Whether to own the image, if no other does.
    pub wants_lock: bool,
}

impl RbdImage {
    /// The image's size, if it could be served. It changes nothing, and every wait is bounded.
    pub fn examine(&self, read_only: bool) -> Result<u64, RbdError> {
        let handle = self.open(true, EXAMINE_TIMEOUT_SECONDS)?;
        handle.require_settings(read_only)?;
        handle.size()
    }

    fn open(&self, read_only: bool, timeout_seconds: u32) -> Result<ImageHandle, RbdError> {
        let client = RadosClient::connect(&self.ceph_config, &self.user, &self.pool, timeout_seconds)?;
        ImageHandle::open(&client, &self.image, read_only)
    }
}

impl std::fmt::Display for RbdImage {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}/{}", self.pool, self.image)
    }
}

/// An open image, and the thread that looks after its lock. Dropping it gives the lock up.
pub struct Rbd {
    image: RbdImage,
    shared: Arc<OpenImage>,
    pub(crate) cluster: u16,
}

impl Rbd {
    /// Ceph's threads inherit the caller's CPUs.
    pub(crate) fn open(
        image: &RbdImage,
        block_size: u32,
        read_only: bool,
        on_change: impl FnMut() + Send + 'static,
    ) -> Result<Rbd, OpenError> {
        let handle = match image.open(false, RadosClient::NO_TIMEOUT) {
            // A key that may only read cannot watch the image, and so does not hear of a resize.
            Err(error) if read_only && error.is_refusal() => image.open(true, RadosClient::NO_TIMEOUT),
            opened => opened,
        }?;
        handle.require_settings(read_only)?;
        let size = handle.size()?;
        if size < block_size.into() {
            return Err(OpenError::TooSmall { path: image.to_string().into(), size });
        }
        let cluster = cluster_number(&handle.client.cluster_id);
        let shared = lock_manager::start(handle, size, read_only, on_change)?;
        Ok(Rbd { image: image.clone(), cluster, shared })
    }

    /// It lives until the image has been closed, which is some time after the volume has been dropped.
    pub fn liveness(&self) -> Weak<()> {
        Arc::downgrade(&self.shared.image.client.liveness)
    }

    pub(crate) fn fingerprint(&self) -> String {
        self.shared.image.fingerprint()
    }

    /// As last seen.
    pub(crate) fn size(&self) -> u64 {
        self.shared.size()
    }

    /// Makes the image at least `size` bytes, and returns its size.
    pub(crate) fn grow(&self, size: u64) -> Result<u64, RbdError> {
        if size <= self.size() {
            return Ok(self.size());
        }
        self.open_again()?.enlarge(size)?;
        self.shared.image.size()
    }

    /// Makes the image's snapshot `name`, which holds every write that has been answered, by whichever gateway.
    pub fn snapshot(&self, name: &str) -> Result<(), RbdError> {
        let permit = self.shared.fence.enter(Time::since_boot()).ok().filter(|_| !self.shared.read_only);
        if permit.is_some() {
            return self.shared.image.create_snapshot(name);
        }
        // No rollback begins while this is open.
        let other = self.open_again()?;
        if rollback::is_unfinished(&other)? {
            Err(RbdError::RollingBack)
        } else {
            other.create_snapshot(name)
        }
    }

    /// The record of the image's reservation, and its version, unless that is `seen`. It is empty if there is none.
    pub fn reservation_record(&self, seen: Option<u64>) -> Option<(u64, String)> {
        self.shared.reservation.get(seen)
    }

    /// Every core now refuses what this version of the record forbids.
    pub fn reservation_is_enforced(&self, version: u64) {
        self.shared.reservation.set_enforced(version);
        self.shared.unconfirmed.wake_manager();
    }

    /// Durably replaces the record, unless another gateway has since `version`. It blocks.
    pub fn save_reservation_record(&self, version: u64, text: String) -> Result<(), RbdError> {
        let _permit = self.shared.fence.enter(Time::since_boot()).map_err(|_| RbdError::NotOwner)?;
        self.shared.reservation.save(&self.shared.image, version, text)
    }

    /// With another client, which asks whoever has the lock. Ours might take that behind the lock manager's back.
    fn open_again(&self) -> Result<ImageHandle, RbdError> {
        let other = self.image.open(false, RadosClient::NO_TIMEOUT)?;
        if other.fingerprint() != self.fingerprint() {
            return Err(RbdError::Replaced);
        }
        other.fence_forgotten_owner().map(|()| other)
    }
}

/// By the order in which this process first met them.
fn cluster_number(id: &str) -> u16 {
    static MET: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let mut met = locked(&MET);
    let number = met.iter().position(|each| each == id).unwrap_or_else(|| {
        met.push(id.to_owned());
        met.len() - 1
    });
    (number % CLUSTERS_MAX) as u16
}
