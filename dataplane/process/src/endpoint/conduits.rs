//! What an endpoint does for object transfers.

use std::any::Any;

use rocewell_block::target::Key;
use rocewell_block::target::rdma::SetupError;
use rocewell_boundary::{CONDUIT_STAGING_BYTES, ConduitProgress, Place};
use rocewell_fabric::handshake::Preconnection;
use rocewell_fabric::{Fabric, Remote};
use rocewell_transfer::{CHUNKED_BYTES, Conduit, Job, Staging, Transfers};

use super::{AdmitError, On};
use crate::background::Disposable;
use crate::cores::{Cores, Route};
use crate::registry::Reserved;

const _: () = assert!(CONDUIT_STAGING_BYTES == CHUNKED_BYTES as u64);

/// A conduit's memory, and later its unconnected queue pair too, in the provider's own types.
pub type AnyStaging = Disposable<Box<dyn Any + Send>>;

type Unconnected<F> = (Preconnection<<F as Fabric>::QueuePair>, Staging<F>);

pub trait Conduits {
    /// Gives the work of making a conduit's memory, which can block.
    fn stager(&self, landing: Option<u32>) -> Box<dyn FnOnce() -> Result<AnyStaging, SetupError> + Send>;

    /// Adds a queue pair, for a peer that will begin with `psn`.
    fn preconnect(
        &self,
        entry: Reserved<'_>,
        staging: AnyStaging,
        core: usize,
        psn: u32,
    ) -> Result<(AnyStaging, ConduitProgress), AdmitError>;

    fn connect_conduit(
        &self,
        entry: Reserved<'_>,
        unconnected: AnyStaging,
        peer: &rocewell_fabric::Endpoint,
        core: usize,
        cores: &mut Cores,
    ) -> Result<(), AdmitError>;

    fn submit(&self, key: Key, job: Box<Job>, core: usize, cores: &mut Cores);
}

fn unwrap<T: 'static>(mut staging: AnyStaging) -> T {
    *staging
        .0
        .take()
        .and_then(|any| any.downcast().ok())
        .expect("an endpoint outlives the entries on its port")
}

fn wrap(staging: impl Any + Send) -> AnyStaging {
    Disposable(Some(Box::new(staging)))
}

impl<F: Fabric> Conduits for On<F> {
    fn stager(&self, landing: Option<u32>) -> Box<dyn FnOnce() -> Result<AnyStaging, SetupError> + Send> {
        let fabric = self.fabric.clone();
        Box::new(move || Staging::new(&fabric, landing.map(|bytes| bytes as usize)).map(wrap))
    }

    fn preconnect(
        &self,
        entry: Reserved<'_>,
        staging: AnyStaging,
        core: usize,
        psn: u32,
    ) -> Result<(AnyStaging, ConduitProgress), AdmitError> {
        let staging: Staging<F> = unwrap(staging);
        let shape = Conduit::shape(&staging, core);
        let queue_pair =
            Preconnection::admitted(&self.fabric, &staging.domain, shape, psn, |each| entry.may_use(each))?;
        let landing = staging.landing().map(|Remote { address, key }| Place { address, key });
        let opened = ConduitProgress::Opened { blob: queue_pair.blob(), landing };
        Ok((wrap((queue_pair, staging)), opened))
    }

    fn connect_conduit(
        &self,
        mut entry: Reserved<'_>,
        unconnected: AnyStaging,
        peer: &rocewell_fabric::Endpoint,
        core: usize,
        cores: &mut Cores,
    ) -> Result<(), AdmitError> {
        let (queue_pair, staging): Unconnected<F> = unwrap(unconnected);
        let queue_pair = queue_pair.finish(peer)?;
        entry.record(&queue_pair)?;
        let (conduit, port) = (Conduit::new(entry.key(), queue_pair, staging), self.port);
        cores.send(core, move |core| {
            let (transfers, mut premises) = core.tenant::<F, Transfers<F>>(port);
            transfers.attach(conduit, &mut premises);
        });
        entry.place(Route::to_tenant::<F, Transfers<F>>(core, port));
        Ok(())
    }

    fn submit(&self, key: Key, job: Box<Job>, core: usize, cores: &mut Cores) {
        let port = self.port;
        cores.send(core, move |core| {
            let (transfers, mut premises) = core.tenant::<F, Transfers<F>>(port);
            transfers.submit(key, job, &mut premises);
        });
    }
}
