//! The block protocols, target and initiator: NVMe over Fabrics on RDMA and TCP, and direct.

pub mod initiator;
pub mod pdu_reader;
pub mod target;
