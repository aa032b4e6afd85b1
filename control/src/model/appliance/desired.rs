//! The config and the saved state, as the dataplane is told them.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use rocewell_boundary::{
    Backend, Command, Desired, ExportSpec, GatewaySpec, ListenerSpec, ListenerState, NamespaceSpec, Provider,
    Referral, Release, Service, Transport, Tuning, VolumeSpec,
};
use rocewell_config::{self as config, CephName, Config, Export, Listener, Namespace, Protocol, Volume};
use rocewell_volume::RbdImage;

use super::{Appliance, ListenerEntry};
use crate::model::bindings::Binding;
use crate::model::scope::Scope;
use crate::model::state::{State, Unfinished};
use crate::model::{identity, inventory};

const _: () = assert!(config::NSID_MAX as usize == rocewell_boundary::VOLUMES_MAX);
const _: () = assert!(config::GATEWAYS_MAX == rocewell_boundary::GATEWAYS_MAX as u32);
const _: () = assert!(config::LISTENERS_MAX == rocewell_boundary::LISTENERS_MAX);

impl Appliance {
    /// Tells the dataplane what differs from all that it has been told on this link.
    pub(super) fn send_desired(&mut self, scope: &Scope) {
        let releases_all = std::mem::take(&mut self.releases_all);
        let desired = self.desired(releases_all, scope);
        match &mut self.applied {
            Some(applied) if !scope.is_all => {
                let amendment =
                    applied.amendment(desired, |it| scope.has_volume(it), |it| scope.has_export(it));
                if applied.is_changed_by(&amendment) {
                    applied.amend(amendment.clone());
                    self.to_dataplane.push((Command::Amend(amendment), Vec::new()));
                }
            }
            Some(applied) if *applied == desired => {}
            applied => self.to_dataplane.push((Command::Apply(applied.insert(desired).clone()), Vec::new())),
        }
        debug_assert_eq!(self.applied, Some(self.desired(releases_all, &Scope::all())), "{scope:?}");
    }

    /// Of the volumes and exports, it has only those within `scope`.
    fn desired(&self, releases_all: bool, scope: &Scope) -> Desired {
        let Self { config, state, .. } = self;
        let made = LazyCell::new(|| {
            HashSet::<_>::from_iter(scope.volumes_of(&state.made.volumes).map(|it| &it.name))
        });
        let volume = |each: &Volume| {
            let is_confined = match &each.placed_in {
                Some(pool) => state.made.pools.iter().any(|made| made.name == *pool),
                None => made.contains(&each.name),
            };
            let path = each.path.as_ref().filter(|_| is_confined);
            // A pool admits and makes its volumes' growth, and the dataplane follows.
            let size = match each.placed_in {
                Some(_) => self.pools.stored(each).map(|stored| stored.size),
                None => each.size.map(|size| size.0),
            };
            volume_spec(
                each,
                size,
                state,
                self.service(each),
                path.map(|path| inventory::confinement(config, path)),
            )
        };
        let deleted = state.unfinished.iter().filter_map(|task| match task {
            Unfinished::Deletion { volume, .. } => Some(volume.to_string()),
            Unfinished::Creation { .. } | Unfinished::Rollback { .. } => None,
        });
        // The first listener on an address sets the terms of its RDMA.
        let mut listeners = Vec::from_iter(&self.listeners);
        listeners.sort_by_key(|each| each.config.protocol == Protocol::S3 && each.config.follows_others());
        let volumes = scope.volumes_of(&config.volumes).filter(|each| self.is_made(each));
        Desired {
            volumes: volumes.map(volume).map(|spec| (spec.name.clone(), spec)).collect(),
            release: Release { is_all: releases_all, volumes: deleted.collect() },
            exports: scope.exports_of(&config.exports).map(|(_, export)| self.export_spec(export)).collect(),
            listeners: listeners.into_iter().filter_map(listener).collect(),
            gateway: gateway(config, state),
            keys: self.keys.clone(),
            tls_hosts: self.tls_keys.iter().map(|(host, it)| (host.clone(), it.key.id())).collect(),
        }
    }

    fn export_spec(&self, export: &Export) -> ExportSpec {
        let (saved, nqn) = (&self.state.exports[&export.name], export.nqn().to_string());
        let bindings = self.state.bindings.get(&nqn);
        let namespace = |&Namespace { ref name, read_only, .. }: &Namespace| {
            let nsid = saved.nsids[name];
            let binding = bindings.and_then(|bindings| bindings.get(&nsid));
            let known_to = binding.and_then(Binding::known_to).cloned();
            // An NSID in conflict goes on showing what hosts know there, as inaccessible, so that their I/O waits.
            let conflict = self.conflicts.iter().find(|it| it.address.0 == nqn && it.address.1 == nsid);
            let holder = conflict.map(|conflict| &conflict.holder);
            if let Some(holder) = holder
                && self.state.volumes.get(holder)?.uuid != binding?.uuid
            {
                return None;
            }
            let volume = holder.unwrap_or(name).to_string();
            Some(NamespaceSpec { nsid, volume, read_only, is_inaccessible: holder.is_some(), known_to })
        };
        ExportSpec {
            name: export.name.to_string(),
            serial: saved.serial.to_string(),
            model: export.model.as_ref().map(ToString::to_string),
            namespaces: export.volumes.iter().filter_map(namespace).collect(),
            access: self.access[&nqn].clone(),
            nqn,
        }
    }
}

