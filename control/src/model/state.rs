//! What the appliance remembers between runs: `state.json` in the state directory.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use rocewell_config::{Backend, BucketName, Name, Nguid, Serial};
use rocewell_volume::state_file;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::model::bindings::Binding;
use crate::model::inventory::ApiResources;
use crate::model::pools::SavedPools;
use crate::model::rights::Rights;
use crate::model::shared::Table;

pub const FILE: &str = "state.json";
const FORMAT: u32 = 2;
/// The file as it was before it was first saved in format 2, for going back to a version that reads format 1.
pub const FORMAT_1_COPY: &str = "state.json.1";
pub const UNSAVED_CURE: &str = "make the state directory writable, with room";

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error("{path}: cannot read it: {source}")]
    Read { path: PathBuf, source: io::Error },
    #[error("{path}: cannot save it: {source}")]
    Save { path: PathBuf, source: io::Error },
    #[error("{path}: it is damaged ({cause}); restore it from a backup, or move it away to start afresh")]
    Damaged { path: PathBuf, cause: String },
    #[error(
        "{path}: it has format {found}, and this version reads formats 1 to {FORMAT}; run the version that wrote it"
    )]
    Format { path: PathBuf, found: u32 },
}

/// Entries outlive their place in the config, so that what comes back is recognised.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct State {
    format: u32,
    pub volumes: Table<Name, SavedVolume>,
    pub exports: Table<Name, SavedExport>,
    /// Which bucket each directory holds. These go with their place in the config.
    #[serde(default)]
    pub buckets: BTreeMap<PathBuf, Uuid>,
    /// The directories of `files` buckets that have had files. One that is empty now has probably not been mounted.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub filled_trees: BTreeSet<PathBuf>,
    /// The access key that made it by S3, for each such bucket of the API's.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub bucket_creators: BTreeMap<BucketName, Name>,
    #[serde(default)]
    pub made: ApiResources,
    /// The operator has asked that this gateway own no RBD image.
    #[serde(default)]
    pub is_drained: bool,
    /// By subsystem NQN and NSID, the data that hosts know there. Format 1 has neither this nor what follows.
    #[serde(default)]
    pub bindings: Table<String, BTreeMap<u32, Binding>>,
    #[serde(default)]
    pub rights: Rights,
    #[serde(default)]
    pub pools: SavedPools,
    /// What the next control finishes, if this one dies.
    #[serde(default)]
    pub unfinished: Vec<Unfinished>,
    /// A save failed after it had replaced the file, which may so hold a change that was refused.
    #[serde(skip)]
    pub is_file_in_doubt: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub enum Unfinished {
    /// It is undone if the volume cannot be opened. `forgotten` is an earlier volume's identity.
    Creation { volume: Name, forgotten: Option<SavedVolume> },
    /// The volume has gone. What the supervisor holds for it is to follow, and perhaps its file, by its fingerprint,
    /// or what a pool holds of it.
    Deletion {
        volume: Name,
        file: Option<(PathBuf, String)>,
        #[serde(default)]
        pool: Option<Name>,
        /// What that pool knows it by.
        #[serde(default)]
        id: Option<Uuid>,
    },
    /// The volume may be a mixture of its old data and the snapshot's, and is not served.
    Rollback { volume: Name, snapshot: Name, id: Uuid },
}

impl Unfinished {
    /// Whether it is to delete what a pool holds under this name.
    pub fn deletes_data_of(&self, name: &Name) -> bool {
        matches!(self, Self::Deletion { volume, pool: Some(_), .. } if volume == name)
    }

    pub fn deletes_file(&self, path: Option<&PathBuf>) -> bool {
        matches!(self, Self::Deletion { file: Some((own, _)), .. } if Some(own) == path)
    }

    pub fn volume(&self) -> &Name {
        let (Self::Creation { volume, .. } | Self::Deletion { volume, .. } | Self::Rollback { volume, .. }) =
            self;
        volume
    }
}

