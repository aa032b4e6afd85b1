//! The public library. Everything that `lib.rs` exports must keep working in every later release.

pub mod block;
mod error;
mod fabric;
mod memory;
pub mod object;

pub use error::{Error, ErrorKind};
pub use fabric::Provider;
pub use memory::{Buffer, Host, Memory};
