//! NVMe over Fabrics, target and initiator, on RDMA and TCP.

pub mod pdu_reader;
