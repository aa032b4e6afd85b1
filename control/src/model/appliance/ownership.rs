//! Which RBD images this gateway owns, in words.

use rocewell_boundary::{Ownership, VolumeView};

use super::Appliance;

impl Appliance {
    /// `None` unless it is an RBD volume that is open.
    pub fn ownership(&self, volume: &str) -> Option<&Ownership> {
        self.volume_view(volume)?.ownership.as_ref()
    }
}

/// The volume's state and the reason for it, unless hosts are served here.
pub fn unavailability(ownership: &Ownership) -> Option<(&'static str, String)> {
    let reason = match (&ownership.error, &ownership.holder) {
        _ if ownership.is_stalled => return Some(("stalled", "the Ceph cluster does not answer".into())),
        _ if ownership.is_owner || ownership.is_undecided => return None,
        (Some(error), _) => error.clone(),
        (None, Some(holder)) => format!("{holder} owns the image"),
        (None, None) => {
            "nobody owns the image; a gateway takes only those that it exports, unless it is drained".into()
        }
    };
    Some(("standby", reason))
}

/// Whether it is a problem that hosts are not served here.
pub fn is_faulty(ownership: &Ownership) -> bool {
    ownership.is_stalled || ownership.error.is_some()
}

pub(super) fn log_change(before: Option<&VolumeView>, VolumeView { name, ownership, .. }: &VolumeView) {
    let Some(ownership) = ownership else { return };
    let has_changed = before.and_then(|view| view.ownership.as_ref()) != Some(ownership);
    match unavailability(ownership) {
        _ if !has_changed || ownership.is_undecided => {}
        None => log::info!("volume {name} is online: this gateway owns its image"),
        Some(_) if is_faulty(ownership) => {}
        Some((state, reason)) => log::info!("volume {name} is {state}: {reason}"),
    }
}
