//! Brings what exists towards what is desired, and tells the admin plane and control the result.

use rocewell_block::target::CloseReason;
use rocewell_block::target::admin::{Catalog, Listener, ListenerKind, Subsystem};
use rocewell_boundary::{Event, ExportSpec, ListenerSpec, ListenerState, ListenerView, Transport, View};

use super::Housekeeper;
use crate::registry::{Carrier, Entry};

impl Housekeeper {
    pub(super) fn reconcile(&mut self) {
        self.next_look = self.next_look.min(self.volumes.open_due(&mut self.services, self.now));
        let is_in_use = |port| self.registry.iter().any(|(_, entry)| entry.carrier().port() == Some(port));
        self.endpoints.reconcile(&self.desired.listeners, &mut self.services, is_in_use, self.now);
        for key in self.registry.keys_where(|entry| !self.is_still_listened_for(entry)) {
            self.close(key, CloseReason::ListenerGone);
        }
        self.review_sessions();

        let subsystems = self.desired.exports.iter().map(|export| self.subsystem(export)).collect();
        let listeners =
            self.desired.listeners.iter().filter_map(|listener| self.listener(listener)).collect();
        self.admin.handle_catalog(Catalog { subsystems, listeners }, self.now);
        self.pass_on_admin_outputs();
        self.volumes.retire_leaving(&mut self.services);
        self.publish_view();
    }

    pub(super) fn listener_spec(&self, name: &str) -> Option<&ListenerSpec> {
        self.desired.listeners.iter().find(|listener| listener.name == name)
    }

    fn is_still_listened_for(&self, entry: &Entry) -> bool {
        self.listener_spec(&entry.origin.listener).is_some_and(|listener| {
            let is_served = || self.endpoints.serving(listener, entry.origin.local).is_some();
            match (entry.carrier(), listener.transport) {
                (Carrier::Tcp, Transport::Tcp) => true,
                (Carrier::Managed(_), Transport::Rdma { .. })
                | (Carrier::Direct(..), Transport::Direct { .. })
                | (Carrier::Conduit(..), Transport::S3 { .. } | Transport::Direct { .. }) => is_served(),
                _ => false,
            }
        })
    }

    fn subsystem(&self, export: &ExportSpec) -> Subsystem {
        let namespaces = export.namespaces.iter();
        Subsystem {
            nqn: export.nqn.clone(),
            serial: export.serial.clone(),
            namespaces: namespaces
                .clone()
                .filter_map(|spec| Some((spec.nsid, self.volumes.namespace(&spec.volume)?)))
                .collect(),
            listeners: export.listeners.clone(),
            hosts: export.hosts.clone(),
            is_settling: namespaces.into_iter().any(|spec| self.volumes.is_settling(&spec.volume, self.now)),
        }
    }

    /// `None` unless it is for NVMe.
    fn listener(&self, spec: &ListenerSpec) -> Option<Listener> {
        let (kind, is_up) = match spec.transport {
            Transport::Direct { .. } | Transport::S3 { .. } => return None,
            Transport::Tcp => {
                (ListenerKind::Tcp, !spec.is_pending && !self.endpoints.expand(spec.address.ip()).is_empty())
            }
            Transport::Rdma { .. } => {
                (ListenerKind::Rdma, matches!(self.endpoints.state_of(spec), ListenerState::Listening { .. }))
            }
        };
        Some(Listener {
            name: spec.name.clone(),
            kind,
            address: spec.address,
            in_capsule: spec.in_capsule_size,
            is_up,
        })
    }

    pub(super) fn publish_view(&mut self) {
        let rdma = self.desired.listeners.iter().filter(|listener| listener.transport != Transport::Tcp);
        let view = View {
            volumes: self.volumes.views(),
            draining: self.volumes.draining(),
            listeners: rdma
                .map(|spec| ListenerView { name: spec.name.clone(), state: self.endpoints.state_of(spec) })
                .collect(),
            registry: self.registry.view(),
            counters: self.services.board.groups(),
            notices: self.announced.iter().cloned().collect(),
        };
        if self.view.as_ref() != Some(&view) {
            self.tell_control(&Event::View(view.clone()));
            self.view = Some(view);
        }
    }
}
