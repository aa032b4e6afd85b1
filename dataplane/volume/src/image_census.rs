//! Counts the space that RBD images take. Unlike a file, an image cannot say so at once.

use std::time::{Duration, Instant};

use crate::{Allocation, ImageHandle, RadosClient, RbdError, RbdImage, Volume};

const TIMEOUT_SECONDS: u32 = 5;
/// A census is followed by a rest of so many times its own length, within these bounds.
const REST_FACTOR: u32 = 20;
const REST_MIN: Duration = Duration::from_secs(5);
const REST_MAX: Duration = Duration::from_secs(600);

/// It has clients of its own, so it keeps no volume open, and cannot touch an image's lock.
pub struct ImageCensus(Vec<(RbdImage, Allocation)>);

impl ImageCensus {
    /// Of the RBD volumes that have been opened or written since they were last in one, if there are any.
    pub fn of<'a>(volumes: impl Iterator<Item = &'a Volume>) -> Option<Self> {
        let stale = |volume: &Volume| {
            let (image, allocation) = (volume.image.as_ref()?, volume.layout().allocation.as_ref()?);
            allocation.take_stale().then(|| (image.clone(), allocation.clone()))
        };
        Some(Self(volumes.filter_map(stale).collect())).filter(|census| !census.0.is_empty())
    }

    /// It blocks, and then rests, so that the next may begin as soon as it returns.
    pub fn run(self) {
        let began = Instant::now();
        for (image, allocation) in self.0 {
            match count(&image) {
                Ok(bytes) => allocation.set(bytes),
                Err(_) => allocation.mark_stale(),
            }
        }
        std::thread::sleep((began.elapsed() * REST_FACTOR).clamp(REST_MIN, REST_MAX));
    }
}

fn count(image: &RbdImage) -> Result<u64, RbdError> {
    let client = RadosClient::connect(&image.ceph_config, &image.user, &image.pool, TIMEOUT_SECONDS)?;
    ImageHandle::open(&client, &image.image, true)?.written_since(None, true)
}
