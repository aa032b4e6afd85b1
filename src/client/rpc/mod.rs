//! Calls and responses, on top of [`messaging`](crate::messaging), with the contract of Distbench's protocol drivers.

mod calls;
mod node;
mod request;
mod url;

pub use calls::{Call, Completion};
pub use node::Node;
pub use request::{Request, Responder};
pub use url::Url;
