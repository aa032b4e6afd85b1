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

use rocewell_wire::blob::{BlobError, ConnectionBlob, is_sender};
use rocewell_wire::roce::UDP_PORT;
use zerocopy::IntoBytes;

use crate::{Endpoint, Fabric, FabricError, Incarnation, QueuePair, QueuePairShape, ReadDepths, Result};

/// How many queue pairs are made in search of one that may be used.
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
    ) -> Result<Self> {
        fabric.create_queue_pair(domain, shape).map(Self)
    }

    /// One whose incarnation `admit` accepts, given the first sequence number that the peer will send.
    pub fn admitted<F: Fabric<QueuePair = Q>>(
        fabric: &F,
        domain: &F::Domain,
        shape: QueuePairShape,
        psn: u32,
        admit: impl Fn(Incarnation) -> bool,
    ) -> Result<Self, HandshakeError> {
        // Kept until the end, or a device could hand the same number out again.
        let mut refused = Vec::new();
        while refused.len() < ATTEMPTS {
            let candidate = Self::new(fabric, domain, shape)?;
            let own = candidate.0.endpoint();
            // To hipObject's clients, a first sequence number of zero is none.
            if own.first_psn != 0 && admit(Incarnation { number: own.queue_pair_number, psn }) {
                return Ok(candidate);
            }
            refused.push(candidate);
        }
        Err(HandshakeError::Retired)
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
    Preconnection::admitted(fabric, domain, shape, peer.first_psn, admit)?.finish(peer)
}

pub fn blob_of(queue_pair: &dyn QueuePair) -> Vec<u8> {
    let own = queue_pair.endpoint();
    let mut blob = ConnectionBlob::new(own.address);
    blob.flags = if own.is_soft { ConnectionBlob::SOFT } else { 0 };
    (blob.initiator_reads, blob.responder_reads) = (own.reads.initiator, own.reads.responder);
    (blob.queue_pair_number, blob.first_psn) = (own.queue_pair_number.into(), own.first_psn.into());
    blob.udp_port = if own.udp_port == UDP_PORT { 0 } else { own.udp_port }.into();
    blob.mtu = (own.mtu as u16).into();
    blob.as_bytes().to_vec()
}

/// Reads a blob that came from `sender`, and may name no other machine.
pub fn read_blob(blob: &[u8], sender: IpAddr) -> Result<Endpoint, HandshakeError> {
    match read_any_blob(blob)? {
        peer if is_sender(peer.address, sender) => Ok(peer),
        peer => Err(HandshakeError::ThirdParty { named: peer.address, sender: sender.to_canonical() }),
    }
}

pub fn read_any_blob(blob: &[u8]) -> Result<Endpoint, HandshakeError> {
    Ok(endpoint_of(&ConnectionBlob::parse(blob)?))
}

pub fn endpoint_of(blob: &ConnectionBlob) -> Endpoint {
    Endpoint {
        address: blob.address(),
        udp_port: if blob.udp_port == 0 { UDP_PORT } else { blob.udp_port.get() },
        queue_pair_number: blob.queue_pair_number.get(),
        first_psn: blob.first_psn.get(),
        mtu: blob.mtu.get().into(),
        reads: ReadDepths { initiator: blob.initiator_reads, responder: blob.responder_reads },
        is_soft: blob.flags & ConnectionBlob::SOFT != 0,
    }
}
