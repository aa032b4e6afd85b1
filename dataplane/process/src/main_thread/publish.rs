//! Brings what exists towards what is desired, and tells the admin plane and control the result.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;

use rocewell_block::admin::{Catalog, Listener, ListenerKind, NamespaceEntry, Subsystem};
use rocewell_block::limits;
use rocewell_boundary::{
    Event, ExportSpec, GATEWAYS_MAX, GatewaySpec, LISTENERS_MAX, ListenerSpec, ListenerState, ListenerView,
    Referral, Transport, View,
};
use rocewell_core::CloseReason;

use super::MainThread;
use super::sessions::{DONE, volume_error};
use crate::cores::CoreEvent;
use crate::registry::{ConnectionKind, Entry};
use crate::volumes::{News, VolumeTable};

const _: () =
    assert!(limits::GATEWAYS_MAX == GATEWAYS_MAX && limits::PORTS_PER_GATEWAY as usize == LISTENERS_MAX);

impl MainThread {
    pub(super) fn reconcile(&mut self) {
        // A core runs its tasks in order, so these connections are closed before it is given the volume anew.
        for volume in self.volumes.refresh_images(&mut self.services, self.now) {
            self.admin.handle_fenced(&volume);
            self.pass_on_admin_outputs();
        }
        self.next_refresh = self.next_refresh.min(self.volumes.open_due(&mut self.services, self.now));
        self.volumes.store_descriptors(&mut self.services.supervisor);
        self.volumes.grow_due(&self.services, self.now);
        let is_in_use = |group| self.registry.iter().any(|(_, entry)| entry.kind().group() == Some(group));
        self.endpoints.reconcile(&self.desired.listeners, &mut self.services, is_in_use, self.now);
        for index in self.registry.indexes_where(|entry| !self.is_still_listened_for(entry)) {
            self.close(index, CloseReason::ListenerGone);
        }
        let images = self.volumes.load_images_reservations();
        for (uuid, reservation) in self.volumes.take_loaded_reservations() {
            self.admin.handle_stored(uuid.into_bytes(), reservation);
        }
        self.follow_rate_limits();
        self.review_sessions();

        let News { shown, views, removed } = self.volumes.take_news(&self.services.supervisor, self.now);
        self.publish_catalog(&shown);
        self.set_lock_policies();
        self.pass_on_admin_outputs();
        for (id, version) in images {
            let cores = &mut self.services.cores;
            cores.notify_after(0..cores.count(), move || CoreEvent::ImageReservationEnforced(id, version));
        }
        self.volumes.retire_leaving(&mut self.services);
        let (counters, removed_counters) = self.services.stats_region.take_changes();
        self.publish_view(View {
            volumes: views,
            removed_volumes: removed,
            counters,
            removed_counters,
            ..View::default()
        });
        for (request, outcome) in self.volumes.take_rescans() {
            self.reply(request, outcome.map_err(volume_error).and(DONE));
        }
    }

    pub(super) fn listener_spec(&self, name: &str) -> Option<&ListenerSpec> {
        self.desired.listeners.iter().find(|listener| listener.name == name)
    }

    fn is_still_listened_for(&self, entry: &Entry) -> bool {
        self.listener_spec(&entry.origin.listener).is_some_and(|listener| {
            let is_served = || self.endpoints.serving(listener, entry.origin.local).is_some();
            match (entry.kind(), listener.transport) {
                (ConnectionKind::Tcp, Transport::Tcp) => true,
                (ConnectionKind::Managed(_), Transport::Rdma { .. })
                | (ConnectionKind::Direct(..), Transport::Direct { .. })
                | (ConnectionKind::RdmaChannel(..), Transport::S3 { .. } | Transport::Direct { .. }) => {
                    is_served()
                }
                _ => false,
            }
        })
    }

    fn set_lock_policies(&self) {
        let offered = LazyCell::new(|| self.offered_volumes());
        self.volumes.set_lock_policies(|volume| offered.contains(volume));
    }

    /// Those in an export that is on a listener that is up.
    fn offered_volumes(&self) -> HashSet<&str> {
        let up = Vec::from_iter(self.desired.listeners.iter().filter(|it| self.is_up(it)).map(|it| &it.name));
        let is_on_one = |export: &&ExportSpec| export.access.listeners.iter().any(|name| up.contains(&name));
        let exports = self.desired.exports.iter().filter(is_on_one);
        exports.flat_map(|export| &export.namespaces).map(|each| each.volume.as_str()).collect()
    }

    fn is_up(&self, spec: &ListenerSpec) -> bool {
        match spec.transport {
            Transport::Tcp => !spec.is_pending && !self.endpoints.expand(spec.address.ip()).is_empty(),
            _ => matches!(self.endpoints.state_of(spec), ListenerState::Listening { .. }),
        }
    }

