//! Buckets, and objects by RDMA, from the built binary.

mod abandoned;
mod batches;
mod buffers;
mod channels;
mod creation;
mod files;
mod foreign;
mod forks;
mod library;
mod lifecycle;
mod listing;
mod mistakes;
mod names;
mod operating;
mod paths;
mod protocol;
mod sessions;
mod statistics;
mod storage;
mod uploads;
