//! Says which RBD images this gateway should own, and follows which it does.

use std::sync::Weak;

use rocewell_boundary::{Diagnosis, GatewaySpec, Ownership, Service};
use rocewell_engine::Time;
use rocewell_volume::{LockPolicy, Rbd, Role};

use super::{Entry, OpenVolume, State, TRIED_AGAIN, VolumeTable, is_rbd};
use crate::context::Services;

impl OpenVolume {
    /// Any volume but an RBD one is always ours.
    pub fn role(&self) -> Role {
        self.lock_state.as_ref().map_or(Role::Owner, |lock| lock.role)
    }

    /// A lone appliance may be waiting out its own predecessor, and its hosts have no other path.
    pub(super) fn is_about_to_be_owned(&self, gateway: &GatewaySpec) -> bool {
        self.lock_state.as_ref().is_some_and(|lock| match lock.role {
            Role::Standby => !gateway.is_drained && (lock.holder.is_none() || gateway.id.is_none()),
            role => role == Role::Undecided,
        })
    }

    /// Whether hosts should send their commands here.
    pub fn is_accessible(&self) -> bool {
        self.lock_state.as_ref().is_none_or(|lock| lock.role == Role::Owner && !lock.is_stalled)
    }
}

impl Entry {
    fn rbd(&self) -> Option<&Rbd> {
        self.open()?.volume.rbd()
    }

    /// Whether another gateway may have told hosts of a larger size than this one knows.
    pub(super) fn is_size_stale(&self, gateway: &GatewaySpec) -> bool {
        let is_stale = |open: &OpenVolume| {
            !open.is_accessible() && open.lock_state.as_ref().is_some_and(|it| it.is_size_stale)
        };
        gateway.id.is_some() && is_rbd(&self.spec) && self.served().is_none_or(is_stale)
    }

    pub(super) fn ownership(&self) -> Option<Ownership> {
        let lock_state = self.open()?.lock_state.as_ref()?;
        Some(Ownership {
            is_owner: matches!(lock_state.role, Role::Owner | Role::Leaving),
            is_undecided: lock_state.role == Role::Undecided,
            is_stalled: lock_state.is_stalled,
            holder: lock_state.holder.clone(),
            error: lock_state.trouble.clone(),
        })
    }
}

impl VolumeTable {
    /// Returns the volumes that have lost their images. They open again in a moment, so their hosts must be cut
    /// off first.
    #[must_use]
    pub fn refresh_images(&mut self, services: &mut Services, now: Time) -> Vec<String> {
        let mut lost = Vec::new();
        for (name, entry) in self.entries.iter_mut().filter(|(_, entry)| is_rbd(&entry.spec)) {
            let State::Open(open) = &mut entry.state else { continue };
            let Some(lock_state) = open.volume.rbd().map(Rbd::lock_state) else { continue };
            if lock_state.role == Role::Lost {
                lost.push((name.clone(), lock_state.trouble.unwrap_or_default()));
                continue;
            }
            let before = (open.lock_state.replace(lock_state), open.size);
            open.volume.follow_image();
            open.follow_growth(services);
            entry.is_settled &= before.0 == open.lock_state && before.1 == open.size;
        }
        for (name, cause) in &lost {
            self.withdraw(name, Some(Diagnosis::new(cause, TRIED_AGAIN).into()), now);
        }
        lost.into_iter().map(|(name, _)| name).collect()
    }

    /// A gateway leaves an image to the others unless hosts can reach it here.
    pub fn set_lock_policies(&self, is_offered: impl Fn(&str) -> bool) {
        let gateway = &self.gateway;
        for (name, entry) in self.entries.iter().filter(|(_, entry)| is_rbd(&entry.spec)) {
            let Some(rbd) = entry.rbd() else { continue };
            // Otherwise it would call itself a standby, a moment before it has its identity. One that is withheld
            // needs a policy to be rolled back.
            let is_awaited =
                entry.served().is_none() && !matches!(entry.spec.service, Service::Inaccessible { .. });
            if is_awaited && entry.open().is_some_and(|open| open.role() == Role::Undecided) {
                continue;
            }
            let wants_lock = !gateway.is_drained && entry.served().is_some() && is_offered(name);
            let (label, takeover) = (gateway.label.clone(), gateway.takeover);
            rbd.set_policy(LockPolicy { label, takeover, wants_lock });
        }
    }

    /// Every core has made progress.
    pub fn report_progress(&self) {
        self.entries.values().filter_map(Entry::rbd).for_each(Rbd::report_progress);
    }

    pub fn hand_over(&self, name: &str) -> Result<(), String> {
        self.entries.get(name).and_then(Entry::rbd).map(Rbd::hand_over).ok_or_else(|| "it is not open".into())
    }

    /// For the end of the process: a standby would otherwise wait for the takeover time, and Ceph's tools for a
    /// watcher that never answers. Returns what lives until each image is closed.
    pub fn close_images(&mut self) -> Vec<Weak<()>> {
        self.set_lock_policies(|_| false);
        let images = self.entries.values().filter(|entry| is_rbd(&entry.spec));
        let images_open = images.clone().filter_map(Entry::rbd).map(Rbd::liveness).collect();
        let names = Vec::from_iter(images.map(|entry| entry.spec.name.clone()));
        names.iter().for_each(|name| self.remove(name));
        images_open
    }
}
