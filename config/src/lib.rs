//! The config file's schema and its validation.
//!
//! A value that is wrong by itself is refused as it is deserialised (`values`). Values that are wrong
//! together are found afterwards (`rules`) and named by their [`Key`], which `source` turns into a line.

mod key;
mod openapi;
mod rules;
mod schema;
mod source;
mod spelling;
mod tuning;
mod values;

pub use key::{Key, Problem};
pub use rules::{NSID_MAX, overlap};
pub use schema::{Admin, Config, Dataplane, Export, Hosts, Listener, Namespace, Volume, default_state_dir};
pub use source::{ConfigError, Source};
pub use spelling::with_suggestion;
pub use values::{
    Address, Backend, Cores, Hugepages, Idle, Name, Nguid, Nqn, Protocol, Provider, Serial, Size,
};