/// An identity, and the data that it belongs to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SavedVolume {
    pub uuid: Uuid,
    pub nguid: Nguid,
    pub backend: Backend,
    pub fingerprint: String,
    pub block_size: u64,
    /// The most that a file, device or image has had under this identity.
    pub size: Option<u64>,
    /// What it was once found cut down to. Lengthening it again does not bring the data back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cut_to: Option<u64>,
    /// The highest `size` that a file volume has been given and has had. Its file may have been enlarged beyond.
    #[serde(default)]
    pub declared_size: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SavedExport {
    pub serial: Serial,
    pub nsids: BTreeMap<Name, u32>,
}

impl Default for State {
    fn default() -> Self {
        Self {
            format: FORMAT,
            volumes: Table::default(),
            exports: Table::default(),
            buckets: BTreeMap::new(),
            filled_trees: BTreeSet::new(),
            bucket_creators: BTreeMap::new(),
            made: ApiResources::default(),
            is_drained: false,
            bindings: Table::default(),
            rights: Rights::default(),
            pools: SavedPools::default(),
            unfinished: Vec::new(),
            is_file_in_doubt: false,
        }
    }
}

impl State {
    pub fn load(directory: &Path) -> Result<Self, StateError> {
        #[derive(Deserialize)]
        struct AnyFormat {
            format: u32,
        }

        let path = directory.join(FILE);
        let Some(bytes) = read_if_present(&path)? else { return Ok(Self::default()) };
        let damaged =
            |error: serde_json::Error| StateError::Damaged { path: path.clone(), cause: error.to_string() };
        match serde_json::from_slice::<AnyFormat>(&bytes).map_err(damaged)?.format {
            1..=FORMAT => serde_json::from_slice(&bytes).map_err(damaged),
            found => Err(StateError::Format { path, found }),
        }
    }

    /// Returns whether it was of format 1, and so lacks its bindings.
    pub fn upgrade(&mut self) -> bool {
        std::mem::replace(&mut self.format, FORMAT) == 1
    }

    /// Whether the file has been deleted or emptied. It blocks.
    pub fn is_lost(directory: &Path) -> bool {
        let found = directory.join(FILE).metadata();
        found.map_or_else(|error| error.kind() == io::ErrorKind::NotFound, |file| file.len() == 0)
    }

    /// Writes the file again, as this state is.
    pub fn rewrite(&mut self, directory: &Path) -> Result<(), StateError> {
        self.put_in_place(directory)?;
        sync_parent(&directory.join(FILE))?;
        self.is_file_in_doubt = false;
        Ok(())
    }

    fn put_in_place(&self, directory: &Path) -> Result<(), StateError> {
        put_in_place(&directory.join(FILE), |file| {
            serde_json::to_writer_pretty(&mut *file, self)?;
            writeln!(file)
        })
    }

    /// Becomes `next`, but only once that is durable.
    pub fn commit(&mut self, next: Self, directory: &Path) -> Result<(), StateError> {
        if self.format != next.format
            && let Some(old) = read_if_present(&directory.join(FILE))?
        {
            replace_file(&directory.join(FORMAT_1_COPY), &String::from_utf8_lossy(&old))?;
        }
        if *self != next || self.is_file_in_doubt {
            next.put_in_place(directory)?;
            if let Err(error) = sync_parent(&directory.join(FILE)) {
                self.is_file_in_doubt = true;
                // If this fails too, it is tried again every second.
                _ = self.rewrite(directory);
                return Err(error);
            }
            *self = Self { is_file_in_doubt: false, ..next };
        }
        Ok(())
    }
}

/// A link that leads nowhere, as into an unmounted directory, is not an absent file.
pub fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>, StateError> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => Ok(None),
        Err(source) => Err(StateError::Read { path: path.into(), source }),
    }
}

/// Puts a private file in place durably. A crash leaves the old content or the new.
pub fn replace_file(path: &Path, content: &str) -> Result<(), StateError> {
    put_in_place(path, |file| file.write_all(content.as_bytes()))?;
    sync_parent(path)
}

fn put_in_place(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> Result<(), StateError> {
    state_file::put_in_place(path, write).map_err(|source| StateError::Save { path: path.into(), source })
}

fn sync_parent(path: &Path) -> Result<(), StateError> {
    state_file::sync_parent(path).map_err(|source| StateError::Save { path: path.into(), source })
}
