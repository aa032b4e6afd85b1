//! Byte formats only: no state, no I/O and no unsafe code.
pub mod cm;
pub mod nvme;
pub mod roce;
