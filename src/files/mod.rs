//! `rocewell cp`, `ls` and `rm`, for files, trees, objects and volumes.

mod access;
mod copy;
pub mod cp;
mod error;
mod list;
pub mod ls;
mod overlap;
mod place;
mod progress;
pub mod rm;
mod sink;
mod source;
mod stop;
