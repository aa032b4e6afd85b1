//! Why a pool cannot be opened, or cannot do as it is asked.

use std::io;
use std::path::{Path, PathBuf};

use rocewell_volume::{OpenError, RbdError};

#[derive(Debug, thiserror::Error)]
pub enum PoolError {
    #[error("{0} does not hold it")]
    Absent(String),
    #[error("{0:?} is in /etc/fstab, and is not mounted")]
    Unmounted(PathBuf),
    #[error("{0} holds another pool than before")]
    Other(String),
    #[error("{0} is in use by another appliance or pool")]
    Locked(String),
    #[error("{place} has format {found}, which this version cannot read")]
    Format { place: String, found: u32 },
    /// With why, and the cure.
    #[error("{0}")]
    Offline(String),
    #[error("{} are available, and this needs {}", amount(*.available, f64::floor), amount(*.needed, f64::ceil))]
    NoSpace { available: u64, needed: u64 },
    #[error("the pool holds a {0} {1:?} already")]
    Exists(&'static str, String),
    #[error("there is no {0} {1:?}")]
    Missing(&'static str, String),
    /// Something else has it, which the text names.
    #[error("{0}")]
    InUse(String),
    #[error("{cause}")]
    Unsupported { cause: String, cure: &'static str },
    /// What was asked for contradicts what is there.
    #[error("{0}")]
    Mismatch(String),
    /// No attempt at a rollback has changed anything, and none will.
    #[error("{0}")]
    NotBegun(String),
    /// The dataplane's refusal, or its silence.
    #[error("{0}")]
    Dataplane(String),
    #[error(transparent)]
    Ceph(#[from] RbdError),
    #[error(transparent)]
    Place(#[from] OpenError),
    #[error("cannot {action} {path:?}: {source}")]
    File { action: &'static str, path: PathBuf, source: io::Error },
}

impl PoolError {
    pub const NO_SPACE_CURE: &str = "delete snapshots or volumes, add space, or set overcommit";

    /// What an operator can do about it, if the cause does not say.
    pub fn cure(&self) -> Option<&'static str> {
        Some(match self {
            Self::Absent(_) | Self::Other(_) => {
                "mount its disk or put it back, and it returns by itself; or take what is there with `rocewell pool accept`"
            }
            Self::Unmounted(_) => "mount it, and the pool opens by itself",
            Self::Locked(_) => "end that use of it",
            Self::Format { .. } => "run the version that wrote it",
            Self::NoSpace { .. } => Self::NO_SPACE_CURE,
            Self::Unsupported { cure, .. } => cure,
            Self::Place(_) => "make or mount its directory, or put that right",
            _ => return None,
        })
    }

    pub(crate) fn file<E: Into<io::Error>>(action: &'static str, path: &Path) -> impl FnOnce(E) -> Self {
        move |source| Self::File { action, path: path.into(), source: source.into() }
    }
}

/// Rounded apart, so that a refusal never shows two equal figures.
fn amount(bytes: u64, round: fn(f64) -> f64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mebibytes @ ..10_240.0 => format!("{} MiB", round(mebibytes)),
        mebibytes => format!("{} GiB", round(mebibytes / 102.4) / 10.0),
    }
}
