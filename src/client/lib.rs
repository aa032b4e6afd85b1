//! The public library. Everything that the `rocewell` crate re-exports must keep working in every later release.
#![warn(missing_docs)]

pub mod arrow;
pub mod block;
mod error;
mod fabric;
mod fork;
#[doc(hidden)]
pub mod https;
mod initiator;
mod interrupt;
mod lock;
mod memory;
pub mod messaging;
pub mod object;
mod progress_thread;
pub mod rpc;
mod secret;
mod url;

pub use error::{Error, ErrorKind};
pub use fabric::Provider;
pub use interrupt::interruptible;
pub use memory::{Buffer, HostMemory, Memory};
pub use secret::{Secret, TlsKey};