/// Referrals to its own listeners are left out, so that all gateways can have one list.
fn gateway(config: &Config, state: &State) -> GatewaySpec {
    let is_own = |other: &config::Referral| {
        config.listeners.iter().any(|own| own.protocol == other.protocol && own.address == other.address)
    };
    let referrals = config.gateway.referrals.iter().filter(|referral| !is_own(referral));
    let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
    GatewaySpec {
        id: config.gateway.id.map(|id| id as u16),
        label: match config.gateway.id {
            Some(id) => format!("gateway {id} on {machine}"),
            None => format!("the appliance on {machine}"),
        },
        takeover: Duration::from_secs(config.gateway.takeover_seconds.into()),
        is_drained: state.is_drained,
        referrals: referrals
            .map(|each| Referral { is_rdma: each.protocol == Protocol::NvmeRdma, address: each.address.0 })
            .collect(),
    }
}

fn volume_spec(
    volume: &Volume,
    size: Option<u64>,
    state: &State,
    service: Service,
    confined_to: Option<PathBuf>,
) -> VolumeSpec {
    let is_pools = volume.placed_in.is_some();
    let backend = match volume.backend {
        config::Backend::Ram => {
            Backend::Ram { size: size.unwrap_or_default(), preload: volume.preload.clone() }
        }
        config::Backend::Null => Backend::Null { size: size.unwrap_or_default() },
        config::Backend::File => Backend::File {
            path: volume.path.clone().unwrap_or_default(),
            size,
            may_create: !is_pools && !identity::had_file(volume, state),
            overcommit: is_pools || volume.overcommit,
            confined_to,
        },
        config::Backend::Rbd => Backend::Rbd(rbd_image(volume)),
        config::Backend::Pool => unreachable!("a valid config has each volume's pool"),
    };
    let (name, block_size) = (volume.name.to_string(), volume.block_size.0 as u32);
    let Volume { read_only, write_cache, max_iops, .. } = *volume;
    let max_bandwidth = volume.max_bandwidth.map(|size| size.0);
    VolumeSpec { name, backend, block_size, read_only, write_cache, max_iops, max_bandwidth, service }
}

pub fn rbd_image(volume: &Volume) -> RbdImage {
    RbdImage {
        ceph_config: volume.ceph_config().to_owned(),
        user: volume.ceph_user().to_owned(),
        pool: volume.pool.iter().map(CephName::as_str).collect(),
        image: volume.image.iter().map(CephName::as_str).collect(),
    }
}

/// `None` for one that control serves by itself.
fn listener(ListenerEntry { config: listener, name, state, .. }: &ListenerEntry) -> Option<ListenerSpec> {
    let ((provider, tuning), send_with_invalidate) =
        (rdma_settings(listener), listener.send_with_invalidate());
    let transport = match listener.protocol {
        Protocol::NvmeRdma => Transport::Rdma { provider, send_with_invalidate, tuning },
        Protocol::Direct => Transport::Direct { provider, tuning },
        Protocol::NvmeTcp => Transport::Tcp,
        Protocol::S3 => listener.rdma_ip().and(Some(Transport::S3 { provider, tuning }))?,
    };
    let address = listener.address.0;
    Some(ListenerSpec {
        name: name.to_string(),
        transport,
        address: listener.rdma_address.map_or(address, |ip| (ip, address.port()).into()),
        in_capsule_size: listener.in_capsule_size.0 as u32,
        tls: super::access::tls_mode(listener),
        default_export: listener.default_export.as_ref().map(ToString::to_string),
        is_pending: transport == Transport::Tcp && matches!(state, ListenerState::Pending { .. }),
    })
}

/// A listener's provider and RoCE settings. The config has checked their ranges.
pub fn rdma_settings(listener: &Listener) -> (Provider, Tuning) {
    let provider = match listener.provider() {
        config::Provider::Auto => Provider::Auto,
        config::Provider::Verbs => Provider::Verbs,
        config::Provider::Soft => Provider::Soft,
    };
    let byte = |value: Option<u32>| value.map(|value| value as u8);
    let tuning = Tuning {
        traffic_class: listener.traffic_class(),
        service_level: byte(listener.service_level),
        hop_limit: byte(listener.hop_limit),
        ack_timeout: byte(listener.ack_timeout),
        retry_count: byte(listener.retry_count),
        rnr_retry_count: byte(listener.rnr_retry_count),
        read_depth: byte(listener.read_depth),
        completion_queue_depth: listener.completion_queue_depth,
        relaxed_ordering: Some(listener.relaxed_ordering()),
        shared_receives: Some(listener.shared_receives()),
    };
    (provider, tuning)
}
