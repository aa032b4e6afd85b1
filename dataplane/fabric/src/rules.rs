//! The checks and agreements that are the same on every provider.

use std::net::IpAddr;

use rocewell_wire::cm::{REPLY_PRIVATE_BYTES, REQUEST_PRIVATE_BYTES};
use rocewell_wire::roce::{DYNAMIC_PORTS, MTU_MAX, UDP_PORT};

use crate::{Endpoint, FabricError, Offer, ReadDepths, Receives, Result};

/// Queue pair numbers and sequence numbers have 24 bits.
pub const NUMBER_MAX: u32 = (1 << 24) - 1;

/// The most that we allow, given what the peer says of itself.
pub fn agree_reads(ours: ReadDepths, peer: ReadDepths) -> ReadDepths {
    ReadDepths {
        initiator: ours.initiator.min(peer.responder),
        responder: ours.responder.min(peer.initiator),
    }
}

/// Returns the READ depths to ask for, of the `most` that the queue pair can have.
pub fn check_request(Offer { private_data, reads }: &Offer, most: ReadDepths) -> Result<ReadDepths> {
    if private_data.len() > REQUEST_PRIVATE_BYTES {
        return Err(FabricError::Invalid("a request carries at most 56 bytes of private data"));
    }
    Ok(ReadDepths {
        initiator: reads.initiator.min(most.initiator),
        responder: reads.responder.min(most.responder),
    })
}

pub fn check_reply(private_data: &[u8]) -> Result<()> {
    let too_long = FabricError::Invalid("a reply carries at most 196 bytes of private data");
    (private_data.len() <= REPLY_PRIVATE_BYTES).then_some(()).ok_or(too_long)
}

pub fn check_peer(own: IpAddr, peer: IpAddr) -> Result<()> {
    let peer = peer.to_canonical();
    if peer.is_ipv4() != own.is_ipv4() || peer.is_unspecified() || peer.is_multicast() {
        return Err(FabricError::Invalid(
            "the peer needs a unicast address of the same family as the local one",
        ));
    }
    Ok(())
}

pub fn check_endpoint(own: IpAddr, peer: &Endpoint) -> Result<()> {
    check_peer(own, peer.address)?;
    Err(FabricError::Invalid(if !peer.mtu.is_power_of_two() || !(256..=MTU_MAX as u32).contains(&peer.mtu) {
        "the peer's MTU is not a power of two from 256 to 4096"
    } else if !(2..=NUMBER_MAX).contains(&peer.queue_pair_number) {
        "the peer's queue pair number is reserved or has over 24 bits"
    } else if peer.first_psn > NUMBER_MAX {
        "the peer's first sequence number has over 24 bits"
    } else if peer.udp_port != UDP_PORT && !(peer.is_soft && DYNAMIC_PORTS.contains(&peer.udp_port)) {
        "the peer's UDP port is neither 4791 nor a soft provider's, from 49152 up"
    } else {
        return Ok(());
    }))
}

pub fn check_receives(receives: Receives, shared_receives: u32, in_shared_domain: bool) -> Result<()> {
    match receives {
        Receives::Shared if shared_receives == 0 => {
            Err(FabricError::Invalid("the fabric was opened without shared receives"))
        }
        Receives::Shared if !in_shared_domain => {
            Err(FabricError::Invalid("shared receives need the shared domain"))
        }
        _ => Ok(()),
    }
}
