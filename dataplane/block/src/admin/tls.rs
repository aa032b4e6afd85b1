//! Which queues must use TLS, and under which names.

use rocewell_auth::{RefusalCode, TlsDenied, check_tls};
use rocewell_core::{CloseReason, ConnectionIndex};
use rocewell_wire::nvme::Status;
use rocewell_wire::nvme::fabrics::DISCOVERY_NQN;

use super::denial::Denial;
use super::{AdminPlane, Catalog, Origin};

#[derive(Debug, thiserror::Error)]
enum Denied {
    #[error(transparent)]
    Rule(#[from] TlsDenied),
    #[error("its TLS identity is that of the host {0:?}")]
    OtherHost(String),
    #[error("its TLS identity is for the subsystem {0:?}")]
    OtherSubsystem(String),
    #[error("its TLS key was replaced after its handshake began")]
    KeyReplaced,
}

fn check(catalog: &Catalog, origin: &Origin, host: &str, subsystem: &str) -> Result<(), Denied> {
    match (&origin.tls, catalog.listener(&origin.listener)) {
        (Some(peer), _) if peer.host != host => Err(Denied::OtherHost(peer.host.clone())),
        (Some(peer), _) if peer.subsystem != subsystem => Err(Denied::OtherSubsystem(peer.subsystem.clone())),
        // Its connections are closing for that reason, and it takes no new controller.
        (_, None) => Ok(()),
        (peer, Some(listener)) => {
            let has_key = catalog.tls_hosts.contains_key(host);
            Ok(check_tls(listener.tls, has_key, peer.is_some(), subsystem == DISCOVERY_NQN)?)
        }
    }
}

/// Only for a queue that is connecting: a new key cuts off no host.
fn check_key(catalog: &Catalog, origin: &Origin) -> Result<(), Denied> {
    match &origin.tls {
        Some(peer) if peer.key.as_ref() != catalog.tls_hosts.get(&peer.host) => Err(Denied::KeyReplaced),
        _ => Ok(()),
    }
}

impl AdminPlane {
    /// For every queue's Connect, before it learns anything of the exports, and again when that is complete.
    pub(super) fn check_tls(
        &self,
        index: ConnectionIndex,
        host: &str,
        subsystem: &str,
    ) -> Result<(), Denial> {
        let origin = &self.queues[&index].origin;
        let checked = check(&self.catalog, origin, host, subsystem);
        checked.and_then(|()| check_key(&self.catalog, origin)).map_err(|denied| {
            let code = match denied {
                Denied::Rule(rule) => rule.into(),
                Denied::OtherHost(_) | Denied::OtherSubsystem(_) => RefusalCode::TlsIdentity,
                Denied::KeyReplaced => RefusalCode::WrongTlsKey,
            };
            Denial::temporary(Status::CONNECT_INVALID_HOST, code, denied)
        })
    }

    /// After a change of the catalog. A controller's I/O queues have passed the same check as its admin queue.
    pub(super) fn follow_tls(&mut self) {
        for controller in self.controllers.values_mut() {
            let origin = &self.queues[&controller.admin].origin;
            if check(&self.catalog, origin, &controller.host.nqn, controller.nqn()).is_err() {
                controller.disconnect(CloseReason::TlsChanged, &mut self.outputs);
            }
        }
    }
}