    /// `shown` has the volumes that hosts are to be shown otherwise than before.
    fn publish_catalog(&mut self, shown: &HashSet<String>) {
        let has_one = |export: &&ExportSpec| export.namespaces.iter().any(|it| shown.contains(&it.volume));
        for export in self.desired.exports.iter().take_while(|_| !shown.is_empty()).filter(has_one) {
            self.subsystems.remove(&export.name);
            self.catalog = None;
        }
        debug_assert!(self.desired.exports.iter().all(|export| {
            self.subsystems.get(&export.name).is_none_or(|kept| **kept == subsystem(export, &self.volumes))
        }));
        let GatewaySpec { id: gateway, ref referrals, .. } = self.desired.gateway;
        let rest = Catalog {
            subsystems: Vec::new(),
            listeners: self.desired.listeners.iter().filter_map(|listener| self.listener(listener)).collect(),
            keys: self.desired.keys.clone(),
            tls_hosts: self.desired.tls_hosts.clone(),
            gateway,
            referrals: referrals.iter().map(referral).collect(),
        };
        if self.catalog.as_ref() == Some(&rest) {
            return;
        }
        let subsystems = self.desired.exports.iter().map(|export| match self.subsystems.get(&export.name) {
            Some(kept) => kept.clone(),
            None => {
                let new = Arc::new(subsystem(export, &self.volumes));
                self.subsystems.insert(export.name.clone(), new.clone());
                new
            }
        });
        self.admin.handle_catalog(Catalog { subsystems: subsystems.collect(), ..rest.clone() }, self.now);
        self.catalog = Some(rest);
    }

    /// `None` unless it is for NVMe.
    fn listener(&self, spec: &ListenerSpec) -> Option<Listener> {
        let kind = match spec.transport {
            Transport::Direct { .. } | Transport::S3 { .. } => return None,
            Transport::Tcp => ListenerKind::Tcp,
            Transport::Rdma { .. } => ListenerKind::Rdma,
        };
        let ListenerSpec { ref name, address, in_capsule_size: in_capsule, .. } = *spec;
        Some(Listener {
            name: name.clone(),
            kind,
            address,
            in_capsule,
            tls: spec.tls,
            is_up: self.is_up(spec),
        })
    }

    /// For a new control.
    pub(super) fn publish_whole_view(&mut self) {
        let (volumes, counters) = (self.volumes.views(), self.services.stats_region.groups());
        self.publish_view(View { volumes, counters, ..View::default() });
    }

    /// `news` has the volumes and counters that have changed, and nothing else.
    fn publish_view(&mut self, news: View) {
        let rdma = self.desired.listeners.iter().filter(|listener| listener.transport != Transport::Tcp);
        let rest = View {
            orphans: self.volumes.orphans.clone().unwrap_or_default(),
            draining: self.volumes.draining(),
            listeners: rdma
                .map(|spec| ListenerView { name: spec.name.clone(), state: self.endpoints.state_of(spec) })
                .collect(),
            registry: self.registry.view(),
            counter_help: self.services.stats_region.help(),
            notices: self.announced.iter().cloned().collect(),
            ..View::default()
        };
        if news != View::default() || self.view.as_ref() != Some(&rest) {
            let View { volumes, removed_volumes, counters, removed_counters, .. } = news;
            let view = View { volumes, removed_volumes, counters, removed_counters, ..rest.clone() };
            self.tell_control(&Event::View(view));
            self.view = Some(rest);
        }
    }
}

fn subsystem(export: &ExportSpec, volumes: &VolumeTable) -> Subsystem {
    let mut subsystem = Subsystem {
        nqn: export.nqn.clone(),
        serial: export.serial.clone(),
        model: export.model.clone(),
        namespaces: Default::default(),
        inaccessible: Default::default(),
        not_ready: Default::default(),
        successors: export.namespaces.iter().filter_map(|it| Some((it.nsid, it.known_to.clone()?))).collect(),
        access: export.access.clone(),
        is_settling: false,
    };
    for spec in &export.namespaces {
        let Some(showing) = volumes.showing(&spec.volume) else { continue };
        subsystem.is_settling |= showing.is_starting;
        subsystem.not_ready.extend(showing.is_size_stale.then_some(spec.nsid));
        let Some(entry) = showing.namespace.clone() else { continue };
        let volume = entry.volume.filter(|_| !spec.is_inaccessible);
        let read_only = entry.read_only || spec.read_only;
        subsystem.namespaces.insert(spec.nsid, NamespaceEntry { volume, read_only, ..entry });
        subsystem.inaccessible.extend((spec.is_inaccessible || !showing.is_accessible).then_some(spec.nsid));
    }
    subsystem
}

fn referral(referral: &Referral) -> (ListenerKind, SocketAddr) {
    (if referral.is_rdma { ListenerKind::Rdma } else { ListenerKind::Tcp }, referral.address)
}
