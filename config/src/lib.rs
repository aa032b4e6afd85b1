//! The config file's schema and its validation.
//!
//! A value that is wrong by itself is refused as it is deserialised (`values`, `names`). Values that are wrong
//! together are found afterwards (`rules`) and named by their [`Key`], which `source` turns into a line.

mod case;
mod key;
mod labels;
mod names;
mod openapi;
mod placement;
mod pool;
mod rules;
mod schema;
mod source;
mod spelling;
mod target;
mod url;
mod values;

pub use key::{Key, Problem};
pub use labels::Labels;
pub use names::{BucketName, CephName, KEY_PREFIXES, Model, Name, Nqn, Serial, holds_key, without_keys};
pub use placement::{DATA_FILE, IMAGE_PREFIX, VOLUMES_DIRECTORY};
pub use pool::{POOL_DIRECTORY, Pool};
pub use rules::{
    BANDWIDTH_MIN, BUCKETS_MAX, GATEWAYS_MAX, IOPS_MIN, LISTENERS_MAX, NSID_MAX, overlap, problems,
    problems_among,
};
pub use schema::{
    AccessKey, Admin, Bucket, Config, Dataplane, Export, Gateway, Host, Hosts, Listener, Namespace, Referral,
    Telemetry, Transfers, Volume, default_state_dir,
};
pub use source::{ConfigError, Source};
pub use spelling::with_suggestion;
pub use target::Target;
pub use url::Url;
pub use values::{
    Access, Address, Backend, Cores, Hugepages, Idle, Layout, Nguid, PoolBackend, Protocol, Provider, Size,
    Tls, TlsKeyDerivation,
};
