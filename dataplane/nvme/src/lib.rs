//! NVMe over Fabrics, target and initiator, on RDMA and TCP.

pub mod initiator;
pub mod pdu_reader;
pub mod target;
