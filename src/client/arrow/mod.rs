//! Arrow and Parquet tables that an appliance stores, streamed into this program's memory by Arrow's Dissociated IPC.
//!
//! The transport is our own [`messaging`](crate::messaging), so UCX peers cannot connect.

#[cfg(feature = "arrow-60")]
mod batches;
mod selection;
mod stream;
mod window;

#[cfg(feature = "arrow-60")]
pub use batches::Batches;
pub use selection::Selection;
pub use stream::{Bodies, Message, Stream};
