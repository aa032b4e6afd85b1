//! A volume as control wants it, and as the dataplane finds it.

use std::fmt::Display;
use std::path::PathBuf;

use rocewell_volume::StoreFacts;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub const RAM_PREFIX: &str = "ram:";

/// The name under which the supervisor keeps a RAM volume's memory.
pub fn ram_name(volume: &str) -> String {
    format!("{RAM_PREFIX}{volume}")
}

/// A volume is opened as soon as it is desired, and tried again for as long as that fails. It is
/// served only once control has seen its fingerprint, saved an identity, and applied that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeSpec {
    pub name: String,
    pub backend: Backend,
    pub block_size: u32,
    pub read_only: bool,
    /// Changing these does not reopen the volume.
    pub write_cache: bool,
    pub max_iops: Option<u64>,
    /// Bytes a second.
    pub max_bandwidth: Option<u64>,
    pub service: Service,
}

/// A volume that is served grows to its `size`, and is not reopened for that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Backend {
    Ram {
        size: u64,
        /// An image to fill it with when it is made.
        preload: Option<PathBuf>,
    },
    Null {
        size: u64,
    },
    File {
        path: PathBuf,
        size: Option<u64>,
        /// False once the volume has an identity.
        may_create: bool,
        overcommit: bool,
        /// The directory that the path may not lead out of.
        confined_to: Option<PathBuf>,
    },
    Rbd(rocewell_volume::RbdImage),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Service {
    /// Control has yet to see the fingerprint. Connects to its exports are held for a short while.
    Undecided,
    /// Its namespaces are absent.
    Offline,
    /// It is not served, but its namespaces stay as hosts knew them, so that their I/O waits.
    Inaccessible { size: u64, block_size: u32, uuid: Uuid, nguid: [u8; 16] },
    /// Served if, and only if, the open volume has this fingerprint and `size_min`. Otherwise it is inaccessible.
    Online { fingerprint: String, size_min: u64, uuid: Uuid, nguid: [u8; 16] },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeView {
    pub name: String,
    pub state: VolumeState,
    /// Of an RBD volume that is open.
    pub ownership: Option<Ownership>,
    /// Of a volume that is served.
    pub diagnoses: Vec<Diagnosis>,
    /// Where the file that it was last served from can still be read, if that has been deleted.
    pub deleted_file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{cause}; {cure}")]
pub struct Diagnosis {
    pub cause: String,
    /// What an operator can do about it.
    pub cure: String,
}

impl Diagnosis {
    /// Of a RAM volume that does not fit.
    pub const MEMORY_CURE: &str = "make it or another RAM volume smaller, or add memory";

    pub fn new(cause: impl Display, cure: impl Display) -> Self {
        Self { cause: cause.to_string(), cure: cure.to_string() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ownership {
    /// It is false only once nothing of this gateway's is under way on the image.
    pub is_owner: bool,
    /// Nothing is known yet.
    pub is_undecided: bool,
    /// The cluster does not answer.
    pub is_stalled: bool,
    /// Who has the image's lock.
    pub holder: Option<String>,
    pub error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum VolumeState {
    Opening,
    Failed { diagnosis: Diagnosis, truncation: Option<Truncation> },
    Open { fingerprint: String, size: u64, block_size: u32, serving: bool, origin: StoreTraits },
}

/// A store that has been shortened. It is not opened again while its spec says to serve it, as it may be whole in
/// length by then.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Truncation {
    pub fingerprint: String,
    pub to: u64,
}

/// What bears on giving a store an identity.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreTraits {
    /// What state files of format 1 have for it, if that differs.
    pub former_fingerprint: Option<String>,
    /// It is a device that only its kernel name tells from others.
    pub is_nameless: bool,
    /// It is a file that had been written to before it was opened.
    pub has_data: bool,
    /// Of a file: its filesystem's device number.
    pub filesystem: Option<u64>,
}

impl From<&StoreFacts> for StoreTraits {
    fn from(facts: &StoreFacts) -> Self {
        Self {
            former_fingerprint: facts.former_fingerprint.clone(),
            is_nameless: !facts.is_certain,
            has_data: !facts.is_device && !facts.is_blank,
            filesystem: (!facts.is_device).then_some(facts.filesystem),
        }
    }
}

/// Data that only the supervisor has, of a volume that is not desired: RAM's content, or a deleted file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Orphan {
    pub volume: String,
    pub deleted_file: Option<PathBuf>,
}

/// Which [`Orphan`]s may go. Only an operator's command ends any: a config or a state that is lost does not.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub is_all: bool,
    pub volumes: Vec<String>,
}
