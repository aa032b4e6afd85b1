//! Byte formats only: no state, no I/O and no unsafe code.
pub mod arrow;
pub mod blob;
pub mod claim;
pub mod cm;
pub mod direct;
pub mod messaging;
pub mod nvme;
pub mod roce;
pub mod s3;
pub mod s3rdma;
pub mod sbc;
pub mod sigv4;
