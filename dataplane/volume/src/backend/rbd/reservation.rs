//! The record of an image's reservation, which only the lock's owner writes. A new owner reads it, and takes no
//! request until it is enforced.

use std::ffi::CStr;
use std::sync::Mutex;

use super::{ImageHandle, RbdError};
use crate::backend::locked;

const ATTRIBUTE: &CStr = c"rocewell.reservation";
/// Enough for the most registrants, with the longest names.
const BYTES_MAX: usize = 256 << 10;

#[derive(Default)]
struct Known {
    text: String,
    /// Counts the times that it was found to be another than this gateway had left.
    version: u64,
    enforced: u64,
    /// A write has failed, and may have reached the image.
    is_in_doubt: bool,
}

#[derive(Default)]
pub(super) struct ReservationRecord(Mutex<Known>);

impl ReservationRecord {
    /// Once the last owner has been blocklisted, or has let go.
    pub fn take_over(&self, image: &ImageHandle) -> Result<(), RbdError> {
        let text = image.client.long_attribute(&image.id, ATTRIBUTE, BYTES_MAX)?;
        let mut known = locked(&self.0);
        if known.is_in_doubt || known.text != text {
            (known.text, known.version, known.is_in_doubt) = (text, known.version + 1, false);
        }
        Ok(())
    }

    pub fn is_enforced(&self) -> bool {
        let known = locked(&self.0);
        known.enforced == known.version
    }

    pub fn get(&self, seen: Option<u64>) -> Option<(u64, String)> {
        let known = locked(&self.0);
        (seen != Some(known.version)).then(|| (known.version, known.text.clone()))
    }

    pub fn set_enforced(&self, version: u64) {
        locked(&self.0).enforced = version;
    }

    /// The caller has a permit, so the image stays ours, or the write is refused.
    pub fn save(&self, image: &ImageHandle, version: u64, text: String) -> Result<(), RbdError> {
        if locked(&self.0).version != version {
            return Err(RbdError::NotOwner);
        }
        locked(&self.0).is_in_doubt = true;
        image.client.set_attribute(&image.id, ATTRIBUTE, &text)?;
        let mut known = locked(&self.0);
        (known.text, known.is_in_doubt) = (text, false);
        Ok(())
    }
}
