//! Messages, calls and Arrow streams: between workers, and with the built binary.

pub mod local;
#[path = "../api/operator.rs"]
pub mod operator;
#[path = "../objects/peer.rs"]
pub mod peer;
#[path = "../objects/stage.rs"]
pub mod stage;
#[path = "../support/mod.rs"]
pub mod support;

mod arrow;
mod death;
mod driver;
mod echo;
mod hostile;
mod matching;
mod workers;
