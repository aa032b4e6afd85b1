//! Blocks and objects from a Rocewell appliance, or any NVMe over Fabrics target, with no kernel driver.
//!
//! | URL | Protocol |
//! |---|---|
//! | `direct://IP:PORT/EXPORT` | Rocewell's direct sessions, over RoCE |
//! | `nvme+rdma://IP:PORT/NQN` | NVMe over RoCE |
//! | `nvme+tcp://IP:PORT/NQN` | NVMe over TCP |
//! | `s3+rdma://HOST:PORT/BUCKET` | S3, with the data over RoCE if it can be |
//! | `s3+http://HOST:PORT/BUCKET` | S3 |
//! | `s3+https://…`, `s3+rdma+https://…` | Those two with HTTPS. Data on RoCE is not encrypted |
//! | `arrow://IP:PORT/BUCKET/KEY` | An [`arrow`] table, as a stream of [messages](messaging) |
//! | `rpc://IP:PORT` | The appliance's echo, by [`rpc`] |
//!
//! RoCE uses an RDMA device if the local address has one, and UDP sockets if not.
//!
//! A [`block::Disk`] is the simple way in. Each call blocks, and copies:
//!
//! ```
//! # let (_appliance, url) = support::example::start();
//! let mut disk = rocewell::block::Disk::open(&url)?;
//! disk.write_at(&[7; 4096], 8192)?;
//! disk.flush()?;
//!
//! let mut block = [0; 4096];
//! disk.read_at(&mut block, 8192)?;
//! assert_eq!(block, [7; 4096]);
//! disk.close()?;
//! # Ok::<(), rocewell::Error>(())
//! ```
//!
//! A [`block::Session`] keeps many requests in flight, and moves their data straight to and from [`Memory`].
//! An [`object::Bucket`] does the same for objects.
//!
//! Depend on this crate with `default-features = false`. The default feature, `appliance`, builds the
//! `rocewell` program, and brings in an async runtime and a web server that the library has no use for.
#![warn(missing_docs)]

#[doc(inline)]
pub use rocewell_client::{
    Buffer, Error, ErrorKind, HostMemory, Memory, Provider, Secret, TlsKey, arrow, block, interruptible,
    messaging, object, rpc,
};
