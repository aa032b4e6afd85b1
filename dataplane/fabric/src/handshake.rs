//! Connecting a queue pair over any other channel, for protocols that do without the connection manager.
//!
//! | Step | Side | Call |
//! |---|---|---|
//! | Preconnect | Active | [`Preconnection::new`], then send its [`blob`](Preconnection::blob) |
//! | Answer | Passive | [`answer`] with the peer's blob, then send [`blob_of`] the result |
//! | Finish | Active | [`Preconnection::finish`] with the peer's blob |
//!
//! No work has been posted before the end, so to clean up after a failure is to drop what one holds. A step
//! that fails has done that already.

use std::net::IpAddr;

use rocewell_wire::blob::{BlobError, ConnectionBlob};
use zerocopy::IntoBytes;

use crate::{Endpoint, Fabric, FabricError, Incarnation, QueuePair, QueuePairShape, ReadDepths};

/// How many queue pairs [`answer`] makes in search of one that may be used.
const ATTEMPTS: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("the connection blob is unusable: {0}")]
    Blob(#[from] BlobError),
    #[error("the connection blob names {named}, but came from {sender}")]
    ThirdParty { named: IpAddr, sender: IpAddr },
    #[error("that first sequence number was used too recently; choose one at random")]
    Retired,
    #[error(transparent)]
    Fabric(#[from] FabricError),
}

/// A queue pair that waits for its peer's answer.
pub struct Preconnection<Q>(Q);

impl<Q: QueuePair> Preconnection<Q> {
    pub fn new<F: Fabric<QueuePair = Q>>(
        fabric: &F,
        domain: &F::Domain,
        shape: QueuePairShape,
    ) -> Result<Self, FabricError> {
        fabric.create_queue_pair(domain, shape).map(Self)
    }

    pub fn blob(&self) -> Vec<u8> {
        blob_of(&self.0)
    }

    pub fn finish(mut self, peer: &Endpoint) -> Result<Q, HandshakeError> {
        self.0.connect(peer)?;
        Ok(self.0)
    }
}

/// A queue pair that is connected to `peer`, in an incarnation that `admit` has accepted.
pub fn answer<F: Fabric>(
    fabric: &F,
    domain: &F::Domain,
    shape: QueuePairShape,
    peer: &Endpoint,
    admit: impl Fn(Incarnation) -> bool,
) -> Result<F::QueuePair, HandshakeError> {
    // Kept until the end, or a device could hand the same number out again.
    let mut refused = Vec::new();
    while refused.len() < ATTEMPTS {
        let queue_pair = Preconnection::new(fabric, domain, shape)?;
        if admit(Incarnation { number: queue_pair.0.endpoint().queue_pair_number, psn: peer.first_psn }) {
            return queue_pair.finish(peer);
        }
        refused.push(queue_pair);
    }
    Err(HandshakeError::Retired)
}

pub fn blob_of(queue_pair: &dyn QueuePair) -> Vec<u8> {
    let own = queue_pair.endpoint();
    let mut blob = ConnectionBlob::new(own.address);
    blob.flags = if own.is_soft { ConnectionBlob::SOFT } else { 0 };
    (blob.initiator_reads, blob.responder_reads) = (own.reads.initiator, own.reads.responder);
    (blob.queue_pair_number, blob.first_psn) = (own.queue_pair_number.into(), own.first_psn.into());
    blob.mtu = own.mtu.into();
    blob.as_bytes().to_vec()
}

/// Reads a blob that came from `sender`. It may name no other machine, or anyone could aim us at one.
pub fn read_blob(blob: &[u8], sender: IpAddr) -> Result<Endpoint, HandshakeError> {
    let (blob, sender) = (ConnectionBlob::parse(blob)?, sender.to_canonical());
    let named = blob.address();
    if named != sender && !(named.is_loopback() && sender.is_loopback()) {
        return Err(HandshakeError::ThirdParty { named, sender });
    }
    Ok(Endpoint {
        address: named,
        queue_pair_number: blob.queue_pair_number.get(),
        first_psn: blob.first_psn.get(),
        mtu: blob.mtu.get(),
        reads: ReadDepths { initiator: blob.initiator_reads, responder: blob.responder_reads },
        is_soft: blob.flags & ConnectionBlob::SOFT != 0,
    })
}
