//! Which RBD images this gateway owns, in words.

use std::collections::HashMap;

use rocewell_boundary::Ownership;

use super::Appliance;

impl Appliance {
    /// `None` unless it is an RBD volume that is open.
    pub fn ownership(&self, volume: &str) -> Option<&Ownership> {
        self.dataplane.as_ref()?.ownerships.get(volume)
    }
}

/// The volume's state and the reason for it, unless hosts are served here.
pub fn hindrance(ownership: &Ownership) -> Option<(&'static str, String)> {
    let reason = match (&ownership.trouble, &ownership.holder) {
        _ if ownership.is_stalled => return Some(("stalled", "the Ceph cluster does not answer".into())),
        _ if ownership.is_owner || ownership.is_undecided => return None,
        (Some(trouble), _) => trouble.clone(),
        (None, Some(holder)) => format!("{holder} owns the image"),
        (None, None) => {
            "nobody owns the image; a gateway takes only those that it exports, unless it is drained".into()
        }
    };
    Some(("standby", reason))
}

pub(super) fn log_changes(before: &HashMap<String, Ownership>, after: &HashMap<String, Ownership>) {
    for (name, ownership) in
        after.iter().filter(|&(name, now)| before.get(name) != Some(now) && !now.is_undecided)
    {
        let is_amiss = ownership.is_stalled || ownership.trouble.is_some();
        match hindrance(ownership) {
            None => log::info!("volume {name} is online: this gateway owns its image"),
            Some((state, reason)) if is_amiss => log::warn!("volume {name} is {state}: {reason}"),
            Some((state, reason)) => log::info!("volume {name} is {state}: {reason}"),
        }
    }
}
